"""A short optimisation of a field on the pair itself."""

import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from ..core.fields import compose, pixel, warp
from ..core.filters import along, blur, cosines, gradient, resize
from ..core.similarity import average, ncc
from .pyramid import Level
from .residuals import Residual, by_difference, by_information, opposition
from .unets import Flow

_OTHER_CONTRAST = 0.025  # the share of opposed edges from which greys are not compared directly
_MOST_WORK = 12_000_000  # pixels times steps, at one level
_SAME = 0.96  # above this correlation, a joint histogram is too coarse to be exact
# The share of the squared difference that lost tissue must hold, and the most that motion leaves.
_WORTH_TRYING, _UNDONE = 0.5, 0.12
_CAUTION = 2.5  # times the usual squared gradient: the curvature that a step assumes
_POOL = {2: 0.0, 3: 1.0}  # the blur of the pull on a node, in pixels; at 0 its own pixels' mean
_REFITTED = 5  # steps for which the overlap and the relation between the greys are kept


class _Plan(NamedTuple):
    residual: Callable[[Tensor, Tensor, Tensor], Residual]
    steps: tuple[int, ...]  # at each level, the finest first
    stretching: tuple[float, ...]  # the weight of the field's slope beside the dissimilarity
    bending: float  # of its curvature beside its slope, times the share of opposed edges
    trust: float  # the share of the network's own roughness that goes unpunished
    broad: float = 0.0  # nodes; roughness that is finer than this is not trusted at all
    levelling: float = 0.5  # how far strong edges lose their greater say
    momentum: float = 0.7


_ALIKE = _Plan(by_difference, (11, 6), (0.01, 0.02), 0.0, 1.0, broad=5.0)
_UNLIKE = _Plan(
    by_information, (14, 35, 50), (0.02, 0.03, 0.04), 15.0, 0.0, levelling=0.0, momentum=0.82
)
_ALIKE_VOLUMES = _Plan(by_difference, (18, 6), (0.003, 0.02), 0.0, 1.0)
_SIMILAR_VOLUMES = _Plan(by_information, (12, 6), (0.01, 0.02), 0.0, 0.7)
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
    elif volume:
        plan = _ALIKE_VOLUMES if alike or ncc(*laid) >= _SAME else _SIMILAR_VOLUMES
    if trusted:
        plan = plan._replace(steps=(_LIGHTLY,), trust=1.0, broad=0.0)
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


def lost_share(level: Level, flow: Flow) -> float:
    """Of the difference that remains, how much lies where the network sees no counterpart."""
    if flow.counterpart is None:
        return 0.0
    left = _unexplained(level, flow.field)
    return float(average(resize(1 - flow.counterpart, left.shape[2:]), left))


def _unexplained(level: Level, field: Tensor) -> Tensor:
    moved, weights = level.seen(resize(field, level.nodes, 1.0))
    return by_difference(level.fixed[:, :1], moved, weights)(moved).square() * weights


def _follow(
    plan: _Plan, levels: list[Level], field: Tensor, stiffness: float, opposed: float
) -> Tensor:
    anchor = plan.trust * blur(field, plan.broad)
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
    fixed, mask = level.fixed.split(1, 1)
    edges = gradient(fixed).square().sum(1, keepdim=True)
    usual = average(edges, mask) + 1e-7
    # So one length of step suits strong and faint edges alike, and far fewer steps are needed.
    say = 1 / (1 + blur(edges, 1.0) * (plan.levelling / usual))
    say *= usual / (average(edges * say, mask) + 1e-7)
    steepness, size, momentum = _CAUTION * usual, pixel(fixed), torch.zeros_like(field)
    response = 1 / (steepness + penalty)
    for step in range(steps):
        if step % _REFITTED:
            moved = warp(level.moving[:, :1], field)
        else:
            moved, weights = level.seen(field)
            residual, weights = plan.residual(fixed, moved, weights), weights * say
        pull = resize(
            gradient(moved) * (residual(moved) * weights), level.nodes, _POOL[fixed.ndim - 2]
        )
        strain = (field - anchor) / size
        move = _cosines(_cosines(pull.addcmul_(strain, steepness)) * response, back=True) - strain
        move *= (1 + move.square().sum(1, keepdim=True)).rsqrt()  # under a pixel
        momentum = (plan.momentum * momentum).addcmul_(move, size)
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
