"""Which sections are matched with one another, and which of their joints score poorly."""

import numpy as np
from scipy import ndimage as ndi

NEAR = 3  # the solver gets every pair of sections up to this far apart
DIP = 0.9  # of the score that is usual nearby: a joint below it is suspect


def near_pairs(count: int, apart: int = NEAR) -> np.ndarray:
    pairs = [(j - step, j) for j in range(count) for step in range(1, min(j, apart) + 1)]
    return np.array(pairs, int).reshape(-1, 2)


def shares_of_usual(scores: np.ndarray) -> np.ndarray:
    """Each joint's score over that of the good joints around it."""
    return scores / ndi.percentile_filter(scores, 75, 9, mode="mirror").clip(0.01)


def dips(scores: np.ndarray) -> np.ndarray:
    """The same, but no lower than against the better joints on either side, as towards a tip."""
    windows = np.lib.stride_tricks.sliding_window_view(np.pad(scores, NEAR + 1), NEAR + 1).max(1)
    before, after = windows[: len(scores)], windows[NEAR + 2 :]
    shares = shares_of_usual(scores)
    local = scores / np.minimum(before, after).clip(0.01)
    local[[0, -1]] = shares[[0, -1]] > 0.75  # an end has only one side, so its dip must be deep
    return np.maximum(shares, local)
