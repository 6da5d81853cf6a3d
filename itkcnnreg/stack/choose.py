"""Choosing among candidate matches: the most consistent poses, and how sure they are."""

import numpy as np

from ..geometry import gap
from .graph import AGREEMENT, Graph

_BEAM = 8


def most_consistent(graph: Graph, count: int) -> np.ndarray:
    """Rough poses (count, 3, 3) that agree with the most evidence, by a beam search along z.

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
            maps = options[:, :, None] @ np.linalg.inv(earlier)[:, None]
            scores = (totals[:, None] + pairs.support(maps).max(-1).sum(-1)).ravel()
            best = np.argsort(-scores, kind="stable")[: 6 * _BEAM]
            best = best[_distinct(maps.reshape(-1, *maps.shape[2:])[best], pairs)]
            parents, totals = best // options.shape[1], scores[best]
            poses = options.reshape(-1, 3, 3)[best]
        recent = np.concatenate([recent[parents, 1:], poses[:, None]], 1)
        steps.append((parents, poses))
    chosen, state = [], int(totals.argmax())
    for parents, poses in reversed(steps):
        chosen.append(poses[state])
        state = parents[state]
    return np.stack(chosen[::-1])


def _distinct(maps: np.ndarray, pairs: Graph) -> list[int]:
    """The first few hypotheses that differ in how they place a section on the ones before it."""
    open_, kept = np.ones(len(maps), bool), list[int]()
    apart = gap(maps[:, None], maps, pairs.centres, 0.6 * pairs.widths)
    differs = (apart > AGREEMENT * pairs.widths).any(-1)
    while open_.any() and len(kept) < _BEAM:
        kept.append(int(open_.argmax()))
        open_ &= differs[kept[-1]]
    return kept


def margins(graph: Graph, poses: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """How sure the place of each section is (n,), and of all that follows each cut (n - 1,)."""
    own, cuts = np.zeros(len(poses)), np.zeros(len(poses) - 1)
    for k in range(len(poses)):
        pairs = graph.take(np.flatnonzero((graph.first == k) | (graph.second == k)))
        own[k] = _margin(pairs, poses, pairs.second == k)
    for k in range(len(cuts)):
        pairs = graph.take(np.flatnonzero((graph.first <= k) & (graph.second > k)))
        cuts[k] = _margin(pairs, poses, pairs.second > k)
    return own, cuts


def _margin(pairs: Graph, poses: np.ndarray, moves_second: np.ndarray) -> float:
    """Log-odds of `poses` against the best other place for a group of sections.

    `pairs` are those with one section in the group; `moves_second` says which.
    """
    if not len(pairs.first):
        return 0.0
    first, second = poses[pairs.first], poses[pairs.second]
    # Each candidate asks for a correction in the common space, of second relative to first.
    asked = np.linalg.inv(second)[:, None] @ pairs.matrices @ first[:, None]
    asked = np.where(moves_second[:, None, None, None], asked, np.linalg.inv(asked))
    asked = np.concatenate([np.eye(3)[None], asked[pairs.gains > 0]])[:, None]
    corrections = np.where(moves_second[:, None, None], asked, np.linalg.inv(asked))
    maps = second @ corrections @ np.linalg.inv(first)
    totals = pairs.support(maps).max(-1).sum(-1)
    apart = gap(maps, maps[0], pairs.centres, 0.6 * pairs.widths) / pairs.widths
    return float(totals[0] - totals[apart.mean(1) > 1.5 * AGREEMENT].max(initial=0))
