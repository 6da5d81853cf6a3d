"""NIfTI-1. Geometry is read as ITK reads it; pixels are not, since ITK accepts truncated files."""

import math
from collections.abc import Iterable
from itertools import chain
from pathlib import Path
from typing import Any

import nibabel
import numpy as np

from ..core.geometry import Grid
from ..errors import InputError
from .formats import head_of, is_gzip
from .itkfiles import ItkFile
from .raw import GZIP, RawPlanes, by_channel, write_compressed
from .stored import Header, Stored, check_plane, itk_dtype, seconds, stated_calibration

_RGB24 = np.dtype([(colour, "u1") for colour in "RGB"])
_LONGEST_SIDE = 32767


def open_nifti(path: Path, labels: bool) -> list[Stored]:
    block = head_of(path)[:348]
    if block[4:7] == b"n+2":
        raise InputError(f"{path}: NIfTI-2 is not supported; save it as NIfTI-1, MHA or NRRD")
    if block[344:347] != b"n+1":
        raise InputError(f"{path}: not a NIfTI file, or its header is truncated")
    header: Any = nibabel.Nifti1Header(block, check=False)
    shape: list[int] = list(header.get_data_shape())
    width, height, slices, frames, channels, *rest = [*shape, 1, 1, 1, 1]
    if max(rest, default=1) > 1:
        raise InputError(f"{path}: has more than five axes, of sizes {shape}; export one image")
    is_time = frames > 1 and slices == 1
    depth, frames = (frames, 1) if is_time else (slices, frames)

    check_plane(path, width, height, channels)
    whole = _grid(path, header)
    n = 3 if depth > 1 else min(len(whole.size), 3)
    direction = whole.axes[:n, :n].ravel().tolist()
    spacing = (*whole.spacing[:2], whole.spacing[0]) if is_time else whole.spacing[:n]
    grid = Grid((width, height, depth)[:n], spacing, whole.origin[:n], tuple(direction))

    stored = header.get_data_dtype()
    is_colour = stored.names is not None  # RGB24 or RGBA32
    slope, intercept = (None, None) if is_colour else header.get_slope_inter()
    scaled = slope is not None and (slope, intercept) != (1, 0)
    dtype = np.dtype(np.uint8) if is_colour else itk_dtype(stored, path)
    if scaled:
        dtype = np.promote_types(dtype, np.float32)
    # Each channel is a whole volume, so each gets its own place in the stream.
    count, skip = frames * depth * channels, max(header.get_data_offset(), 352)
    layout = path, stored, (height, width), count
    streams = [RawPlanes(*layout, compressed=is_gzip(path), skip=skip) for _ in range(channels)]

    def read(index: int) -> np.ndarray:
        planes = [stream(c * frames * depth + index) for c, stream in enumerate(streams)]
        if is_colour:
            planes = [plane[colour] for plane in planes for colour in stored.names]
        pixels = np.stack(planes, axis=-1)
        return pixels * np.float64(slope) + intercept if scaled else pixels

    calibrated, thickness_known = stated_calibration(grid)
    if header["xyzt_units"] & 7 and any(grid.origin):  # a scan that really has 1 mm voxels
        calibrated, thickness_known = True, n == 3
    components = channels * (len(stored.names) if is_colour else 1)
    alpha = tuple(range(3, components, 4)) if is_colour and len(stored.names) == 4 else ()
    thickness_known &= not is_time
    step = _time_step(header) if is_time or frames > 1 else None
    known = calibrated, thickness_known, is_time, frames
    as_slice = _as_slice(path, header) if n == 2 and header["pixdim"][3] not in (0, 1) else None
    return [Stored(grid, dtype, components, read, *known, (), step, alpha, as_slice)]


def holds_ras_vectors(path: Path) -> bool:
    """As one whose intent is displacement does. ITK and ANTs write plain vectors, in LPS."""
    header: Any = nibabel.Nifti1Header(head_of(path)[:348], check=False)
    return header.get_intent()[0] == "displacement vector"


def _as_slice(path: Path, header: Any) -> Grid:
    """ITK leaves out the z of a 2D header, or of one slice with channels."""
    header = header.copy()
    header["dim"][0], header["dim"][3:], header["intent_code"] = 3, 1, 0
    return _grid(path, header)


def _grid(path: Path, header: Any) -> Grid:
    """ITK sees the header alone, since it would choose among files of like names for itself."""
    return ItkFile(path, "NiftiImageIO", header.binaryblock + bytes(4)).grid


def _time_step(header: Any) -> float | None:
    """Without a unit it is in seconds, unless it is the 1 that stands for none."""
    step, code = float(str(header["pixdim"][4])), header["xyzt_units"] & 56
    return seconds(step, {0: "" if step == 1 else "s", 8: "s", 16: "ms", 24: "us"}.get(code, ""))


def write_nifti(path: Path, bands: Iterable[np.ndarray], header: Header) -> None:
    grid, frames, step = header.grid, header.frames, header.time_step
    shape = (*(*grid.size, 1)[:3], frames or 1)
    if max(shape) > _LONGEST_SIDE:
        raise InputError(
            f"{path}: NIfTI holds {_LONGEST_SIDE} pixels a side; use .ome.tif or .ome.zarr"
        )
    is_vector, n = header.components > 1 and not header.is_rgb, len(grid.size)
    affine = np.eye(4)
    affine[:n, :n], affine[:n, 3] = grid.matrix[:n, :n], grid.origin
    affine[:2] *= -1  # ITK's LPS to NIfTI's RAS

    nifti: Any = nibabel.Nifti1Header(endianness="<")
    nifti.set_data_dtype(_RGB24 if header.is_rgb else header.dtype)
    sides = (*shape, header.components) if is_vector else shape if frames else grid.size
    nifti.set_data_shape(sides)
    nifti.set_intent("vector" if is_vector else "none")
    nifti.set_qform(affine, "scanner")
    nifti.set_sform(affine, "scanner")
    nifti.set_xyzt_units("mm" if header.calibrated else "unknown", "sec" if step else "unknown")
    nifti["pixdim"][4] = step or 1
    nifti.set_data_offset(352)
    bands = by_channel(bands, math.prod(shape[1:]), path.parent) if is_vector else bands
    chunks = chain([nifti.binaryblock + bytes(4)], (np.ascontiguousarray(b).data for b in bands))
    with path.open("wb") as file:
        if path.suffix.lower() == ".gz":
            write_compressed(file, chunks, GZIP)
        else:
            file.writelines(chunks)
