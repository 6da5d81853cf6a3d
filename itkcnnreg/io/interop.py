"""Transforms for the `itk` package. It is slow to load, so it is imported only here, on use."""

import tempfile
from pathlib import Path
from typing import Any

import SimpleITK as sitk

from ..errors import InputError


def to_itk(transform: sitk.Transform) -> Any:
    """The same transform, of the same class, as an object of the `itk` package."""
    import itk

    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "transform.h5")
        sitk.WriteTransform(transform, path)
        return itk.transformread(str(path))[0]


def as_transform(transform: Any) -> sitk.Transform:
    """A SimpleITK transform as it is, or the copy of an `itk` one."""
    if isinstance(transform, sitk.Transform):
        return transform
    if not hasattr(transform, "GetTransformTypeAsString"):
        raise InputError(f"a {type(transform).__name__} is not a SimpleITK or itk transform")
    import itk

    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "transform.h5")
        itk.transformwrite([transform], str(path))
        return sitk.ReadTransform(path).Downcast()
