"""Random numbers and smooth noise for a whole batch at once, on any device."""

import math
from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ..core.fields import lattice, pixel


class Draws:
    """Each draw is (count, channels, 1, ...) or (count, channels, *shape). Lengths are pixels."""

    def __init__(
        self, rng: np.random.Generator, count: int, shape: Sequence[int], device: torch.device
    ) -> None:
        self.rng, self.count, self.shape, self.device = rng, count, tuple(shape), device
        self.dimension = len(shape)
        self._source = torch.Generator(device).manual_seed(int(rng.integers(2**62)))

    def uniform(self, low: float = 0.0, high: float = 1.0, channels: int = 1) -> Tensor:
        drawn = torch.empty(self.count, channels, *[1] * self.dimension, device=self.device)
        return drawn.uniform_(low, high, generator=self._source)

    def between(self, low: float, high: float, channels: int = 1) -> Tensor:
        """Even on a log scale."""
        return self.uniform(math.log(low), math.log(high), channels).exp()

    def chance(self, share: float | Tensor, channels: int = 1) -> Tensor:
        return (self.uniform(channels=channels) < share).float()

    def normal(self, channels: int = 1, shape: Sequence[int] | None = None) -> Tensor:
        size = self.count, channels, *(shape or [1] * self.dimension)
        return torch.randn(size, generator=self._source, device=self.device)

    def noise(
        self, low: float, high: float, channels: int = 1, shape: Sequence[int] | None = None
    ) -> Tensor:
        """Of unit variance, on a grid of `shape`: white noise blurred over `low` to `high`."""
        shape, grain = shape or self.shape, self.between(low, high)
        knots = [min(math.ceil(a / low) + 1, b) for a, b in zip(self.shape, shape, strict=True)]
        return self._filtered(self.normal(channels, knots), shape, grain, 2)

    def blur(self, maps: Tensor, sigma: Tensor) -> Tensor:
        """`sigma` has one channel, or one for each axis."""
        return self._filtered(maps, maps.shape[2:], sigma, 1)

    def rotations(self) -> Tensor:
        """(count, dimension, dimension), evenly spread, and mirrored or not."""
        q, r = np.linalg.qr(self.rng.normal(size=(self.count, self.dimension, self.dimension)))
        return torch.tensor(q * np.sign(r.diagonal(0, 1, 2))[:, None], device=self.device).float()

    def points(self, shape: Sequence[int] | None = None) -> Tensor:
        """(1, dimension, *shape), from the middle."""
        like = torch.empty(0, 0, *self.shape, device=self.device)
        return lattice(shape or self.shape, like) / pixel(like)

    def beyond(self, low: float, high: float) -> Tensor:
        """1 past a straight edge, which is often square, and lies this share of the way out."""
        normal = self.normal(self.dimension)
        normal = F.normalize(normal.lerp(normal**5, self.chance(0.5)))
        reach = (lattice(self.shape, normal) * normal).sum(1, keepdim=True)
        return ((reach - self.uniform(low, high)) * max(self.shape) / 2 + 0.5).clamp(0, 1)

    def ball(self, low: float, high: float) -> Tensor:
        """1 in a ragged one of such a radius, somewhere."""
        points = self.points()
        centre = self.uniform(-0.6, 0.6, self.dimension) * (0.5 - 1 / pixel(points))
        ragged = 1 + self.noise(3, 8) * self.uniform(0, 0.25)
        reach = (points - centre).square().sum(1, keepdim=True).sqrt()
        return (self.between(low, high) * ragged - reach + 0.5).clamp(0, 1)

    def _filtered(self, maps: Tensor, shape: Sequence[int], sigma: Tensor, norm: int) -> Tensor:
        """Each axis in turn comes from the back, through a Gaussian, to the front."""
        sigmas = sigma.flatten(1).expand(-1, self.dimension).T[..., None, None]
        for side, new, width in zip(self.shape[::-1], shape[::-1], sigmas, strict=True):
            here, there = (lattice([n], maps)[0, 0] * side / 2 for n in (new, maps.shape[-1]))
            weights = (((here[:, None] - there) / width).square() / -2).softmax(2)
            weights = F.normalize(F.threshold(weights, 1e-7, 0), norm, 2)
            maps = (maps.flatten(1, -2) @ weights.mT).view(*maps.shape[:-1], new).movedim(-1, 2)
        return maps.contiguous()
