"""The deformable network: one MONAI U-Net, applied from the coarsest scale to the finest."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from monai.networks.layers import Conv
from monai.networks.nets import LocalNet, VoxelMorphUNet
from torch import Tensor, nn

from ..core.fields import compose, integrate, pixel
from ..core.filters import resize
from ..options import UNet
from .flow import CHANNELS, flow_features
from .pyramid import Level

# VoxelMorph's channels in (down, up) pairs, then those of its last convolutions.
_COMPACT = {2: ((24, 32, 32, 32, 32, 32), (24, 16)), 3: ((16, 24, 32, 32), (16, 16))}
_CLASSIC = (16, 32, 32, 32, 32, 32), (32, 32, 32, 16, 16)


class FieldNetwork(nn.Module):
    """At each scale it predicts a velocity, whose integral is composed with the field so far."""

    def __init__(self, architecture: UNet, dimension: int) -> None:
        super().__init__()
        self.dimension, self.settings = dimension, {"dimension": dimension}
        width, conv = 16, Conv[Conv.CONV, dimension]
        self.stem = nn.Sequential(  # node by node
            nn.Linear(CHANNELS[dimension], 48), nn.LeakyReLU(0.1, True), nn.Linear(48, width)
        )
        if architecture == "localnet":
            self.unet, self.multiple = _localnet(dimension, width), 4
        else:
            pairs, last = _COMPACT[dimension] if architecture == "voxelmorph" else _CLASSIC
            self.unet = VoxelMorphUNet(dimension, width, last[0], pairs, last[1:])
            self.multiple = 2 ** (len(pairs) // 2)
            layers = [layer for layer in self.modules() if isinstance(layer, conv | nn.Linear)]
            for layer in layers:
                nn.init.kaiming_normal_(layer.weight, 0.5)
            nn.init.zeros_(layers[-1].weight)
            nn.init.zeros_(layers[-1].bias)
        _replace(self, nn.Conv3d, _Conv3d)

    def forward(self, levels: Sequence[Level], passes: int = 1) -> Iterator[Tensor]:
        """The field after each level, coarsest first. All but the finest get `passes` looks."""
        field = levels[0].fixed.new_zeros(len(levels[0].fixed), self.dimension, *levels[-1].nodes)
        for coarseness, level in reversed(list(enumerate(levels))):
            field = resize(field.detach(), level.nodes)
            for _ in range(passes if coarseness else 1):
                velocity = self._velocity(flow_features(level, field, coarseness))
                field = compose(field, integrate(velocity * pixel(level.fixed)))
            yield field

    def _velocity(self, seen: Tensor) -> Tensor:
        shape = seen.shape[2:]
        padding = [width for side in shape[::-1] for width in (0, -side % self.multiple)]
        mixed = self.stem(F.pad(seen, padding).movedim(1, -1).contiguous()).movedim(-1, 1)
        velocity = self.unet(mixed)
        return velocity[(..., *map(slice, shape))].contiguous()


class _Conv3d(nn.Conv3d):
    """Left to choose, torch gives a single small volume a kernel that is several times slower."""

    def __init__(self, plain: Any) -> None:
        window = plain.kernel_size, plain.stride, plain.padding
        super().__init__(plain.in_channels, plain.out_channels, *window, device="meta")
        self.weight, self.bias = plain.weight, plain.bias

    def forward(self, input: Tensor) -> Tensor:
        if not (input.is_cpu and torch.backends.mkldnn.is_available()):
            return super().forward(input)
        shape: Any = self.padding, self.stride, self.dilation, self.groups
        return torch.mkldnn_convolution(input, self.weight, self.bias, *shape)


def _localnet(dimension: int, width: int) -> nn.Module:
    network: Any = LocalNet(
        dimension,
        width,
        num_channel_initial=16 if dimension == 2 else 8,
        extract_levels=(0, 1, 2),  # type: ignore[arg-type]
        out_kernel_initializer="zeros",
        out_channels=dimension,
    )
    network.output_block.mode = "bilinear" if dimension == 2 else "trilinear"
    # One network serves every scale, and no single set of batch statistics fits them all.
    _replace(network, nn.BatchNorm2d | nn.BatchNorm3d, nn.Identity)
    return network


def _replace(network: nn.Module, kind: Any, make: Callable[[Any], nn.Module]) -> None:
    for module in list(network.modules()):
        for name, child in module.named_children():
            if isinstance(child, kind):
                setattr(module, name, make(child))
