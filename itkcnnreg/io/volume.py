"""Write images, a plane at a time, in the format that the file name asks for."""

import os
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import get_args

import numpy as np
import SimpleITK as sitk
from numpy.typing import DTypeLike

from ..core.geometry import Grid
from ..errors import InputError
from ..options import Format
from .nifti import write_nifti
from .paths import is_zarr
from .pictures import write_png
from .staging import staged_file
from .stored import band_height, itk_dtype, stated_calibration
from .textheader import write_meta, write_nrrd
from .tiffwriter import write_tiff
from .zarr import libraries, write_zarr

FORMATS: dict[str, str] = {name: f".{name}" for name in get_args(Format)}

_WRITERS: dict[str, Callable[..., None]] = {
    ".nii.gz": write_nifti,
    ".nii": write_nifti,
    ".mha": write_meta,
    ".nrrd": write_nrrd,
    ".tif": write_tiff,
    ".tiff": write_tiff,
}


def check_writable(path: str | os.PathLike[str], *, png: bool = False) -> None:
    """Refuse a name that `write_volume` cannot write or, with `png`, that `write_image` cannot."""
    extra = [".png"] if png else []
    if is_zarr(path):
        libraries(Path(path))
    elif not Path(path).name.lower().endswith((*_WRITERS, *extra)):
        choices = ", ".join([*FORMATS.values(), *extra])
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
) -> None:
    """Write (y, x[, component]) arrays, one at a time: the planes of `grid`, or their bands."""
    check_writable(path)
    path = Path(path)
    pixel = itk_dtype(np.dtype(dtype), path).newbyteorder("<")
    writers = (w for suffix, w in _WRITERS.items() if path.name.lower().endswith(suffix))
    writer = next(writers, partial(write_zarr, labels=labels))
    writer(path, _bands(planes, grid, pixel, components), grid, pixel, components, calibrated)


def write_movie(
    path: Path,
    frames: Iterable[np.ndarray],
    count: int,
    grid: Grid,
    dtype: np.dtype,
    components: int,
    calibrated: bool,
    time_step: float | None = None,
) -> None:
    """Write ([z,] y, x[, component]) arrays on `grid`, `time_step` seconds apart, one at a time."""
    writer = write_tiff if path.name.lower().endswith((".tif", ".tiff")) else write_nifti
    if writer is write_nifti and not path.name.lower().endswith((".nii", ".nii.gz")):
        raise InputError(f"{path}: a movie is written as .nii.gz, .nii or .ome.tif")
    pixel, shape = dtype.newbyteorder("<"), (-1, grid.size[1], grid.size[0], components)
    planes = (b for f in frames for b in _bands(f.reshape(shape), grid, pixel, components))
    writer(path, planes, grid, pixel, components, calibrated, count, time_step)


def write_image(path: str | os.PathLike[str], image: sitk.Image) -> None:
    """Write a 2D or 3D image. PNG is for 2D images whose pixels it holds exactly."""
    check_writable(path, png=True)
    with staged_file(path, overwrite=True, inputs=[]) as staged:
        if staged.suffix.lower() == ".png":
            write_png(staged, image)
            return
        grid, components = Grid.of(image), image.GetNumberOfComponentsPerPixel()
        planes = sitk.GetArrayViewFromImage(image).reshape(-1, *grid.size[1::-1], components)
        calibrated, _ = stated_calibration(grid)
        write_volume(staged, planes, grid, planes.dtype, components, calibrated=calibrated)


def _bands(
    parts: Iterable[np.ndarray], grid: Grid, dtype: np.dtype, components: int
) -> Iterator[np.ndarray]:
    """Exactly the rows that the header promises, as bands (y, x, component) of the usual height."""
    (width, height, depth), rows, written = (*grid.size, 1)[:3], band_height(grid), 0
    for part in map(np.atleast_3d, parts):
        heights = height, min(rows, height - written % height)
        if part.shape[1:] != (width, components) or len(part) not in heights:
            raise ValueError(f"a plane of shape {part.shape} does not fit a grid of {grid.size}")
        for top in range(0, len(part), rows):
            yield part[top : top + rows].astype(dtype, casting="safe", copy=False)
        written += len(part)
    if written != height * depth:
        raise ValueError(f"{written} rows do not fill a grid of {grid.size}")
