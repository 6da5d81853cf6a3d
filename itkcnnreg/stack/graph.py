"""Pairs of sections with their candidate matches, and the poses that agree with most of them.

A pose maps the common space to a section's own, so a pair (i, j) should match by
`poses[j] @ inv(poses[i])`.
"""

from dataclasses import dataclass, fields, replace
from itertools import accumulate
from typing import Self

import numpy as np
from scipy import ndimage as ndi

from ..core.geometry import TISSUE, Grid, angle_of, footprint, wrap
from ..stages.matcher import Proposals

AGREEMENT = 0.15  # maps agree within this share of the view's half-width
_ODDS = 40.0  # log-odds for each unit of score
_DEEPEST = 0.3  # a match counts against rivals that score at most this much lower
_BEAM = 8  # hypotheses that the search along z carries on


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
    steps, (joints, disputed) = [(np.zeros(1, int), recent[:, -1])], _best_joints(graph, count)
    disputed = ndi.maximum_filter1d(disputed, 2 * reach + 1)
    for section in range(1, count):
        if not disputed[section - 1] or not len(rows := np.flatnonzero(graph.second == section)):
            parents, poses = np.arange(len(totals)), joints[section - 1] @ recent[:, -1]
        else:
            pairs = graph.take(rows)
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


def _best_joints(graph: Graph, count: int) -> tuple[np.ndarray, np.ndarray]:
    """Each joint's best candidate, and whether that of any pair across it disagrees."""
    joints, best = np.tile(np.eye(3), (count - 1, 1, 1)), graph.gains.argmax(1)
    rows = np.flatnonzero(graph.second - graph.first == 1)
    joints[graph.first[rows]] = graph.matrices[rows, best[rows]]
    poses = np.array([*accumulate(joints, lambda pose, joint: joint @ pose, initial=np.eye(3))])
    maps = graph.measure(poses[graph.second] @ np.linalg.inv(poses[graph.first]))
    apart = np.linalg.norm(maps - graph.footprints[np.arange(len(best)), best], axis=1) > 0.5
    return joints, crossings(np.c_[graph.first, graph.second][apart], count)[:-1] > 0


def crossings(pairs: np.ndarray, count: int) -> np.ndarray:
    """How many pairs span the cut after each section."""
    return np.cumsum(np.bincount(pairs[:, 0], None, count) - np.bincount(pairs[:, 1], None, count))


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
    which.
    """
    order = np.argsort(groups, kind="stable")
    groups, graph, seconds = groups[order], graph.take(pairs[order]), seconds[order]
    first, second = poses[graph.first], poses[graph.second]
    back, sizes = np.linalg.inv(first), np.bincount(groups, minlength=len(poses))
    now = graph.measure(second @ back)
    held = np.bincount(groups, graph.support(now).max(-1), len(poses))

    # Each candidate that is not met asks for a correction, of second relative to first.
    unmet = np.linalg.norm(graph.footprints - now[:, None], axis=-1) > 0.5
    rows, candidates = np.nonzero(unmet & (graph.gains > 0))
    asked = np.linalg.inv(second[rows]) @ graph.matrices[rows, candidates] @ first[rows]
    # Every pair of its group weighs it; reversed, if there the other section moves.
    counts = sizes[groups[rows]]
    asking = np.arange(len(rows)).repeat(counts)
    judges = (sizes.cumsum()[groups[rows]] - counts.cumsum())[asking] + np.arange(len(asking))
    both = np.stack([np.linalg.inv(asked), asked])
    corrections = both[(seconds[judges] == seconds[rows[asking]]).astype(int), asking]
    judging = graph.take(judges)
    others = judging.measure(second[judges] @ corrections @ back[judges])
    moved = np.bincount(asking, np.linalg.norm(others - now[judges], axis=-1)) / counts
    offers = np.bincount(asking, judging.support(others).max(-1)) * (moved > 1.5)
    offered = np.zeros(len(poses))
    np.maximum.at(offered, groups[rows], offers)
    return held - offered
