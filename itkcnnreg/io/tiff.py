"""Reading the pixels of a TIFF: plain, tiled, ImageJ, OME or a slide scanner's."""

import logging
import math
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import replace
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
import tifffile
from tifffile import COMPRESSION, EXTRASAMPLE, PHOTOMETRIC

from ..errors import InputError
from .formats import head_of
from .hyperstack import Choice, Metadata, choose, hyperstack
from .raw import RawPlanes
from .stored import Box, Level, Stored, check_count, check_plane, itk_dtype, paste, upright
from .tiffmeta import metadata, scans


def open_tiff(path: Path, labels: bool, image: Choice) -> list[Stored]:
    """One image, or one a page where the pages differ in size or were appended one by one."""
    # tifffile goes by the suffix to tell whether offsets are Hamamatsu's, of eight bytes.
    wide = int.from_bytes(head_of(path)[4:12], "little") < path.stat().st_size
    flags: dict[str, Any] = {} if wide else {"is_ndpi": False}
    with _strict(path), tifffile.TiffFile(path, _multifile=False, **flags) as tiff:
        found = scans(path, tiff)
        if len(found) < 2 or any(s.kind in ("ome", "scn") or "C" in s.axes for s in found):
            found = [found[choose(path, [series.name for series in found], image)]]
        if found[0].kind == "generic" and (tiff.is_ome or tiff.is_imagej) and len(tiff.pages) > 1:
            raise InputError(f"{path}: the file is truncated, or is one part of a set of files")
        if len(found) > 1:
            pages = [page.aspage() for page in tiff.pages]
            found = [tifffile.TiffPageSeries([page]) for page in pages if not page.is_reduced]
            found = found if image is None else [found[choose(path, [""] * len(found), image)]]
        parts = []
        for series in found:
            describe = partial(_describe, path, tiff, metadata(tiff, series), labels)
            stored, *smaller = map(describe, series.levels)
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


def _describe(
    path: Path, tiff: tifffile.TiffFile, notes: Metadata, labels: bool, series: Any
) -> Stored:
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

    along = "T" if "T" in axes and len(stacked) == 1 else "TZ"[2 - len(stacked) :]
    sizes = {"X": sides["X"], "Y": sides["Y"], "C": components} | dict(
        zip(along, counts, strict=True)
    )
    if 5 <= orientation <= 8:
        sizes |= {"X": sides["Y"], "Y": sides["X"]}
        notes = notes._replace(spacing=[notes.spacing[k] for k in (1, 0, 2)])
    tiled = first.is_tiled and first.imagedepth == 1 and orientation == 1
    tile = first.tilewidth, first.tilelength
    levels = (Level((sides["X"], sides["Y"]), read, tile),) if tiled else ()
    return replace(hyperstack(path, sizes, dtype, read, notes), levels=levels, alpha=alpha)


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
                paste(pixels[plane], tile, column * across - left, row * down - top)
    return pixels


def _palette(page: Any) -> np.ndarray | None:
    """8-bit colours by index, in one column if all are grey."""
    if page.photometric != PHOTOMETRIC.PALETTE:
        return None
    colours = page.colormap.T
    colours = (colours >> 8 if colours.max() > 255 else colours).astype(np.uint8)
    return colours if np.ptp(colours, axis=1).any() else colours[:, :1]
