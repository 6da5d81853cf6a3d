"""The user's labelled frames, and the atlas: the one frame that all others are registered to."""

from dataclasses import dataclass

import numpy as np
from scipy.spatial import KDTree

from ..core.geometry import Grid
from ..errors import InputError
from ..io.regions import Region, Regions, draw_regions
from .body import fit_rigid
from .inspection import Glanced, Inspected
from .judging import EMPTY
from .marker import Marker
from .spots import Spots, bright, offsets_within, paired

NEAR, _COMPACT = 2.2, 1.6  # in spot widths: a label's distance from its spot, and its own spread
_ROOMY = 3.0  # that spread, for an object that moves as a whole
MOST_OF_A_BODY = 300  # spots of a frame; the brightest are kept
_LARGE = 6.0  # pixels
_PROOF = 5  # labels
_CANVAS = 256  # pixels a side that the registered movie keeps at least
_MOST_PIXELS = {2: 384**2, 3: 56**3}
_COMPARED = 60  # labelled frames that each candidate is held against
_RADIUS = 1.5  # of a point's mask, in spot widths


@dataclass(frozen=True)
class Atlas:
    index: int
    marker: Marker
    regions: Regions  # each with a mask
    spots: Spots  # none where the frames are matched as images
    pinned: dict[int, int]  # the spot of each label that has one
    work: Grid  # around the animal, in the pixels that the network sees


def with_masks(frames: Glanced, regions: Regions, wandering: bool = False) -> Regions:
    """On the frames' grid. A point gets a ball the size of a spot, as far as no other is nearer.

    That of a `wandering` object is not cut off by the frame, into which it may come.
    """
    if frames.projected:
        regions = {n: Region(c[:2], np.unique(v[:, :2], axis=0)) for n, (c, v) in regions.items()}
    if not regions or any(len(region.voxels) for region in regions.values()):
        return regions
    # A large object's width is already its radius.
    radius = np.clip(_LARGE / frames.width[:2].mean(), 1, _RADIUS) if wandering else _RADIUS
    grid, reach = frames.grid, np.maximum(radius * frames.width, 0.9)
    tree = KDTree([region.centre / reach for region in regions.values()])
    offsets, grown = offsets_within(np.ceil(reach)), {}
    for number, (name, region) in enumerate(regions.items()):
        voxels = np.rint(region.centre).clip(0, np.subtract(grid.size, 1)) + offsets
        distances, nearest = tree.query(voxels / reach)
        kept = (distances <= 1) & (nearest == number) & (
            grid.holds(voxels) | wandering
        ) | ~offsets.any(1)
        grown[name] = Region(region.centre, voxels[kept].astype(np.int32))
    return grown


def astray(frames: Glanced, labelled: dict[int, Regions]) -> list[int]:
    """The frames whose labels miss the marker.

    A few labels prove nothing, as their cells may be dark, and are taken at their word.
    """
    return [k for k in _checked(labelled) if _miss(frames, k, labelled[k])]


def check_labels(frames: Glanced, labelled: dict[int, Regions], atlas: int) -> None:
    """Refuse labels if those of the atlas, or of most frames, miss the marker."""
    missed = astray(frames, labelled)
    refused = [atlas] if atlas in missed else missed[:1] * (2 * len(missed) > len(labelled))
    for index in refused or _checked(labelled)[:3]:
        _check_neighbours(frames, index, labelled[index])
    if refused:
        raise InputError(
            f"the labels of frame {refused[0]} do not lie on the marker in channel "
            f"{frames.channel}; check --atlas and --channel, and give points in voxels"
        )


def whole(labelled: dict[int, Regions]) -> list[int]:
    """The frames that have most of the labels, where the others only correct a few."""
    most = max(map(len, labelled.values()), default=0)
    return [k for k in sorted(labelled) if len(labelled[k]) >= 0.8 * most]


