"""elastix's TransformParameters files, as ITK transforms. Its own library is too large to need."""

import re
import tomllib
from collections.abc import Callable
from pathlib import Path, PureWindowsPath
from typing import Any, TypeAlias

import numpy as np
import SimpleITK as sitk

from ..core.displacement import chain
from ..errors import InputError
from .formats import head_of
from .text import read_text

Fields: TypeAlias = dict[str, list[Any]]

_MARK = re.compile(rb"^\s*(\(\w+ .*\)\s*(//.*)?$|\w+ = [\[\"])", re.MULTILINE)
_ENTRY = re.compile(r"^\s*\((\w+)\s+(.*?)\)\s*(?://.*)?$", re.MULTILINE)


def is_elastix(path: Path) -> bool:
    return path.suffix.lower() not in (".h5", ".mat") and bool(_MARK.search(head_of(path)))


def read_elastix(
    path: Path, read_other: Callable[[Path], sitk.Transform], later: tuple[Path, ...] = ()
) -> sitk.Transform:
    """With the initial transforms that it names. `read_other` reads files that are not its own."""
    text = read_text(path)
    try:
        fields = _fields(text)

        def word(pattern: str) -> str:
            return next((str(v[0]) for k, v in fields.items() if re.fullmatch(pattern, k)), "")

        if word("UseDirectionCosines").lower() == "false":
            raise InputError(f"{path}: ignores the images' direction; set UseDirectionCosines")
        stored = word("(DeformationField|Transform)FileName")
        own = read_other(_found(stored, path, later)) if stored else _transform(fields, path)
        first = word("InitialTransformParameters?FileName")
        if first in ("", "NoInitialTransform"):
            return own
        if word("HowToCombineTransforms") == "Add":
            raise InputError(f"{path}: adds its transforms; have transformix write the whole field")
    except InputError:
        raise
    except (LookupError, ValueError, TypeError, RuntimeError) as error:
        raise InputError(f"{path}: is damaged, or is not elastix's TransformParameters") from error
    earlier = _found(first, path, later)
    if not is_elastix(earlier):
        return chain(own, read_other(earlier))
    return chain(own, read_elastix(earlier, read_other, (*later, path)))


def _fields(text: str) -> Fields:
    if entries := _ENTRY.findall(text):
        return {name: re.findall(r'"(.*?)"', rest) or rest.split() for name, rest in entries}
    return {k: v if isinstance(v, list) else [v] for k, v in tomllib.loads(text).items()}


def _found(name: str, path: Path, later: tuple[Path, ...]) -> Path:
    """A named file, whose path is as it was where and when elastix ran."""
    given, beside = Path(name.replace("\\", "/")), path.with_name(PureWindowsPath(name).name)
    places = [given, path.parent / given, path.absolute().parent.parent / given, beside]
    if beside.name < path.name:  # an earlier step of the same run
        places.insert(0, beside)
    for place in places:
        if place.is_file() and not any(map(place.samefile, (path, *later))):
            return place
    raise InputError(f"{path}: needs {name}, which is neither there nor beside it")


def _transform(fields: Fields, path: Path) -> sitk.Transform:
    def numbers(name: str) -> list[float]:
        return [*map(float, fields[name])]

    kind = fields["Transform"][0].removesuffix("Transform")
    n, parameters = int(fields["FixedImageDimension"][0]), numbers("TransformParameters")
    if kind == "Translation":
        transform = sitk.TranslationTransform(n)
    elif kind in ("Euler", "Similarity", "Affine"):
        own = getattr(sitk, f"{kind}{n}DTransform", None)
        transform = own() if own else sitk.AffineTransform(n)
        transform.SetCenter(numbers("CenterOfRotationPoint"))
        if (kind, n) == ("Euler", 3):
            transform.SetComputeZYX(str(fields.get("ComputeZYX", [""])[0]).lower() == "true")
    elif kind in ("BSpline", "RecursiveBSpline"):
        transform = sitk.BSplineTransform(n, int(fields.get("BSplineTransformSplineOrder", [3])[0]))
        if np.prod(size := numbers("GridSize")) * n != len(parameters):
            raise ValueError("the parameters do not fill the grid")
        axes = np.reshape(numbers("GridDirection"), (n, n)).T  # stored column by column
        spacing = numbers("GridSpacing")
        origin = numbers("GridOrigin") + axes @ np.multiply(numbers("GridIndex"), spacing)
        transform.SetFixedParameters(np.r_[size, origin, spacing, axes.ravel()].tolist())
    else:
        raise InputError(f"{path}: {kind} has no ITK form; have transformix write the whole field")
    if len(parameters) != transform.GetNumberOfParameters():
        raise ValueError("the count of parameters is wrong")
    transform.SetParameters(parameters)
    return transform
