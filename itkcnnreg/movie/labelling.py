"""The user's labelled frames: giving points a mask, checking them, and choosing the atlas."""

import numpy as np
from scipy.spatial import KDTree
from scipy.spatial.distance import cdist

from ..core.geometry import Grid
from ..errors import InputError
from ..io.regions import Region, Regions, draw_regions
from .atlas import compact
from .body import fit_rigid
from .inspection import Inspection
from .marker import Marker

_COMPARED = 60  # labelled frames that each candidate is held against
_RADIUS = 1.5  # of a point's mask, in spot widths
_ASTRAY = 1.5  # spot widths from the nearest spot


def choose_atlas(labelled: dict[int, Regions], grid: Grid) -> int:
    """The labelled frame with the best mean Dice against the others, once turned onto each."""
    frames = sorted(labelled)
    most = max(map(len, labelled.values()))
    full = [index for index in frames if len(labelled[index]) >= 0.8 * most]
    candidates, scores = _spread(full, 2 * _COMPARED), []
    for other in _spread(frames, _COMPARED):
        drawn = draw_regions(labelled[other], grid)
        scores.append(
            [
                np.nan if k == other else _overlap(labelled[k], labelled[other], drawn, grid)
                for k in candidates
            ]
        )
    return candidates[int(np.nanmean(scores, 0).argmax())] if len(frames) > 1 else frames[0]


def with_masks(regions: Regions, width: np.ndarray, grid: Grid) -> Regions:
    """Each point gets a ball the size of a spot, as far as no other point is nearer."""
    if any(len(region.voxels) for region in regions.values()):
        return regions
    radius, centres = (
        np.maximum(_RADIUS * width, 0.9),
        np.array([r.centre for r in regions.values()]),
    )
    reach, tree, grown = np.ceil(radius).astype(int), KDTree(centres / radius), {}
    offsets = np.indices(tuple(2 * reach + 1)).reshape(len(reach), -1).T - reach
    for number, (name, region) in enumerate(regions.items()):
        middle = np.rint(region.centre).clip(0, np.subtract(grid.size, 1)).astype(np.int32)
        voxels = middle + offsets
        distances, nearest = tree.query(voxels / radius)
        kept = (distances <= 1) & (nearest == number) & grid.holds(voxels) | ~offsets.any(1)
        grown[name] = Region(region.centre, voxels[kept].astype(np.int32))
    return grown


def check_labels(seen: Inspection, labelled: dict[int, Regions], atlas: int | None) -> list[int]:
    """The frames whose labels miss the marker. If the atlas's or most do, they are refused."""
    indices = [k for k in sorted(labelled) if seen.statuses[k] == "ok" or k == atlas]
    markers = zip(indices, seen.frames.markers(indices), strict=True)
    astray = [k for k, marker in markers if not _on_marker(seen, k, marker, labelled[k])]
    refused = atlas in astray or 2 * len(astray) > len(indices)
    for index in [atlas] if atlas in astray else astray[:1] if refused else indices[:3]:
        assert index is not None
        _check_neighbours(seen, index, labelled[index])
        if refused and seen.statuses[index] != "empty":
            raise InputError(
                f"the labels of frame {index} do not lie on the marker in channel "
                f"{seen.frames.channel}; check --atlas and --channel, and give points in voxels"
            )
    return [index for index in astray if index != atlas]


def _on_marker(seen: Inspection, index: int, marker: Marker, regions: Regions) -> bool:
    grid, spots = seen.frames.grid, seen.spots[index].points
    lit = [
        marker.at(grid.to_physical(r.voxels)).mean() > marker.threshold for r in regions.values()
    ]
    small = [regions[name].centre / seen.width for name in compact(regions, seen.width)]
    if len(small) >= max(3, 0.8 * len(regions)) and len(spots) >= 0.7 * len(small):
        gaps = cdist(small, grid.to_index(spots) / seen.width).min(1)
        return bool(np.quantile(gaps, 0.4) < _ASTRAY) or seen.frames.dense
    return bool(np.mean(lit) >= 0.4) or seen.frames.dense


def _check_neighbours(seen: Inspection, index: int, regions: Regions) -> None:
    """Refuse labels that were drawn on the frame before or after, as counting from 1 leads to."""
    voxels = np.vstack([region.voxels for region in regions.values()])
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


def _overlap(regions: Regions, other: Regions, drawn: np.ndarray, grid: Grid) -> float:
    shared = [name for name in regions if name in other]
    if not shared:
        return 0.0
    centres = (
        grid.to_physical([each[name].centre for name in shared]) for each in (regions, other)
    )
    rotation, shift = fit_rigid(*centres)
    sizes = np.array([len(regions[name].voxels) for name in shared])
    points = grid.to_physical(np.vstack([regions[name].voxels for name in shared]))
    voxels = np.rint(grid.to_index(points @ rotation + shift)).astype(int)
    found = drawn[tuple(voxels.clip(0, np.subtract(grid.size, 1)).T[::-1])]
    hits = np.add.reduceat(found == np.repeat(shared, sizes), np.cumsum(sizes) - sizes, dtype=int)
    others = [len(other[name].voxels) for name in shared]
    return float(np.sum(2 * hits / (sizes + others)) / len(other))
