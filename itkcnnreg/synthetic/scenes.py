"""Generated 2D and 3D tissue for deformable training, each seen twice."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from ..core.filters import blur, resize

_SIDES = {2: 160, 3: 64}


def noise(rng: np.random.Generator, channels: int, shape: Sequence[int], grain: float) -> Tensor:
    """(1, channels, *shape) of about unit variance: white noise blurred over `grain` pixels."""
    knots = [math.ceil(side / grain) + 1 for side in shape]
    white = torch.from_numpy(rng.standard_normal((1, channels, *knots), np.float32))
    return resize(white, shape, 1.0) * 1.75 ** len(shape)


def between(rng: np.random.Generator, low: float, high: float) -> float:
    """A draw that is even on a log scale."""
    return float(np.exp(rng.uniform(np.log(low), np.log(high))))


def generate(rng: np.random.Generator, dimension: int) -> Tensor:
    """(2, *shape) in 0 to 1: one scene as two neighbouring sections, or two stains, show it."""
    scene = _Scene(rng, (_SIDES[dimension],) * dimension)
    views = scene.spots() if rng.random() < 0.07 * dimension else scene.tissue()
    views = views - views.min()
    return views / views.max().clamp_min(1e-6)


class _Scene:
    def __init__(self, rng: np.random.Generator, shape: tuple[int, ...]) -> None:
        self.rng, self.shape = rng, shape
        self.gap = rng.choice([0, between(rng, 0.3, 2.0)], p=[0.35, 0.65])
        self.other_stain = rng.random() < 0.25

    def field(self, low: float, high: float) -> Tensor:
        """Smooth noise for both views. The finer its grain, the less of it they share."""
        grain = between(self.rng, low, high)
        first, other = noise(self.rng, 2, self.shape, grain)[0]
        shared = math.exp(-((self.gap / grain) ** 2) / 4)
        return torch.stack([first, shared * first + math.sqrt(1 - shared**2) * other])

    def greys(self, count: int) -> Tensor:
        """(2, count) levels in 0 to 1, which differ between the views under another stain."""
        first, other = torch.from_numpy(self.rng.random((2, count), np.float32))
        return torch.stack([first, first.lerp(other, 0.8 if self.other_stain else 0.06)])

    def regions(self, names: Tensor, count: int) -> Tensor:
        return self.greys(count).gather(1, names.flatten(1)).view(names.shape)

    def tissue(self) -> Tensor:
        rng, total = self.rng, torch.zeros(2, *self.shape)
        for _ in range(rng.integers(1, 4)):
            kind = rng.integers(4)
            field = self.field(3, 14) + self.field(1.5, 5) * rng.uniform(0, 0.5)
            if kind == 0:  # folded layers
                borders = torch.tensor(np.sort(rng.normal(0, 0.8, rng.integers(1, 5)))).float()
                part = self.regions(torch.bucketize(field, borders), len(borders) + 1)
            elif kind == 1:  # neighbouring regions
                rivals = [field, *(self.field(2.5, 12) for _ in range(rng.integers(2, 5)))]
                part = self.regions(torch.stack(rivals, -1).argmax(-1), len(rivals))
            elif kind == 2:  # walls
                part = self.regions((field.abs() < rng.uniform(0.08, 0.3)).long(), 2)
            else:  # cells
                part = self.regions((self.field(1, 3) > rng.uniform(0.8, 2)).long(), 2)
            total = total + part * rng.uniform(0.3, 1)
        total = total + self.field(0.8, 3) * between(rng, 0.004, 0.12)
        if rng.random() < 0.6:  # an organ on an empty slide
            outline = self.field(10, 30) + self.field(2, 8) * rng.uniform(0, 0.3)
            total = (total + rng.uniform(0.1, 1)) * (outline > rng.uniform(-0.8, 0.3))
        return blur(total[None], 0.7)[0]

    def spots(self) -> Tensor:
        """Nuclei whose brightness changes between the views, some of them with fibres."""
        rng, radius = self.rng, round(between(self.rng, 1.0, 3.5), 1)
        spacing = max(between(rng, 8, 26), 3.5 * radius)
        count = math.ceil(math.prod(self.shape) / spacing ** len(self.shape))
        light = rng.uniform(0.3, 1, count)
        light = light * np.exp(rng.normal(0, between(rng, 0.05, 0.6), (2, count)))
        light *= rng.random((2, count)) > 0.04
        points = torch.zeros(2, math.prod(self.shape))
        points[:, rng.integers(points.shape[1], size=count)] = torch.tensor(light).float()
        views = blur(points.view(1, 2, *self.shape), radius)[0]
        views = views / views.max().clamp_min(1e-9)
        if rng.random() < 0.35:
            away = torch.stack([self.field(7, 16) for _ in self.shape[1:]]).square().sum(0)
            views = views + torch.exp(-(away * 60).clamp_max(30)) * between(rng, 0.05, 0.5)
        return views + self.field(4, 15).relu() * between(rng, 0.002, 0.08)
