"""Rigid poses between square views, as tensors.

A view spans -1 to 1 from edge to edge, x first. A pose (angle, x, y) takes the point p of the fixed
view to `R(angle) (zoom p) + (x, y)` in the moving view. `zoom` is the known ratio of the fixed
view's physical width to the moving view's.
"""

import torch
from torch import Tensor

from ..core.fields import resampled


def rotate(angle: Tensor, vectors: Tensor) -> Tensor:
    """Turn `vectors` (..., 2) by `angle` (...)."""
    cos, sin, (x, y) = angle.cos(), angle.sin(), vectors.unbind(-1)
    return torch.stack([cos * x - sin * y, sin * x + cos * y], -1)


def as_matrices(poses: Tensor, zoom: Tensor | float = 1.0) -> Tensor:
    """(..., 3, 3), as the optimiser takes them."""
    angle, x, y = poses.unbind(-1)
    cos, sin, zero = angle.cos() * zoom, angle.sin() * zoom, 0 * angle
    return torch.stack([cos, -sin, x, sin, cos, y, zero, zero, zero + 1], -1).unflatten(-1, (3, 3))


def as_poses(matrices: Tensor) -> Tensor:
    angles = torch.atan2(matrices[..., 1, :1], matrices[..., 0, :1])
    return torch.cat([angles, matrices[..., :2, 2]], -1)


def warp(moving: Tensor, poses: Tensor, zoom: Tensor | float = 1.0, side: int = 0) -> Tensor:
    """Moving maps as seen from the fixed view, by default in as many pixels; zero outside."""
    return resampled(moving, as_matrices(poses, zoom), (side, side) if side else None)


def distance(first: Tensor, second: Tensor, reach: float = 0.5) -> Tensor:
    """The root-mean-square gap between two poses, over points `reach` from the centre."""
    chord = 2 * reach * torch.sin((first[..., 0] - second[..., 0]) / 2)
    return (chord**2 + (first[..., 1:] - second[..., 1:]).square().sum(-1) + 1e-12).sqrt()
