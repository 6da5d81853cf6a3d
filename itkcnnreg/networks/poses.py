"""Rigid poses between square views, as tensors.

A view spans -1 to 1 from edge to edge, x first. A pose (angle, x, y) takes the point p of the fixed
view to `R(angle) (zoom p) + (x, y)` in the moving view. `zoom` is the known ratio of the fixed
view's physical width to the moving view's.
"""

import torch
import torch.nn.functional as F
from torch import Tensor


def pixel_centres(side: int, like: Tensor) -> Tensor:
    """(side * side, 2) coordinates, row by row."""
    steps = _steps(side, like)
    return torch.cartesian_prod(steps, steps).flip(1)


def turn(angle: Tensor, vectors: Tensor) -> Tensor:
    """Turn `vectors` (..., 2) by `angle` (...)."""
    cos, sin, (x, y) = angle.cos(), angle.sin(), vectors.unbind(-1)
    return torch.stack([cos * x - sin * y, sin * x + cos * y], -1)


def compose(poses: Tensor, steps: Tensor, zoom: Tensor) -> Tensor:
    """The poses that first move the fixed view's points by `steps`, then apply `poses`."""
    return poses + torch.cat([steps[:, :1], turn(poses[:, 0], steps[:, 1:]) * zoom[:, None]], 1)


def sampling_grid(poses: Tensor, zoom: Tensor | float, side: int) -> Tensor:
    """Where each fixed pixel lands in the moving view: (n, side, side, 2)."""
    cos, sin = poses[:, 0].cos() * zoom, poses[:, 0].sin() * zoom
    steps = _steps(side, poses)
    across = torch.stack([cos, sin], 1)[..., None] * steps + poses[:, 1:, None]
    down = torch.stack([-sin, cos], 1)[..., None] * steps
    return (across[:, :, None] + down[..., None]).permute(0, 2, 3, 1)


def warp(moving: Tensor, poses: Tensor, zoom: Tensor | float = 1.0) -> Tensor:
    """Moving maps (n, channels, side, side) as seen from the fixed view; zero outside."""
    return F.grid_sample(moving, sampling_grid(poses, zoom, moving.shape[-1]), align_corners=False)


def distance(first: Tensor, second: Tensor, reach: float = 0.5) -> Tensor:
    """The root-mean-square gap between two poses, over points `reach` from the centre."""
    chord = 2 * reach * torch.sin((first[..., 0] - second[..., 0]) / 2)
    return (chord**2 + (first[..., 1:] - second[..., 1:]).square().sum(-1) + 1e-12).sqrt()


def _steps(side: int, like: Tensor) -> Tensor:
    return (2 * torch.arange(side, dtype=like.dtype, device=like.device) + 1) / side - 1
