"""Telling slides that hold only dirt from those that hold a little tissue."""

import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import connected_components

from .nearby import near_pairs
from .sections import Sections

_FAINT = 0.25  # of the tissue on the sections before or after
_AMONG_FAINT, _WITH_OTHERS = 0.6, 0.8  # of the usual score; a speck fits somewhere on any tissue
_LONG_RUN = 8


def find_faint(masses: np.ndarray) -> np.ndarray:
    """Which sections hold far less than those around them. A specimen's tip tapers and is not."""
    ample = masses > _FAINT * np.quantile(masses, 0.85)
    reached = np.zeros(len(masses), bool)
    for order in (range(len(masses)), reversed(range(len(masses)))):
        recent: list[float] = []
        for index in order:
            if ample[index] or (recent and masses[index] > _FAINT * np.median(recent[-3:])):
                reached[index] = True
                recent.append(masses[index])
    return ~reached


def holds_tissue(sections: Sections, faint: np.ndarray) -> np.ndarray:
    """A faint section does if good matches join it to one that is not, or to many others."""
    count, others = len(faint), np.flatnonzero(~faint)
    if not faint.any() or len(others) < 2:
        return ~faint
    neighbours = np.c_[others[:-1], others[1:]]
    distances = np.abs(neighbours[:, :1] - np.flatnonzero(faint)).min(1)
    usual = np.median(sections.propose(neighbours[np.argsort(distances)[:6]]).scores.max(1))

    pairs = near_pairs(count, 2)
    pairs = pairs[faint[pairs].any(1)]
    needed = np.where(faint[pairs].all(1), _AMONG_FAINT, _WITH_OTHERS) * usual
    good = pairs[sections.propose(pairs).scores.max(1) > needed]
    links = sparse.coo_array((np.ones(len(good)), tuple(good.T)), (count, count))
    _, groups = connected_components(links, directed=False)
    return np.isin(groups, groups[others]) | (np.bincount(groups)[groups] >= _LONG_RUN)
