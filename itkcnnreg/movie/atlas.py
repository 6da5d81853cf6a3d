"""The user's labelled frames, and the atlas: the one frame that all others are registered to."""

from dataclasses import dataclass

import numpy as np
from scipy.optimize import linear_sum_assignment
from scipy.spatial import KDTree
from scipy.spatial.distance import cdist

from ..core.geometry import Grid
from ..errors import InputError
from ..io.regions import Region, Regions, draw_regions
from .body import fit_rigid
from .inspection import Inspected
from .marker import Marker
from .spots import SpotFinder, Spots, offsets_within

_NEAR, _COMPACT = 2.2, 1.6  # in spot widths: a label's distance from its spot, and its own spread
_FAINT = 0.35  # of a bright spot: a fainter one without a label may be another animal's
_FEWEST = 6  # spots, in a frame that is followed by them
_EXPLAINED = 0.7, 0.9  # the share of its power that they hold, and that if tissue fills it
_CANVAS = 256  # pixels a side that the registered movie keeps at least
_MOST_PIXELS = {2: 384**2, 3: 56**3}
_COMPARED = 60  # labelled frames that each candidate is held against
_RADIUS = 1.5  # of a point's mask, in spot widths
_ASTRAY = 1.5  # spot widths from the nearest spot


@dataclass(frozen=True)
class Atlas:
    index: int
    marker: Marker
    regions: Regions  # each with a mask
    spots: Spots  # none where the frames are matched as images
    pinned: dict[int, int]  # the spot of each label that has one
    work: Grid  # around the animal, in the pixels that the network sees


def with_masks(frames: Inspected, regions: Regions) -> Regions:
    """On the frames' grid. A point gets a ball the size of a spot, as far as no other is nearer."""
    if frames.projected:
        regions = {n: Region(c[:2], np.unique(v[:, :2], axis=0)) for n, (c, v) in regions.items()}
    if any(len(region.voxels) for region in regions.values()):
        return regions
    grid, radius = frames.grid, np.maximum(_RADIUS * frames.width, 0.9)
    tree = KDTree([region.centre / radius for region in regions.values()])
    offsets, grown = offsets_within(np.ceil(radius)), {}
    for number, (name, region) in enumerate(regions.items()):
        voxels = np.rint(region.centre).clip(0, np.subtract(grid.size, 1)) + offsets
        distances, nearest = tree.query(voxels / radius)
        kept = (distances <= 1) & (nearest == number) & grid.holds(voxels) | ~offsets.any(1)
        grown[name] = Region(region.centre, voxels[kept].astype(np.int32))
    return grown


def check_labels(frames: Inspected, labelled: dict[int, Regions], atlas: int | None) -> list[int]:
    """The frames whose labels miss the marker. If the atlas's or most do, they are refused."""
    indices = [k for k in sorted(labelled) if frames.statuses[k] == "ok" or k == atlas]
    astray = [k for k in indices if not _on_marker(frames, k, labelled[k])]
    refused = atlas in astray or 2 * len(astray) > len(indices)
    for index in [atlas] if atlas in astray else astray[:1] if refused else indices[:3]:
        assert index is not None
        _check_neighbours(frames, index, labelled[index])
        if refused and frames.statuses[index] != "empty":
            raise InputError(
                f"the labels of frame {index} do not lie on the marker in channel "
                f"{frames.channel}; check --atlas and --channel, and give points in voxels"
            )
    return [index for index in astray if index != atlas]


def choose_atlas(frames: Inspected, labelled: dict[int, Regions]) -> int:
    """The labelled frame with the best mean Dice against the others, once laid rigidly on each."""
    indices = [k for k in sorted(labelled) if frames.statuses[k] == "ok"] or sorted(labelled)
    if len(indices) < 2:
        return indices[0] if indices else frames.typical
    most = max(len(labelled[k]) for k in indices)
    candidates = _spread([k for k in indices if len(labelled[k]) >= 0.8 * most], 2 * _COMPARED)
    scores = []
    for other in _spread(indices, _COMPARED):
        target = labelled[other], draw_regions(labelled[other], frames.grid), frames.grid
        scores += [[np.nan if k == other else _overlap(labelled[k], *target) for k in candidates]]
    return candidates[int(np.nanmean(scores, 0).argmax())]


