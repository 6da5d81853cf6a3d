"""Generated 2D and 3D tissue, each piece seen twice, for the networks to train on."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ..core.fields import pixel
from .draws import Draws


class Scenes(NamedTuple):
    """Each is (n, 2, *shape) from 0 to 1, for the two views."""

    shown: Tensor
    anatomy: Tensor  # in one contrast, which shows faint borders too
    core: Tensor  # 1 in what is left when the outer layers are stripped


def generate(
    draws: Draws, gap: Tensor, other_contrast: Tensor, ring: Tensor, *, whole: bool = False
) -> Scenes:
    """Views that share no detail finer than `gap`, as neighbouring sections or two people do.

    A hollow organ lies where `ring` is under 1. A `whole` body lies inside the frame.
    """
    painter = _Painter(draws, gap, other_contrast)
    field, paint, edge = painter.field, painter.paint, _edge
    fine = field(1.5, 4)
    depth = _depth(draws, whole) + field(6, 20) * draws.uniform(0.5, 3) + fine * draws.uniform()
    for _ in range(3):  # regions
        region = field(3, 14) + fine * draws.uniform(0, 0.4) - draws.uniform(-0.5, 1.3)
        paint(edge(region * 8), 0.6)
    folds = field(2, 7) + fine * draws.uniform(0, 0.4) - draws.uniform(-0.3, 1.2)
    folds = folds + draws.uniform(0, 2.5) * (depth.relu() / -draws.between(4, 15)).exp()
    folded = draws.chance(0.6)
    paint(edge(folds * 5), folded)
    paint(edge((folds - draws.uniform(0.5, 1.6)) * 5), folded)
    paint(edge((draws.uniform(0.08, 0.3) - field(3, 12).abs()) * 8), 0.3)  # walls
    paint(edge((field(0.8, 2.5) - draws.uniform(0.6, 2)) * 3), 0.3)  # cells
    ring = ring + fine * draws.uniform(0, 0.1)
    paint(edge((draws.uniform(1.15, 1.7) - ring) * 10), 0.75, 0.4)
    paint(edge((1 - ring) * 10), 1, 0.4)

    shelled, dark, thick = draws.chance(0.45), draws.uniform(1, 4), draws.uniform(1.5, 5)
    paint(edge(dark + thick - depth), shelled, 0.8)
    paint(edge(dark / 2 - (depth - thick - dark / 2).abs()), shelled, 0.8)
    core = edge(depth - thick - dark * draws.uniform())
    shown, anatomy = (painter.greys * edge(depth)[:, :, None]).unbind(2)
    texture = field(0.6, 2.5, other_contrast * draws.chance(0.6)) * draws.between(0.004, 0.15)
    shown = shown * (1 + 2 * texture).relu()

    spotted, faint = draws.chance(0.05 * draws.dimension), draws.between(0.01, 0.4)
    spots = _spots(draws) * edge(depth[:, :1] + 100 * (not whole))
    shown = shown.lerp(spots[:, :2] + faint * shown, spotted)
    anatomy = anatomy.lerp(spots[:, 2:] + faint * anatomy, spotted)
    shown, anatomy = draws.blur(torch.cat([shown, anatomy], 1), draws.uniform(0.3, 0.8)).chunk(2, 1)
    return Scenes(shown, anatomy, core)


class _Painter:
    def __init__(self, draws: Draws, gap: Tensor, other_contrast: Tensor) -> None:
        self.draws, self.gap = draws, gap
        self.change = 0.06 + other_contrast * draws.uniform(0.5, 0.94)
        self.greys = self._greys()  # (n, view, shown or anatomy, *shape)

    def field(self, low: float, high: float, unrelated: Tensor | float = 0.0) -> Tensor:
        """Smooth noise for both views. The finer its grain, the less of it they share."""
        first, other = self.draws.noise(low, high, 2).chunk(2, 1)
        shared = (self.gap.square() / (-4 * low * high)).exp() * (1 - unrelated)
        return torch.cat([first, shared * first + (1 - shared**2).sqrt() * other], 1)

    def paint(self, where: Tensor, share: float | Tensor, least: float = 0.15) -> None:
        """Lay another tissue over a `share` of the scenes, with at least this opacity."""
        opacity = self.draws.uniform(least, 1.4).clamp_max(1) * self.draws.chance(share)
        self.greys = self.greys.lerp(self._greys(), (where * opacity)[:, :, None])

    def _greys(self) -> Tensor:
        first, other, anatomy = self.draws.uniform(-0.1, 1, 3).relu().chunk(3, 1)
        shown = torch.cat([first, first.lerp(other, self.change)], 1)
        return torch.stack([shown, first.lerp(anatomy, 0.5).expand_as(shown)], 2)


def _edge(depth: Tensor) -> Tensor:
    return (depth + 0.5).clamp(0, 1)


def _depth(draws: Draws, whole: bool) -> Tensor:
    """Roughly the pixels beneath the surface of an oval or boxy body. Some fill the frame."""
    points = draws.points()
    half = 1 / pixel(points)
    size = draws.uniform(0.7, 0.8) if whole else draws.between(0.65, 2.2)
    axes = half * size * draws.uniform(0.75, 1.25, draws.dimension)
    way = F.normalize(draws.normal(draws.dimension))  # a large body shows one of its sides
    centre = way * (axes - 0.75 * half).relu() * draws.uniform(*(0, 0.1) if whole else (0.7, 1.2))
    power = draws.between(1.7, 3.5)
    reach = ((points - centre) / axes).abs().pow(power).sum(1, keepdim=True).pow(1 / power)
    return (1 - reach) * axes.mean(1, keepdim=True) + 200 * draws.chance(0 if whole else 0.3)


def _spots(draws: Draws) -> Tensor:
    """Nuclei whose brightness changes between the two views, and then all at their usual one."""
    radius = draws.between(1.0, 3.5)
    spacing = torch.maximum(draws.between(7, 24), 3.5 * radius)
    place, usual, change = draws.normal(4, draws.shape).split([1, 1, 2], 1)
    usual = (place < torch.special.ndtri(spacing**-draws.dimension)) * (0.3 + usual.sigmoid())
    spots = torch.cat([usual * (change * draws.between(0.05, 0.6)).exp(), usual], 1)
    return draws.blur(spots, radius) * (2.4 * radius) ** draws.dimension
