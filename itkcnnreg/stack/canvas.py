"""The grid that aligned sections are written on."""

import itertools

import numpy as np

from ..core.foreground import Foreground
from ..core.geometry import Grid, move, move_back
from ..io.series import Series


def output_grids(
    series: Series, poses: np.ndarray, reference: int | None, margin: float = 0.0
) -> tuple[Grid, Grid]:
    """A plane on one section's lattice that holds every pixel and `margin` more; its volume."""
    finest = min(series.grids, key=lambda grid: np.prod(grid.spacing))
    lattice = finest if reference is None else series.grids[reference]
    unit_square = np.array(list(itertools.product((0, 1), repeat=2)))
    corners = [
        lattice.to_index(
            move(np.linalg.inv(pose), grid.to_physical(unit_square * np.subtract(grid.size, 1)))
        )
        for pose, grid in zip(poses, series.grids, strict=True)
    ]
    low, high = (np.rint(extreme(corners, axis=(0, 1))).astype(int) for extreme in (np.min, np.max))
    extra = np.rint(margin / np.array(lattice.spacing)).astype(int)
    low, high = low - extra, high + extra
    canvas = lattice.window(low, tuple((high - low + 1).tolist()))
    size = (*canvas.size, series.planes[-1] + 1)
    if series.frame:
        return canvas, series.frame.window([*low, 0], size)
    direction = np.eye(3)
    direction[:2, :2] = np.reshape(canvas.direction, (2, 2))
    spacing, origin = (*canvas.spacing, series.thickness), (*canvas.origin, 0.0)
    return canvas, Grid(size, spacing, origin, tuple(direction.ravel().tolist()))


def find_focus(foregrounds: list[Foreground], poses: np.ndarray) -> tuple[float, float, float]:
    """The middle of the aligned tissue, and the half-width of a square that holds nearly all."""
    centres = move_back(poses, np.array([found.centre for found in foregrounds]))
    areas = np.array([found.area for found in foregrounds]) + 1e-30
    x, y = middle = np.quantile(centres, 0.5, 0, weights=areas, method="inverted_cdf")
    reach = np.abs(centres - middle).max(1) + [found.half_width for found in foregrounds]
    return float(x), float(y), float(np.quantile(reach, 0.9, weights=areas, method="inverted_cdf"))


def find_tissue(
    foregrounds: list[Foreground], poses: np.ndarray, canvas: Grid
) -> list[list[float]] | None:
    """The first and the last pixel, x first, of a box on the canvas around the tissue."""
    points = [
        move(np.linalg.inv(pose), s.outline) for s, pose in zip(foregrounds, poses, strict=True)
    ]
    indices = canvas.to_index(np.vstack([np.zeros((0, 2)), *points]))
    return [indices.min(0).tolist(), indices.max(0).tolist()] if len(indices) else None
