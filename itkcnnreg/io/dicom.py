"""DICOM. pydicom reads the tags that say which files make a volume, and ITK the pixels."""

import math
import warnings
from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ..core.geometry import Grid
from ..errors import InputError
from .itkfiles import ItkFile
from .stored import Stored, check_count, check_plane, check_whole, reading, seconds

_SLACK = 0.1  # of a step or a pixel, since positions are stored rounded
_PLAIN = "1.2.840.10008.1.2", "1.2.840.10008.1.2.1", "1.2.840.10008.1.2.2"  # transfer syntaxes
# By transfer syntax and samples: run-length colour, and big-endian grey.
_MOST_BITS = {("1.2.840.10008.1.2.5", 3): 8, ("1.2.840.10008.1.2.2", 1): 16}


class _Tags(NamedTuple):
    is_image: bool
    series: tuple[str, tuple[float, ...]]  # its UID, and roughly the slice's orientation
    title: str
    instance: int
    shape: tuple[int, ...]  # frames, rows, columns, samples, and bytes a sample
    grid: Grid | None  # of a slice that states its position
    places: list[list[float]]  # of each frame, in an enhanced file
    frame_time: float | None
    fault: str


class Layout(NamedTuple):
    """How slices lie along their normal."""

    planes: list[int]
    thickness: float  # 0 if unknown
    frame: Grid | None
    fault: str  # why they are no volume


def open_dicom(path: Path, labels: bool) -> list[Stored]:
    tags = _tags(path)
    if not tags.is_image:
        raise InputError(f"{path}: is a DICOM file without an image; give the folder of a series")
    frames, rows, columns, samples, _ = tags.shape
    check_count(path, frames)
    check_plane(path, columns, rows, samples)
    check_whole(path, math.prod(tags.shape))
    if tags.fault:
        raise InputError(f"{path}: {tags.fault}")
    stored = ItkFile(path, "GDCMImageIO").stored()
    if tags.places:
        lattice = stored.grid.to_index(tags.places) - np.outer(range(len(tags.places)), (0, 0, 1))
        if np.abs(lattice).max() > _SLACK:
            raise InputError(f"{path}: its frames are not one evenly spaced volume; export one")
    elif frames > 1 and tags.frame_time:
        return [replace(stored, is_time=True, thickness_known=False, time_step=tags.frame_time)]
    elif frames == 1 and tags.grid:
        return [replace(stored, grid=tags.grid, calibrated=True, thickness_known=True)]
    known = stored.calibrated and frames > 1
    return [
        replace(stored, calibrated=stored.calibrated or bool(tags.places), thickness_known=known)
    ]


def holds_image(path: Path) -> bool:
    """Not so a DICOMDIR, a report or a structure set. A damaged file is refused later."""
    try:
        return _tags(path).is_image
    except InputError:
        return True


def in_order(paths: Sequence[Path]) -> list[Path]:
    """The files of one series by their position or, if they share it, by instance number."""
    check_count(paths[0].parent, len(paths))
    tags = {path: _tags(path) for path in paths}
    groups: dict[Any, list[Path]] = {}
    for path, each in tags.items():
        groups.setdefault(each.series, []).append(path)
    if len(groups) > 1:
        parts = [f"{tags[g[0]].title} ({len(g)} files, as {g[0].name})" for g in groups.values()]
        raise InputError(
            f"{paths[0].parent}: holds {len(groups)} DICOM series or orientations: "
            f"{', '.join(parts[:30])}; give one in a folder of its own, or a .txt that lists it"
        )
    grids = [each.grid for each in tags.values() if each.grid]
    heights = [0.0] * len(paths)
    if len(grids) == len(paths):
        heights = [round(float(grids[0].axes[:, 2] @ grid.origin), 4) for grid in grids]
    if 1 < (count := len(set(heights))) < len(paths):
        raise InputError(
            f"{paths[0].parent}: its {len(paths)} DICOM files lie at only {count} positions, as "
            "those of several times or echoes do; convert them to NIfTI, or list one volume's"
        )
    keys = {path: (z, tags[path].instance) for path, z in zip(paths, heights, strict=True)}
    return sorted(paths, key=keys.__getitem__)


