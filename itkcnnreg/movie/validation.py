"""Holding carried labels against the user's own, on frames whose labels were kept back."""

from typing import Any, NamedTuple

import numpy as np
import torch

from ..core.displacement import Warp
from ..core.geometry import Grid, move
from ..core.similarity import ncc
from ..io.regions import Regions
from .atlas import Atlas
from .marker import Marker

STAGES = "recorded", "rigid", "tracked"
_PROBES = 100_000
_HELD_OUT = 5  # one labelled frame in this many


class Comparison(NamedTuple):
    """Each list has a figure for each of `STAGES`."""

    dice: dict[int, list[float]]
    ncc: list[float]


def hold_out(labelled: dict[int, Regions], atlas: Atlas) -> set[int]:
    """A fifth of the other frames that have most of the labels, evenly spread, and at least one."""
    whole = {k for k, own in labelled.items() if 2 * len(own) > len(atlas.regions)}
    others = sorted(whole - {atlas.index})
    count = -(-len(others) // _HELD_OUT)
    return {others[(2 * k + 1) * len(others) // (2 * count)] for k in range(count)}


def compare(
    atlas: Regions, given: Regions, found: Regions, matrix: np.ndarray, grid: Grid
) -> dict[int, list[float]]:
    """The Dice of each label at each stage. One that was lost scores 0."""
    dice = {}
    for name in atlas.keys() & given.keys():
        wanted, start = given[name].voxels, atlas[name].voxels
        back = np.rint(grid.to_index(move(np.linalg.inv(matrix), grid.to_physical(wanted))))
        carried = _dice(found[name].voxels, wanted) if name in found else 0.0
        dice[name] = [_dice(start, wanted), _dice(start, back.astype(int)), carried]
    return dice


def correlations(atlas: Marker, marker: Marker, warp: Warp, work: Grid) -> list[float]:
    """Of a frame with the atlas at each stage."""
    points = work.with_pixel(work.pixel_for(_PROBES)).points.reshape(-1, len(work.size))
    seen = (marker.at(each) for each in (points, move(warp.matrix, points), warp.forward(points)))
    wanted = torch.from_numpy(atlas.at(points))[None]
    return [float(ncc(wanted, torch.from_numpy(each)[None])) for each in seen]


def summarise(comparisons: dict[int, Comparison]) -> dict[str, Any]:
    """Means over the frames, as report.json holds them."""
    if not comparisons:
        return {}

    def staged(rows: list[list[float]]) -> dict[str, float]:
        return dict(zip(STAGES, np.mean(rows or [[0] * 3], 0).tolist(), strict=True))

    tables = [each.dice for each in comparisons.values()]
    names = sorted({name for table in tables for name in table})
    return {
        "frames": sorted(comparisons),
        "ncc": staged([each.ncc for each in comparisons.values()]),
        "dice": staged([row for table in tables for row in table.values()]),
        "labels": {str(n): staged([table[n] for table in tables if n in table]) for n in names},
    }


def _dice(first: np.ndarray, second: np.ndarray) -> float:
    members = set(map(tuple, first.tolist()))
    shared = sum(tuple(voxel) in members for voxel in second.tolist())
    return min(2 * shared / (len(first) + len(second)), 1.0)
