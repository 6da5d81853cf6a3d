"""Choosing among candidate matches: the most consistent poses, and how sure they are."""

import numpy as np

from .graph import Graph

_BEAM = 8
_AT_ONCE = 200_000  # comparisons of one candidate with another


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
