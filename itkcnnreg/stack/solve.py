"""All poses at once, by robust least squares over the refined matches."""

import numpy as np
from scipy import sparse
from scipy.sparse.linalg import spsolve

from ..core.geometry import Grid, affine, angle_of, rigid
from ..stages.matcher import Matches

_ROUNDS = 6


def solve(poses: np.ndarray, pairs: np.ndarray, matches: Matches, views: list[Grid]) -> np.ndarray:
    """Improve `poses` to fit the `matches` of `pairs` (n, 2), each as far as it is precise."""
    first, second = pairs.T
    frames, widths = (
        np.stack([affine(v.axes, v.centre) for v in views]),
        np.array([v.half_width for v in views]),
    )
    # Work in each view's own frame, where turns and shifts are least entangled.
    local = np.linalg.inv(frames) @ poses
    measured = np.linalg.inv(frames[second]) @ matches.matrices @ frames[first]
    units = np.c_[np.ones(len(pairs)), widths[first], widths[first]]
    information = matches.information / np.median(matches.information[:, [1, 2], [1, 2]])
    # Anatomy pulls a match further off the further apart its sections are, unseen in its misfit.
    trust = (second - first) ** -2.5
    columns = (3 * pairs[:, :, None] + np.arange(3)).reshape(-1, 6)
    places = np.repeat(columns, 6, 1).ravel(), np.tile(columns, 6).ravel()
    size = 3 * len(poses)

    for round_ in range(_ROUNDS):
        implied = local[second] @ np.linalg.inv(local[first])
        error = np.linalg.inv(implied) @ measured
        residuals = np.c_[angle_of(error), error[:, :2, 2]] / units
        squares = np.einsum("ni,nij,nj->n", residuals, information, residuals)
        # Start lenient, or distant matches that share a bias would outvote a true near one.
        scale = max(4 * np.median(squares), (0.5 / 3**round_) ** 2)
        weighted = information * (trust / (1 + squares / scale))[:, None, None]

        # Unknowns are a turn and a shift of each section, in half-widths of its own view.
        turned_back = implied[:, :2, :2].swapaxes(1, 2)
        jacobian = np.zeros((len(pairs), 3, 6))
        jacobian[:, :, :3], jacobian[:, 0, 3] = -np.eye(3), 1
        lever = np.c_[-implied[:, 1, 2], implied[:, 0, 2]] / widths[first, None]
        jacobian[:, 1:, 3] = np.einsum("nij,nj->ni", turned_back, lever)
        jacobian[:, 1:, 4:] = turned_back * (widths[second] / widths[first])[:, None, None]
        pulled = jacobian.swapaxes(1, 2) @ weighted
        normal = sparse.csc_array(((pulled @ jacobian).ravel(), places), (size, size))
        slope = np.bincount(columns.ravel(), (pulled @ residuals[..., None]).ravel(), size)
        step = spsolve(normal + 1e-9 * sparse.eye_array(size), slope).reshape(-1, 3)
        local = rigid(step[:, 0], step[:, 1:] * widths[:, None]) @ local
    return frames @ local
