"""Networks that look at both images at once and regress the pose between them."""

import math

import torch
from monai.networks import nets
from monai.networks.blocks import Convolution
from torch import Tensor, nn

_VGG_DEPTHS = {"vgg16": (2, 2, 3, 3, 3), "vgg19": (2, 2, 4, 4, 4)}
_VGG_WIDTHS = (16, 32, 64, 128, 128)  # a quarter of the originals
_VGG_DENSE = 256  # what a half-precision file of 5 MB leaves room for


class Regressor(nn.Module):
    """VGG16, VGG19, ResNet50 or the small FCN, with batch normalisation. It starts at no motion."""

    def __init__(self, name: str, side: int = 64) -> None:
        super().__init__()
        self.side, self.settings = side, {"side": side}
        if name == "resnet50":
            self.body, self.head = _resnet50()
        else:
            self.body, self.head = _fcn(side) if name == "fcn" else _vgg(_VGG_DEPTHS[name], side)
        for parameter in self.head.parameters():
            nn.init.zeros_(parameter)

    def forward(self, fixed: Tensor, moving: Tensor) -> Tensor:
        """Poses (n, 3) from views (n, channels, side, side), of which the first channel is used."""
        both = torch.cat([fixed[:, :1], moving[:, :1]], 1)
        features = self.body(both.contiguous(memory_format=torch.channels_last))
        with torch.autocast("cpu", enabled=False):
            return self.head(features.float()).flatten(1) * 0.25


def _block(inputs: int, outputs: int, kernel: int, stride: int = 1) -> Convolution:
    return Convolution(2, inputs, outputs, stride, kernel, act="relu", norm="batch", bias=False)


def _vgg(depths: tuple[int, ...], side: int) -> tuple[nn.Module, nn.Module]:
    layers, channels = nn.Sequential(), 2
    for depth, width in zip(depths, _VGG_WIDTHS, strict=True):
        for _ in range(depth):
            layers.append(_block(channels, width, 3))
            channels = width
        layers.append(nn.MaxPool2d(2))
    layers.append(nn.Flatten())
    for inputs in (channels * (side // 32) ** 2, _VGG_DENSE):
        layers.extend([nn.Linear(inputs, _VGG_DENSE), nn.BatchNorm1d(_VGG_DENSE), nn.ReLU()])
    return layers, nn.Linear(_VGG_DENSE, 3)


def _resnet50() -> tuple[nn.Module, nn.Module]:
    body = nets.ResNet(
        "bottleneck",
        [3, 4, 6, 3],
        [16, 32, 64, 128],
        spatial_dims=2,
        n_input_channels=2,
        conv1_t_stride=2,
        feed_forward=False,
        bias_downsample=False,
    )
    for name, parameter in body.named_parameters():
        if name.endswith("bn3.weight"):  # every block starts as its shortcut, which trains faster
            nn.init.zeros_(parameter)
    return body, nn.Linear(512, 3)


def _fcn(side: int) -> tuple[nn.Module, nn.Module]:
    """Seven 5×5 filters a layer and no pooling, as in Sloan, Goatman and Siebert (2018)."""
    halvings = int(math.log2(side)) - 1
    body = nn.Sequential(*(_block(7 if k else 2, 7, 5, stride=2) for k in range(halvings)))
    return body, nn.Conv2d(7, 3, 3, stride=2, padding=1)