def layout_of(grids: Sequence[Grid]) -> Layout:
    first, evenly = grids[0], list(range(len(grids)))
    if any(len(grid.size) < 3 or grid.origin == first.origin for grid in grids[1:]):
        return Layout(evenly, 0, None, "")
    offsets = first.to_index([grid.origin for grid in grids])
    heights = offsets[:, 2] * first.spacing[2]
    rises = np.diff(heights) * np.sign(heights[-1])
    if rises.min() <= 0 or any(not np.allclose(g.axes, first.axes, atol=1e-3) for g in grids):
        return Layout(evenly, 0, None, "are not parallel, or not in the order of their positions")
    usual = np.median(rises[rises < 1.5 * rises.min()])
    planes = np.rint(np.r_[0, rises / usual]).astype(int).cumsum()
    step = float(abs(heights[-1]) / planes[-1])
    if np.abs(abs(heights) / step - planes).max() > _SLACK or planes[-1] > 2 * len(grids):
        apart = f"lie from {rises.min():.3g} to {rises.max():.3g} mm apart"
        return Layout(evenly, float(np.median(rises)), None, apart)
    if absent := planes[-1] + 1 - len(grids):
        return Layout(planes.tolist(), step, None, f"lack {absent} of {planes[-1] + 1} positions")
    if np.abs(offsets[:, :2]).max() > 5 * _SLACK:
        return Layout(evenly, step, None, "are sheared, as by a tilted gantry")
    direction = tuple((first.axes * (1, 1, np.sign(heights[-1]))).ravel().tolist())
    frame = Grid((*first.size[:2], len(grids)), (*first.spacing[:2], step), first.origin, direction)
    return Layout(evenly, step, frame, "")


def _tags(path: Path) -> _Tags:
    with reading(path):
        state = path.stat()
        return _read_tags(path, state.st_size, state.st_mtime_ns)


@lru_cache(8192)
def _read_tags(path: Path, size: int, modified: int) -> _Tags:
    import pydicom

    with path.open("rb") as file, warnings.catch_warnings(action="ignore"):  # of sloppy values
        data = pydicom.dcmread(file, stop_before_pixels=True, force=True)
        uid = data.file_meta.get("MediaStorageSOPClassUID") or data.get("SOPClassUID")
        counts = "NumberOfFrames", "Rows", "Columns", "SamplesPerPixel"
        shape = (*(int(data.get(n) or 1) for n in counts), int(data.get("BitsAllocated") or 8) // 8)
        grid = _grid(data, shape)
        frames = data.get("PerFrameFunctionalGroupsSequence", [])
        placed = [f.PlanePositionSequence[0] for f in frames if "PlanePositionSequence" in f]
        return _Tags(
            is_image="Rows" in data or "Image" in getattr(uid, "name", "Image"),
            series=(data.get("SeriesInstanceUID"), tuple(grid.axes.round(1).flat) if grid else ()),
            title=f"{data.get('SeriesNumber') or 0} {str(data.get('SeriesDescription') or '')!r}",
            instance=int(data.get("InstanceNumber") or 0),
            shape=shape,
            grid=grid,
            places=[[*map(float, each.ImagePositionPatient)] for each in placed],
            frame_time=seconds(data.get("FrameTime") or 0, "ms"),
            fault=_fault(data, size - file.tell() - 8 < math.prod(shape)),
        )


def _grid(data: Any, shape: tuple[int, ...]) -> Grid | None:
    names = "PixelSpacing", "ImagePositionPatient", "ImageOrientationPatient"
    if not all(map(data.get, names)):
        return None
    (dy, dx), origin, cosines = ([*map(float, data.get(name))] for name in names)
    across, down = (axis / np.linalg.norm(axis) for axis in np.reshape(cosines, (2, 3)))
    direction = tuple(np.c_[across, down, np.cross(across, down)].ravel().tolist())
    thickness = abs(float(data.get("SliceThickness") or 0)) or dx
    return Grid((shape[2], shape[1], 1), (dx, dy, thickness), tuple(origin), direction)


def _fault(data: Any, short: bool) -> str:
    """`short` says that the file has fewer bytes left than plain pixels would take."""
    if "MOSAIC" in (data.get("ImageType") or ()):
        return "is a mosaic of slices; convert it to NIfTI"
    if "TotalPixelMatrixColumns" in data:
        return "is a DICOM slide, whose frames are tiles; convert it to OME-TIFF"
    syntax, bits = str(data.file_meta.get("TransferSyntaxUID")), data.get("BitsAllocated") or 0
    if bits > _MOST_BITS.get((syntax, data.get("SamplesPerPixel")), bits):
        return "ITK decodes pixels of this kind wrongly; convert it to NIfTI or TIFF"
    packed = syntax not in _PLAIN or "422" in data.get("PhotometricInterpretation", "")
    return "" if "Rows" in data and (packed or not short) else "the file is truncated or damaged"
