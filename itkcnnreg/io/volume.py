"""Write images, a plane at a time, in the format that the file name asks for."""

import os
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

import numpy as np
import SimpleITK as sitk
from numpy.typing import DTypeLike

from ..errors import InputError
from ..geometry import Grid
from .nifti import write_nifti
from .pictures import write_png
from .stored import itk_dtype, stated_calibration
from .textheader import write_meta, write_nrrd
from .tiff import write_tiff

FORMATS: dict[str, str] = {name: f".{name}" for name in ("nii.gz", "nii", "mha", "nrrd", "ome.tif")}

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
    if not Path(path).name.lower().endswith((*_WRITERS, *extra)):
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
) -> None:
    """Write (y, x[, component]) arrays as the planes of `grid`, holding one at a time."""
    check_writable(path)
    path = Path(path)
    pixel = itk_dtype(np.dtype(dtype), path).newbyteorder("<")
    writer = next(w for suffix, w in _WRITERS.items() if path.name.lower().endswith(suffix))
    writer(path, _checked(planes, grid, pixel, components), grid, pixel, components, calibrated)


def write_movie(
    path: Path,
    frames: Iterable[np.ndarray],
    count: int,
    grid: Grid,
    dtype: np.dtype,
    components: int,
    calibrated: bool,
) -> None:
    """Write ([z,] y, x[, component]) arrays on `grid`, holding one at a time."""
    writer = write_tiff if path.name.lower().endswith((".tif", ".tiff")) else write_nifti
    if writer is write_nifti and not path.name.lower().endswith((".nii", ".nii.gz")):
        raise InputError(f"{path}: a movie is written as .nii.gz, .nii or .ome.tif")
    pixel, shape = dtype.newbyteorder("<"), (-1, grid.size[1], grid.size[0], components)
    planes = (p for frame in frames for p in frame.astype(pixel, copy=False).reshape(shape))
    writer(path, planes, grid, pixel, components, calibrated, count)


def write_image(path: str | os.PathLike[str], image: sitk.Image) -> None:
    """Write a 2D or 3D image. PNG is for 2D images whose pixels it holds exactly."""
    check_writable(path, png=True)
    if Path(path).suffix.lower() == ".png":
        write_png(Path(path), image)
        return
    grid, components = Grid.of(image), image.GetNumberOfComponentsPerPixel()
    planes = sitk.GetArrayViewFromImage(image).reshape(-1, grid.size[1], grid.size[0], components)
    calibrated, _ = stated_calibration(grid)
    write_volume(path, planes, grid, planes.dtype, components, calibrated=calibrated)


def _checked(
    planes: Iterable[np.ndarray], grid: Grid, dtype: np.dtype, components: int
) -> Iterator[np.ndarray]:
    """Exactly the planes that the header promises, each (y, x, component)."""
    width, height, depth = (*grid.size, 1)[:3]
    for _, plane in zip(range(depth), planes, strict=True):
        if np.atleast_3d(plane).shape != (height, width, components):
            raise ValueError(f"a plane of shape {plane.shape} does not fit a grid of {grid.size}")
        yield np.atleast_3d(plane).astype(dtype, casting="safe", copy=False)
