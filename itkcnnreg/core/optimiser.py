"""Gauss-Newton on batches of linear transforms, of any model and in any dimension.

Matrices (n, dimension + 1, dimension + 1) take the fixed image's coordinates, -1 to 1 between its
edges, to the moving image's. Each step is composed on the fixed side, so the handedness and the
order of the axes do not matter. Everything here is differentiable.
"""

import itertools
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from .fields import lattice, resampled
from .filters import along, resize
from .models import RIGID, TransformModel
from .similarity import dot

_LONGEST_STEP = 2.0  # pixels; a gradient says nothing of what lies further off
_THINNEST = 8  # pixels along an axis, of which the two outer ones have no gradient


class Optimum(NamedTuple):
    matrices: Tensor
    similarity: Tensor  # (n,), from 0 to 1, before the last step
    information: Tensor  # (n, parameters, parameters): inverse covariance, up to a factor


Linearisation = Callable[..., tuple[Tensor, Tensor, Tensor]]
"""From matrices and the batch's data to the normal matrix, its right-hand side, and the similarity.

The unknowns are the entries, row by row, of a small affine motion of the fixed image's points.
"""


def gauss_newton(
    linearise: Linearisation,
    matrices: Tensor,
    data: Sequence[Tensor],
    model: TransformModel,
    extent: Sequence[float],
    steps: int,
    tolerance: float,
) -> Optimum:
    """`extent` is the fixed image's, x first, in square pixels, as `tolerance` is.

    Each of the batch stops once its step is shorter than that. `data` is given along the batch,
    or once for all.
    """
    generators = _generators(model, tuple(extent), matrices.device)
    basis, unit = generators[:, :-1].flatten(1), torch.eye(len(generators), device=matrices.device)
    rows, found = torch.arange(len(matrices), device=matrices.device), None
    for _ in range(steps):
        normal, right, similarity = linearise(matrices, *data)
        normal = basis @ normal @ basis.T
        damping = 1e-4 * normal.diagonal(dim1=1, dim2=2).mean(1).view(-1, 1, 1) + 1e-9
        normal = normal + damping * unit
        step = torch.linalg.solve(normal, right @ basis.T)
        lengths = step.norm(dim=1) * (max(extent) / 2)
        step = step / (lengths[:, None] / _LONGEST_STEP).clamp_min(1)
        motion, product = (step @ generators.flatten(1)).view(matrices.shape), matrices
        for order in (4, 3, 2, 1):  # its exponential; steps are short, and torch's own is slow
            product = torch.baddbmm(matrices, product, motion, alpha=1 / order)
        matrices = product
        better = Optimum(matrices, similarity, normal)
        if found and len(rows) < len(found.matrices):
            parts = zip(found, better, strict=True)
            better = Optimum(*(old.index_copy(0, rows, new) for old, new in parts))
        found, going = better, (lengths >= tolerance).nonzero()[:, 0]
        if not len(going):
            break
        if len(going) < len(rows):
            data = [part.index_select(0, going) if len(part) > 1 else part for part in data]
            rows, matrices = rows[going], matrices[going]
    assert found
    return found


def match_maps(
    fixed: Tensor,
    moving: Tensor,
    matrices: Tensor,
    steps: int,
    *,
    model: TransformModel = RIGID,
    extent: Sequence[float] | None = None,
    tolerance: float = 0.0,
) -> Optimum:
    """Make maps (n or 1, channels and a mask, *shape) of equal strength agree.

    By default the fixed maps' pixels are square.
    """
    extent = extent or fixed.shape[:1:-1]
    fixed = resize(fixed, [max(side, _THINNEST) for side in fixed.shape[2:]])
    return gauss_newton(_differences, matrices, (fixed, moving), model, extent, steps, tolerance)


