"""TIFF: plain, tiled, ImageJ and OME ones are read, and OME ones written."""

import json
import logging
import math
import uuid
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, contextmanager
from dataclasses import replace
from itertools import chain, product
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import numpy as np
import tifffile
from tifffile import COMPRESSION, EXTRASAMPLE, PHOTOMETRIC

from ..core.geometry import Grid
from ..errors import InputError
from .raw import RawPlanes
from .stored import (
    MILLIMETRES,
    Box,
    Header,
    Level,
    Stored,
    band_height,
    check_count,
    check_plane,
    itk_dtype,
    seconds,
    upright,
)

# OME has no field for a direction, so geometry travels in the image's description after this mark.
_MARK = "ITK geometry: "
_SLIDE_EXTRAS = ("label", "macro", "overview", "thumbnail")
_TILE = 512  # pixels a side, as slide viewers expect


def open_tiff(path: Path, labels: bool) -> list[Stored]:
    """One image, or one a page where the pages differ in size or were appended one by one."""
    with _strict(path), tifffile.TiffFile(path, _multifile=False) as tiff:
        found: list[Any] = tiff.series[:1]
        found += [s for s in tiff.series[1:] if not s.name.lower().startswith(_SLIDE_EXTRAS)]
        if not found:
            raise InputError(f"{path}: the file is truncated or holds no image")
        if found[0].kind == "generic" and (tiff.is_ome or tiff.is_imagej) and len(tiff.pages) > 1:
            raise InputError(f"{path}: the file is truncated, or is one part of a set of files")
        if len(found) > 1:
            if any(s.kind == "ome" or "C" in s.axes for s in found):
                raise InputError(f"{path}: holds {len(found)} separate images; export one of them")
            pages = [page.aspage() for page in tiff.pages]
            found = [tifffile.TiffPageSeries([page]) for page in pages if not page.is_reduced]
        parts = []
        for series in found:
            stored, *smaller = (_describe(path, tiff, level, labels) for level in series.levels)
            alike = [each for each in smaller if each.depth == stored.depth and stored.levels]
            levels = sum((each.levels for each in alike), stored.levels)
            parts.append(replace(stored, levels=levels))
        return parts


@contextmanager
def _strict(path: Path) -> Iterator[None]:
    """Refuse a broken chain of pages, which tifffile only logs, and keep its log quiet."""
    errors = []

    def note(record: logging.LogRecord) -> bool:
        if record.levelno >= logging.ERROR and "TiffTag" not in record.getMessage():
            errors.append(record)
        return False

    tifffile.logger().addFilter(note)
    try:
        yield
    finally:
        tifffile.logger().removeFilter(note)
    if errors:
        raise InputError(f"{path}: the file is truncated or damaged; some pages are missing")


