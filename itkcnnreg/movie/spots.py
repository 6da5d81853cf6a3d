"""Finding the round, bright spots of a frame, such as nuclei, to a fraction of a pixel."""

from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from scipy import ndimage as ndi
from scipy.optimize import linear_sum_assignment
from scipy.spatial import KDTree
from scipy.spatial.distance import cdist

from ..core.filters import resize
from .marker import Marker, level_and_noise

MOST = 2000  # of a frame; the brightest are kept
_FAINT = 0.35  # of a bright spot: a fainter one without a label may be another animal's
_FAINTEST = 0.08  # of a bright spot's height
# A spot on another's shoulder: its height beside the other's there, its curvature beside its
# height, and their least distance in widths.
_SHOULDER, _ROUND, _APART = 0.4, 0.1, 1.6
_SAMPLED = 1.3  # pixels to a spot's width, below which frames are not reduced


class Spots(NamedTuple):
    points: np.ndarray  # (n, dimension), physical
    heights: np.ndarray

    def take(self, which: Any) -> "Spots":
        return Spots(self.points[which], self.heights[which])


class Links(NamedTuple):
    """The tracks of a movie. Each list has an array for each frame, with a row for each spot."""

    points: list[np.ndarray]
    ids: list[np.ndarray]  # of the spots' tracks, or -1
    chances: list[np.ndarray]  # that each is on the right track

    def shared(self, first: int, second: int) -> tuple[np.ndarray, np.ndarray]:
        """The spots of two frames that are on the same tracks."""
        ids, rows, columns = np.intersect1d(self.ids[first], self.ids[second], return_indices=True)
        return rows[ids >= 0], columns[ids >= 0]

    def track(self, index: int, spot: int) -> np.ndarray:
        """In each frame, the spot that is on one track with this one, or -1."""
        path = np.full(len(self.ids), -1, np.int32)
        if spot >= 0 and (wanted := self.ids[index][spot]) >= 0:
            for time, ids in enumerate(self.ids):
                path[time] = next(iter(np.flatnonzero(ids == wanted)), -1)
        path[index] = spot
        return path

    def foretold(self, index: int, spot: int, other: int) -> tuple[np.ndarray, float]:
        """Where a spot would be in another frame if it moved as those around it do, and how far
        they themselves stray from that, along one axis."""
        point, (rows, columns) = self.points[index][spot], self.shared(index, other)
        arms = self.points[index][rows[rows != spot]] - point
        near = np.argsort(np.linalg.norm(arms, axis=1))[: 4 * len(point)]
        if len(near) <= len(point) + 2:
            return point, 0.0
        moves = (self.points[other][columns[rows != spot]] - point - arms)[near]
        terms = np.c_[np.ones(len(near)), arms[near] / arms[near].std()]
        fit = np.linalg.solve(terms.T @ terms + np.diag([0, *[0.3] * len(point)]), terms.T @ moves)
        return point + fit[0], 2 * float(np.median(np.abs(moves - terms @ fit)))


def paired(
    points: dict[int, np.ndarray], spots: np.ndarray, width: np.ndarray, reach: float
) -> dict[int, int]:
    """A spot of its own for each point that has one within `reach` widths. All are in pixels."""
    if not (points and len(spots)):
        return {}
    names, gaps = list(points), cdist(np.array([*points.values()]) / width, spots / width)
    pairs = zip(*linear_sum_assignment(np.minimum(gaps, reach) ** 2), strict=True)
    return {names[row]: int(column) for row, column in pairs if gaps[row, column] < reach}


def bright(spots: Spots) -> list[int]:
    heights = np.minimum(spots.heights, 2 * np.sort(spots.heights)[-3:].min(initial=np.inf))
    return np.flatnonzero(heights > _FAINT * np.sum(heights**2) / (heights.sum() + 1e-30)).tolist()


def brightness_of(spots: Spots) -> np.ndarray:
    """Log heights less that of a usual bright spot, so that bleaching drops out."""
    logs = np.log(spots.heights + 1e-30)
    return logs - np.average(logs, weights=spots.heights + 1e-30)


