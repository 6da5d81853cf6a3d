"""What readers and writers share: an image's description, its units and the limits on its size."""

import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, SupportsFloat, TypeAlias

import numpy as np
import SimpleITK as sitk

from ..core.geometry import Grid
from ..errors import InputError

_PREFIXES = {
    **{"": 1.0, "c": 1e-2, "m": 1e-3, "n": 1e-9, "p": 1e-12},
    **dict.fromkeys(["µ", "μ", "\\u00b5", "u"], 1e-6),
}
_LONG_PREFIXES = {"": 1.0, "centi": 1e-2, "milli": 1e-3, "micro": 1e-6, "nano": 1e-9, "pico": 1e-12}


def _units(size: float, symbols: list[str], names: list[str], **others: float) -> dict[str, float]:
    """Each metric multiple of a unit, by its symbols and names in lower case, and the plurals."""
    units = {
        prefix + word: float(f"{size * factor:g}")
        for prefixes, words in ((_PREFIXES, symbols), (_LONG_PREFIXES, names))
        for prefix, factor in prefixes.items()
        for word in words
    } | others
    return units | {f"{word}s": value for word, value in units.items() if len(word) > 2}


# Inches are left out: they describe printing, not the specimen.
MILLIMETRES = _units(1e3, ["m"], ["meter", "metre"], micron=1e-3, angstrom=1e-7, ångström=1e-7)
MILLIMETRES |= dict.fromkeys(["å", "\\u00c5"], 1e-7)
SECONDS = _units(1, ["s", "sec"], ["second"], min=60, minute=60, h=3600, hr=3600, hour=3600)
SECONDS |= dict.fromkeys(["d", "day", "days"], 86400)

# The largest input that is taken. Headers are held against it before any pixel is read.
MOST_SECTIONS = 100_000  # or frames
MOST_CHANNELS = 1024
MOST_PIXELS = 2**36  # of a plane that is stored in tiles: 262,144 a side
MOST_WHOLE = 2**33  # bytes of what must be read at once: any other plane, or a volume

CHANNELS = "channel_names"  # the key of an image's metadata that lists them, in JSON
WHOLE_PLANE, BAND = 2**24, 1024  # pixels, and rows

Box: TypeAlias = tuple[int, int, int, int]  # left, top, right and bottom, in pixels


class Level(NamedTuple):
    """One resolution of an image whose planes can be read in part."""

    size: tuple[int, int]
    read: Callable[[int, Box], np.ndarray]
    tile: tuple[int, int] | None = None  # the size of what is decoded at a time, if known


@dataclass(frozen=True)
class Stored:
    """A 2D or 3D image whose pixels have not been read."""

    grid: Grid
    dtype: np.dtype
    components: int
    read: Callable[[int], np.ndarray]  # the (y, x[, component]) array of a plane
    calibrated: bool = False
    thickness_known: bool = False
    is_time: bool = False
    frames: int = 1  # above 1 in a movie of volumes, whose planes count on from frame to frame
    levels: tuple[Level, ...] = ()  # the largest first; none unless it is stored in tiles
    time_step: float | None = None  # seconds from frame to frame
    alpha: tuple[int, ...] = ()  # the components that the file calls transparency
    as_slice: Grid | None = None  # the 3D grid of a 2D image whose file gives it a thickness
    channels: tuple[str, ...] = ()  # a name for each component, which may be empty; or none
    format: str = ""  # of its file

    @property
    def depth(self) -> int:
        return self.grid.size[2] if len(self.grid.size) == 3 else 1

    @property
    def plane_bytes(self) -> int:
        return self.grid.size[0] * self.grid.size[1] * self.components * self.dtype.itemsize


class Header(NamedTuple):
    """What a writer is told of the bands of rows, (y, x, component), that it is given."""

    grid: Grid
    dtype: np.dtype
    components: int
    calibrated: bool
    frames: int | None = None  # of a movie
    time_step: float | None = None
    labels: bool = False  # which are not averaged in a pyramid
    channels: tuple[str, ...] = ()

    @property
    def is_rgb(self) -> bool:
        return self.components == 3 and self.dtype == np.uint8