def _describe(path: Path, tiff: tifffile.TiffFile, series: Any, labels: bool) -> Stored:
    first = series.keyframe
    kept = [(a, n) for a, n in zip(series.axes, series.shape, strict=True) if n > 1 or a in "YX"]
    axes, shape = "".join(a for a, _ in kept), tuple(n for _, n in kept)
    stacked = [i for i, axis in enumerate(axes) if axis not in "YXCS"]
    if len(stacked) == 2 and (axes[stacked[1]] == "T" or axes[stacked[0]] == "Z"):
        stacked.reverse()  # time, and then depth
    if len(stacked) > 2 or not {"X", "Y"} <= set(axes):
        raise InputError(
            f"{path}: has axes {axes} of sizes {shape}; save it as a hyperstack, which says what "
            "each axis is"
        )
    jpeg = first.compression in (COMPRESSION.JPEG, COMPRESSION.OJPEG)
    decodes_to_rgb = jpeg and first.photometric == PHOTOMETRIC.YCBCR
    if first.photometric > PHOTOMETRIC.MASK and not decodes_to_rgb:
        raise InputError(f"{path}: its colours are neither grey nor RGB; convert it to RGB")

    sides = dict(kept)
    check_plane(path, sides["X"], sides["Y"], sides.get("C", 1) * sides.get("S", 1))
    for axis in stacked:
        check_count(path, shape[axis])
    # In ImageJ and OME files a palette is only how intensities are displayed.
    palette = None if labels or tiff.is_imagej or tiff.is_ome else _palette(first)
    dtype = itk_dtype(series.dtype, path) if palette is None else palette.dtype
    samples = sides.get("S", 1) if palette is None else palette.shape[1]
    components = sides.get("C", 1) * samples
    # Deep samples of a microscope's file, and the planes of a saved array, are never a mask.
    is_data = (tiff.is_imagej or tiff.is_ome) and series.dtype != np.uint8
    is_data |= (tiff.is_shaped and axes.endswith("SYX")) or palette is not None
    alpha = tuple(
        component
        for sample, kind in enumerate(first.extrasamples, samples - len(first.extrasamples))
        if kind in (EXTRASAMPLE.ASSOCALPHA, EXTRASAMPLE.UNASSALPHA) and sample > 0 and not is_data
        for component in range(sample, components, samples)
    )
    orientation = int(first.tags.valueof("Orientation", 1))

    # The leading axes count pages; the rest lie within a page.
    split = next(i for i in range(len(shape) + 1) if math.prod(shape[i:]) == first.size)
    numbers = np.arange(math.prod(shape[:split])).reshape(shape[:split])
    read_page = _page_reader(path, tiff, series, numbers.size)
    plane_axes, counts = [axis for axis in axes if axis in "YXCS"], [shape[i] for i in stacked]

    def read(index: int, box: Box | None = None) -> np.ndarray:
        at = dict(zip(stacked, np.unravel_index(index, counts or (1,)), strict=False))
        place = [at.get(axis, slice(None)) for axis in range(len(shape))]
        wanted = np.asarray(numbers[tuple(place[:split])])
        part = {"X": box[2] - box[0], "Y": box[3] - box[1]} if box else {}
        within = [part.get(axis, side) for axis, side in kept[split:]]
        pages = [
            _read_tiles(series[int(n)], box) if box else read_page(int(n)) for n in wanted.flat
        ]
        pixels = pages[0] if len(pages) == 1 else np.stack(pages)
        pixels = pixels.reshape(*wanted.shape, *within)[(..., *place[split:])]
        pixels = pixels.transpose([plane_axes.index(a) for a in "YXCS" if a in plane_axes])
        if palette is not None:
            pixels = palette.take(pixels[..., 0] if "S" in axes else pixels, axis=0)
        return upright(pixels.reshape(*pixels.shape[:2], -1), orientation)

    (dx, dy, dz), step, geometry = _calibration(tiff, first)
    is_time = "T" in axes and len(stacked) == 1
    calibrated, thickness_known = bool(dx and dy), bool(dx and dy and dz and not is_time)
    size, spacing = (sides["X"], sides["Y"]), (dx, dy) if calibrated else (1.0, 1.0)
    if 5 <= orientation <= 8:
        size, spacing = size[::-1], spacing[::-1]
    grid = Grid.plain(size, spacing)
    if stacked or len(geometry.get("origin", ())) == 3:
        depth = counts[-1] if stacked else 1
        grid = Grid.plain((*size, depth), (*spacing, dz if thickness_known else spacing[0]))
    if len(geometry.get("origin", ())) == len(grid.size):
        # Another program may have changed the pixel size since.
        stated = not calibrated or np.allclose(geometry["spacing"], grid.spacing, 1e-9, 0)
        fields = ("origin", "direction", "spacing")[: 3 if stated else 2]
        grid = replace(grid, **{field: tuple(geometry[field]) for field in fields})
    frames, thickness_known = math.prod(counts[:-1]), thickness_known and len(grid.size) == 3
    tiled = first.is_tiled and first.imagedepth == 1 and orientation == 1
    levels = (Level((sides["X"], sides["Y"]), read),) if tiled else ()
    known = calibrated, thickness_known, is_time, frames
    return Stored(grid, dtype, components, read, *known, levels, step, alpha)


def _page_reader(
    path: Path, tiff: tifffile.TiffFile, series: Any, count: int
) -> Callable[[int], np.ndarray]:
    if series.dataoffset is not None:  # also ImageJ's large stacks, which list only one page
        dtype, shape = series.dtype.newbyteorder(tiff.byteorder), series.keyframe.shape
        return RawPlanes(path, dtype, shape, count, compressed=False, start=series.dataoffset)
    pages = list(series)
    if len(pages) < count or any(
        page is None or np.add(page.dataoffsets, page.databytecounts).max() > tiff.filehandle.size
        for page in pages
    ):
        raise InputError(f"{path}: the file is truncated; it ends before its last pixel")

    def read(number: int) -> np.ndarray:
        tiff.filehandle.open()
        with _strict(path), closing(tiff.filehandle):
            return pages[number].asarray()

    return read


