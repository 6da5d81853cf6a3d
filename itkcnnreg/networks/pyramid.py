"""Two images on one grid, brought to the same greys and reduced to every scale."""

from typing import NamedTuple

import torch
from torch import Tensor

from ..core.fields import inside, sample, targets
from ..core.filters import blur, gradient, halved, resize, smoothed
from ..core.similarity import average, ncc
from .inputs import Inputs

_COARSEST = 12  # the least pixels along the longest side
_INVERTED = -0.3  # images that correlate below this have opposite contrast


class Level(NamedTuple):
    """Each is (n, 2, *shape): the image, and 1 where it was scanned."""

    fixed: Tensor
    moving: Tensor

    @property
    def nodes(self) -> tuple[int, ...]:
        """The shape of this level's field."""
        return halved(self.fixed.shape[2:])

    def weighted(self, weights: Tensor) -> "Level":
        """With the fixed image's mask multiplied by these, which may lie on another grid."""
        image, mask = self.fixed.split(1, 1)
        mask = mask * resize(weights, mask.shape[2:])
        return self._replace(fixed=torch.cat([image, mask], 1))

    def seen(self, field: Tensor) -> tuple[Tensor, Tensor]:
        """The moving image through `field`, and the weight of each pixel that both images show."""
        points = targets(field, self.fixed.shape[2:])
        moved = sample(self.moving, points)
        weights = 2 * self.fixed[:, 1:] * moved[:, 1:].detach() * inside(points, self.moving) - 1
        return moved[:, :1], weights.relu()


def build_pyramid(fixed: Tensor, moving: Tensor, inputs: Inputs) -> list[Level]:
    """From images with their masks, (n, 2, *shape), in any units. The finest level is first."""
    overlap = fixed[:, 1:] * moving[:, 1:]
    fixed, moving = (_standardise(image, overlap, inputs) for image in (fixed, moving))
    inverted = ncc(fixed[:, :1], moving[:, :1], overlap) < _INVERTED
    moving[:, 0] *= (1 - 2 * inverted).view(-1, *[1] * (moving.ndim - 2))
    shape = fixed.shape[2:]
    levels = [smoothed(torch.cat([fixed, moving]), shape, 0.5)]
    while max(coarser := halved(shape, len(levels))) >= _COARSEST:
        levels.append(smoothed(levels[-1], coarser, 1.1))
    return [Level(*both.chunk(2)) for both in levels]


def _standardise(view: Tensor, overlap: Tensor, inputs: Inputs) -> Tensor:
    """Structure of about unit height, however little of the image it covers."""
    image, valid = view[:, :1], view[:, 1:]
    if inputs.kind == "edges":
        smooth = blur(image * valid, inputs.blur) / (blur(valid, inputs.blur) + 1e-6)
        image = gradient(smooth).square().sum(1, keepdim=True).sqrt()
    image = image - average(image, overlap)
    image = image / image.abs().amax(tuple(range(2, image.ndim)), keepdim=True).clamp_min(1e-30)
    power = image.square() * overlap
    height = average(image.abs(), power / average(power, overlap).clamp_min(1e-12))
    image = (image / height.clamp_min(1e-6)).clamp(-20, 20)
    arcsinh = (image.abs() + (image.square() + 1).sqrt()).log() * image.sign()  # torch's is slower
    return torch.cat([arcsinh, valid], 1)
