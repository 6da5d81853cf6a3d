"""The frame that all others are registered to: how it is chosen, and what is kept of it."""

from dataclasses import dataclass

import numpy as np
from scipy.optimize import linear_sum_assignment
from scipy.spatial import KDTree
from scipy.spatial.distance import cdist

from ..errors import InputError
from ..geometry import Grid
from ..io.marks import Marks, Region, draw_marks
from ..preprocess.marker import Marker
from .body import fit_rigid
from .inspection import Inspection
from .spots import SpotFinder, Spots

_COMPARED = 60  # labelled frames that each candidate is held against
_RADIUS = 1.5  # of a point's mask, in spot widths
_NEAR, _COMPACT = 2.2, 1.6  # in spot widths: a label's distance from its spot, and its own spread
_FAINT = 0.35  # of a bright spot: a fainter one without a label may be another animal's
_FEWEST = 6  # spots, in a frame that is followed by them
_EXPLAINED = 0.7, 0.9  # the share of its power that they hold, and that if tissue fills it
_MOST_PIXELS = {2: 384**2, 3: 56**3}


@dataclass(frozen=True)
class Atlas:
    index: int
    marker: Marker
    marks: Marks  # each with a mask
    spots: Spots  # none where the frames are matched as images
    pinned: dict[int, int]  # the spot of each label that has one
    work: Grid  # around the animal, in the pixels that the network sees


def choose_atlas(labelled: dict[int, Marks], grid: Grid) -> int:
    """The labelled frame with the best mean Dice against the others, once turned onto each."""
    frames = sorted(labelled)
    most = max(map(len, labelled.values()))
    full = [index for index in frames if len(labelled[index]) >= 0.8 * most]
    candidates, scores = _spread(full, 2 * _COMPARED), []
    for other in _spread(frames, _COMPARED):
        drawn = draw_marks(labelled[other], grid)
        scores.append(
            [
                np.nan if k == other else _overlap(labelled[k], labelled[other], drawn, grid)
                for k in candidates
            ]
        )
    return candidates[int(np.nanmean(scores, 0).argmax())] if len(frames) > 1 else frames[0]


def with_masks(marks: Marks, width: np.ndarray, grid: Grid) -> Marks:
    """Each point gets a ball the size of a spot, as far as no other point is nearer."""
    if any(len(region.voxels) for region in marks.values()):
        return marks
    radius, centres = np.maximum(_RADIUS * width, 0.9), np.array([r.centre for r in marks.values()])
    reach, tree, grown = np.ceil(radius).astype(int), KDTree(centres / radius), {}
    offsets = np.indices(tuple(2 * reach + 1)).reshape(len(reach), -1).T - reach
    for number, (name, region) in enumerate(marks.items()):
        middle = np.rint(region.centre).clip(0, np.subtract(grid.size, 1)).astype(np.int32)
        voxels = middle + offsets
        distances, nearest = tree.query(voxels / radius)
        kept = (distances <= 1) & (nearest == number) & grid.holds(voxels) | ~offsets.any(1)
        grown[name] = Region(region.centre, voxels[kept].astype(np.int32))
    return grown


