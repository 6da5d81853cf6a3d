"""Keeping the specimen's shape: tell placement error from anatomy, and undo only the first.

Matching neighbours also undoes real change along z, such as a curve or a twist. But where a section
was laid is independent of where the last one was, while anatomy wanders smoothly. Both variances
are fitted to the stack, so one that is already aligned stays put.
"""

from typing import NamedTuple

import numpy as np
from scipy.linalg import cho_solve_banded, cholesky_banded
from scipy.special import logsumexp

from ..geometry import angle_of, move_back, rigid, wrap

# How anatomy may wander: the persistence of its velocity from one section to the next, and the
# share of each step that is not persistent at all.
_WANDERINGS = ((0.0, 1.0), (0.8, 0.15), (0.93, 0.1), (0.98, 0.05))
_RATIOS = np.geomspace(1e-4, 1e7, 23)  # of placement's variance to that of a step of anatomy
_STEPS = np.geomspace(1e-5, 0.3, 120)  # anatomy's step, in half-widths of the view
_USUAL_STEP, _STEP_SPREAD = 0.004, 1.0  # its log-normal prior
_UNLINKED = 1e8
_REACH = 0.6  # a turn counts as the shift that it causes this many half-widths out


class Joints(NamedTuple):
    """What is known of the n - 1 joints between n sections."""

    turns: np.ndarray  # relative variance of anatomy's twist; infinite where nothing matched
    shifts: np.ndarray  # the same of its shift
    trusted: np.ndarray  # whether a sudden slip there is to be believed


def restore_shape(
    poses: np.ndarray, tissue: np.ndarray, frames: np.ndarray, width: float, joints: Joints
) -> np.ndarray:
    """Poses with the anatomy put back.

    `tissue` (n, 2) holds each section's tissue centre, and `frames` (n, 3, 3) the centre and
    heading of its frame, from which placement is measured. `width` is the usual half-width.
    """
    headings = angle_of(poses) - angle_of(frames)
    headings = wrap(headings - _usual(headings))
    if np.abs(wrap(np.diff(headings))).max() < np.pi / 4:
        headings = np.unwrap(headings)
    twist = _anatomy(headings[:, None] * _REACH, joints.turns, joints.trusted)[:, 0] / _REACH

    # Put each step of twist back about the tissue, so that it brings no shift with it.
    pivots = move_back(poses, tissue)
    pivots = (pivots[1:] + pivots[:-1]) / 2
    corrections = [np.eye(3)]
    for step in rigid(0, pivots) @ rigid(-np.diff(twist)) @ rigid(0, -pivots):
        corrections.append(step @ corrections[-1])
    poses = poses @ np.stack(corrections)

    offsets = move_back(poses, frames[:, :2, 2]) / width
    return settle(
        poses @ rigid(0, _anatomy(offsets, joints.shifts, joints.trusted) * width), frames
    )


def settle(poses: np.ndarray, frames: np.ndarray) -> np.ndarray:
    """The same alignment, in a common space that lies where most of the frames do."""
    poses = poses @ rigid(-_usual(angle_of(poses)))
    centres = frames[:, :2, 2]
    return poses @ rigid(0, np.median(move_back(poses, centres), 0) - np.median(centres, 0))


def _usual(angles: np.ndarray) -> float:
    mean = np.angle(np.exp(1j * angles).sum())
    return float(mean + np.median(wrap(angles - mean)))


def _anatomy(track: np.ndarray, looseness: np.ndarray, trusted: np.ndarray) -> np.ndarray:
    """The smooth part of a `track` (n, axes), up to a constant."""
    steps, linked = np.diff(track, axis=0), np.isfinite(looseness)
    looseness = np.where(linked, looseness, _UNLINKED)
    if linked.any():
        # A sudden slip in an otherwise steady stack is placement, though it is not independent.
        usual = np.median(steps[linked], 0)
        sizes = np.linalg.norm(steps - usual, axis=1)
        slips = trusted & (sizes > max(0.04, 12 * np.median(sizes[linked])))
        steps = np.where(slips[:, None], usual, steps)
    weights = np.ones(len(track))
    placement = _placement(steps, looseness, weights)
    return np.cumsum(np.r_[track[:1], steps], 0) - placement


def _placement(steps: np.ndarray, looseness: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """The expected placement errors (n, axes), averaged over models by how well they fit.

    A step is anatomy's step plus the difference of two placements. Taking off the persistent part
    of each step leaves a banded covariance, so each model costs time linear in n.
    """
    count, axes = steps.shape
    persistent = np.minimum(looseness, 10)
    prior = -((np.log(_STEPS / _USUAL_STEP) / _STEP_SPREAD) ** 2) / 2
    estimates, fits = [], []
    for persistence, share in _WANDERINGS:
        whitened = steps - persistence * np.r_[np.zeros((1, axes)), steps[:-1]]
        fresh = share * persistent + looseness - persistent
        anatomy = _whitened_bands(fresh, np.zeros(count - 1), persistence)
        anatomy[0] += (1 - share) * persistent * np.r_[1, np.full(count - 1, 1 - persistence**2)]
        placement = _whitened_bands(weights[1:] + weights[:-1], -weights[1:-1], persistence)
        for ratio in _RATIOS:
            factor = cholesky_banded(anatomy + ratio * placement, lower=True, check_finite=False)
            solved = cho_solve_banded((factor, True), whitened, check_finite=False)
            fits.append(
                prior
                - axes * (np.log(factor[0]).sum() + count * np.log(_STEPS))
                - (whitened * solved).sum() / (2 * _STEPS**2)
            )
            solved[:-1] -= persistence * solved[1:]
            estimates.append(
                -ratio * weights[:, None] * np.diff(solved, axis=0, prepend=0, append=0)
            )
    odds = logsumexp(fits, 1)
    return np.tensordot(np.exp(odds - logsumexp(odds)), estimates, 1)


def _whitened_bands(diagonal: np.ndarray, beside: np.ndarray, persistence: float) -> np.ndarray:
    """The lower bands of the covariance of x[i] - persistence * x[i - 1], from x's tridiagonal."""
    bands = np.zeros((3, len(diagonal)))
    bands[0] = diagonal
    bands[0, 1:] += persistence**2 * diagonal[:-1] - 2 * persistence * beside
    bands[1, :-1] = beside - persistence * diagonal[:-1]
    bands[1, 1:-1] += persistence**2 * beside[:-1]
    bands[2, :-2] = -persistence * beside[1:]
    return bands
