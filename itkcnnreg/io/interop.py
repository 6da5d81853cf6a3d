"""Objects of itk, nibabel and MONAI. They are slow to load, so none is imported before its use."""

import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import SimpleITK as sitk
from numpy.lib.recfunctions import structured_to_unstructured

from ..core.displacement import as_field, field_of, linear_part, parts_of
from ..core.geometry import Grid, affine, to_image
from ..errors import InputError
from .stored import itk_dtype


def to_itk(transform: sitk.Transform) -> Any:
    """Convert a SimpleITK transform for the `itk` package, which must be installed.

    Returns:
        The same transform, of the same class.

    Example:
        >>> to_itk(sitk.Euler2DTransform()).GetNameOfClass()  # doctest: +SKIP
        'Euler2DTransform'
    """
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


def checked_transform(given: Any, dimension: int, name: str) -> sitk.Transform:
    """A user's transform, of either package, that images can be resampled with."""
    transform = as_transform(given).Downcast()
    if (found := transform.GetDimension()) != dimension:
        raise InputError(f"{name}: is a {found}D transform, but the images are {dimension}D")
    fields = (field_of(as_field(p))[0] for p in parts_of(transform) if not p.IsLinear())
    if not all(np.isfinite(each).all() for each in (linear_part(transform), *fields)):
        raise InputError(f"{name}: the transform is not finite")
    if abs(np.linalg.det(linear_part(transform))) < 1e-9:
        raise InputError(f"{name}: the transform has no inverse")
    return transform


def as_image(source: Any) -> Any:
    """A nibabel image or a MONAI MetaTensor as SimpleITK would read its file; else `source`."""
    if not hasattr(source, "affine"):
        return source
    world = np.array([-1.0, -1, 1])  # from RAS
    if hasattr(source, "dataobj"):  # (x, y, z, time, channel)
        pixels, matrix = np.asarray(source.dataobj), source.header.get_best_affine()
        matrix = matrix if source.affine is None else source.affine
        units = source.header.get("xyzt_units", 0) if hasattr(source.header, "get") else 0
        if pixels.dtype.names:
            pixels = structured_to_unstructured(pixels)[..., :3]
        elif pixels.ndim < 5:
            pixels = pixels[..., None]
        while pixels.ndim > 4 and pixels.shape[-2] == 1:
            pixels = pixels[..., 0, :]
    else:  # ([channel,] x, y[, z]), or with channels last as it was loaded
        values = source.float() if "bfloat" in str(source.dtype) else source  # NumPy has none
        pixels, matrix = values.detach().cpu().numpy(), source.affine.cpu().numpy()
        units = source.meta.get("xyzt_units", 0)
        last = source.meta.get("original_channel_dim") == -1 and pixels.shape[-1] < pixels.shape[0]
        first = pixels.ndim > 3 or (pixels.ndim == 3 and len(pixels) <= 4)
        pixels = pixels if last else np.moveaxis(pixels, 0, -1) if first else pixels[..., None]
        unplaced = pixels.ndim == 3 and (matrix == np.eye(len(matrix))).all()
        if source.meta.get("space") == "LPS" or unplaced:
            world = abs(world)
    world *= {1: 1e3, 3: 1e-3}.get(int(units) & 7, 1)  # NIfTI's codes for metres and micrometres
    n, count = min(pixels.ndim - 1, 3), pixels.ndim - 1
    batch = count not in (2, 3, 3 + hasattr(source, "dataobj")) or (count == 3 and len(pixels) == 1)
    if batch or matrix.ndim != 2 or len(matrix) <= n:
        raise InputError(
            f"an image of shape {source.shape}: expected one 2D or 3D image, not a batch"
        )
    whole, kept = np.eye(count + 1), [*range(n), count]
    whole[np.ix_(kept, kept)] = affine(matrix[:n, :n] * world[:n, None], matrix[:n, -1] * world[:n])
    grid = Grid.plain(pixels.shape[:-1]).moved(whole)
    if not np.allclose(grid.axes.T @ grid.axes, np.eye(count), atol=1e-3):
        raise InputError("the image's axes are sheared; resample it to square axes")
    pixels = pixels.transpose(*range(count)[::-1], count)
    return to_image(pixels.astype(itk_dtype(pixels.dtype, "the image"), order="C"), grid)