def make_atlas(frames: Inspected, index: int, regions: Regions, spots: bool | None) -> Atlas:
    """`spots` says whether to follow the frames by their spots; by default the marker decides."""
    if frames.statuses[index] == "empty":
        raise InputError(f"{frames.movie.name}: frame {index} is empty; choose another --atlas")
    grid, marker, found = frames.grid, frames.marker(index), frames.spots[index]
    pinned = _pin(regions, grid.to_index(found.points), frames.width)
    if spots is None:
        explained = SpotFinder(marker, frames.width).explained(found)
        spots = len(_bright(found, {})) >= _FEWEST and explained >= _EXPLAINED[frames.dense]
        spots |= len(pinned) >= max(3, 0.75 * len(regions)) and not frames.dense
    elif spots and len(found.points) < 3:
        raise InputError(f"{frames.movie.name}: frame {index} has too few spots for --spots")
    if spots:
        kept = _bright(found, pinned)
        found, pinned = found.take(kept), {name: kept.index(spot) for name, spot in pinned.items()}
        inside, margin = grid.to_index(found.points), 3 * frames.width
    else:
        found, pinned = found.take([]), {}
        inside = grid.to_index(marker.grid.to_physical(np.argwhere(marker.mask)[:, ::-1]))
        margin = 0.15 * np.ptp(inside, axis=0) + 2
    inside = np.vstack([inside, *(region.voxels for region in regions.values())])
    low = np.floor(inside.min(0) - margin).clip(0)
    high = np.minimum(np.ceil(inside.max(0) + margin) + 1, grid.size)
    box = grid.window(low, tuple((high - low).astype(int).tolist()))
    dimension = len(grid.size)
    pixel = (box.extent.prod() / min(np.prod(box.size), _MOST_PIXELS[dimension])) ** (1 / dimension)
    pixel = max(pixel, (frames.width * grid.spacing).min()) if spots else pixel
    box = box.with_pixel(pixel)
    work = box.padded((8 - np.array(box.size)).clip(0) // 2)
    return Atlas(index, marker, regions, found, pinned, work)


def canvas_around(frame: Grid, work: Grid) -> Grid:
    """A window of the atlas frame around the animal, with all its planes."""
    size = np.minimum(np.maximum(1.2 * work.extent / frame.spacing, _CANVAS), frame.size)
    size = np.array([*np.ceil(size[:2]), *frame.size[2:]], int)
    start = np.rint(frame.to_index(work.centre) - (size - 1) / 2).clip(0, frame.size - size)
    return frame.window(start, tuple(size.tolist()))


def centres_of(regions: Regions, names: list[int], grid: Grid) -> np.ndarray:
    return grid.to_physical([regions[name].centre for name in names])


def _compact(regions: Regions, width: np.ndarray) -> list[int]:
    """The labels that are about as small as a spot."""
    return [n for n, region in regions.items() if (region.voxels.std(0) < _COMPACT * width).all()]


def _bright(spots: Spots, pinned: dict[int, int]) -> list[int]:
    heights = spots.heights
    usual = np.sum(heights**2) / (heights.sum() + 1e-30)
    return sorted({*np.flatnonzero(heights > _FAINT * usual).tolist(), *pinned.values()})


def _pin(regions: Regions, spots: np.ndarray, width: np.ndarray) -> dict[int, int]:
    names = _compact(regions, width)
    if not (names and len(spots)):
        return {}
    gaps = cdist([regions[name].centre / width for name in names], spots / width)
    pairs = zip(*linear_sum_assignment(np.minimum(gaps, _NEAR) ** 2), strict=True)
    return {names[row]: int(column) for row, column in pairs if gaps[row, column] < _NEAR}


def _on_marker(frames: Inspected, index: int, regions: Regions) -> bool:
    if frames.dense:
        return True
    grid, spots = frames.grid, frames.spots[index].points
    small = [regions[name].centre / frames.width for name in _compact(regions, frames.width)]
    if len(small) >= max(3, 0.8 * len(regions)) and len(spots) >= 0.7 * len(small):
        gaps = cdist(small, grid.to_index(spots) / frames.width).min(1)
        return bool(np.quantile(gaps, 0.4) < _ASTRAY)
    marker = frames.marker(index)
    levels = [marker.at(grid.to_physical(region.voxels)).mean() for region in regions.values()]
    return bool(np.mean(np.greater(levels, marker.threshold)) >= 0.4)


def _check_neighbours(frames: Inspected, index: int, regions: Regions) -> None:
    """Refuse labels that were drawn on the frame before or after, as counting from 1 leads to."""
    voxels = np.vstack([region.voxels for region in regions.values()])
    points, near = frames.grid.to_physical(voxels), {}
    for k, marker in frames.markers(range(len(frames))[max(index - 1, 0) : index + 2]):
        strength = np.sort(marker.signal, None)[-len(points) :].mean()
        if frames.statuses[k] == "ok" or k == index:
            near[k] = float(marker.at(points).mean() / (strength + 1e-30))
    best = max(near, key=near.__getitem__)
    if near[best] > max(1.5 * near[index], 0.5):
        raise InputError(
            f"the labels lie on the marker in frame {best}, not in frame {index}; "
            "frames count from 0"
        )


def _spread(indices: list[int], count: int) -> list[int]:
    return indices[:: -(-len(indices) // count)]


def _overlap(regions: Regions, other: Regions, drawn: np.ndarray, grid: Grid) -> float:
    if not (shared := [name for name in regions if name in other]):
        return 0.0
    rotation, shift = fit_rigid(centres_of(regions, shared, grid), centres_of(other, shared, grid))
    sizes = np.array([len(regions[name].voxels) for name in shared])
    points = grid.to_physical(np.vstack([regions[name].voxels for name in shared]))
    voxels = np.rint(grid.to_index(points @ rotation + shift)).astype(int)
    found = drawn[tuple(voxels.clip(0, np.subtract(grid.size, 1)).T[::-1])]
    hits = np.add.reduceat(found == np.repeat(shared, sizes), np.cumsum(sizes) - sizes, dtype=int)
    others = [len(other[name].voxels) for name in shared]
    return float(np.sum(2 * hits / (sizes + others)) / len(other))
