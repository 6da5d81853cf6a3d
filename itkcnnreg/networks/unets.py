"""The deformable network: one MONAI U-Net, applied from the coarsest scale to the finest."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from monai.networks import nets
from monai.networks.layers import Conv
from torch import Tensor, nn

from ..core.fields import compose, integrate, pixel
from ..core.filters import resize
from ..options import UNet
from .costs import Costs, agreement_unmoved
from .flow import CHANNELS, flow_features
from .pyramid import Level

# VoxelMorph's channels in (down, up) pairs, then those of its last convolutions.
_COMPACT = {2: ((24, 32, 32, 32, 32, 32), (24, 16)), 3: ((16, 24, 32, 32), (16, 16))}
_CLASSIC = (16, 32, 32, 32, 32, 32), (32, 32, 32, 16, 16)
_GAIN = 0.15  # at full strength, a step of training would move the whole field by a pixel
MEMORY = {2: 14, 3: 5}  # with the velocity, these fill a processor's vectors


class Flow(NamedTuple):
    """After supervised training, the `state` begins with two maps that have a meaning.

    They are the log odds that a node has a counterpart, and the log of its error in pixels.
    """

    field: Tensor
    state: Tensor

    @property
    def counterpart(self) -> Tensor | None:
        """The chance, at each node, that both images show what lies there."""
        return self.state[:, :1].sigmoid() if self.state.numel() else None


class FieldNetwork(nn.Module):
    """At each scale it predicts a velocity, whose integral is composed with the field so far.

    With `memory` it hands that many maps on to its next look, and sees learned descriptors too.
    """

    def __init__(self, architecture: UNet, dimension: int, memory: int = 0) -> None:
        super().__init__()
        self.dimension, self.memory = dimension, memory
        self.settings = {"dimension": dimension, "memory": memory}
        conv, inputs, hidden, width = Conv[Conv.CONV, dimension], CHANNELS[dimension], 48, 16
        if memory:
            self.costs = Costs(dimension)
            self.attention, self.context = nn.Linear(hidden, 1), nn.Linear(hidden, width)
            inputs += self.costs.channels + memory
        self.stem = nn.Sequential(  # node by node
            nn.Linear(inputs, hidden), nn.LeakyReLU(0.1, True), nn.Linear(hidden, width)
        )
        if architecture == "localnet":
            self.unet, self.multiple = _localnet(dimension, width, dimension + memory), 4
        else:
            pairs, last = _COMPACT[dimension] if architecture == "voxelmorph" else _CLASSIC
            unet: Any = nets.VoxelMorphUNet(dimension, width, last[0], pairs, last[1:])
            head = unet.net[-1].final_conv_out.conv = conv(last[-1], dimension + memory, 3, 1, 1)
            self.unet, self.multiple = unet, 2 ** (len(pairs) // 2)
            for layer in self.modules():
                if isinstance(layer, conv | nn.Linear):
                    nn.init.kaiming_normal_(layer.weight, 0.5)
            with torch.no_grad():
                head.weight[:dimension], head.bias[:] = 0, 0
        quicken(self)

    def forward(self, levels: Sequence[Level], passes: int = 1) -> Iterator[Flow]:
        """The answer after each pass, coarsest first. The finest level may get one fewer."""
        sizes = [self.dimension, self.memory]
        like = levels[0].fixed
        field, state = like.new_zeros(len(like), sum(sizes), *levels[-1].nodes).split(sizes, 1)
        described = [*map(self.costs.describe, levels)] if self.memory else []
        unmoved = agreement_unmoved(described) if self.memory else []
        for coarseness, level in reversed(list(enumerate(levels))):
            field, state = resize(torch.cat([field, state], 1), level.nodes).split(sizes, 1)
            for _ in range(passes if coarseness else max(passes - 1, 1)):
                field = field.detach()
                seen = [flow_features(level, field, coarseness)]
                if self.memory:
                    seen.append(self.costs(described[coarseness], field, unmoved[coarseness]))
                    seen.append(2 * (state / 3).tanh())
                velocity, state = self._look(torch.cat(seen, 1)).split(sizes, 1)
                field = compose(field, integrate(velocity * pixel(level.fixed)))
                yield Flow(field, state)

    @torch.no_grad()
    def take_over(self, simpler: "FieldNetwork") -> None:
        """Give the same fields as a network of this design that has no memory."""
        own = dict(self.named_parameters())
        for weight in self.context.parameters():
            weight.zero_()
        for name, weight in simpler.named_parameters():
            own[name][: len(weight)] = 0
            gain = _GAIN if len(weight) < len(own[name]) else 1
            own[name][tuple(map(slice, weight.shape))] = weight / gain

    def _look(self, seen: Tensor) -> Tensor:
        shape = seen.shape[2:]
        padding = [width for side in shape[::-1] for width in (0, -side % self.multiple)]
        nodes = F.pad(seen, padding).movedim(1, -1).contiguous()
        with torch.autocast("cuda", torch.bfloat16, self.training and _has_bfloat16(seen)):
            hidden = self.stem[:2](nodes)
            mixed = self.stem[2](hidden)
            if self.memory:  # what the pair is like as a whole
                weights = self.attention(hidden).flatten(1, -2).sigmoid()
                whole = weights.mT @ hidden.flatten(1, -2) / (weights.sum(1, keepdim=True) + 1e-3)
                mixed = mixed + self.context(whole).view(len(seen), *[1] * len(shape), -1)
            found = self.unet(mixed.movedim(-1, 1)) * (_GAIN if self.memory else 1)
        return found[(..., *map(slice, shape))].float().contiguous()


def _has_bfloat16(maps: Tensor) -> bool:
    return maps.is_cuda and torch.cuda.is_bf16_supported(including_emulation=False)


def quicken(network: nn.Module) -> None:
    _replace(network, nn.Conv3d, _Conv3d)


class _Conv3d(nn.Conv3d):
    """Left to choose, torch gives a single small volume a kernel that is several times slower."""

    def __init__(self, plain: Any) -> None:
        window = plain.kernel_size, plain.stride, plain.padding, plain.dilation
        super().__init__(plain.in_channels, plain.out_channels, *window, device="meta")
        self.weight, self.bias = plain.weight, plain.bias

    def forward(self, input: Tensor) -> Tensor:
        if not (input.is_cpu and torch.backends.mkldnn.is_available()):
            return super().forward(input)
        shape: Any = self.padding, self.stride, self.dilation, self.groups
        return torch.mkldnn_convolution(input, self.weight, self.bias, *shape)


def _localnet(dimension: int, width: int, outputs: int) -> nn.Module:
    network: Any = nets.LocalNet(
        dimension,
        width,
        num_channel_initial=16 if dimension == 2 else 8,
        extract_levels=(0, 1, 2),  # type: ignore[arg-type]
        out_kernel_initializer="zeros",
        out_channels=outputs,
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
