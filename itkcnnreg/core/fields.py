"""Displacement fields (n, dimension, *shape) in 2D and 3D.

A field pulls, as in ITK: the fixed point p shows the moving image at p + field(p). Components are
x first. Points and displacements run from -1 to 1 between the outer edges of the grid, so a field
means the same at every resolution. That, and speed on small grids, is why these call `grid_sample`
and not MONAI's `Warp`, which counts in voxels.
"""

from collections.abc import Sequence
from functools import lru_cache

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from .filters import resize


def pixel(like: Tensor) -> Tensor:
    """(1, dimension, 1, ...): the size of a pixel of `like` along each axis."""
    return _lattice(like.shape[2:], like.device)[1]


def lattice(shape: Sequence[int], like: Tensor) -> Tensor:
    """(1, dimension, *shape): the centre of each pixel."""
    return _lattice(tuple(shape), like.device)[0]


def targets(field: Tensor, shape: Sequence[int] | None = None) -> Tensor:
    """Where the field takes each of its nodes, or each pixel of an image of `shape`."""
    if shape is not None and tuple(shape) != field.shape[2:]:
        plane = len(shape) == 2  # where torch's own takes half the time
        field = F.interpolate(field, shape, mode="bilinear") if plane else resize(field, shape)
    return lattice(field.shape[2:], field) + field


def moved(points: Tensor, matrices: Tensor | np.ndarray) -> Tensor:
    """Points (1, dimension, *shape) through a homogeneous matrix, or through each of a batch."""
    matrices = matrices if isinstance(matrices, Tensor) else points.new_tensor(matrices)
    rows = matrices.reshape(-1, *matrices.shape[-2:])[:, :-1]
    flat = points.flatten(2).expand(len(rows), -1, -1)
    return torch.baddbmm(rows[..., -1:], rows[..., :-1], flat).view(-1, *points.shape[1:])


def resampled(maps: Tensor, matrices: Tensor, shape: Sequence[int] | None = None) -> Tensor:
    """`maps` (n or 1, ...) at the pixels of `shape` through each matrix, and zero outside."""
    points = moved(lattice(shape or maps.shape[2:], maps), matrices).movedim(1, -1)
    return F.grid_sample(maps.expand(len(points), *maps.shape[1:]), points, align_corners=False)


def sample(maps: Tensor, points: Tensor) -> Tensor:
    """`maps` at `points` (n, dimension, *shape). Edge values go on outward."""
    return F.grid_sample(maps, points.movedim(1, -1), "bilinear", "border", False)


def inside(points: Tensor, maps: Tensor) -> Tensor:
    """(n, 1, *shape): 1 at points on `maps`, falling to 0 over the pixel at their edge."""
    return ((1 - points.detach().abs()) / pixel(maps) + 0.5).amin(1, keepdim=True).clamp(0, 1)


def warp(maps: Tensor, field: Tensor) -> Tensor:
    return sample(maps, targets(field, maps.shape[2:]))


def compose(field: Tensor, step: Tensor) -> Tensor:
    """The field that moves a point by `step` and then by `field`, on the grid of `step`."""
    return step + sample(field, targets(step))


def integrate(velocity: Tensor, squarings: int = 3) -> Tensor:
    """The field of a stationary velocity, by scaling and squaring."""
    field = velocity / 2**squarings
    for _ in range(squarings):
        field = compose(field, field)
    return field


def roughness(field: Tensor) -> Tensor:
    """(n,): the mean squared slope between neighbouring nodes, which sees a checkerboard too."""
    field = field / pixel(field)
    axes = [axis for axis in range(2, field.ndim) if field.shape[axis] > 1]
    return torch.stack([field.diff(dim=axis).square().flatten(1).mean(1) for axis in axes]).mean(0)


@lru_cache(16)
@torch.inference_mode(False)  # training may meet the cached tensors later
def _lattice(shape: tuple[int, ...], device: torch.device) -> tuple[Tensor, Tensor]:
    lines = [(2 * torch.arange(side, device=device) + 1) / side - 1 for side in shape]
    centres = torch.stack(torch.meshgrid(*lines, indexing="ij")[::-1])[None]
    return centres, 2 / centres.new_tensor(shape[::-1]).view(1, -1, *[1] * len(shape))
