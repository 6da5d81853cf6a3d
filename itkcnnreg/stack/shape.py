"""Keeping the specimen's shape: tell placement error from anatomy, and undo only the first.

Matching neighbours also undoes real change along z, such as a curve or a twist. But where a section
was laid is independent of where the last one was, while anatomy wanders smoothly. Both variances
are fitted to the stack, so one that is already aligned stays put.
"""

from typing import NamedTuple

import numpy as np
from scipy import ndimage as ndi
from scipy.linalg import cho_solve_banded, cholesky_banded
from scipy.special import logsumexp

from ..core.geometry import TISSUE, angle_of, move_back, rigid, wrap

# How anatomy may wander: the persistence of its velocity from one section to the next, and the
# share of each step that is not persistent at all.
_WANDERINGS = ((0.0, 1.0), (0.8, 0.1), (0.93, 0.05), (0.98, 0.02))
_RATIOS = np.geomspace(1e-4, 1e8, 25)  # of placement's variance to that of a step of anatomy
_STEPS = np.geomspace(1e-5, 0.3, 120)  # anatomy's step, in half-widths of the view
# Its log-normal priors. A specimen mostly bends in one plane, and twists little.
_ALONG, _ACROSS, _TWIST, _SPREAD = 0.004, 0.002, 0.001, 0.65
_DRIFT = 0.6  # the usual step at most, in pixels of the finest detail that neighbours share
_FREE = 1e9  # the variance of a step that says nothing


class Joints(NamedTuple):
    """What is known of the n - 1 joints between n sections."""

    rotations: np.ndarray  # relative variance of anatomy's twist; infinite where nothing matched
    shifts: np.ndarray  # the same of its shift
    trusted: np.ndarray  # whether a sudden slip there is to be believed
    detail: float = 1.0  # the finest pixel at which neighbours agree, in half-widths


def restore_shape(
    poses: np.ndarray, tissue: np.ndarray, frames: np.ndarray, width: float, joints: Joints
) -> np.ndarray:
    """Poses with the anatomy put back.

    `tissue` (n, 2) holds each section's tissue centre, and `frames` (n, 3, 3) the centre and
    heading of its frame, from which placement is measured. `width` is the usual half-width.
    """
    # Sections that agree pixel for pixel are thin, so anatomy moves little between them.
    scale = min(_DRIFT * joints.detail / _ALONG, 1)
    headings = angle_of(poses) - angle_of(frames)
    headings = wrap(headings - _usual(headings))
    if np.abs(wrap(np.diff(headings))).max() < np.pi / 4:
        headings = np.unwrap(headings)
    rotations = _Steps.of(headings[:, None] * TISSUE, joints.rotations, joints.trusted)
    twist = _anatomy(rotations, _TWIST * scale)[:, 0] / TISSUE

    # Put each step of twist back about the tissue, so that it brings no shift with it.
    pivots = move_back(poses, tissue)
    pivots = (pivots[1:] + pivots[:-1]) / 2
    corrections = [np.eye(3)]
    for step in rigid(0, pivots) @ rigid(-twist) @ rigid(0, -pivots):
        corrections.append(step @ corrections[-1])
    poses = poses @ np.stack(corrections)

    offsets = move_back(poses, frames[:, :2, 2]) / width
    bend = np.cumsum(_bend(_Steps.of(offsets, joints.shifts, joints.trusted), scale), 0)
    return settle(poses @ rigid(0, np.r_[[[0, 0]], bend] * width), frames)


def independent_parts(steps: np.ndarray, looseness: np.ndarray, usual: float) -> np.ndarray:
    """What each of n sections has to itself (n, axes), from the n - 1 `steps` between them.

    The rest is anatomy, whose step is about `usual`. A sudden step counts as that too, unless the
    next one undoes it. `looseness` is as in `Joints`.
    """
    track = np.r_[0 * steps[:1], steps.cumsum(0)]
    returns = _Steps.of(track, looseness, np.ones(len(steps), bool)).returns
    known = _Steps.of(track, looseness, np.r_[returns, False] | np.r_[False, returns])
    own = np.r_[0 * steps[:1], (steps - _anatomy(known, usual)).cumsum(0)]
    strays = np.r_[False, returns, False]
    return own - own[~strays].mean(0)


def settle(poses: np.ndarray, frames: np.ndarray) -> np.ndarray:
    """The same alignment, in a common space that lies where most of the frames do."""
    poses = poses @ rigid(-_usual(angle_of(poses)))
    centres = frames[:, :2, 2]
    return poses @ rigid(0, np.median(move_back(poses, centres), 0) - np.median(centres, 0))


def _usual(angles: np.ndarray) -> float:
    mean = np.angle(np.exp(1j * angles).sum())
    return float(mean + np.median(wrap(angles - mean)))


