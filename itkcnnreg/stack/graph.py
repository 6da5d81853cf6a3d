"""Pairs of sections with their candidate matches, and the evidence for a set of poses.

A pose maps the common space to a section's own, so a pair (i, j) should match by
`poses[j] @ inv(poses[i])`.
"""

from dataclasses import dataclass, fields, replace
from typing import Self

import numpy as np

from ..core.geometry import TISSUE, Grid, angle_of, footprint, wrap
from ..stages.matcher import Proposals

AGREEMENT = 0.15  # maps agree within this share of the view's half-width
_ODDS = 40.0  # log-odds for each unit of score
_DEEPEST = 0.3  # a match counts against rivals that score at most this much lower


@dataclass(frozen=True)
class Graph:
    """n pairs of k candidates each."""

    first: np.ndarray  # (n,) section indices
    second: np.ndarray  # (n,), each above its `first`
    matrices: np.ndarray  # (n, k, 3, 3)
    scores: np.ndarray  # (n, k)
    centres: np.ndarray  # (n, 2): of the first section's view
    widths: np.ndarray  # (n,): that view's half-width
    footprints: np.ndarray  # (n, k, 6): the matrices, as `measure` gives them
    gains: np.ndarray  # (n, k): the log-odds of each candidate against "none of these"

    @classmethod
    def of(cls, pairs: np.ndarray, proposals: Proposals, views: list[Grid]) -> Self:
        first, second = pairs.T
        centres = np.array([views[k].centre for k in first])
        widths = np.array([views[k].half_width for k in first])
        footprints = _footprints(proposals.matrices, centres[:, None], widths[:, None])
        gains = _gains(proposals.scores, second - first)
        return cls(first, second, *proposals, centres, widths, footprints, gains)

    def take(self, index: np.ndarray) -> Self:
        return type(self)(*(getattr(self, field.name)[index] for field in fields(self)))

    def joined(self, other: Self) -> Self:
        names = [field.name for field in fields(self)]
        return type(self)(*(np.concatenate([getattr(self, n), getattr(other, n)]) for n in names))

    def measure(self, maps: np.ndarray) -> np.ndarray:
        """Maps (..., n, 3, 3) of the pairs as points (..., n, 6), which agree within 1."""
        return _footprints(maps, self.centres, self.widths)

    def support(self, measured: np.ndarray) -> np.ndarray:
        """What each candidate (..., n, k) gives to maps of the pairs, once they are measured."""
        apart = measured[..., None, :] - self.footprints
        return self.gains * np.maximum(1 - np.einsum("...i,...i", apart, apart) / 4, 0)

    def agreeing(self, poses: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The pairs (n, 2) that have a candidate which fits `poses`, its matrix and its score."""
        support = self.support(self.measure(poses[self.second] @ np.linalg.inv(poses[self.first])))
        rows = np.flatnonzero(support.max(1) > 0)
        best = rows, support[rows].argmax(1)
        return np.c_[self.first, self.second][rows], self.matrices[best], self.scores[best]

    def with_mounting_prior(self) -> Self:
        """Favour the turns that are usual here: if most are small, a half turn needs more proof."""
        angles = angle_of(self.matrices)
        near = self.second - self.first <= 2
        best = angles[np.arange(len(angles)), self.scores.argmax(1)][near]
        spreads = np.radians([3.0, 6, 12, 24, 48])[:, None, None]
        strays = np.array([0.01, 0.03, 0.1, 0.3, 1.0])[:, None]
        fits = _log_density(best, spreads, strays).sum(-1) / 2  # pairs share sections
        fits[:, -1] += 3  # a few sections prove nothing
        spread, stray = np.unravel_index(fits.argmax(), fits.shape)
        prior = _log_density(angles, 1.5 * spreads[spread].item(), strays[stray].item())
        # A section is in about six pairs, whose evidence is far from independent.
        prior = (prior - prior.max(1, keepdims=True)) / 2
        return replace(self, gains=_gains(self.scores + prior / _ODDS, self.second - self.first))


def _footprints(maps: np.ndarray, centres: np.ndarray, widths: np.ndarray) -> np.ndarray:
    return footprint(maps, centres, TISSUE * widths) / (AGREEMENT * widths[..., None])


def _gains(scores: np.ndarray, spans: np.ndarray) -> np.ndarray:
    """Distant pairs count for less: where anatomy changes fast, they all err the same way."""
    floor = np.maximum(scores.max(1) - _DEEPEST, scores.min(1) - 0.03)
    return _ODDS * np.maximum(scores - floor[:, None], 0) / np.sqrt(spans)[:, None]


def _log_density(
    angles: np.ndarray, spread: np.ndarray | float, stray: np.ndarray | float
) -> np.ndarray:
    """Of turns that are normal about zero, but for a share that lies anywhere."""
    normal = np.exp(-((wrap(angles) / spread) ** 2) / 2) / (spread * np.sqrt(2 * np.pi))
    return np.log((1 - stray) * normal + stray / (2 * np.pi))