def spot_width(marker: Marker) -> np.ndarray:
    """The standard deviation of a typical bright spot along each axis, x first, in pixels."""
    smooth = _blurred(marker.signal, np.full(marker.signal.ndim, 0.7))
    peaks = peaks_of(smooth, 0.3 * smooth.max())[:40]
    widths = np.full((max(len(peaks), 1), smooth.ndim), np.inf)
    for row, peak in zip(widths, peaks, strict=False):
        for axis in range(smooth.ndim):
            line = smooth[(*peak[:axis], slice(None), *peak[axis + 1 :])] / smooth[tuple(peak)]
            sides = [_half_width(line[peak[axis] :: step]) for step in (1, -1)]
            row[axis] = min(np.mean(sides), 1.3 * min(sides))  # a neighbour widens one side
    sigma = np.minimum(np.median(widths, 0) / 1.177, np.divide(smooth.shape, 4))
    return np.sqrt((sigma**2 - 0.7**2).clip(0.5**2))[::-1]


class SpotFinder:
    """One frame's marker, reduced as far as spots of this `width` allow."""

    def __init__(self, marker: Marker, width: np.ndarray) -> None:
        factors = np.maximum(width // _SAMPLED, 1)
        size = tuple(np.maximum(marker.grid.size // factors, 1).astype(int).tolist())
        self.grid, ratios = marker.grid.resized(size), np.divide(marker.grid.size, size)
        blur = np.where(ratios > 1, ratios / 2, 0)
        self.signal = _blurred(marker.signal, blur[::-1], size[::-1])
        self.width = (np.hypot(width, blur) / ratios)[::-1]
        self.noise = marker.noise / np.sqrt(ratios.prod())

    @cached_property
    def smooth(self) -> np.ndarray:
        return _blurred(self.signal, 0.45 * self.width)

    def find(self) -> Spots:
        sharp, spike = self._sharpened(self.signal), np.zeros((15,) * self.signal.ndim)
        spike.flat[spike.size // 2] = self.noise
        # In a tight box, the spots themselves would pass for noise.
        noise = min(level_and_noise(sharp)[1], 1.3 * float(np.linalg.norm(self._sharpened(spike))))
        least = max(5.5 * noise, 0.1 * _FAINTEST * sharp.max())
        peaks = peaks_of(sharp, least)[: 2 * MOST]
        if len(peaks):
            strengths = sharp[tuple(peaks.T)]
            bright = min(np.average(strengths, weights=strengths**2), 2 * strengths[:3][-1])
            peaks = peaks[strengths > _FAINTEST * bright][:MOST]
        spots = self.fit(self.grid.to_physical(peaks[:, ::-1]))
        spots = spots.take(spots.heights > 3 * self.noise)
        if not len(spots.points):
            return spots
        return self._split(
            spots, max(3 * self.noise, _FAINTEST * np.average(spots.heights, weights=spots.heights))
        )

    def _split(self, spots: Spots, least: float) -> Spots:
        """With a further spot wherever these leave a clear one over, as nuclei that touch do."""
        drawn = _blurred(self._drawn(spots), 0.45 * self.width)
        left = self.smooth - drawn
        peaks = peaks_of(left, least)[:MOST]
        shares = drawn[tuple(peaks.T)] / left[tuple(peaks.T)]
        peaks = peaks[(shares < 1 / _SHOULDER) & (shares > 0.02)]
        peaks = peaks[
            self._sharpened(self.signal)[tuple(peaks.T)] > _ROUND * self.smooth[tuple(peaks.T)]
        ]
        if not len(peaks):
            return spots
        both = self.fit(np.vstack([spots.points, self.grid.to_physical(peaks[:, ::-1])]), 8)
        pairs = KDTree(self.grid.to_index(both.points)[:, ::-1] / self.width).query_pairs(_APART)
        kept = np.setdiff1d(np.flatnonzero(both.heights > least), [max(pair) for pair in pairs])
        return self.fit(both.points[kept], 3)

    def fit(self, points: np.ndarray, steps: int = 5) -> Spots:
        """Gaussians from these starts, fitted together so that neighbours do not pull."""
        if not len(points):
            return Spots(points, np.zeros(0))
        centres = self.grid.to_index(points)[:, ::-1]
        voxels, flat, within = self._patches(centres)
        values = self.signal.ravel()[flat]
        _, shared = np.unique(flat, return_inverse=True)
        heights, starts = np.zeros(len(points)), centres
        for step in range(steps + 1):
            offsets = (voxels - centres[:, None]) / self.width
            shapes = np.exp(-np.einsum("nkd,nkd->nk", offsets, offsets) / 2) * within
            weights = np.square(shapes).sum(1) + 1e-3
            for _ in range(2):
                drawn = np.bincount(shared.ravel(), (heights[:, None] * shapes).ravel())
                residual = (values - drawn[shared]) * shapes
                heights = (heights + 0.8 * residual.sum(1) / weights).clip(0)
            if step < steps:
                pulls = (residual[:, None] @ offsets)[:, 0] / (weights * heights + 1e-30)[:, None]
                centres = centres + (1.5 * pulls).clip(-0.5, 0.5) * self.width
                centres = centres.clip(starts - 1.5 * self.width, starts + 1.5 * self.width)
                centres = centres.clip(-0.49, np.subtract(self.signal.shape, 0.51))
        return Spots(self.grid.to_physical(centres[:, ::-1]), heights)

    def doubled(self, spots: Spots) -> float:
        """The share of bright spots that no valley parts from the next: halves of one object."""
        centres = self.grid.to_index(spots.points[bright(spots)])[:, ::-1]
        if len(centres) < 2:
            return 0.0
        gaps, nearest = KDTree(centres / self.width).query(centres / self.width, [2])
        lines = np.linspace(centres, centres[nearest[:, 0]], 7)
        levels = ndi.map_coordinates(self.smooth, np.moveaxis(lines, 2, 0), order=1, mode="nearest")
        return float(np.mean((levels.min(0) > 0.97 * levels[[0, -1]].min(0)) & (gaps[:, 0] < 3)))

    def explained(self, spots: Spots) -> float:
        """The share of the marker's power that these spots account for."""
        if not len(spots.points):
            return 0.0
        parts = self.signal, self.signal - self._drawn(spots)
        whole, rest = (_blurred(each, self.width / 2) for each in parts)
        return float(1 - np.square(rest).sum() / (np.square(whole).sum() + 1e-30))

    def _drawn(self, spots: Spots) -> np.ndarray:
        centres = self.grid.to_index(spots.points)[:, ::-1]
        voxels, flat, within = self._patches(centres)
        shapes = np.exp(-np.square((voxels - centres[:, None]) / self.width).sum(2) / 2) * within
        glow = (spots.heights[:, None] * shapes).ravel()
        return np.bincount(flat.ravel(), glow, self.signal.size).reshape(self.signal.shape)

    def _sharpened(self, values: np.ndarray) -> np.ndarray:
        return _blurred(values, 0.45 * self.width) - _blurred(values, 1.1 * self.width)

    def _patches(self, centres: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The voxels (n, k, dimension) around each centre, their flat indices, and which exist."""
        offsets = offsets_within(np.ceil(2.4 * self.width + 0.5))
        offsets = offsets[np.square(offsets / (2.4 * self.width + 0.7)).sum(1) <= 1]
        voxels = np.rint(centres).astype(int)[:, None] + offsets
        flat = np.ravel_multi_index(tuple(np.moveaxis(voxels, 2, 0)), self.signal.shape, "clip")
        return voxels, flat, ((voxels >= 0) & (voxels < self.signal.shape)).all(2)


def offsets_within(reach: np.ndarray) -> np.ndarray:
    """(n, dimension): the indices of a box that reaches this many pixels from zero."""
    return np.argwhere(np.ones(2 * reach.astype(int) + 1)) - reach.astype(int)


def _blurred(
    values: np.ndarray, sigmas: np.ndarray, shape: tuple[int, ...] | None = None
) -> np.ndarray:
    maps = torch.from_numpy(values).float()[None, None]
    return resize(maps, shape or values.shape, sigmas.tolist())[0, 0].numpy()


def peaks_of(values: np.ndarray, least: float) -> np.ndarray:
    """The array indices of local maxima above `least`, the highest first."""
    indices = np.argwhere(values > least)
    heights, padded = values[tuple(indices.T)], np.pad(values, 1, constant_values=-np.inf)
    for step in np.argwhere(ndi.generate_binary_structure(values.ndim, 2)):
        beside = padded[tuple((indices + step).T)]
        kept = heights > beside if tuple(step) < (1,) * values.ndim else heights >= beside
        indices, heights = indices[kept], heights[kept]
    return indices[np.argsort(-heights, kind="stable")]


def _half_width(line: np.ndarray) -> float:
    """Where a line that starts at 1 first falls to one half."""
    below = np.flatnonzero(line < 0.5)
    if not len(below):
        return np.inf
    return float(below[0] - (0.5 - line[below[0]]) / (line[below[0] - 1] - line[below[0]]))
