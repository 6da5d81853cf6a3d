"""Transforms in several files, as ANTs writes and lists them."""

import os
import re
from pathlib import Path
from typing import Any

from ..core.displacement import chain
from ..errors import InputError
from .paths import as_items
from .transforms import read_transform

_STEP = re.compile(r"(.*)(\d)(?:(Inverse)?Warp\.nii(?:\.gz)?|[A-Z][A-Za-z]+\.mat)")
_BRACKETS = re.compile(r"\[\s*(.*?)\s*,\s*([01])\s*\]")


def read_chain(given: Any) -> Any:
    """The transform in a file or a list of files. Anything else is returned as it is.

    The first of a list moves a fixed point first, and `[file,1]` is a file's inverse. Files that
    have the names of one run of ANTs are put in their order, whichever they were given in.
    """
    if not (items := as_items(given)) or not all(isinstance(item, Path) for item in items):
        return given if items else None
    steps = _in_order([_step(item) for item in items])
    parts = []
    for path, inverted in steps:
        part = read_transform(path)
        try:
            parts.append(part.GetInverse().Downcast() if inverted else part)
        except RuntimeError as error:
            raise InputError(f"{path}: has no inverse; give the InverseWarp of a warp") from error
        if part.GetDimension() != parts[0].GetDimension():
            raise InputError(f"{path}: is not of the same dimension as {steps[0][0]}")
    return chain(*parts[::-1]) if len(parts) > 1 else parts[0]


def _step(item: Path) -> tuple[Path, bool]:
    found = _BRACKETS.fullmatch(os.fspath(item))
    return (Path(found[1]), found[2] == "1") if found else (item, False)


def _in_order(steps: list[tuple[Path, bool]]) -> list[tuple[Path, bool]]:
    names = {path: found for path, _ in steps if (found := _STEP.fullmatch(str(path)))}
    if len(names) < len(steps) or len({found[1] for found in names.values()}) > 1:
        return steps
    ((first, found), *others) = names.items()
    affine = Path(f"{found[1]}0GenericAffine.mat")
    if not others and first.suffix != ".mat" and affine.exists():
        raise InputError(f"{first}: is only the warp; give {affine.name} with it")
    if all(path.suffix == ".mat" for path in names):
        return steps
    back = any(each[3] for each in names.values())
    ordered = sorted(names, key=lambda path: names[path][2], reverse=not back)
    return [(path, back and path.suffix == ".mat") for path in ordered]
