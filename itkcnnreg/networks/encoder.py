"""The residual encoder that turns one view of a section into maps to be matched."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from monai.networks.blocks import Convolution, ResidualUnit
from torch import Tensor, nn
from torch.nn.utils import parametrize

_RELU = "relu", {"inplace": True}


class Features(NamedTuple):
    """Maps of a batch of views. Each has unit norm and is zero outside the scanned area."""

    coarse: Tensor  # (n, channels, side / 4, side / 4), for the search
    fine: Tensor  # (n, channels, side / 2, side / 2), for refinement
    valid: Tensor  # (n, 1, side / 2, side / 2): 1 inside the scanned area

    def take(self, index: Tensor | slice) -> "Features":
        return Features(*(part[index] for part in self))


class Encoder(nn.Module):
    """A small ResNet with a top-down path, whose maps turn with the image.

    Every filter is shared between four quarter turns, so quarter turns are exact and training has
    only the angles in between to learn.
    """

    def __init__(self, width: int, coarse_channels: int, fine_channels: int) -> None:
        super().__init__()
        self.stem = _conv(2, width, 6, stride=2)
        self.shallow = _residual(width)
        self.deep = nn.Sequential(
            nn.AvgPool2d(2),
            _conv(width, 2 * width, 3),
            _residual(2 * width),
            _residual(2 * width),
            _conv(2 * width, width, 1, linear=True),
        )
        self.merge = _residual(width)
        self.coarse = _conv(width, coarse_channels, 3, linear=True)
        self.detail = _conv(width, width // 2, 1, linear=True)
        self.context = _conv(width, width // 2, 1, linear=True)
        self.blend = nn.Sequential(nn.ReLU(True), _conv(width // 2, width // 2, 3))
        self.fine = _conv(width // 2, fine_channels, 3, linear=True)
        for layer in [m for m in self.modules() if isinstance(m, nn.Conv2d)]:
            last = layer in (self.coarse.conv, self.fine.conv)
            _share_turns(layer, plain_input=layer is self.stem.conv, plain_output=last)

    def forward(self, views: Tensor) -> Features:
        """`views` is (n, 2, side, side): the standardised image and the mask of its scan."""
        stem = self.stem(views.contiguous(memory_format=torch.channels_last))
        shallow = self.shallow(F.avg_pool2d(stem, 2))
        merged = self.merge(_double(self.deep(shallow)).add_(shallow))
        fine = self.fine(self.blend(_double(self.context(merged)).add_(self.detail(stem))))
        valid = F.avg_pool2d(views[:, 1:], 2)
        coarse = _unit(self.coarse(merged), F.avg_pool2d(valid, 2))
        return Features(coarse, _unit(fine, valid), valid)


class _FourTurns(nn.Module):
    """Expands one free filter into its four quarter turns, by a fixed table of indices.

    Hidden channels come in groups of four, one for each turn. Plain channels, those of the image
    and of the output maps, have no orientation.
    """

    index: Tensor

    def __init__(self, shape: torch.Size, plain_input: bool, plain_output: bool) -> None:
        super().__init__()
        outputs, inputs, side, _ = shape
        self.plain_output = plain_output
        self.free = outputs if plain_output else outputs // 4
        base = torch.arange(self.free * inputs * side * side)
        base = base.view(self.free, -1, 1 if plain_input else 4, side, side)
        rotations = [base.roll(k, 2).rot90(k, (3, 4)).flatten(1, 2) for k in range(4)]
        self.register_buffer("index", torch.stack(rotations, 1), persistent=False)

    def forward(self, free: Tensor) -> Tensor:
        rotations = free.flatten().index_select(0, self.index.flatten()).view(self.index.shape)
        return rotations.mean(1) if self.plain_output else rotations.flatten(0, 1)

    def right_inverse(self, weight: Tensor) -> Tensor:
        return weight[: self.free].flatten(1).clone()


class _FourCopies(nn.Module):
    def forward(self, free: Tensor) -> Tensor:
        return free[:, None].expand(-1, 4).flatten()

    def right_inverse(self, bias: Tensor) -> Tensor:
        return torch.zeros_like(bias[::4])


def _share_turns(layer: nn.Conv2d, *, plain_input: bool, plain_output: bool) -> None:
    nn.init.kaiming_normal_(layer.weight, nonlinearity="linear")
    rotations = _FourTurns(layer.weight.shape, plain_input, plain_output)
    parametrize.register_parametrization(layer, "weight", rotations)
    if not plain_output:
        parametrize.register_parametrization(layer, "bias", _FourCopies())


def _conv(
    inputs: int, outputs: int, side: int, stride: int = 1, linear: bool = False
) -> Convolution:
    padding = (side - stride) // 2
    return Convolution(
        2, inputs, outputs, stride, side, act=_RELU, norm=None, conv_only=linear, padding=padding
    )


def _residual(width: int) -> nn.Module:
    unit = ResidualUnit(2, width, width, act=_RELU, norm=None, last_conv_only=True)
    return nn.Sequential(unit, nn.ReLU(True))


def _double(maps: Tensor) -> Tensor:
    return F.interpolate(maps, scale_factor=2, mode="bilinear")


def _unit(maps: Tensor, valid: Tensor) -> Tensor:
    maps = maps.float().contiguous() * valid
    return maps / torch.linalg.vector_norm(maps, dim=(1, 2, 3), keepdim=True).clamp_min(1e-6)
