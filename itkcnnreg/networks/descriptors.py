"""Descriptors of each pixel that ignore contrast: plain ones, and a 3D encoder's."""

import itertools

import torch
from monai.networks.blocks import Convolution
from torch import Tensor, nn

from ..core.filters import blur, gradient
from ..core.similarity import average, standardise
from .unets import quicken

# Edges above this share of the usual gradient all count alike. Were it higher, a brain's outline
# would settle on the stronger one of a scalp.
_FAINTEST = 0.25
_GREYS = 0.3  # the weight of grey levels, which tell like ends apart but mislead between contrasts


def in_gradients(maps: Tensor) -> Tensor:
    """Masked maps (n, 2, *shape) with their grey levels in units of the tissue's usual gradient."""
    values, mask = maps.split(1, 1)
    values = standardise(values, torch.ones_like(mask), bright=False)
    slopes = gradient(values).square().sum(1, keepdim=True).sqrt()
    return torch.cat([values / (average(slopes, slopes.sqrt() * mask) + 1e-9), mask], 1)


def orientations(maps: Tensor) -> Tensor:
    """The traceless tensor of each normalised gradient, and the band-passed grey; then the mask.

    Two such tensors' product is the squared cosine between the gradients, less its chance value.
    """
    values, mask = maps.split(1, 1)
    slopes = gradient(values)
    slopes = slopes * (slopes.square().sum(1, keepdim=True) + _FAINTEST**2).rsqrt()
    x, y, *z = slopes.square().unbind(1)
    parts = [(x - y) / 2, *((x + y - 2 * each) / 12**0.5 for each in z)]
    parts += [a * b for a, b in itertools.combinations(slopes.unbind(1), 2)]
    parts.append(_GREYS * (values - blur(values, 1.5))[:, 0].tanh())
    return torch.cat([torch.stack(parts, 1) * mask, mask], 1)


class VolumeEncoder(nn.Module):
    """Learns what to add to `orientations`, and where to believe them. It is called as they are."""

    dimension = 3

    def __init__(self) -> None:
        super().__init__()
        self.settings: dict[str, int] = {}
        self.layers = nn.Sequential(
            Convolution(3, 8, 16, act="leakyrelu", norm=None),
            Convolution(3, 16, 8, kernel_size=1, act="leakyrelu", norm=None),
            Convolution(3, 8, 8, dilation=2, act="leakyrelu", norm=None),
            Convolution(3, 8, 8, conv_only=True),
        )
        quicken(self)

    def forward(self, maps: Tensor) -> Tensor:
        plain, mask = orientations(maps).split([6, 1], 1)
        seen = torch.cat([4 * plain, (maps[:, :1] / 3).tanh() * mask, 1 - mask], 1)
        gate, found = self.layers(seen.contiguous(memory_format=torch.channels_last_3d)).split(
            [1, 7], 1
        )
        found = found / 4 + nn.functional.pad(plain, (0, 0) * 3 + (0, 1))
        return torch.cat([found * (gate.sigmoid() * mask), mask], 1).contiguous()
