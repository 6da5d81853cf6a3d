"""A short optimisation of a field on the pair itself."""

import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from ..core.fields import compose, pixel
from ..core.filters import along, cosines, gradient, resize
from ..core.similarity import average, ncc
from .pyramid import Level
from .residuals import by_difference, by_information, opposition

_OTHER_CONTRAST = 0.025  # the share of opposed edges from which greys are not compared directly
_MOST_WORK = 12_000_000  # pixels times steps, at one level
_SAME = 0.98  # above this correlation, a joint histogram is too coarse to be exact
# The share of the squared difference that lost tissue must hold, and the most that motion leaves.
_WORTH_TRYING, _UNDONE = 0.5, 0.12
_MOMENTUM, _CAUTION = 0.75, 3.0


class _Plan(NamedTuple):
    residual: Callable[[Tensor, Tensor, Tensor], Tensor]
    steps: tuple[int, ...]  # at each level, the finest first
    stretching: tuple[float, ...]  # the weight of the field's slope beside the dissimilarity
    bending: float  # of its curvature beside its slope, times the share of opposed edges
    trust: float  # the share of the network's own roughness that goes unpunished


_ALIKE = _Plan(by_difference, (18, 8), (0.01, 0.02), 0.0, 0.7)
_SIMILAR_VOLUMES = _Plan(by_information, (14, 8), (0.01, 0.02), 0.0, 0.7)
_UNLIKE = _Plan(by_information, (15, 40, 60), (0.02, 0.03, 0.04), 25.0, 0.3)
_LIGHTLY = 10  # steps for a field that is trusted


def refine_field(
    levels: list[Level],
    field: Tensor,
    stiffness: float,
    counterpart: Tensor | None,
    trusted: bool,
    alike: bool,
) -> Tensor:
    """Improve the network's `field`. A `trusted` one is corrected only a little.

    `alike` says that the images have one contrast. Sparse ones need that: mutual information
    rises when their spots are blown up. What has no `counterpart` does not pull.
    """
    sampled, volume = levels[:2][-1], len(field[0]) == 3  # where noise has been averaged
    shared = sampled if counterpart is None else sampled.weighted(counterpart)
    laid = sampled.fixed[:, :1], *shared.seen(resize(field, sampled.nodes, 1.0))
    opposed, plan = 0.0 if alike else opposition(*laid), _ALIKE
    if opposed >= _OTHER_CONTRAST:
        if volume and counterpart is not None:
            return field  # The edges of two modalities lie apart, and the descent would join them.
        plan = _UNLIKE
    elif volume and not alike and ncc(*laid) < _SAME:
        plan = _SIMILAR_VOLUMES
    if trusted:
        plan = plan._replace(steps=(_LIGHTLY,), trust=1.0)
    follow = partial(_follow, plan, field=field, stiffness=stiffness, opposed=opposed)
    if counterpart is None:
        return follow(levels)
    careful = follow([level.weighted(counterpart) for level in levels])
    # The network can take an organ that has contracted for a lesion. Only motion can be undone.
    lost = resize((counterpart < 0.5).float(), sampled.fixed.shape[2:])
    left = _unexplained(sampled, careful)
    if (left * lost).sum() <= _WORTH_TRYING * left.sum():
        return careful
    bold = follow(levels)
    undone = (_unexplained(sampled, bold) * lost).sum() < _UNDONE * (left * lost).sum()
    return bold if undone else careful


def _unexplained(level: Level, field: Tensor) -> Tensor:
    moved, weights = level.seen(resize(field, level.nodes, 1.0))
    return by_difference(level.fixed[:, :1], moved, weights).square() * weights


def _follow(
    plan: _Plan, levels: list[Level], field: Tensor, stiffness: float, opposed: float
) -> Tensor:
    anchor = plan.trust * field
    for coarseness in reversed(range(min(len(plan.steps), len(levels)))):
        level = levels[coarseness]
        before, held = (resize(each, level.nodes, coarseness) for each in (field, anchor))
        waves = _slope_of_waves(before)
        bending = plan.bending * opposed + _excess(stiffness / 2**coarseness)
        penalty = plan.stretching[coarseness] * stiffness * (waves + bending * waves**2)
        steps = min(plan.steps[coarseness], _MOST_WORK // level.fixed[0, 0].numel())
        after = _optimise(level, before, held, penalty, plan, steps)
        field = field + resize(after - before, field.shape[2:])
    return field


def stiffen(field: Tensor, stiffness: float) -> Tensor:
    """Take out the bends that a stiffness above 1 forbids."""
    if stiffness <= 1:
        return field
    return _cosines(_cosines(field) / (1 + _excess(stiffness) * _slope_of_waves(field) ** 2), True)


def _optimise(
    level: Level, field: Tensor, anchor: Tensor, penalty: Tensor, plan: _Plan, steps: int
) -> Tensor:
    """Descent with momentum. In the cosine domain each step balances pull and penalty exactly."""
    fixed, residual = level.fixed[:, :1], plan.residual
    edges = average(gradient(fixed).square().sum(1, keepdim=True), level.fixed[:, 1:])
    steepness, size, momentum = _CAUTION * edges + 1e-6, pixel(fixed), torch.zeros_like(field)
    for _ in range(steps):
        moved, weights = level.seen(field)
        force = gradient(moved) * (residual(fixed, moved, weights) * weights)
        pull = resize(force, level.nodes, 1.0)
        pull, strain = _cosines(torch.cat([pull, (field - anchor) / size])).chunk(2)
        move = _cosines((pull - penalty * strain) / (steepness + penalty), back=True)
        move = move * (1 + move.square().sum(1, keepdim=True)).rsqrt()  # under a pixel
        momentum = _MOMENTUM * momentum + move * size
        field = compose(field, momentum)
    return field


def _excess(stiffness: float) -> float:
    return max(stiffness**4 - 1, 0)


def _cosines(maps: Tensor, back: bool = False) -> Tensor:
    for axis in range(2, maps.ndim):
        matrix = cosines(maps.shape[axis], maps.device)
        maps = along(maps, axis, matrix.T if back else matrix)
    return maps


def _slope_of_waves(like: Tensor) -> Tensor:
    """The squared slope of each wave of the cosine transform."""
    angles = [math.pi * torch.arange(n, device=like.device) / n for n in like.shape[2:]]
    return torch.stack(torch.meshgrid(*(2 - 2 * a.cos() for a in angles), indexing="ij")).sum(0)
