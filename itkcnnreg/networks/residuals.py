"""Which way each pixel of a moved image should change to be more like the fixed one."""

from collections.abc import Callable
from typing import TypeAlias

import torch
from torch import Tensor

from ..core.fields import sample
from ..core.filters import blur, gradient, halved, resize
from ..core.similarity import average

_BINS = 32

Residual: TypeAlias = Callable[[Tensor], Tensor]
"""Of the moved image, for as long as its greys go with the fixed image's as they did."""


def opposition(fixed: Tensor, moved: Tensor, weights: Tensor) -> float:
    """The share of edges, faint or strong, that rise in one image and fall in the other."""
    first, second = gradient(fixed), gradient(moved)
    sizes = [slope.square().sum(1, keepdim=True) for slope in (first, second)]
    sizes = [size + 0.3 * average(size, weights) + 1e-9 for size in sizes]
    agreement = (first * second).sum(1, keepdim=True) * (sizes[0] * sizes[1]).rsqrt()
    agreement = resize(agreement * weights, halved(fixed.shape[2:]), 2.0)
    return float(-agreement.clamp_max(0).sum() / (agreement.abs().sum() + 1e-12))


def by_difference(fixed: Tensor, moved: Tensor, weights: Tensor) -> Residual:
    """For images of one contrast: their difference, at the moved image's mean and spread."""
    fixed, level = fixed - average(fixed, weights), average(moved, weights)
    wanted, spread = (average(each.square(), weights) + 1e-6 for each in (moved - level, fixed))
    return torch.addcmul(level, fixed, (wanted / spread).sqrt()).sub


def by_information(fixed: Tensor, moved: Tensor, weights: Tensor) -> Residual:
    """For any contrast: the rise of mutual information, scaled to be a difference of greys."""
    both = torch.cat([moved, fixed], 1).flatten(2)[..., None]
    low, high = both.aminmax(dim=2, keepdim=True)
    scale = 0.9 / (high - low + 1e-6)
    greys = (both - low) * scale + 0.05
    columns, rows = (greys[0] * _BINS).int().flatten(1)
    joint = torch.bincount(rows * _BINS + columns, weights.flatten(), _BINS**2)
    joint = blur(joint.view(1, 1, _BINS, _BINS), 1.0) + 0.01 * joint.mean() + 1e-12
    table = gradient((joint / joint.sum(2, keepdim=True)).log())[:, :1] * scale[:, :1] * _BINS
    places, step = (2 * greys - 1).mT, 2 * scale[0, 0, 0]

    def rise(now: Tensor) -> Tensor:
        places[0, 0, 0] = (now.flatten() - low[0, 0, 0]) * step - 0.9
        return sample(table, places).view(now.shape)

    edges = weights * gradient(moved).square().sum(1, keepdim=True)
    table /= average(rise(moved).square(), edges).flatten() + 1
    return rise