def choose_atlas(frames: Glanced, labelled: dict[int, Regions]) -> int:
    """The labelled frame with the best mean Dice against the others, once laid rigidly on each."""
    if len(indices := whole(labelled)) < 2:
        return indices[0]
    candidates = _spread(indices, 2 * _COMPARED)
    scores = []
    for other in _spread(indices, _COMPARED):
        target = labelled[other], draw_regions(labelled[other], frames.grid), frames.grid
        scores += [[np.nan if k == other else _overlap(labelled[k], *target) for k in candidates]]
    return candidates[int(np.nanmean(scores, 0).argmax())]


def plain_atlas(frames: Glanced, index: int, regions: Regions, spots: Spots | None = None) -> Atlas:
    """The whole frame, with the `spots` that are to be linked."""
    grid = frames.grid
    spots = spots or Spots(np.zeros((0, len(grid.size))), np.zeros(0))
    pinned = pin(regions, grid.to_index(spots.points), frames.width, _ROOMY)
    return Atlas(index, frames.marker(index), regions, spots, pinned, grid)


def body_atlas(
    frames: Inspected, index: int, regions: Regions, spots: bool | None, every: bool
) -> Atlas:
    """`spots` says whether to follow the frames by their spots, and `every` by faint ones too.

    By default the marker and the labels decide.
    """
    grid, marker, found = frames.grid, frames.marker(index), frames.spots[index]
    pinned = pin(regions, grid.to_index(found.points), frames.width)
    if spots is None:
        on_spots = len(pinned) >= max(3, 0.75 * len(regions)) and not frames.dense
        spots = (frames.spotted or on_spots) and len(found.points) >= 3
    elif spots and len(found.points) < 3:
        raise InputError(f"{frames.movie.name}: frame {index} has too few spots for --spots")
    if spots:
        clear = np.argsort(-found.heights)[
            : min(len(found.heights if every else bright(found)), MOST_OF_A_BODY)
        ]
        kept = sorted({*clear.tolist(), *pinned.values()})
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


def pin(
    regions: Regions, spots: np.ndarray, width: np.ndarray, compact: float = _COMPACT
) -> dict[int, int]:
    """The spot of each label that lies on one, and is about as small. All are in pixels."""
    small = {n: r.centre for n, r in regions.items() if (r.voxels.std(0) < compact * width).all()}
    return paired(small, spots, width, NEAR)


def _checked(labelled: dict[int, Regions]) -> list[int]:
    return [k for k in whole(labelled) if len(labelled[k]) >= _PROOF]


def _miss(frames: Glanced, index: int, regions: Regions) -> bool:
    """Whether labels lie neither on the marker's peaks nor, if they are large, on the marker."""
    grid, marker, dimension = frames.grid, frames.marker(index), len(frames.width)
    if frames.dense or not marker.signal.max() > EMPTY * frames.ceiling / 4:
        return False
    steps = np.r_[[np.zeros(dimension)], np.eye(dimension)[:2], -np.eye(dimension)[:2]]
    levels = np.array(
        [
            marker.at(grid.to_physical(voxels + reach * steps[:, None]).reshape(-1, dimension))
            .reshape(len(steps), -1)
            .mean(1)
            for voxels, reach in (
                (r.voxels, 2.5 * r.voxels.std(0).max() + 1) for r in regions.values()
            )
        ]
    )
    lit = levels[:, 0] > marker.threshold
    peaks = lit & (levels[:, 0] >= np.sort(levels[:, 1:], 1)[:, -2])
    # Dark cells have no say, but the marker must show under some, and mostly peak there.
    return bool(lit.sum() < max(0.15 * len(lit), 1) or peaks.sum() < 0.6 * lit.sum())


def _check_neighbours(frames: Glanced, index: int, regions: Regions) -> None:
    """Refuse labels that were drawn on the frame before or after, as counting from 1 leads to."""
    voxels = np.vstack([region.voxels for region in regions.values()])
    points, near = frames.grid.to_physical(voxels), {}
    for k, marker in frames.markers(range(len(frames))[max(index - 1, 0) : index + 2]):
        strength = np.sort(marker.signal, None)[-len(points) :].mean()
        if marker.signal.max() > EMPTY * frames.ceiling / 4:
            near[k] = float(marker.at(points).mean() / (strength + 1e-30))
    best = max(near, key=near.__getitem__, default=index)
    if index in near and near[best] > max(1.5 * near[index], 0.5):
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
