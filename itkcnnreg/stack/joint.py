"""The joint strategy: match near neighbours, choose among the candidates, solve all at once."""

from typing import NamedTuple

import numpy as np
from scipy import ndimage as ndi

from ..stages.matcher import Matches
from .choose import margins, most_consistent
from .graph import Graph
from .nearby import NEAR, infer_across_joints, near_pairs
from .sections import Sections
from .shape import Joints
from .solve import solve

FAR = 7  # how far apart sections are matched across doubtful ones
SURE = 3.0  # the margin, in log-odds, that gives a confidence of one half
_LEAST_SCORE, _LEAST_SHARE = 0.15, 0.4  # of a match, and of the score that is usual around it


class Chain(NamedTuple):
    """Sections laid on one another as closely as they match."""

    poses: np.ndarray  # (n, 3, 3)
    placed: np.ndarray  # (n,): false where nothing matched
    confidence: np.ndarray  # (n,)
    similarity: np.ndarray  # (n,): the score of each section's best match
    joints: Joints | None  # between the placed sections; None keeps no anatomy


def align_jointly(sections: Sections, refine: bool) -> Chain:
    count = len(sections)
    if refine and sections.search and not sections.settled:
        infer_across_joints(sections)
    graph = _match(sections, sections.worth_matching(near_pairs(count)))
    weighed = graph.with_mounting_prior()
    poses = most_consistent(weighed, count)
    own, cuts = margins(weighed, poses)
    if len(far := sections.worth_matching(_bridges(own, cuts))):
        weighed = graph.joined(_match(sections, far)).with_mounting_prior()
        poses = most_consistent(weighed, count)
        own, cuts = margins(weighed, poses)

    pairs, starts, scores = weighed.agreeing(poses)
    similarity = np.zeros(count)
    np.maximum.at(similarity, pairs.ravel(), scores.repeat(2))
    usual = ndi.median_filter(similarity, 15, mode="mirror")
    placed = similarity > np.maximum(_LEAST_SCORE, _LEAST_SHARE * usual)
    kept = placed[pairs].all(1) & (scores > _LEAST_SCORE)
    pairs, starts, scores = pairs[kept], starts[kept], scores[kept]
    placed = np.isin(np.arange(count), pairs)
    if not placed.any():
        return Chain(poses, placed, np.zeros(count), similarity, None)

    matches = sections.refine(pairs, starts) if refine else Matches.by_score(starts, scores)
    poses = solve(poses, pairs, matches, sections.views)

    # A weak cut counts against the placed section that follows it.
    order = np.flatnonzero(placed)
    linked = _crossings(pairs, count)[order[:-1]] > 0
    across = np.minimum.reduceat(cuts[: order[-1]], order[:-1]) * linked
    margin = np.where(placed, own, 0)
    margin[order[1:]] = np.minimum(margin[order[1:]], across)
    # The best place for a damaged section can lead clearly and still be wrong.
    similarity = np.minimum(similarity / np.maximum(usual, _LEAST_SCORE), 1)
    confidence = 1 - 0.5 ** (margin.clip(0) * similarity**6 / SURE)
    variances = _variances(pairs, matches, order)
    variances *= np.diff(sections.planes[order])[:, None]
    variances[~linked] = np.inf
    joints = Joints(variances[:, 0], variances[:, 1], across > 3 * SURE, sections.detail(pairs))
    return Chain(poses, placed, confidence, similarity, joints)


def _match(sections: Sections, pairs: np.ndarray) -> Graph:
    return Graph.of(pairs, sections.propose(pairs), sections.views)


def _bridges(own: np.ndarray, cuts: np.ndarray) -> list[tuple[int, int]]:
    """Longer pairs across every weak cut, and around every pair of doubtful sections."""
    weak = (cuts < 2 * SURE) | ((own[1:] < SURE) & (own[:-1] < SURE))
    return [
        (j - step, j)
        for j in range(len(own))
        for step in range(NEAR + 1, min(j, FAR) + 1)
        if weak[j - step : j].any() and min(own[j - step], own[j]) >= SURE
    ]


def _crossings(pairs: np.ndarray, count: int) -> np.ndarray:
    """How many pairs span the cut after each section."""
    return np.cumsum(np.bincount(pairs[:, 0], None, count) - np.bincount(pairs[:, 1], None, count))


def _variances(pairs: np.ndarray, matches: Matches, order: np.ndarray) -> np.ndarray:
    """Of turn and of shift at each joint, relative to the usual: (joints, 2).

    Where neighbours differ most, a match is least precise and takes up the most anatomy.
    """
    variances = np.linalg.inv(matches.information).diagonal(axis1=1, axis2=2)
    variances = np.c_[variances[:, 0], variances[:, 1:].mean(1)]
    first, second = np.searchsorted(order, pairs.T)
    direct = second - first == 1
    relative = np.full((len(order) - 1, 2), 10.0)
    if direct.any():
        relative[first[direct]] = variances[direct] / np.median(variances[direct], 0)
    return relative.clip(0.3, 30)
