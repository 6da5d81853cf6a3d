"""The stack trial, with the variants of our methods that have no name in `itkcnnreg benchmark`."""

from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F

import itkcnnreg
from itkcnnreg.core.filters import blur
from itkcnnreg.networks.encoder import Features
from itkcnnreg.networks.inputs import Inputs
from itkcnnreg.options import Input


class Plain(torch.nn.Module):
    """Stands in for the encoder: the input itself, with its broad shading taken off."""

    def forward(self, views: torch.Tensor) -> Features:
        valid = F.avg_pool2d(views[:, 1:], 2)
        image = F.avg_pool2d(views[:, :1], 2)
        coarse = F.avg_pool2d((image - blur(image, 4)) * valid, 2)
        fine = (image - blur(image, 2)) * valid
        return Features(*(F.normalize(m.flatten(1)).view(m.shape) for m in (coarse, fine)), valid)


class Unlearned(itkcnnreg.Model):
    """The default's search with no network."""

    def __init__(self, kind: Input) -> None:
        super().__init__(**vars(itkcnnreg.Model.untrained("correlation", Inputs(kind))))
        self.kind_of_input, self.network.encoder = kind, Plain()

    def __reduce__(self) -> tuple:
        return Unlearned, (self.kind_of_input,)


BESIDE_PEERS = {
    "default": "learned",
    **{name: name for name in ("sift", "pystackreg", "itk-mattes", "elastix", "elastix-default")},
}
OTHERS = {
    "intensities": {"model": Unlearned("image")},
    "edges": {"model": Unlearned("edges")},
    **{name: name for name in ("vgg16", "vgg19", "resnet50", "fcn", "chamfer", "mattes")},
    "mattes-chain": {"method": "mattes", "strategy": "middle-out"},
}


def stacks(data: Path, output: Path, only: list[str] | None, **options: Any) -> list[dict]:
    methods = {k: v for k, v in (BESIDE_PEERS | OTHERS).items() if not only or k in only}
    volume = data / "volumes" / "embryo.tif"
    return itkcnnreg.benchmark(volume, output, methods=methods, **options)