class _Steps(NamedTuple):
    """From each section to the next: anatomy's step plus the difference of two placements."""

    values: np.ndarray  # (n - 1, axes)
    looseness: np.ndarray  # the relative variance of anatomy's part
    slips: np.ndarray  # where placement changes by any amount
    returns: np.ndarray  # (n - 2,): where the next slip undoes this one, around one stray section

    @classmethod
    def of(cls, track: np.ndarray, looseness: np.ndarray, trusted: np.ndarray) -> "_Steps":
        """A step far larger than those around it is a slip if trusted, or else a false match."""
        values, linked = np.diff(track, axis=0), np.isfinite(looseness)
        sizes = np.linalg.norm(values, axis=1) * linked
        nearby = ndi.median_filter(sizes, 9, mode="mirror")
        usual = np.median(sizes[linked]) if linked.any() else 0
        least = 0.04 * np.sqrt(np.where(linked, looseness, 1).clip(1))
        limits = np.maximum(least, np.maximum(8 * usual, 6 * nearby))
        sudden = sizes > limits
        slips = sudden & trusted
        net = np.linalg.norm(values[1:] + values[:-1], axis=1)
        returns = slips[1:] & slips[:-1] & (net < limits[1:])
        # Where anatomy runs at a slant, a stray section shows only against that.
        rests = values - ndi.median_filter(values, (7, 1), mode="mirror")
        sizes = np.linalg.norm(rests, axis=1) * linked
        strays = trusted & (sizes > np.maximum(least, 8 * np.quantile(sizes, 0.7)))
        strays = (
            strays[1:] & strays[:-1] & (np.linalg.norm(rests[1:] + rests[:-1], axis=1) < least[1:])
        )
        returns, slips = returns | strays, slips | np.r_[strays, False] | np.r_[False, strays]
        returns[1:] &= ~returns[:-1]
        return cls(values, np.where(linked & (slips | ~sudden), looseness, _FREE), slips, returns)


def _bend(steps: _Steps, scale: float) -> np.ndarray:
    """Anatomy's shifts, fitted apart along the direction in which it moves most and across it."""
    rough = _anatomy(steps, _ALONG * scale)
    believed = rough[steps.looseness < _FREE]
    axes = np.linalg.eigh(believed.T @ believed).eigenvectors.T
    parts = [
        _anatomy(steps._replace(values=steps.values @ axis[:, None]), usual * scale)
        for axis, usual in zip(axes, (_ACROSS, _ALONG), strict=True)
    ]
    return np.hstack(parts) @ axes


def _anatomy(steps: _Steps, usual: float) -> np.ndarray:
    """Anatomy's part of each step, averaged over models by how well they fit.

    Taking off the persistent part of each step leaves a banded covariance, so each model costs
    time linear in the number of sections.
    """
    values, looseness, slips, returns = steps
    count, axes = values.shape
    persistent = np.minimum(looseness, 30)
    prior = -((np.log(_STEPS / usual) / _SPREAD) ** 2) / 2
    placements, fits, ratios = [], [], _RATIOS[:, None, None]
    for persistence, share in _WANDERINGS:
        whitened = values - persistence * np.r_[np.zeros((1, axes)), values[:-1]]
        fresh = share * persistent + looseness - persistent + slips * _FREE
        rest = _whitened_bands(fresh, -_FREE * returns, persistence)
        rest[0] += (1 - share) * persistent * np.r_[1, np.full(count - 1, 1 - persistence**2)]
        placement = _whitened_bands(np.full(count, 2.0), -np.ones(count - 1), persistence)
        # One long system holds those of all the ratios, since no band reaches past its own end.
        bands = (rest[:, None] + _RATIOS[:, None] * placement[:, None]).reshape(3, -1)
        factor = cholesky_banded(bands, lower=True, check_finite=False)
        sides = np.tile(whitened, (len(_RATIOS), 1))
        solved = cho_solve_banded((factor, True), sides, check_finite=False)
        solved = solved.reshape(-1, count, axes)
        logs = np.log(factor[0]).reshape(-1, count).sum(1)[:, None] + count * np.log(_STEPS)
        squares = (whitened * solved).sum((1, 2))[:, None]
        fits.append(prior - axes * logs - squares / (2 * _STEPS**2))
        solved[:, :-1] -= persistence * solved[:, 1:]
        placed = (2 * ratios + _FREE * slips[:, None]) * solved
        placed[:, 1:] -= (ratios + _FREE * returns[:, None]) * solved[:, :-1]
        placed[:, :-1] -= (ratios + _FREE * returns[:, None]) * solved[:, 1:]
        placements.append(placed)
    odds = logsumexp(np.concatenate(fits), 1)
    return values - np.tensordot(np.exp(odds - logsumexp(odds)), np.concatenate(placements), 1)


def _whitened_bands(diagonal: np.ndarray, beside: np.ndarray, persistence: float) -> np.ndarray:
    """The lower bands of the covariance of x[i] - persistence * x[i - 1], from x's tridiagonal."""
    bands = np.zeros((3, len(diagonal)))
    bands[0] = diagonal
    bands[0, 1:] += persistence**2 * diagonal[:-1] - 2 * persistence * beside
    bands[1, :-1] = beside - persistence * diagonal[:-1]
    bands[1, 1:-1] += persistence**2 * beside[:-1]
    bands[2, :-2] = -persistence * beside[:-1]
    return bands
