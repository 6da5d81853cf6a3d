"""Sub-pixel refinement of poses by robust Gauss-Newton steps on any pair of maps."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from .poses import compose, pixel_centres, warp


class Refined(NamedTuple):
    poses: Tensor  # (n, 3)
    similarity: Tensor  # (n,): the maps' correlation where they overlap
    information: Tensor  # (n, 3, 3): inverse covariance, up to a factor, of a fixed-side step


def refine(
    fixed: Tensor,
    fixed_valid: Tensor,
    moving: Tensor,
    moving_valid: Tensor,
    poses: Tensor,
    zoom: Tensor,
    steps: int,
) -> Refined:
    """Improve `poses` so that maps (n, channels, side, side) agree. Differentiable.

    Gradients come from both maps alike, and pixels that disagree much more than the rest (tears,
    dust, anatomy that changes) lose their say.
    """
    side = fixed.shape[-1]
    x, y = pixel_centres(side, poses).view(side, side, 2)[1:-1, 1:-1].reshape(-1, 2).T
    moments = torch.stack([torch.ones_like(x), x, y, x * x, x * y, y * y], 1)
    moving = torch.cat([moving / _strength(moving, zoom), moving_valid], 1)
    fixed = fixed / _strength(fixed, 1.0)
    inner = (..., slice(1, -1), slice(1, -1))
    for _ in range(steps):
        warped = warp(moving, poses, zoom)
        overlap = _erode(fixed_valid * warped[:, -1:].detach()).flatten(1)
        both, residual = fixed + warped[:, :-1], (fixed - warped[:, :-1])[inner]
        gx = both[..., 1:-1, 2:] - both[..., 1:-1, :-2]
        gy = both[..., 2:, 1:-1] - both[..., :-2, 1:-1]
        xx, xy, yy, rx, ry, misfit, energy = (
            (a * b).sum(1).flatten(1)
            for a, b in [
                (gx, gx),
                (gx, gy),
                (gy, gy),
                (gx, residual),
                (gy, residual),
                (residual, residual),
                (both[inner], both[inner]),
            ]
        )
        edges = (xx + yy) * overlap
        typical = (misfit * edges).sum(1, keepdim=True) / (edges.sum(1, keepdim=True) + 1e-9) + 1e-6
        weight = overlap / (1 + misfit / typical)
        sums = torch.stack([xx, xy, yy, rx, ry], 1) * weight[:, None] @ moments
        normal, slope = _normal_equations(sums)
        agreed, disagreed = (energy * overlap).sum(1), (misfit * overlap).sum(1)
        similarity = (agreed - disagreed) / (agreed + disagreed + 1e-9)

        # What the maps do not share inflates the curvature, so weak matches take longer steps.
        shared = similarity.detach().clamp(0.3, 1)
        stride = (1 + shared) / (2 * shared) * (8 / side)
        damping = 1e-4 * normal.diagonal(dim1=1, dim2=2).mean(1).view(-1, 1, 1) + 1e-9
        normal = normal + damping * torch.eye(3, device=poses.device)
        step = torch.linalg.solve(normal, slope) * stride[:, None]
        step = step / (step.norm(dim=1, keepdim=True) * (side / 4)).clamp_min(1)
        poses = compose(poses, step, zoom)
    return Refined(poses, similarity, normal * (side / 8) ** 2 / typical[..., None])


def _strength(maps: Tensor, zoom: Tensor | float) -> Tensor:
    """The maps' root mean square as the fixed view would see it."""
    return (maps.square().mean((1, 2, 3)).add(1e-12).sqrt() / zoom).view(-1, 1, 1, 1)


def _erode(mask: Tensor) -> Tensor:
    """Weights of the inner pixels: 1 where all four neighbours are valid, falling quickly to 0."""
    across = mask[..., 1:-1, 2:] + mask[..., 1:-1, :-2] + mask[..., 2:, 1:-1] + mask[..., :-2, 1:-1]
    return F.relu(across - 3)


def _normal_equations(sums: Tensor) -> tuple[Tensor, Tensor]:
    """From gradient products (xx, xy, yy, rx, ry) summed against (1, x, y, x², xy, y²)."""
    xx, xy, yy, rx, ry = sums.permute(1, 2, 0)
    aa, ax, ay = yy[3] - 2 * xy[4] + xx[5], xy[1] - xx[2], yy[1] - xy[2]
    normal = torch.stack([aa, ax, ay, ax, xx[0], xy[0], ay, xy[0], yy[0]], 1).view(-1, 3, 3)
    return normal, torch.stack([ry[1] - rx[2], rx[0], ry[0]], 1)
