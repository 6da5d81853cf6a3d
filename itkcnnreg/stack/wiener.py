"""Telling each section's own distortion from the change of anatomy along z.

The field from one section to the next holds both. Distortion is independent from section to
section, so its differences lie at high frequencies along z, and it is smooth within the plane.
Anatomy persists along z. Their strengths are fitted to the stack, and only distortion's share is
kept; in an undistorted stack that share is nearly nil.
"""

import math

import numpy as np
import torch
from scipy.fft import dst, idct
from scipy.optimize import nnls
from torch import Tensor

from ..core.filters import blur, cosines

_PERSISTENCES = (0.0, 0.6, 0.9)  # of anatomy's step, from one joint to the next
_BENDS = 12  # across the field of view, at a stiffness of 1
_MOST_WAVES = 28  # along an axis
_NOISE = 0.2  # a node's variance beside that of a distortion
_FEW = 5  # joints; below this, only one kind of anatomy can be fitted


def section_distortions(steps: Tensor, weights: Tensor, stiffness: float) -> Tensor:
    """Fields (n, 2, *nodes) of n sections from the n - 1 `steps` between them.

    `weights` (n - 1, 1, *nodes) is 1 where both sections of a joint show structure.
    """
    waves = _waves(steps, max(steps.shape[2:]) / _BENDS * stiffness)
    shares = _shares(_smooth(steps, weights, waves) * weights)
    spectrum = dst(steps.numpy(), 1, axis=0, norm="ortho")
    spectrum *= (-shares / _differencing(len(steps)))[:, None, None, None]
    own = torch.from_numpy(idct(np.r_[0 * spectrum[:1], spectrum], 2, axis=0, norm="ortho"))

    # Where anatomy changes most, more of it leaks through, so lean on the rest of the section.
    change = _at_sections(blur((steps - own.diff(dim=0)).square().sum(1, keepdim=True), 1.0))
    weights = _at_sections(weights)
    usual = change[weights >= weights.max() / 2].median() + 1e-12
    return _smooth(own, 2 * weights / (1 + change / usual), waves)


def _differencing(joints: int) -> np.ndarray:
    """The gain of a difference along z at each frequency of the joints' sine transform."""
    return 2 * np.sin(np.pi / 2 * np.arange(1, joints + 1) / (joints + 1))


def _shares(steps: Tensor) -> np.ndarray:
    """How much of each frequency along z is distortion."""
    gains = _differencing(len(steps)) ** 2
    kinds = _PERSISTENCES if len(steps) >= _FEW else _PERSISTENCES[:1]
    shapes = np.transpose([gains, *(1 / ((1 - p) ** 2 + p * gains) for p in kinds)])
    power = np.square(dst(steps.numpy(), 1, axis=0)).sum((1, 2, 3), dtype=float)
    fitted = power = power / (power.max() + 1e-30) + 1e-9
    for _ in range(4):  # least squares on relative errors, which tends to maximum likelihood
        strengths = nnls(shapes / fitted[:, None], power / fitted)[0]
        fitted = shapes @ strengths
    # Wiener's filter, and again on what it leaves: the network has already erred towards zero.
    return 1 - (1 - strengths[0] * gains / fitted) ** 2


def _waves(like: Tensor, width: float) -> Tensor:
    """(waves, nodes): cosines whose random sums have unit variance and are smooth over `width`."""
    factors = []
    for side in like.shape[2:]:
        count = min(math.ceil(side / width) + 1, side, _MOST_WAVES)
        heights = torch.exp(-((torch.pi * torch.arange(count) * width / side) ** 2) / 2)
        factors.append(
            cosines(side, like.device)[:count] * (heights / heights.norm())[:, None] * side**0.5
        )
    return torch.kron(*factors)


def _smooth(fields: Tensor, weights: Tensor, waves: Tensor) -> Tensor:
    """The likeliest smooth field behind each, which carries on across places of no weight."""
    smooth = torch.empty_like(fields)
    for index, (field, weight) in enumerate(zip(fields, weights, strict=True)):
        weighted = waves * weight.flatten()
        normal = weighted @ waves.T + _NOISE * torch.eye(len(waves))
        amounts = torch.linalg.solve(normal, weighted @ field.flatten(1).T)
        smooth[index] = (amounts.T @ waves).view(field.shape)
    return smooth


def _at_sections(joints: Tensor) -> Tensor:
    return (torch.cat([joints[:1], joints]) + torch.cat([joints, joints[-1:]])) / 2
