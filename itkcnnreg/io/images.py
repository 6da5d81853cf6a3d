"""One 2D or 3D image, from a file or from memory."""

import os
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, Protocol, TypeAlias

import numpy as np
import SimpleITK as sitk

from ..core.geometry import Grid, to_image
from ..errors import InputError
from .alpha import drop_masks, opaque, without_alpha
from .interop import as_image
from .nifti import open_nifti
from .paths import is_folder, is_zarr
from .pictures import open_picture
from .stored import (
    Box,
    Level,
    Stored,
    check_count,
    check_plane,
    check_whole,
    itk_dtype,
    reading,
    stated_calibration,
)
from .textheader import open_meta, open_nrrd
from .tiff import open_tiff
from .zarr import open_zarr


class ItkImage(Protocol):
    """An `itk.Image`, described so that itk need not be imported."""

    def GetLargestPossibleRegion(self) -> Any: ...


class AffineImage(Protocol):
    """A nibabel image or a MONAI `MetaTensor`."""

    @property
    def affine(self) -> Any: ...


ImageLike: TypeAlias = sitk.Image | ItkImage | AffineImage | np.ndarray | str | os.PathLike[str]

_READERS = {
    (".png", ".jpg", ".jpeg", ".bmp"): open_picture,
    (".tif", ".tiff", ".btf"): open_tiff,
    (".nii", ".nii.gz"): open_nifti,
    (".mha", ".mhd"): open_meta,
    (".nrrd", ".nhdr"): open_nrrd,
    (".zarr",): open_zarr,
}
SUFFIXES = tuple(suffix for suffixes in _READERS for suffix in suffixes)


def read_image(path: str | os.PathLike[str], *, labels: bool = False) -> sitk.Image:
    """Read a 2D or 3D image.

    Args:
        path: A PNG, JPEG, BMP, TIFF, NIfTI, MHA or NRRD file, or an OME-Zarr.
        labels: Whether a palette image gives its indices instead of its colours.

    Returns:
        The image, with colours or channels as vector pixels and spacing in mm.

    Example:
        >>> import tempfile
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     sitk.WriteImage(sitk.Image([4, 3], sitk.sitkUInt8), f"{folder}/a.png")
        ...     read_image(f"{folder}/a.png").GetSize()
        (4, 3)
    """
    parts = open_file(Path(path), labels)
    stored = parts[0]
    if len(parts) > 1:
        if len({(part.grid, part.dtype, part.components) for part in parts}) > 1:
            raise InputError(f"{path}: its pages differ in size or type, so it is not one image")
        grid = stored.grid
        grid = Grid.plain((*grid.size, len(parts)), (*grid.spacing, grid.spacing[0]))
        stored = replace(stored, grid=grid, read=lambda index: parts[index].read(0))
    check_whole(path, stored.plane_bytes * stored.depth)
    with reading(Path(path)):
        pixels = np.empty((stored.depth, *stored.grid.size[1::-1], stored.components), stored.dtype)
        for index in range(stored.depth):
            pixels[index] = stored.read(index)
        return to_image(pixels, stored.grid)


def is_image_file(path: Path) -> bool:
    return path.name.lower().endswith(SUFFIXES) or is_zarr(path)


def open_file(path: Path, labels: bool, *, movie: bool = False) -> list[Stored]:
    """Describe a file. Only a TIFF of unlike pages holds more than one image."""
    return drop_masks(read_header(path, labels, movie=movie))


def open_together(items: Sequence[Any], labels: bool) -> list[list[Stored]]:
    """The images in each file or array of a series, which all keep their alpha or all lose it."""
    found = [read_header(i, labels) if isinstance(i, Path) else [_in_memory(i)] for i in items]
    images = [part for parts in found for part in parts]
    if len(images) > 1 and all(image.as_slice for image in images):
        images = [replace(i, grid=i.as_slice or i.grid, thickness_known=True) for i in images]
    judged = iter(drop_masks(images))
    return [[next(judged) for _ in parts] for parts in found]


