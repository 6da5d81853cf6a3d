"""Keeping a field one-to-one. Here a field is (1, dimension, *shape) in its own grid's pixels."""

import itertools

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from .filters import blur

_LEAST = 0.05  # the smallest share of its area or volume that a cell may keep


def unfold(field: Tensor) -> Tensor:
    """Smooth the field wherever a cell is nearly crushed, ever more widely, until none is."""
    for attempt in range(300):
        crushed = _smallest_jacobian(field[0])[None, None] < _LEAST
        if not crushed.any():
            return field
        width = 0.7 * 1.5 ** (attempt // 6)
        corners = F.pad(crushed.float(), (0, 1) * len(field[0]))
        for axis in range(2, field.ndim):
            corners = torch.maximum(corners, corners.roll(1, axis))
        field = field.lerp(blur(field, width), (2 * width * blur(corners, width)).clamp_max(0.6))
    raise RuntimeError("the field could not be unfolded")


def fade(field: Tensor, margins: list[int]) -> Tensor:
    """Add nodes at both ends of each axis, x first, over which the field falls to zero."""
    field = F.pad(field, [margin for margin in margins for _ in range(2)], "replicate")
    for axis, margin in enumerate(margins, 1):
        steps = torch.arange(field.shape[-axis], device=field.device)
        ramp = (torch.minimum(steps, steps.flip(0)) / (margin - 1)).clamp_max(1)
        field = field * (ramp.square() * (3 - 2 * ramp)).view(-1, *[1] * (axis - 1))
    return field


def roughly_back(
    field: np.ndarray, wanted: np.ndarray, near: float
) -> tuple[np.ndarray, np.ndarray]:
    """The indices (dimension, n) that a field takes to within `near` of `wanted`, and which of them
    were not found. Each axis is solved on its own, which is quick and serves for most.
    """
    moves, n = torch.from_numpy(field).float()[None], len(field)
    stretches = [1 + torch.gradient(moves[:, k], dim=n - k)[0] for k in range(n)]
    maps = torch.cat([moves, torch.stack(stretches, 1).clamp_min(0.3)], 1)
    scale, targets = 2 / torch.tensor(field.shape[:0:-1]), torch.from_numpy(wanted.T).float()
    points, active = targets.clone(), torch.arange(len(targets))
    for _ in range(20):
        places = ((points[active] + 0.5) * scale - 1).view(1, *[1] * (n - 1), -1, n)
        there = F.grid_sample(maps, places, "bilinear", "border", False).view(2 * n, -1).T
        misses = points[active] + there[:, :n] - targets[active]
        going = misses.norm(dim=1) > near
        if not len(active := active[going]):
            break
        points[active] -= (misses / there[:, n:])[going]
    return points.T.double().numpy(), active.numpy()


def _smallest_jacobian(field: Tensor) -> Tensor:
    """For each cell, the least determinant at its corners under linear interpolation."""
    dimension, least = len(field), torch.ones(())
    edges = [field.diff(dim=-1 - axis) for axis in range(dimension)]
    for axis, edge in enumerate(edges):
        edge[axis] += 1
    for corner in itertools.product((0, 1), repeat=dimension):
        a, b, *rest = (_at_corner(edge, axis, corner) for axis, edge in enumerate(edges))
        volume = (a[0] * b[1] - a[1] * b[0]) * (rest[0][2] if rest else 1)
        for c in rest:
            volume += (a[1] * b[2] - a[2] * b[1]) * c[0] + (a[2] * b[0] - a[0] * b[2]) * c[1]
        least = torch.minimum(least, volume)
    return least


def _at_corner(edges: Tensor, axis: int, corner: tuple[int, ...]) -> Tensor:
    """Of each cell's edges along `axis`, the one that meets `corner`."""
    for other, side in enumerate(corner):
        if other != axis:
            edges = edges.narrow(-1 - other, side, edges.shape[-1 - other] - 1)
    return edges
