"""Multi-resolution mutual information (Mattes et al., 2003), with ITK's bins and Parzen windows."""

import math
from dataclasses import dataclass
from functools import cache, partial
from typing import NamedTuple

import numpy as np
import torch
from scipy.interpolate import BSpline
from torch import Tensor

from ..core.fields import lattice, moved
from ..core.filters import gradient
from ..core.geometry import Grid
from ..core.image import MaskedImage
from .descent import Terms, descend, read, with_slopes
from .linear import MOST_PIXELS, LinearStage
from .matcher import Matcher, Multiresolution, to_array, to_tensor

_COARSEST = {2: 32, 3: 16}  # pixels across the view: the fewest that fill a joint histogram
_SAMPLES = {2: 12_000, 3: 30_000}  # of the finest level; the others take a third
_BINS = 12, 28  # of the others and the finest; the Parzen window reaches two more at each end
_PARTS = 8  # of a bin, in which the moving image's greys are counted before that window is applied


@dataclass
class Mattes(LinearStage):
    """Maximise Mattes mutual information, which suits any two contrasts.

    Args:
        transform: "translation", "rigid", "similarity" or "affine".
        search: Whether to try all rotations. By default, only if there is no transform so far.
        refine: Whether to go on from the coarse levels to the fine ones.

    >>> Mattes("affine").name
    'Mattes(affine)'
    """

    def matcher(self, dimension: int, exact: bool = True) -> Matcher:
        return _Information(self.kind, MOST_PIXELS[dimension][not exact], _COARSEST[dimension], 24)


class _Greys(NamedTuple):
    grid: Grid
    maps: Tensor  # (1, 2, *shape): from 0 to 1, and the mask; halves, as a stack holds them all
    points: Tensor  # (1, dimension, n): the samples, in random order
    values: Tensor  # (n,)


class _Information(Multiresolution):
    def features(self, level: MaskedImage) -> _Greys:
        values, mask = level.maps.split(1, 1)
        counted = values[mask > 0.99]
        low, high = counted.aminmax() if len(counted) else (0, 0)
        values = ((values - low) / (high - low + 1e-30)).clamp(0, 1)
        # Beside the mask, a gradient would be that of its edge.
        maps = torch.cat([values, mask - gradient(mask).abs().sum(1, keepdim=True)], 1).half()
        # One at random in each cell. Pixels' own centres would draw the images on to one lattice.
        n, seeded = values.ndim - 2, torch.Generator().manual_seed(0)
        step = max(len(counted) / _SAMPLES[n], 1) ** (1 / n)
        cells = [math.ceil(side / step) for side in values.shape[2:]]
        points, sizes = lattice(cells, values).flatten(2), 2 / torch.tensor(cells[::-1])[:, None]
        points = points + (torch.rand(points.shape, generator=seeded) - 0.5) * sizes
        points = points[..., torch.randperm(points.shape[2], generator=seeded)]
        (values,), (counts,), _ = read(maps.float(), points)
        return _Greys(level.grid, maps, points[..., counts], values[counts])

    def optimise(
        self, fixed: _Greys, moving: _Greys, starts: np.ndarray, precise: bool
    ) -> np.ndarray:
        terms = partial(_terms, *_samples(fixed, precise), with_slopes(moving.maps), _BINS[precise])
        limits = (30, 0.02) if precise else (12, 0.15)
        return descend(terms, starts, (fixed.grid, moving.grid), self.model, *limits)

    def score(self, fixed: _Greys, moving: _Greys, matrices: np.ndarray) -> np.ndarray:
        """The squared correlation of two normal variables with this much mutual information."""
        points, rows = _samples(fixed, False)
        between = to_tensor(matrices, [(fixed.grid, moving.grid)], points)
        values, counts, _ = read(moving.maps.float(), moved(points, between))
        _, joint, logs = _histograms(rows, values, counts, _BINS[0])
        return 1 - np.exp(-2 * to_array((joint * logs).sum((1, 2)).relu()))


def _samples(fixed: _Greys, precise: bool) -> tuple[Tensor, Tensor]:
    """The points, and where each one's bin begins in a flat histogram."""
    count, bins = None if precise else _SAMPLES[len(fixed.grid.size)] // 3, _BINS[precise]
    rows = (fixed.values[:count] * bins).long().clamp_max(bins - 1)
    return fixed.points[..., :count].contiguous(), rows * (bins * _PARTS + 1)


def _terms(points: Tensor, rows: Tensor, maps: Tensor, bins: int, matrices: Tensor) -> Terms:
    values, counts, slopes = read(maps, moved(points, matrices))
    places, _, logs = _histograms(rows, values, counts := counts.float(), bins)
    rises, bends = (logs @ window for window in _windows(bins)[1:])
    curvatures = torch.maximum(rises.square(), -bends)  # the first alone is nil at a perfect match
    pulls, curvatures = (t.flatten(1).gather(1, places) * counts for t in (rises, curvatures))
    return Terms(points, matrices[:, :-1, :-1].mT @ slopes, pulls, curvatures)


def _histograms(
    rows: Tensor, values: Tensor, counts: Tensor, bins: int
) -> tuple[Tensor, Tensor, Tensor]:
    """Each sample's place (n, m); the joint probabilities (n, bins, bins + 3); and the logarithms
    of their ratios to those of independent images.
    """
    places, window = rows + (values * (bins * _PARTS) + 0.5).int(), _windows(bins)[0]
    tally = values.new_zeros(len(values), bins * window.shape[1])
    joint = tally.scatter_add_(1, places, counts.float()).view(len(values), bins, -1) @ window.T
    joint += 1e-3  # of a sample, so that each has a logarithm
    joint = joint / joint.sum((1, 2), keepdim=True)
    return places, joint, (joint / (joint.sum(1, keepdim=True) * joint.sum(2, keepdim=True))).log()


@cache
def _windows(bins: int) -> Tensor:
    """(3, bins + 3, parts): each bin's cubic B-spline over the greys, and two derivatives."""
    greys = np.arange(bins * _PARTS + 1) / (bins * _PARTS)
    splines = BSpline(np.arange(-3, bins + 4) / bins, np.eye(bins + 3), 3)
    return torch.tensor(np.stack([splines(greys, order).T for order in range(3)])).float()