def _read_tiles(page: Any, box: Box) -> np.ndarray:
    """(separate samples, y, x, interleaved samples). A tile that the file leaves out is zero."""
    first, (left, top, right, bottom) = page.keyframe, box
    planes, _, height, width, samples = first.shaped
    down, across = first.tilelength, first.tilewidth
    counts = planes, -(-height // down), -(-width // across)
    pixels = np.zeros((planes, bottom - top, right - left, samples), first.dtype)
    rows = range(top // down, -(-bottom // down))
    columns = range(left // across, -(-right // across))
    page.parent.filehandle.open()
    with closing(page.parent.filehandle) as file:
        tables = {"jpegtables": page.jpegtables, "jpegheader": first.jpegheader}
        # Looking these up may seek in the file.
        decode, lengths, offsets = first.decode, page.databytecounts, page.dataoffsets
        for plane, row, column in product(range(planes), rows, columns):
            number = int(np.ravel_multi_index((plane, row, column), counts))
            if length := lengths[number]:
                file.seek(offsets[number])
                tile = decode(file.read(length), number, **tables)[0][0]
                y, x = row * down - top, column * across - left
                tile = tile[max(-y, 0) : bottom - top - y, max(-x, 0) : right - left - x]
                pixels[plane, max(y, 0) :, max(x, 0) :][: len(tile), : tile.shape[1]] = tile
    return pixels


def _palette(page: Any) -> np.ndarray | None:
    """8-bit colours by index, in one column if all are grey."""
    if page.photometric != PHOTOMETRIC.PALETTE:
        return None
    colours = page.colormap.T
    colours = (colours >> 8 if colours.max() > 255 else colours).astype(np.uint8)
    return colours if np.ptp(colours, axis=1).any() else colours[:, :1]


def _calibration(
    tiff: tifffile.TiffFile, page: Any
) -> tuple[list[float], float | None, dict[str, Any]]:
    """The x, y and z spacing in mm (0 where unknown), the time step, and any ITK geometry."""
    sizes, units, step, geometry = [0.0] * 3, [""] * 3, None, {}
    if tiff.is_ome:
        root = ElementTree.fromstring(tiff.ome_metadata or "")
        pixels = next(root.iterfind("{*}Image/{*}Pixels"), root)
        sizes = [float(pixels.get(f"PhysicalSize{axis}", 0)) for axis in "XYZ"]
        units = [pixels.get(f"PhysicalSize{axis}Unit", "µm") for axis in "XYZ"]
        step = _ome_time_step(pixels)
        description = root.findtext("{*}Image/{*}Description", "")
        if description.startswith(_MARK):
            geometry = json.loads(description.removeprefix(_MARK))
    elif imagej := tiff.imagej_metadata:
        ratios = [page.tags.valueof(f"{axis}Resolution", (0, 0)) for axis in "XY"]
        sizes = [length / dots if dots else 0 for dots, length in ratios]
        sizes.append(abs(float(imagej.get("spacing", 1))))  # ImageJ leaves out a step of 1
        units = [str(imagej.get(f"{axis}unit", imagej.get("unit"))) for axis in "xyz"]
        step = seconds(imagej.get("finterval", 0), str(imagej.get("tunit", "s")))
        step = step or seconds(1 / (imagej.get("fps") or math.inf), "s")
    sizes = [s * MILLIMETRES.get(u.lower(), 0) for s, u in zip(sizes, units, strict=True)]
    return sizes, step, geometry


def _ome_time_step(pixels: Any) -> float | None:
    """As stated, or else the usual time between the first planes of successive frames."""
    if stated := seconds(pixels.get("TimeIncrement", 0), pixels.get("TimeIncrementUnit", "s")):
        return stated
    firsts = pixels.findall("{*}Plane[@TheZ='0'][@TheC='0'][@DeltaT]")
    steps = np.diff(sorted(float(plane.get("DeltaT")) for plane in firsts))
    return seconds(np.median(steps), firsts[0].get("DeltaTUnit", "s")) if len(steps) else None


def write_tiff(path: Path, bands: Iterable[np.ndarray], header: Header) -> None:
    """Planes that come in several bands are written in tiles, with their channels interleaved."""
    grid, dtype, components, frames = *header[:3], header.frames or 1
    if dtype.kind != "f" and dtype.itemsize == 8:
        raise InputError(f"{path}: OME-TIFF cannot hold 64-bit integers; use .nii.gz or .mha")
    width, height, depth = (*grid.size, 1)[:3]
    geometry = json.dumps({k: getattr(grid, k) for k in ("spacing", "origin", "direction")})
    tiled = band_height(grid) < height
    together = header.is_rgb or (tiled and components > 1)
    metadata: dict[str, Any] = {
        "axes": "TZYXS" if together else "TZCYX",
        "Description": _MARK + geometry,
        "UUID": str(uuid.uuid5(uuid.NAMESPACE_OID, f"{grid}{dtype}{components}")),
    }
    if header.calibrated:
        sizes = zip("XYZ", grid.spacing, strict=False)
        metadata |= {f"PhysicalSize{axis}": size * 1000 for axis, size in sizes}
    if header.time_step:
        metadata |= {"TimeIncrement": header.time_step, "TimeIncrementUnit": "s"}
    parts = iter(bands) if together else (b[..., c] for b in bands for c in range(components))
    plane = (height, width, components) if together else (components, height, width)
    tifffile.imwrite(
        path,
        _tiles(parts) if tiled else chain(parts),  # which tifffile cannot close
        shape=(frames, depth, *plane),
        dtype=dtype,
        photometric="rgb" if header.is_rgb else "minisblack",
        planarconfig="contig" if together else None,
        tile=(_TILE, _TILE) if tiled else None,
        ome=True,
        metadata=metadata,
        bigtiff=frames * math.prod(grid.size) * components * dtype.itemsize > 3.5e9,
        compression="zlib",
        compressionargs={"level": 1},
    )
    deque(parts, 0)  # tifffile stops at the last tile, but their maker may have more to do


def _tiles(bands: Iterable[np.ndarray]) -> Iterator[np.ndarray]:
    for band in bands:
        for top in range(0, len(band), _TILE):
            for left in range(0, band.shape[1], _TILE):
                yield band[top : top + _TILE, left : left + _TILE].copy()