def band_height(grid: Grid) -> int:
    """The rows of a plane that are made and written at a time: all, unless it is large."""
    return grid.size[1] if grid.size[0] * grid.size[1] <= WHOLE_PLANE else BAND


def stated_calibration(grid: Grid) -> tuple[bool, bool]:
    """Whether the pixel size and the thickness are known, where 1 is what ITK gives if not."""
    calibrated = grid.spacing[:2] != (1, 1)
    return calibrated, len(grid.size) == 3 and (calibrated or grid.spacing[2] != 1)


def channels_of(image: sitk.Image) -> tuple[str, ...]:
    """The names in an image's metadata, if it still has as many channels."""
    names = json.loads(image[CHANNELS]) if image.HasMetaDataKey(CHANNELS) else []
    return tuple(names) if len(names) == image.GetNumberOfComponentsPerPixel() else ()


def with_channels(image: sitk.Image, names: tuple[str, ...]) -> sitk.Image:
    if names:
        image[CHANNELS] = json.dumps(names)
    return image


def seconds(step: SupportsFloat, unit: str) -> float | None:
    """A time step, unless it is absent or its unit is not one of time."""
    time = float(step) * SECONDS.get(unit.lower(), 0)
    return time if 0 < time < np.inf else None


def itk_dtype(dtype: np.dtype, name: object) -> np.dtype:
    """The nearest type that ITK holds without loss."""
    if dtype.kind not in "buif" or dtype.itemsize > 8:
        raise InputError(f"{name}: pixels of type {dtype} are not supported")
    wider = {"b1": "u1", "f2": "f4"}
    return np.dtype(wider.get(dtype.str[1:], dtype.str[1:]))


def upright(plane: np.ndarray, orientation: int) -> np.ndarray:
    """Apply an EXIF or TIFF orientation. Those from 5 to 8 swap the axes."""
    if 5 <= orientation <= 8:
        plane = plane.swapaxes(0, 1)
    rows, columns = orientation in (3, 4, 7, 8), orientation in (2, 3, 6, 7)
    return plane[:: -1 if rows else 1, :: -1 if columns else 1]


def paste(pixels: np.ndarray, tile: np.ndarray, x: int, y: int) -> None:
    """Copy in as much as fits of a tile whose first pixel lies at (x, y)."""
    part = tile[max(-y, 0) : len(pixels) - y, max(-x, 0) : pixels.shape[1] - x]
    pixels[max(y, 0) :, max(x, 0) :][: len(part), : part.shape[1]] = part


@contextmanager
def reading(path: Path | str, what: str = "an image") -> Iterator[None]:
    """Turn whatever a decoder raises into one line that names the file."""
    try:
        yield
    except InputError:
        raise
    except Exception as error:  # Decoders meet damaged bytes with errors of every class.
        lines = (getattr(error, "strerror", None) or str(error)).strip().splitlines()
        cause = lines[-1].split("): ")[-1].strip() if lines else type(error).__name__
        raise InputError(f"{path}: cannot be read as {what} ({cause})") from error


def check_sizes(name: object, image: Stored) -> None:
    check_count(name, max(image.depth, image.frames))
    check_plane(name, image.grid.size[0], image.grid.size[1], image.components)
    check_whole(name, 0 if image.levels else image.plane_bytes)


def check_count(name: object, count: int) -> None:
    if count > MOST_SECTIONS:
        raise InputError(f"{name}: has {count:,} planes or frames; the limit is {MOST_SECTIONS:,}")


def check_plane(name: object, width: int, height: int, channels: int) -> None:
    if channels > MOST_CHANNELS:
        raise InputError(f"{name}: has {channels:,} channels; the limit is {MOST_CHANNELS:,}")
    if width * height > MOST_PIXELS:
        raise InputError(f"{name}: is {width:,}×{height:,} pixels; the limit is {MOST_PIXELS:,}")


def check_whole(name: object, size: int) -> None:
    if size > MOST_WHOLE:
        raise InputError(
            f"{name}: would take {size / 2**30:,.0f} GiB at once, and the limit is "
            f"{MOST_WHOLE >> 30}; sections may be larger in a tiled TIFF, CZI or OME-Zarr"
        )