def _differences(matrices: Tensor, fixed: Tensor, moving: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Gradients come from both maps alike, and pixels that disagree much more than the rest (tears,
    dust, anatomy that changes) lose their say.
    """
    shape = fixed.shape[2:]
    strides, interior, powers, picks, scales = _layout(shape, fixed.device)
    warped, fixed = resampled(moving, matrices, shape).flatten(2), fixed.flatten(2)

    def shifted(values: Tensor, by: int = 0) -> Tensor:
        """With rows laid end to end, every slice is contiguous. `interior` hides the wrap."""
        return values[..., strides[-1] + by : values.shape[-1] - strides[-1] + by]

    mask = fixed[:, -1] * warped[:, -1].detach()
    overlap = shifted(mask) - 2 * len(strides)
    for stride in strides:
        overlap = overlap + shifted(mask, stride) + shifted(mask, -stride)
    overlap = overlap.relu() * interior  # falls quickly to 0 unless all neighbours are valid

    both = fixed[:, :-1] + warped[:, :-1]
    residual = shifted(fixed[:, :-1]) - shifted(warped[:, :-1])
    gradients = [shifted(both, stride) - shifted(both, -stride) for stride in strides]
    factors = [*itertools.combinations_with_replacement(gradients, 2)]
    products = [dot(a, b) for a, b in factors + [(each, residual) for each in gradients]]
    edges = sum(p for p, (a, b) in zip(products, factors, strict=False) if a is b) * overlap
    squares = dot(residual, residual)
    agreed = (dot(shifted(both), shifted(both)) * overlap).sum(1, keepdim=True)
    disagreed = (squares * overlap).sum(1, keepdim=True)
    similarity = (agreed - disagreed) / (agreed + disagreed + 1e-20)
    typical = (squares * edges).sum(1, keepdim=True) / (edges.sum(1, keepdim=True) + 1e-20)
    typical = typical + 1e-6 * agreed / len(interior) + 1e-20

    sums = torch.stack(products, 1) * (overlap / (typical + squares))[:, None]
    sums = sums.view(*sums.shape[:2], -1, *shape[1:])
    for axis, matrix in reversed(list(enumerate(powers, 2))):
        sums = along(sums, axis, matrix)
    system = sums.flatten(1)[:, picks] * scales
    # What the maps do not share inflates the curvature, so weak matches take longer steps.
    shared = similarity.detach().clamp(0.3, 1)
    return system[..., :-1], system[..., -1] * (1 + shared) / (2 * shared), similarity[:, 0]


@lru_cache(8)
@torch.inference_mode(False)  # training may meet the cached tensors later
def _layout(
    shape: tuple[int, ...], device: torch.device
) -> tuple[list[int], Tensor, list[Tensor], Tensor, Tensor]:
    """Strides, x first; the inner pixels; powers 0 to 2 of each axis's coordinates; and which sum
    of products against those powers, times what, is each entry of the normal equations.
    """
    dimension, like = len(shape), torch.zeros(0, device=device)
    strides = np.cumprod([1, *shape[:0:-1]]).tolist()
    interior = F.pad(like.new_ones([side - 2 for side in shape]), (1, 1) * (dimension - 1))
    lines = [lattice([side], like).flatten() for side in shape]
    powers = [torch.stack([x**0, x, x * x]) for x in (lines[0][1:-1], *lines[1:])]
    products = [*itertools.combinations_with_replacement(range(dimension), 2)]
    products += [(axis, dimension) for axis in range(dimension)]  # with the residual
    place, slope = [*3 ** np.arange(dimension), 0], [side / 8 for side in shape[::-1]] + [1]
    rows = [*itertools.product(range(dimension), range(dimension + 1))]
    pairs = [[(*row, *column) for column in (*rows, (dimension, dimension))] for row in rows]
    start = {pair: k * 3**dimension for k, pair in enumerate(products)}
    picks = [
        [start[min(i, j), max(i, j)] + place[a] + place[b] for i, a, j, b in row] for row in pairs
    ]
    scales = like.new_tensor([[slope[i] * slope[j] for i, _, j, _ in row] for row in pairs])
    return strides, interior.flatten(), powers, torch.tensor(picks, device=device), scales


@lru_cache(16)
@torch.inference_mode(False)
def _generators(model: TransformModel, extent: tuple[float, ...], device: torch.device) -> Tensor:
    """In the fixed image's coordinates, for parameters in half-lengths of its longest side."""
    aspect = np.array([*np.divide(extent, max(extent)), 1])
    generators = model.generators(len(extent)) * aspect / aspect[:, None]
    return torch.tensor(generators, dtype=torch.float32, device=device)
