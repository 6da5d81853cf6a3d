"""The frame that all others are registered to, and what is kept of it."""

from dataclasses import dataclass

import numpy as np
from scipy.optimize import linear_sum_assignment
from scipy.spatial.distance import cdist

from ..core.geometry import Grid
from ..errors import InputError
from ..io.regions import Regions
from .inspection import Inspection
from .marker import Marker
from .spots import SpotFinder, Spots

_NEAR, _COMPACT = 2.2, 1.6  # in spot widths: a label's distance from its spot, and its own spread
_FAINT = 0.35  # of a bright spot: a fainter one without a label may be another animal's
_FEWEST = 6  # spots, in a frame that is followed by them
_EXPLAINED = 0.7, 0.9  # the share of its power that they hold, and that if tissue fills it
_CANVAS = 256  # pixels a side that the registered movie keeps at least
_MOST_PIXELS = {2: 384**2, 3: 56**3}


@dataclass(frozen=True)
class Atlas:
    index: int
    marker: Marker
    regions: Regions  # each with a mask
    spots: Spots  # none where the frames are matched as images
    pinned: dict[int, int]  # the spot of each label that has one
    work: Grid  # around the animal, in the pixels that the network sees


def make_atlas(seen: Inspection, index: int, regions: Regions, spots: bool | None) -> Atlas:
    """`spots` says whether to follow the frames by their spots; by default the marker decides."""
    frames, grid = seen.frames, seen.frames.grid
    if seen.statuses[index] == "empty":
        raise InputError(f"{frames.movie.name}: frame {index} is empty; choose another --atlas")
    (marker,) = frames.markers([index])
    found = seen.spots[index]
    pinned = _pin(regions, grid.to_index(found.points), seen.width)
    if spots is None:
        explained = SpotFinder(marker, seen.width).explained(found)
        spots = len(_bright(found, {})) >= _FEWEST and explained >= _EXPLAINED[frames.dense]
        spots |= len(pinned) >= max(3, 0.75 * len(regions)) and not frames.dense
    elif spots and len(found.points) < 3:
        raise InputError(f"{frames.movie.name}: frame {index} has too few spots for --spots")
    if spots:
        kept = _bright(found, pinned)
        found = Spots(found.points[kept], found.heights[kept])
        pinned = {name: kept.index(spot) for name, spot in pinned.items()}
        inside, margin = grid.to_index(found.points), 3 * seen.width
    else:
        found, pinned = Spots(found.points[:0], found.heights[:0]), {}
        inside = grid.to_index(marker.grid.to_physical(np.argwhere(marker.mask)[:, ::-1]))
        margin = 0.15 * np.ptp(inside, axis=0) + 2
    inside = np.vstack([inside, *(region.voxels for region in regions.values())])
    low = np.floor(inside.min(0) - margin).clip(0)
    high = np.minimum(np.ceil(inside.max(0) + margin) + 1, grid.size)
    box = grid.window(low, tuple((high - low).astype(int).tolist()))
    dimension = len(grid.size)
    pixel = (box.extent.prod() / min(np.prod(box.size), _MOST_PIXELS[dimension])) ** (1 / dimension)
    pixel = max(pixel, (seen.width * grid.spacing).min()) if spots else pixel
    box = box.with_pixel(pixel)
    work = box.padded((8 - np.array(box.size)).clip(0) // 2)
    return Atlas(index, marker, regions, found, pinned, work)


def compact(regions: Regions, width: np.ndarray) -> list[int]:
    """The labels that are about as small as a spot."""
    return [n for n, region in regions.items() if (region.voxels.std(0) < _COMPACT * width).all()]


def _bright(spots: Spots, pinned: dict[int, int]) -> list[int]:
    heights = spots.heights
    usual = np.sum(heights**2) / (heights.sum() + 1e-30)
    return sorted({*np.flatnonzero(heights > _FAINT * usual).tolist(), *pinned.values()})


def _pin(regions: Regions, spots: np.ndarray, width: np.ndarray) -> dict[int, int]:
    names = compact(regions, width)
    if not (names and len(spots)):
        return {}
    gaps = cdist([regions[name].centre / width for name in names], spots / width)
    pairs = zip(*linear_sum_assignment(np.minimum(gaps, _NEAR) ** 2), strict=True)
    return {names[row]: int(column) for row, column in pairs if gaps[row, column] < _NEAR}


def canvas_around(frame: Grid, work: Grid) -> Grid:
    """A window of the atlas frame around the animal, with all its planes."""
    size = np.minimum(np.maximum(1.2 * work.extent / frame.spacing, _CANVAS), frame.size)
    size = np.array([*np.ceil(size[:2]), *frame.size[2:]], int)
    start = np.rint(frame.to_index(work.centre) - (size - 1) / 2).clip(0, frame.size - size)
    return frame.window(start, tuple(size.tolist()))
