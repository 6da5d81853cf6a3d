"""Sub-pixel refinement of poses by robust Gauss-Newton steps on any pair of maps."""

from functools import lru_cache
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ..networks.poses import compose, pixel_centres, warp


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
    tolerance: float = 0.0,
) -> Refined:
    """Improve `poses` so that maps (n, channels, side, side) agree. Differentiable.

    A pair stops early once its step is shorter than `tolerance` pixels of the maps.
    """
    moving = torch.cat([moving / _strength(moving, zoom), moving_valid], 1)
    parts: Any = fixed / _strength(fixed, 1.0), fixed_valid, moving, zoom
    found, lengths = _step(poses, *parts)
    rows = torch.arange(len(poses), device=poses.device)
    for _ in range(steps - 1):
        if tolerance and not (going := lengths > tolerance).all():
            if not going.any():
                break
            kept = going.nonzero()[:, 0]
            rows, *parts = (part.index_select(0, kept) for part in (rows, *parts))
        better, lengths = _step(found.poses[rows], *parts)
        found = Refined(*(a.index_copy(0, rows, b) for a, b in zip(found, better, strict=True)))
    return found


def _step(
    poses: Tensor, fixed: Tensor, fixed_valid: Tensor, moving: Tensor, zoom: Tensor
) -> tuple[Refined, Tensor]:
    """The poses after one step, and its lengths in pixels.

    Gradients come from both maps alike, and pixels that disagree much more than the rest (tears,
    dust, anatomy that changes) lose their say.
    """
    side, warped = fixed.shape[-1], warp(moving, poses, zoom)
    overlap = _erode(fixed_valid * warped[:, -1:].detach()).flatten(1)
    # With rows laid end to end, every slice is contiguous. The overlap hides where they wrap.
    fixed, warped, inner = fixed.flatten(2), warped[:, :-1].flatten(2), slice(side, -side)
    both, residual = fixed + warped, fixed[..., inner] - warped[..., inner]
    gx = both[..., side + 1 : 1 - side] - both[..., side - 1 : -1 - side]
    gy, both = both[..., 2 * side :] - both[..., : -2 * side], both[..., inner]
    factors = (gx, gx), (gx, gy), (gy, gy), (gx, residual), (gy, residual)
    products = torch.stack([_dot(*each) for each in factors], 1)
    misfit, edges = _dot(residual, residual), (products[:, 0] + products[:, 2]) * overlap
    typical = (misfit * edges).sum(1, keepdim=True) / (edges.sum(1, keepdim=True) + 1e-9) + 1e-6
    weight = overlap / (1 + misfit / typical)
    sums = products * weight[:, None] @ _moments(side, poses.device)
    normal, slope = _normal_equations(sums)
    agreed, disagreed = (_dot(both, both) * overlap).sum(1), (misfit * overlap).sum(1)
    similarity = (agreed - disagreed) / (agreed + disagreed + 1e-9)

    # What the maps do not share inflates the curvature, so weak matches take longer steps.
    shared = similarity.detach().clamp(0.3, 1)
    stride = (1 + shared) / (2 * shared) * (8 / side)
    damping = 1e-4 * normal.diagonal(dim1=1, dim2=2).mean(1).view(-1, 1, 1) + 1e-9
    normal = normal + damping * torch.eye(3, device=poses.device)
    step = torch.linalg.solve(normal, slope) * stride[:, None]
    lengths = step.norm(dim=1) * (side / 2)
    poses = compose(poses, step / (lengths[:, None] / 2).clamp_min(1), zoom)
    return Refined(poses, similarity, normal * (side / 8) ** 2 / typical[..., None]), lengths


def _dot(first: Tensor, second: Tensor) -> Tensor:
    """Over the channels, which are few, without holding the products of them all."""
    (a, b), *others = zip(first.unbind(1), second.unbind(1), strict=True)
    total = a * b
    for a, b in others:
        total.addcmul_(a, b)
    return total


@lru_cache(4)
@torch.inference_mode(False)  # training may meet the cached tensor later
def _moments(side: int, device: torch.device) -> Tensor:
    x, y = pixel_centres(side, torch.zeros(0, device=device))[side:-side].T
    return torch.stack([torch.ones_like(x), x, y, x * x, x * y, y * y]).T


def _strength(maps: Tensor, zoom: Tensor | float) -> Tensor:
    """The maps' root mean square as the fixed view would see it."""
    return ((maps.flatten(1).norm(dim=1) / maps[0].numel() ** 0.5 + 1e-6) / zoom).view(-1, 1, 1, 1)


def _erode(mask: Tensor) -> Tensor:
    """Weights of the inner rows: 1 where all four neighbours are valid, falling quickly to 0."""
    across = mask[..., 1:-1, 2:] + mask[..., 1:-1, :-2] + mask[..., 2:, 1:-1] + mask[..., :-2, 1:-1]
    return F.pad(F.relu(across - 3), (1, 1))


def _normal_equations(sums: Tensor) -> tuple[Tensor, Tensor]:
    """From gradient products (xx, xy, yy, rx, ry) summed against (1, x, y, x², xy, y²)."""
    xx, xy, yy, rx, ry = sums.permute(1, 2, 0)
    aa, ax, ay = yy[3] - 2 * xy[4] + xx[5], xy[1] - xx[2], yy[1] - xy[2]
    normal = torch.stack([aa, ax, ay, ax, xx[0], xy[0], ay, xy[0], yy[0]], 1).view(-1, 3, 3)
    return normal, torch.stack([ry[1] - rx[2], rx[0], ry[0]], 1)
