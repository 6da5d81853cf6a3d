"""Every method that the comparison runs, by name."""

from collections.abc import Callable
from functools import partial

import peers
import SimpleITK as sitk
import torch
import torch.nn.functional as F

import itkcnnreg
from itkcnnreg.core.filters import blur
from itkcnnreg.networks.encoder import Features
from itkcnnreg.networks.inputs import Inputs
from itkcnnreg.options import Input
from itkcnnreg.synthetic.sectioning import Slides

Aligner = Callable[[Slides, bool], list[sitk.Transform]]
"""Given the slides, and whether they may lie at any angle."""


class Unlearned(torch.nn.Module):
    """Stands in for the encoder: the input itself, with its broad shading taken off."""

    def forward(self, views: torch.Tensor) -> Features:
        valid = F.avg_pool2d(views[:, 1:], 2)
        image = F.avg_pool2d(views[:, :1], 2)
        coarse = F.avg_pool2d((image - blur(image, 4)) * valid, 2)
        fine = (image - blur(image, 2)) * valid
        return Features(*(F.normalize(m.flatten(1)).view(m.shape) for m in (coarse, fine)), valid)


def _ours(threads: int, *, always_search: bool = False, **options: object) -> Aligner:
    """Methods that search by restarting are spared that cost where sections lie nearly upright."""
    if options.get("method", "learned") == "learned":
        options["model"] = itkcnnreg.load_model(options.get("model"))

    def align(slides: Slides, any_angle: bool) -> list[sitk.Transform]:
        search = always_search or any_angle
        return itkcnnreg.align_stack(slides.images, search=search, **options).transforms

    return align


def _unlearned(kind: Input, threads: int) -> Aligner:
    model = itkcnnreg.Model.untrained("correlation", Inputs(kind))
    model.network.encoder = Unlearned()
    return _ours(threads, always_search=True, model=model)


def _peer(make: Callable[[int], peers.Pairwise], needs_start: bool, threads: int) -> Aligner:
    match = make(threads)

    def align(slides: Slides, any_angle: bool) -> list[sitk.Transform]:
        blank = [index for index, points in enumerate(slides.tissue) if not len(points)]
        rotations = needs_start * (36 if any_angle else 1)
        return peers.chain(match, slides.images, blank, rotations=rotations)

    return align


CONTENDERS: dict[str, Callable[[int], Aligner]] = {
    "default": partial(_ours, always_search=True),
    "intensities": partial(_unlearned, "image"),
    "edges": partial(_unlearned, "edges"),
    **{name: partial(_ours, model=name) for name in ("vgg16", "vgg19", "resnet50", "fcn")},
    "chamfer": partial(_ours, method="chamfer"),
    "mattes": partial(_ours, method="mattes"),
    "mattes-chain": partial(_ours, method="mattes", strategy="middle-out"),
    "pystackreg": partial(_peer, peers.stackreg, True),
    "elastix": partial(_peer, peers.elastix, True),
    "elastix-default": partial(_peer, partial(peers.elastix, tuned=False), True),
    "sift": partial(_peer, peers.sift, False),
}
