"""Transforms as other programs save them: ITK's files, vector images and elastix's parameters."""

import re
import shlex
from pathlib import Path, PureWindowsPath

import numpy as np
import SimpleITK as sitk

from ..core.displacement import chain
from ..errors import InputError
from .stored import itk_name, quiet
from .transforms import read_transform

_IMAGES = ".nii", ".nii.gz", ".mha", ".mhd", ".nrrd", ".nhdr"
_ENTRY = re.compile(r"^\s*\((\w+)\s+(.*)\)", re.MULTILINE)


def read_foreign(path: Path, later: tuple[Path, ...] = ()) -> sitk.Transform:
    """`later` are the elastix files that start from this one."""
    if path.is_file() and path.name.lower().endswith(_IMAGES):
        return _field(path)
    text = path.read_text("utf-8", "replace") if path.suffix == ".txt" and path.is_file() else ""
    if "Transform" not in (found := dict(_ENTRY.findall(text))):
        return read_transform(path)
    try:
        entries = {k: [w.strip('"') for w in shlex.split(v, posix=False)] for k, v in found.items()}
        own = _elastix(entries, path)
    except InputError:
        raise
    except (KeyError, IndexError, ValueError, RuntimeError, AttributeError) as error:
        raise InputError(f"{path}: is not a whole TransformParameters file of elastix") from error
    named = (words[0] for key, words in entries.items() if key.startswith("InitialTransformPara"))
    if (name := next(named, "NoInitialTransform")) == "NoInitialTransform":
        return own
    beside = path.with_name(PureWindowsPath(name).name)  # the folder may have been moved
    start = beside if beside.is_file() and beside != path else Path(name)
    if start in (path, *later) or entries.get("HowToCombineTransforms") == ["Add"]:
        raise InputError(f"{path}: cannot be composed with {name}; give its deformation field")
    return chain(own, read_foreign(start, (path, *later)))


def _field(path: Path) -> sitk.Transform:
    try:
        with itk_name(path) as name, quiet():
            image = sitk.ReadImage(name)
        return sitk.DisplacementFieldTransform(sitk.Cast(image, sitk.sitkVectorFloat64))
    except RuntimeError as error:
        raise InputError(f"{path}: is not an image of displacement vectors") from error


def _elastix(entries: dict[str, list[str]], path: Path) -> sitk.Transform:
    def numbers(key: str) -> list[float]:
        return [float(word) for word in entries[key]]

    kind, n = entries["Transform"][0], len(entries["Size"])
    cubic = entries.get("BSplineTransformSplineOrder", ["3"]) == ["3"]
    if kind == "TranslationTransform":
        transform = sitk.TranslationTransform(n)
    elif kind in ("BSplineTransform", "RecursiveBSplineTransform") and cubic:
        transform = sitk.BSplineTransform(n)
        direction = np.reshape(numbers("GridDirection"), (n, n)).T.ravel().tolist()
        layout = numbers("GridSize") + numbers("GridOrigin") + numbers("GridSpacing")
        transform.SetFixedParameters(layout + direction)
    elif kind in ("EulerTransform", "SimilarityTransform", "AffineTransform"):
        named = getattr(sitk, kind.replace("Transform", f"{n}DTransform"), None)
        transform = named() if named else sitk.AffineTransform(n)
        transform.SetCenter(numbers("CenterOfRotationPoint"))
        if entries.get("ComputeZYX") == ["true"]:
            transform.SetComputeZYX(True)
    else:
        raise InputError(
            f"{path}: elastix's {kind} is not read; give the deformation field that "
            "transformix -def all writes"
        )
    if len(parameters := numbers("TransformParameters")) != transform.GetNumberOfParameters():
        raise ValueError("the count of parameters")
    transform.SetParameters(parameters)
    return transform