def make_atlas(seen: Inspection, index: int, marks: Marks, spots: bool | None) -> Atlas:
    """`spots` says whether to follow the frames by their spots; by default the marker decides."""
    frames, grid = seen.frames, seen.frames.grid
    if seen.statuses[index] == "empty":
        raise InputError(f"{frames.movie.name}: frame {index} is empty; choose another --atlas")
    _check_frame(seen, index, marks)
    (marker,) = frames.markers([index])
    found, pinned = seen.spots[index], {}
    if spots is None:
        explained = SpotFinder(marker, seen.width).explained(found)
        spots = len(_bright(found, {})) >= _FEWEST and explained >= _EXPLAINED[frames.dense]
    elif spots and len(found.points) < 3:
        raise InputError(f"{frames.movie.name}: frame {index} has too few spots for --spots")
    if spots:
        pinned = _pin(marks, grid.to_index(found.points), seen.width)
        kept = _bright(found, pinned)
        found = Spots(found.points[kept], found.heights[kept])
        pinned = {name: kept.index(spot) for name, spot in pinned.items()}
        inside, margin = grid.to_index(found.points), 3 * seen.width
    else:
        found = Spots(found.points[:0], found.heights[:0])
        inside = grid.to_index(marker.grid.to_physical(np.argwhere(marker.mask)[:, ::-1]))
        margin = 0.15 * np.ptp(inside, axis=0) + 2
    inside = np.vstack([inside, *(region.voxels for region in marks.values())])
    low = np.floor(inside.min(0) - margin).clip(0)
    high = np.minimum(np.ceil(inside.max(0) + margin) + 1, grid.size)
    box = grid.window(low, tuple((high - low).astype(int).tolist()))
    dimension = len(grid.size)
    pixel = (box.extent.prod() / min(np.prod(box.size), _MOST_PIXELS[dimension])) ** (1 / dimension)
    pixel = max(pixel, (seen.width * grid.spacing).min()) if spots else pixel
    box = box.with_pixel(pixel)
    work = box.padded((8 - np.array(box.size)).clip(0) // 2)
    return Atlas(index, marker, marks, found, pinned, work)


def _bright(spots: Spots, pinned: dict[int, int]) -> list[int]:
    heights = spots.heights
    usual = np.sum(heights**2) / (heights.sum() + 1e-30)
    return sorted({*np.flatnonzero(heights > _FAINT * usual).tolist(), *pinned.values()})


def _pin(marks: Marks, spots: np.ndarray, width: np.ndarray) -> dict[int, int]:
    names = [n for n, region in marks.items() if (region.voxels.std(0) < _COMPACT * width).all()]
    if not names:
        return {}
    gaps = cdist([marks[name].centre / width for name in names], spots / width)
    pairs = zip(*linear_sum_assignment(np.minimum(gaps, _NEAR) ** 2), strict=True)
    return {names[row]: int(column) for row, column in pairs if gaps[row, column] < _NEAR}


def _check_frame(seen: Inspection, index: int, marks: Marks) -> None:
    """Refuse labels that were drawn on the frame before or after, as counting from 1 leads to."""
    if not marks:
        return
    voxels = np.vstack([region.voxels for region in marks.values()])
    points, near = seen.frames.grid.to_physical(voxels), {}
    indices = [k for k in (index - 1, index, index + 1) if 0 <= k < len(seen.frames)]
    for k, marker in zip(indices, seen.frames.markers(indices), strict=True):
        strength = np.sort(marker.signal, None)[-len(points) :].mean()
        if seen.statuses[k] == "ok" or k == index:
            near[k] = float(marker.at(points).mean() / (strength + 1e-30))
    best = max(near, key=near.__getitem__)
    if near[best] > max(1.5 * near[index], 0.5):
        raise InputError(
            f"the labels lie on the marker in frame {best}, not in frame {index}; "
            "frames count from 0"
        )


def _spread(indices: list[int], count: int) -> list[int]:
    return indices[:: -(-len(indices) // count)]


def _overlap(marks: Marks, other: Marks, drawn: np.ndarray, grid: Grid) -> float:
    shared = [name for name in marks if name in other]
    if not shared:
        return 0.0
    centres = (grid.to_physical([each[name].centre for name in shared]) for each in (marks, other))
    turn, shift = fit_rigid(*centres)
    sizes = np.array([len(marks[name].voxels) for name in shared])
    points = grid.to_physical(np.vstack([marks[name].voxels for name in shared]))
    voxels = np.rint(grid.to_index(points @ turn + shift)).astype(int)
    found = drawn[tuple(voxels.clip(0, np.subtract(grid.size, 1)).T[::-1])]
    hits = np.add.reduceat(found == np.repeat(shared, sizes), np.cumsum(sizes) - sizes, dtype=int)
    others = [len(other[name].voxels) for name in shared]
    return float(np.sum(2 * hits / (sizes + others)) / len(other))
