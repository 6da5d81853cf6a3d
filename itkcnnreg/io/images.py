"""One 2D or 3D image, from a file or from memory."""

import os
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, Protocol, TypeAlias

import numpy as np
import SimpleITK as sitk

from ..core.geometry import Grid
from ..errors import InputError
from .alpha import drop_masks, opaque, without_alpha
from .dicom import holds_image, open_dicom
from .formats import EXPORTED, NAMES, format_of
from .hyperstack import Choice, choose
from .interop import as_image
from .metaimage import open_meta
from .microscopes import open_czi, open_lif, open_nd2
from .nifti import open_nifti
from .nrrd import open_nrrd
from .paths import is_folder
from .pictures import open_picture
from .stored import (
    Box,
    Level,
    Stored,
    channels_of,
    check_count,
    check_sizes,
    check_whole,
    itk_dtype,
    reading,
    stated_calibration,
)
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
    **dict.fromkeys(["PNG", "JPEG", "BMP"], open_picture),
    **{"NIfTI": open_nifti, "MetaImage": open_meta, "NRRD": open_nrrd, "DICOM": open_dicom},
}
# These formats may hold several images.
_CHOOSERS = {
    "TIFF": open_tiff,
    "OME-Zarr": open_zarr,
    "CZI": open_czi,
    "ND2": open_nd2,
    "LIF": open_lif,
}


def is_image_file(path: Path) -> bool:
    """A damaged image counts, so that it is refused and not passed over."""
    if path.name.lower().endswith(EXPORTED):
        return True
    return (kind := format_of(path)) is not None and (kind != "DICOM" or holds_image(path))


def open_file(
    path: Path, labels: bool, *, movie: bool = False, image: Choice = None
) -> list[Stored]:
    """Describe a file. Only a TIFF of unlike pages holds more than one image."""
    return drop_masks(read_header(path, labels, movie=movie, image=image))


def open_together(items: Sequence[Any], labels: bool) -> list[list[Stored]]:
    """The images in each file or array of a series, which all keep their alpha or all lose it."""
    found = [read_header(i, labels) if isinstance(i, Path) else [_in_memory(i)] for i in items]
    images = [flattened(part) for parts in found for part in parts]
    if len(images) > 1 and all(image.as_slice for image in images):
        images = [replace(i, grid=i.as_slice or i.grid, thickness_known=True) for i in images]
    judged = iter(drop_masks(images))
    return [[next(judged) for _ in parts] for parts in found]


def flattened(image: Stored) -> Stored:
    """A volume that is one voxel wide along x or y, as one slice. The world's axes turn with it."""
    grid = image.grid
    if image.depth == 1 or image.is_time or grid.size[:2].count(1) != 1:
        return image
    order = [1, 2, 0] if grid.size[0] == 1 else [0, 2, 1]
    parts = np.take(grid.size, order), np.take(grid.spacing, order), np.take(grid.origin, order)
    flat = Grid(
        *(tuple(part.ravel().tolist()) for part in (*parts, grid.axes[np.ix_(order, order)]))
    )

    def read(_: int) -> np.ndarray:
        check_whole("the slice", image.plane_bytes * image.depth)
        return np.stack([image.read(k).reshape(flat.size[0], -1) for k in range(image.depth)])

    calibrated = image.calibrated or (image.thickness_known and flat.spacing[:2] != (1, 1))
    return replace(image, grid=flat, read=read, levels=(), calibrated=calibrated)


def read_header(
    path: Path, labels: bool, *, movie: bool = False, image: Choice = None
) -> list[Stored]:
    """A file's images with all their samples, of which none is read yet."""
    with reading(path):
        if is_folder(path) or not path.exists():
            cause = "is a folder, not an image" if path.is_dir() else "no such file"
            raise InputError(f"{path}: {cause}")
        if path.is_file():
            path.open("rb").close()  # to say why, if it cannot be opened
        if not (kind := format_of(path)):
            raise InputError(f"{path}: unknown image format; use one of {NAMES}")
        if path.is_file() and not path.stat().st_size:
            raise InputError(f"{path}: the file is empty")
        if kind in _CHOOSERS:
            parts = _CHOOSERS[kind](path.absolute(), labels, image)
        else:
            choose(path, [""], image)
            parts = _READERS[kind](path.absolute(), labels)
    check_count(path, len(parts))
    for part in parts:
        check_sizes(path, part)
        if part.frames > 1 and not movie:
            raise InputError(
                f"{path}: holds several volumes, {part.frames} of {part.depth} planes; "
                "export one of them, or give the movie to track or apply"
            )
        matrix = part.grid.matrix
        usable = np.isfinite(matrix).all() and np.linalg.det(matrix) != 0
        if not usable or min(*part.grid.size, *part.grid.spacing) <= 0:
            raise InputError(f"{path}: its header gives an impossible size, spacing or direction")
    return [_checked(replace(part, format=kind), path) for part in parts]


def open_memory(source: Any) -> Stored:
    """Describe an image or an array without copying it. A last axis of 3 or 4 is colour."""
    return without_alpha(_in_memory(source))


def _in_memory(source: Any) -> Stored:
    alpha: tuple[int, ...] = ()
    names: tuple[str, ...] = ()
    if isinstance(source := as_image(source), sitk.Image):
        grid, pixels = Grid.of(source), sitk.GetArrayViewFromImage(source)
        names = channels_of(source)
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
    return _checked(replace(stored, channels=names), "the image")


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

    levels = tuple(level._replace(read=partial(window, level)) for level in stored.levels)
    return replace(stored, read=read, levels=levels)
