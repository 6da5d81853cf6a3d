"""Hierarchical Chamfer matching (Borgefors, 1988) of each image's edges to the other's."""

from typing import NamedTuple

import numpy as np
import SimpleITK as sitk
from scipy import ndimage as ndi
from skimage.feature import canny

from ..core.geometry import View
from ..core.grey import resize
from ..stages.window import Window
from .classical import Classical

_COARSE_SIDES = (48, 96)
_MOST_POINTS = 3000


class Level(NamedTuple):
    points: np.ndarray  # complex x + iy of edges, from -1 to 1
    distances: np.ndarray  # to the nearest edge, in pixels
    valid: np.ndarray


class Edges(NamedTuple):
    view: View
    levels: list[Level]


class Chamfer(Classical[Edges]):
    angles = 18

    def prepare_one(self, window: Window, side: int) -> Edges:
        full = window.cut(side)
        sides = [*_COARSE_SIDES, *([side // 2] if side > 256 else []), max(side, _COARSE_SIDES[1])]
        return Edges(window.view, [_level(*(resize(p, (n, n)) for p in full)) for n in sides])

    def optimise(
        self, fixed: Edges, moving: Edges, pose: np.ndarray, *, fine: bool
    ) -> tuple[np.ndarray, float]:
        zoom = fixed.view.half_width / moving.view.half_width
        for index in range(2, len(fixed.levels)) if fine else range(2):
            levels = fixed.levels[index], moving.levels[min(index, len(moving.levels) - 1)]
            pose = _descend(*levels, pose, zoom, tolerance=3.0 if index == 0 else 1.5, fine=fine)
        if fine:  # once close, only edges that truly coincide should count
            pose = _descend(*levels, pose, zoom, tolerance=0.5, fine=fine)
        return pose, _score(fixed.levels[1], moving.levels[1], pose, zoom)


def _level(image: np.ndarray, mask: np.ndarray) -> Level:
    valid, side = mask > 0.99, len(image)
    image = image / (np.abs(image).max() or 1)
    gradient = (
        ndi.gaussian_gradient_magnitude(image, 1.2) * 8
    )  # on the scale of Canny's Sobel filter
    strong = 0.3 * np.quantile(gradient, 0.995) + 1e-6
    edges = canny(image, 1.2, strong / 2, strong, mask=valid)
    rows, columns = np.nonzero(edges)
    points = (2 * (columns + 1j * rows) + 1 + 1j) / side - 1 - 1j
    found = sitk.SignedMaurerDistanceMap(
        sitk.GetImageFromArray(edges.astype(np.uint8)), False, False
    )
    distances = sitk.GetArrayFromImage(found).clip(0, side).astype(np.float16)
    return Level(points[:: len(points) // _MOST_POINTS + 1], distances, valid)


def _look_up(level: Level, points: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Distances at `points`, their slopes as complex numbers, and which points are in view."""
    side = len(level.distances)
    at = ((points + 1 + 1j) * side - 1 - 1j) / 2
    x, y = at.real.clip(0, side - 1.001), at.imag.clip(0, side - 1.001)
    column, row = x.astype(int), y.astype(int)
    a, b, c, d = (
        level.distances[row + j, column + i].astype(float) for j in (0, 1) for i in (0, 1)
    )
    top, bottom = a + (b - a) * (x - column), c + (d - c) * (x - column)
    gradient = (b - a) + (d - c - b + a) * (y - row) + 1j * (bottom - top)
    inside = (x == at.real) & (y == at.imag) & level.valid[row, column]
    return top + (bottom - top) * (y - row), gradient * side / 2, inside


def _both_ways(
    fixed: Level, moving: Level, pose: np.ndarray, zoom: float
) -> tuple[np.ndarray, np.ndarray]:
    """The distances of all edge points in the overlap, and their derivatives by the pose."""
    turn, shift = zoom * np.exp(1j * pose[0]), complex(*pose[1:])
    onward, back = turn * fixed.points, (moving.points - shift) / turn
    there, here = _look_up(moving, onward + shift), _look_up(fixed, back)
    pulls = np.r_[there[1], -here[1] / np.conj(turn)]
    levers = np.r_[onward, moving.points - shift]
    jacobian = np.c_[(pulls * np.conj(levers)).imag, pulls.real, pulls.imag]
    inside = np.r_[there[2], here[2]]
    return np.r_[there[0], here[0]][inside], jacobian[inside]


def _descend(
    fixed: Level, moving: Level, pose: np.ndarray, zoom: float, tolerance: float, fine: bool
) -> np.ndarray:
    """Reweighted Gauss-Newton steps, in which edges far beyond `tolerance` have little say."""
    side = len(fixed.distances)
    for _ in range(40 if fine else 12):
        distances, jacobian = _both_ways(fixed, moving, pose, zoom)
        weighted = jacobian.T / (1 + (distances / tolerance) ** 2)
        step = np.linalg.solve(weighted @ jacobian + np.eye(3), weighted @ distances)
        pose = pose - step
        if np.abs(step).max() * side / 2 < (0.005 if fine else 0.05):
            break
    return pose


def _score(fixed: Level, moving: Level, pose: np.ndarray, zoom: float) -> float:
    """The share of edges that meet an edge, beyond the share that would by chance."""
    distances, _ = _both_ways(fixed, moving, pose, zoom)
    count = len(fixed.points) + len(moving.points)
    if not len(distances):
        return 0.0
    near = [level.distances[level.valid & (level.distances < 8)] for level in (fixed, moving)]
    chance = np.exp(-(np.concatenate(near).astype(float) ** 2) / 2).mean()
    met = np.exp(-(distances**2) / 2).mean()
    return float((met - chance) / (1.001 - chance) * np.sqrt(len(distances) / count))
