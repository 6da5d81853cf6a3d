"""Learned descriptors of both images, and how well they agree at nearby displacements."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from monai.networks.blocks import Convolution
from torch import Tensor, nn

from ..core.fields import pixel, warp
from ..core.filters import resize
from .pyramid import Level

_REACH = 2  # nodes, each way along each axis
_CHANNELS = {2: (24, 12), 3: (16, 8)}


class Costs(nn.Module):
    def __init__(self, dimension: int) -> None:
        super().__init__()
        hidden, last = _CHANNELS[dimension]
        self.channels = (2 * _REACH + 1) * dimension + 7
        self.encoder = nn.Sequential(
            Convolution(dimension, 1, hidden, 2, 4, act="leakyrelu", norm=None, padding=1),
            Convolution(dimension, hidden, last, conv_only=True),
        )

    def describe(self, level: Level) -> Level:
        """On the level's nodes: vectors no longer than 1."""
        both = torch.cat(list(level))
        padding = [width for side in both.shape[:1:-1] for width in (0, side % 2)]
        found = self.encoder(2 * F.pad(both[:, :1], padding, "replicate")).float().contiguous()
        found = found * ((_dot(found, found) + 0.1).rsqrt() * resize(both[:, 1:], level.nodes))
        return Level(*found.chunk(2))

    def forward(self, described: Level, field: Tensor, unmoved: Tensor) -> Tensor:
        """The cost volume around `field`, then how far that has gone, and `unmoved`."""
        fixed, moving = described.fixed, warp(described.moving, field)
        here, costs = _dot(fixed, moving), []
        for axis, side in enumerate(fixed.shape[2:], 2):
            widths = [0, 0] * (fixed.ndim - 1 - axis) + [_REACH] * 2
            padded = F.pad(moving, widths)
            shifts = (k for k in range(2 * _REACH + 1) if k != _REACH)
            costs += [_dot(fixed, padded.narrow(axis, k, side)) for k in shifts]
        gone = (field / pixel(field)).tanh()
        return torch.cat([3 * (torch.cat(costs, 1) - here), 2 * here, gone, unmoved], 1)


def agreement_unmoved(described: Sequence[Level]) -> list[Tensor]:
    """For each level, how well the two finest agree with no field at all.

    A coarse level cannot tell a smaller brain from one without its skull. The detail can.
    """
    shape = described[0].fixed.shape[2:]
    parts = [
        resize(torch.cat([_dot(a, b), _dot(a, a), _dot(b, b)], 1), shape)
        for a, b in (described[0], described[:2][-1])
    ]
    maps = [2 * torch.cat(parts, 1)]
    for level in described[1:]:
        maps.append(resize(maps[-1], level.fixed.shape[2:], 1.0))
    return maps


def _dot(first: Tensor, second: Tensor) -> Tensor:
    return (first * second).sum(1, keepdim=True)
