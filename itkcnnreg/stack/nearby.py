"""Matching near sections with few searches: across clear joints, the answer follows from theirs."""

from functools import reduce

import numpy as np
from scipy import ndimage as ndi

from ..core.geometry import TISSUE, gap
from .graph import AGREEMENT
from .sections import Sections

NEAR = 3  # the solver gets every pair of sections up to this far apart
_CLEAR, _USUAL = 0.12, 0.85  # a clear joint's lead in score, and its share of the score around it


def near_pairs(count: int, apart: int = NEAR) -> np.ndarray:
    pairs = [(j - step, j) for j in range(count) for step in range(1, min(j, apart) + 1)]
    return np.array(pairs, int).reshape(-1, 2)


def shares_of_usual(scores: np.ndarray) -> np.ndarray:
    """Each joint's score over that of the good joints around it."""
    return scores / ndi.percentile_filter(scores, 75, 9, mode="mirror").clip(0.01)


def infer_across_joints(sections: Sections) -> None:
    """Answer the pairs that span only clear joints by refining the product of those joints.

    A pair is left to be searched if it then strays, or scores less than the product of their
    scores, which is what unrelated changes at each joint would leave.
    """
    joints, views = near_pairs(len(sections), 1), sections.views
    centres, widths = np.array([v.centre for v in views]), np.array([v.half_width for v in views])
    matrices, scores = sections.propose(joints)
    best, score = matrices[joints[:, 0], scores.argmax(1)], scores.max(1)
    apart = gap(matrices, best[:, None], centres[:-1, None], TISSUE * widths[:-1, None])
    leads = score - (scores * (apart > AGREEMENT * widths[:-1, None])).max(1)
    clear = (leads > _CLEAR) & (shares_of_usual(score) > _USUAL)
    spanning = [(i, j) for i, j in near_pairs(len(sections)) if j - i > 1 and clear[i:j].all()]
    pairs = np.array([pair for pair in spanning if not sections.knows(pair)])
    if not len(pairs):
        return
    best[clear] = sections.refine(joints[clear], best[clear]).matrices
    starts = np.array([reduce(np.matmul, best[i:j][::-1]) for i, j in pairs])
    found, first = sections.refine(pairs, starts), pairs[:, 0]
    strayed = gap(found.matrices, starts, centres[first], TISSUE * widths[first]) / widths[first]
    for k, (i, j) in enumerate(pairs):
        if strayed[k] < AGREEMENT and found.scores[k] > score[i:j].prod():
            # It is as sure as its weakest joint, less so the more joints it spans.
            behind = np.sign(np.arange(scores.shape[1])) * leads[i:j].min() / np.sqrt(j - i)
            sections.accept((i, j), starts[k], found.scores[k] - behind)