def read_header(path: Path, labels: bool, *, movie: bool = False) -> list[Stored]:
    """A file's images with all their samples, of which none is read yet."""
    with reading(path):
        if is_folder(path) or not path.exists():
            cause = "is a folder, not an image" if path.is_dir() else "no such file"
            raise InputError(f"{path}: {cause}")
        if not is_image_file(path):
            raise InputError(f"{path}: unknown image format; use one of {', '.join(SUFFIXES)}")
        if path.is_file() and not path.stat().st_size:
            raise InputError(f"{path}: the file is empty")
        readers = (each for ends, each in _READERS.items() if path.name.lower().endswith(ends))
        parts = next(readers, open_zarr)(path.absolute(), labels)
    for part in parts:
        check_count(path, max(part.depth, part.frames, len(parts)))
        check_plane(path, part.grid.size[0], part.grid.size[1], part.components)
        check_whole(path, 0 if part.levels else part.plane_bytes)
        if part.frames > 1 and not movie:
            raise InputError(
                f"{path}: holds several volumes, {part.frames} of {part.depth} planes; "
                "export one of them, or give the movie to track"
            )
        matrix = part.grid.matrix
        usable = np.isfinite(matrix).all() and np.linalg.det(matrix) != 0
        if not usable or min(*part.grid.size, *part.grid.spacing) <= 0:
            raise InputError(f"{path}: its header gives an impossible size, spacing or direction")
    return [_checked(part, path) for part in parts]


def open_memory(source: Any) -> Stored:
    """Describe an image or an array without copying it. A last axis of 3 or 4 is colour."""
    return without_alpha(_in_memory(source))


def _in_memory(source: Any) -> Stored:
    alpha: tuple[int, ...] = ()
    if isinstance(source := as_image(source), sitk.Image):
        grid, pixels = Grid.of(source), sitk.GetArrayViewFromImage(source)
    elif hasattr(source, "GetLargestPossibleRegion"):
        import itk

        region = source.GetBufferedRegion()
        grid = Grid(
            tuple(region.GetSize()),
            tuple(source.GetSpacing()),
            tuple(source.TransformIndexToPhysicalPoint(region.GetIndex())),
            tuple(itk.array_from_matrix(source.GetDirection()).ravel().tolist()),
        )
        pixels = itk.array_view_from_image(source)
    elif isinstance(source, np.ndarray):
        if np.ma.is_masked(source):
            source = np.ma.filled(source.astype(np.result_type(source, np.float32)), np.nan)
        is_colour = source.ndim > 2 and source.shape[-1] in (3, 4)
        # Nothing calls an array's fourth component alpha, so it has to be plainly that.
        if is_colour and source.shape[-1] == 4 and (source[..., 3] == opaque(source.dtype)).all():
            alpha = (3,)
        pixels = source
        grid = Grid.plain(pixels.shape[: -1 if is_colour else None][::-1])
    else:
        raise InputError(f"expected an image, an array or a path, not {type(source).__name__}")
    if len(grid.size) not in (2, 3) or not pixels.size:
        raise InputError(f"an image of shape {pixels.shape}: expected a 2D or 3D image")
    planes = np.asarray(pixels).reshape((*grid.size, 1)[2], grid.size[1], grid.size[0], -1)

    def read(index: int, _owner: Any = source) -> np.ndarray:  # The view needs its image alive.
        return planes[index]

    dtype = itk_dtype(pixels.dtype, "the image")
    stored = Stored(grid, dtype, planes.shape[-1], read, *stated_calibration(grid), alpha=alpha)
    return _checked(stored, "the image")


def _checked(stored: Stored, name: Path | str) -> Stored:
    """The same image, whose planes come as (y, x, component) in its type or raise InputError."""

    def read(index: int) -> np.ndarray:
        check_whole(name, stored.plane_bytes)
        with reading(name):
            pixels = stored.read(index).reshape(*stored.grid.size[1::-1], stored.components)
            return pixels.astype(stored.dtype, copy=False)

    def window(level: Level, index: int, box: Box) -> np.ndarray:
        with reading(name):
            pixels = level.read(index, box).reshape(box[3] - box[1], box[2] - box[0], -1)
            return pixels.astype(stored.dtype, copy=False)

    levels = tuple(Level(level.size, partial(window, level)) for level in stored.levels)
    return replace(stored, read=read, levels=levels)
