"""A short optimisation of a field on the pair itself."""

import math
from collections.abc import Sequence
from functools import lru_cache

import torch
from torch import Tensor

from ..metrics import ncc
from .fields import compose, pixel
from .filters import along, blur, resize, slopes
from .greys import match_greys
from .pyramid import Level, average

P = dict(
    steps=(10, 10, 8),
    lam=0.01,
    coarse=1.0,
    anchor=0.3,
    rob=2,
    pre=3.0,
    mom=0.75,
    curve=0,
    win=0,
    wgain=1,
    power=0,
    keep=1,
    renorm=1,
    esm=1,
    pool=1.0,
    bend=0.5,
    pin=0,
)


def polish(levels: Sequence[Level], field: Tensor, stiffness: float) -> Tensor:
    start = field
    for coarseness, steps in reversed(list(enumerate(P["steps"][: len(levels)]))):
        if not steps:
            continue
        level = levels[coarseness]
        coarse = resize(field, level.nodes, coarseness * 1.0)
        found = _descend(
            level,
            coarse,
            resize(start, level.nodes, coarseness * 1.0),
            steps,
            P["lam"] * P["coarse"] ** coarseness * stiffness**2,
        )
        field = (
            resize(found, start.shape[2:])
            + P.get("keep", 0) * (field - resize(coarse, start.shape[2:]))
            if coarseness
            else found
        )
    return field


def _descend(level: Level, field: Tensor, start: Tensor, steps: int, lam: float) -> Tensor:
    fixed, (moved, weights) = level.fixed[:, :1], level.seen(field)
    if P["curve"]:
        moving = match_greys(level.moving[:, :1], moved, fixed, weights)
        level = Level(level.fixed, torch.cat([moving, level.moving[:, 1:]], 1))
        moved, weights = level.seen(field)
    fixed = fixed - average(fixed, weights)
    mean = average(moved, weights)
    fixed = (
        fixed
        * (
            (average((moved - mean).square(), weights) + 1e-6)
            / (average(fixed.square(), weights) + 1e-6)
        ).sqrt()
        + mean
    )
    still, slope = slopes(fixed), slopes(moved)
    likeness = float(ncc(fixed, moved, weights).clamp(0.1, 0.97)) ** 2
    P["seen"] = P.get("seen", []) + [float(likeness)]
    odds = (1 - likeness) / likeness / 0.13
    lam = lam * odds ** P["power"]
    stiff = _roughness(level.nodes, field.device)
    stiff = lam * (stiff + P["bend"] * max(odds - 1, 0) * stiff**2 + P["pin"])
    curvature = (
        P["pre"] * average(((still + slope) / 2).square().sum(1, keepdim=True), weights) + 1e-6
    )
    size, momentum = pixel(fixed), torch.zeros_like(field)
    for step in range(steps):
        if step:
            moved, weights = level.seen(field)
            slope = slopes(moved)
        if P["renorm"] and step % 3 == 2:
            fixed = fixed - average(fixed, weights)
            mean = average(moved, weights)
            fixed = (
                fixed
                * (
                    (average((moved - mean).square(), weights) + 1e-6)
                    / (average(fixed.square(), weights) + 1e-6)
                ).sqrt()
                + mean
            )
        misfit = fixed - moved
        if P["win"]:
            misfit = misfit - P["wgain"] * resize(
                blur(resize(misfit * weights, level.nodes, 1.0), P["win"] / 2), misfit.shape[2:]
            )
        misfit = misfit * weights * (1 + (misfit / P["rob"]).square()).rsqrt()
        force = resize(still.lerp(slope, P["esm"]) * misfit, level.nodes, P["pool"])
        force, bend = _cosines(torch.cat([force, (field - P["anchor"] * start) / size])).chunk(2)
        move = _cosines((force - stiff * bend) / (curvature + stiff), back=True)
        move = move * (1 + move.square().sum(1, keepdim=True)).rsqrt()
        momentum = P["mom"] * momentum + move * size
        field = compose(field, momentum)
    return field


def _cosines(maps: Tensor, back: bool = False) -> Tensor:
    for axis in range(2, maps.ndim):
        basis = _basis(maps.shape[axis], maps.device)
        maps = along(maps, axis, basis.T if back else basis)
    return maps


@lru_cache(32)
def _basis(side: int, device: torch.device) -> Tensor:
    steps = torch.arange(side, device=device)
    waves = torch.cos(math.pi * steps[:, None] * (steps + 0.5) / side)
    return waves / waves.norm(dim=1, keepdim=True)


def _roughness(shape: Sequence[int], device: torch.device) -> Tensor:
    lines = [2 - 2 * torch.cos(math.pi * torch.arange(n, device=device) / n) for n in shape]
    return torch.stack(torch.meshgrid(*lines, indexing="ij")).sum(0)
