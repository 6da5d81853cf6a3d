"""Write images, a plane at a time, in the format that the file name asks for."""

import os
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import get_args

import numpy as np
import SimpleITK as sitk
from numpy.typing import DTypeLike

from ..core.geometry import Grid
from ..errors import InputError
from ..options import Format
from .metaimage import write_meta
from .nifti import write_nifti
from .nrrd import write_nrrd
from .ometiff import write_tiff
from .paths import is_zarr
from .pictures import write_png
from .staging import staged_file
from .stored import Header, band_height, channels_of, itk_dtype, stated_calibration
from .zarr import write_zarr, zarr_for

FORMATS: dict[str, str] = {name: f".{name}" for name in get_args(Format)}

_WRITERS: dict[str, Callable[[Path, Iterable[np.ndarray], Header], None]] = {
    ".nii.gz": write_nifti,
    ".nii": write_nifti,
    ".mha": write_meta,
    ".nrrd": write_nrrd,
    ".tif": write_tiff,
    ".tiff": write_tiff,
    ".png": write_png,
}


def check_writable(path: str | os.PathLike[str], *, png: bool = False) -> None:
    """Refuse a name that `write_volume` cannot write or, with `png`, that `write_image` cannot."""
    name = Path(path).name.lower()
    if is_zarr(path):
        zarr_for(Path(path))
    elif not name.endswith(tuple(_WRITERS)) or (name.endswith(".png") and not png):
        choices = ", ".join([*FORMATS.values(), *[".png"] * png])
        raise InputError(f"{path}: cannot write this format; end the name with one of {choices}")


def write_volume(
    path: str | os.PathLike[str],
    planes: Iterable[np.ndarray],
    grid: Grid,
    dtype: DTypeLike,
    components: int,
    *,
    calibrated: bool,
    labels: bool = False,
    channels: tuple[str, ...] = (),
    time_step: float | None = None,
) -> None:
    """Write (y, x[, component]) arrays, one at a time: the planes of `grid`, or their bands.

    A `time_step` says that the planes are the frames of a time lapse.
    """
    check_writable(path, png=len(grid.size) == 2)
    header = Header(
        grid, np.dtype(dtype), components, calibrated, None, time_step, labels, channels
    )
    _write(Path(path), planes, header)


def write_movie(
    path: Path,
    frames: Iterable[np.ndarray],
    count: int,
    grid: Grid,
    dtype: np.dtype,
    components: int,
    calibrated: bool,
    time_step: float | None = None,
    channels: tuple[str, ...] = (),
    labels: bool = False,
) -> None:
    """Write ([z,] y, x[, component]) arrays on `grid`, `time_step` seconds apart, one at a time."""
    if not path.name.lower().endswith((".tif", ".tiff", ".nii", ".nii.gz", ".zarr")):
        raise InputError(f"{path}: a movie is written as .nii.gz, .nii, .ome.tif or .ome.zarr")
    planes = (p for frame in frames for p in frame.reshape(-1, *grid.size[1::-1], components))
    header = Header(grid, dtype, components, calibrated, count, time_step, labels, channels)
    _write(path, planes, header)


def write_image(path: str | os.PathLike[str], image: sitk.Image) -> None:
    """Write a 2D or 3D image with its geometry, whole or not at all.

    Args:
        path: The file to write or replace. It ends in .nii.gz, .nii, .mha, .nrrd, .ome.tif or
            .ome.zarr, or in .png for a 2D image whose pixels PNG holds exactly.
        image: Of scalar or vector pixels, with its spacing in mm. The channel names that
            `read_image` gave it are kept in the OME formats.

    Example:
        >>> import tempfile
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     write_image(f"{folder}/a.mha", sitk.Image([4, 3], sitk.sitkUInt8))
        ...     sitk.ReadImage(f"{folder}/a.mha").GetSize()
        (4, 3)
    """
    check_writable(path, png=True)
    grid, components = Grid.of(image), image.GetNumberOfComponentsPerPixel()
    planes = sitk.GetArrayViewFromImage(image).reshape(-1, *grid.size[1::-1], components)
    header = Header(grid, planes.dtype, components, stated_calibration(grid)[0])
    with staged_file(path, overwrite=True, inputs=[]) as staged:
        _write(staged, planes, header._replace(channels=channels_of(image)))


def _write(path: Path, parts: Iterable[np.ndarray], header: Header) -> None:
    header = header._replace(dtype=itk_dtype(header.dtype, path).newbyteorder("<"))
    writers = (w for suffix, w in _WRITERS.items() if path.name.lower().endswith(suffix))
    next(writers, write_zarr)(path, _bands(parts, header), header)


def _bands(parts: Iterable[np.ndarray], header: Header) -> Iterator[np.ndarray]:
    """Exactly the rows that the header promises, as bands (y, x, component) of the usual height."""
    grid, dtype, components = header[:3]
    (width, height, depth), rows, written = (*grid.size, 1)[:3], band_height(grid), 0
    for part in map(np.atleast_3d, parts):
        heights = height, min(rows, height - written % height)
        if part.shape[1:] != (width, components) or len(part) not in heights:
            raise ValueError(f"a plane of shape {part.shape} does not fit a grid of {grid.size}")
        for top in range(0, len(part), rows):
            yield part[top : top + rows].astype(dtype, casting="safe", copy=False)
        written += len(part)
    if written != height * depth * (header.frames or 1):
        raise ValueError(f"{written} rows do not fill a grid of {grid.size}")
