"""Pairs of sections with their candidate matches, and the poses that agree with most of them.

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
_BEAM = 8  # hypotheses that the search along z carries on
_AT_ONCE = 200_000  # comparisons of one candidate with another


@dataclass(frozen=True)
class Graph:
    """n pairs of k candidates each."""

    first: np.ndarray  # (n,) section indices
    second: np.ndarray  # (n,), each above its `first`
    matrices: np.ndarray  # (n, k, 3, 3)
    scores: np.ndarray  # (n, k)
    centres: np.ndarray  # (n, 2): of the first section's view
    widths: np.ndarray  # (n,): that view's half-width
    footprints: np.ndarray  # (n, k, 4): the matrices, as `measure` gives them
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

    def measure(self, maps: np.ndarray) -> np.ndarray:
        """Maps (..., n, 3, 3) of the pairs as points (..., n, 4), which agree within 1."""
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
        """Favour the usual rotations: if most are small, a half turn needs more proof."""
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
    """Of rotations that are normal about zero, but for a share that lies anywhere."""
    normal = np.exp(-((wrap(angles) / spread) ** 2) / 2) / (spread * np.sqrt(2 * np.pi))
    return np.log((1 - stray) * normal + stray / (2 * np.pi))


def most_consistent(graph: Graph, count: int) -> np.ndarray:
    """Rough poses (count, 3, 3) that agree with the most matches, by a beam search along z.

    Each section hangs from one candidate of one earlier section, and is scored against all of
    them, so a bad section misleads none that follow.
    """
    reach = int((graph.second - graph.first).max(initial=1))
    recent, totals = np.tile(np.eye(3), (1, reach, 1, 1)), np.zeros(1)  # the latest pose is last
    steps = [(np.zeros(1, int), recent[:, -1])]
    for section in range(1, count):
        pairs = graph.take(np.flatnonzero(graph.second == section))
        if not len(pairs.first):
            parents, poses = np.arange(len(totals)), recent[:, -1]
        else:
            earlier = recent[:, pairs.first - section]
            useful = (pairs.gains > 0) | (pairs.gains == pairs.gains.max())
            options = (pairs.matrices @ earlier[:, :, None])[:, useful]
            maps = pairs.measure(options[:, :, None] @ np.linalg.inv(earlier)[:, None])
            scores = (totals[:, None] + pairs.support(maps).max(-1).sum(-1)).ravel()
            best = np.argsort(-scores, kind="stable")[: 6 * _BEAM]
            best = best[_distinct(maps.reshape(-1, *maps.shape[2:])[best])]
            parents, totals = best // options.shape[1], scores[best]
            poses = options.reshape(-1, 3, 3)[best]
        recent = np.concatenate([recent[parents, 1:], poses[:, None]], 1)
        steps.append((parents, poses))
    chosen, state = [], int(totals.argmax())
    for parents, poses in reversed(steps):
        chosen.append(poses[state])
        state = parents[state]
    return np.stack(chosen[::-1])


def _distinct(measured: np.ndarray) -> list[int]:
    """The first few hypotheses that differ in how they place a section on the ones before it."""
    open_, kept = np.ones(len(measured), bool), list[int]()
    while open_.any() and len(kept) < _BEAM:
        kept.append(int(open_.argmax()))
        open_ &= np.square(measured - measured[kept[-1]]).sum(-1).max(-1) > 1
    return kept


def margins(graph: Graph, poses: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """How sure the place of each section is (n,), and of all that follows each cut (n - 1,)."""
    count, each = len(poses), np.arange(len(graph.first))
    ends = np.r_[graph.first, graph.second]
    own = _margins(graph, poses, ends, np.r_[each, each], np.arange(len(ends)) >= len(each))
    spans = graph.second - graph.first
    spanning = each.repeat(spans)
    cuts = graph.second[spanning] - (spans.cumsum()[spanning] - np.arange(len(spanning)))
    return own, _margins(graph, poses, cuts, spanning, np.ones(len(cuts), bool))[: count - 1]


def _margins(
    graph: Graph, poses: np.ndarray, groups: np.ndarray, pairs: np.ndarray, seconds: np.ndarray
) -> np.ndarray:
    """Log-odds of `poses` against the best other place for each group of sections.

    Each of `pairs` has one section in the group at the same place in `groups`, and `seconds` says
    which. Groups with equally many pairs are weighed together.
    """
    found, order = np.zeros(len(poses)), np.argsort(groups, kind="stable")
    sizes = np.bincount(groups)
    starts = sizes.cumsum() - sizes
    for size in np.unique(sizes[sizes > 0]):
        alike = np.flatnonzero(sizes == size)
        step = _AT_ONCE // (size * graph.scores.shape[1]) ** 2 + 1
        for some in np.split(alike, range(step, len(alike), step)):
            rows = order[starts[some, None] + np.arange(size)]
            found[some] = _weigh(graph.take(pairs[rows]), poses, seconds[rows])
    return found


def _weigh(pairs: Graph, poses: np.ndarray, moves_second: np.ndarray) -> np.ndarray:
    """The margins of g groups, whose `pairs` and `moves_second` are (g, n)."""
    first, second = poses[pairs.first], poses[pairs.second]
    # Each candidate asks for a correction in the common space, of second relative to first.
    asked = np.linalg.inv(second)[:, :, None] @ pairs.matrices @ first[:, :, None]
    asked = np.moveaxis(asked, 0, 2)[:, :, :, None]  # (n, k, g, 1, 3, 3)
    # A pair in which the other section moves sees that correction reversed.
    alike = (moves_second.T[:, None, :, None] == moves_second)[..., None, None]
    corrections = np.where(alike, asked, np.linalg.inv(asked)).reshape(-1, *first.shape)
    back = np.linalg.inv(first)
    now, others = pairs.measure(second @ back), pairs.measure(second @ corrections @ back)
    elsewhere = np.linalg.norm(others - now, axis=-1).mean(-1) > 1.5
    rivals = elsewhere & (pairs.gains > 0).reshape(len(first), -1).T
    held, offered = (pairs.support(maps).max(-1).sum(-1) for maps in (now, others))
    return held - (offered * rivals).max(0)
