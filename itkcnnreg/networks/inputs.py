"""What a network is shown: a standardised image, or its edges."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from skimage.filters import threshold_otsu
from torch import Tensor

from ..core.filters import blur
from ..core.similarity import standardise
from ..options import Input


@dataclass(frozen=True)
class Inputs:
    """The filters that a model was trained with. Lengths are in pixels of its view."""

    kind: Input = "image"
    blur: float = 1.0  # the Gaussian's standard deviation, before edges are taken
    top_hat: int = 0  # removes what is wider than this; 0 is off

    def __call__(self, signal: Tensor, valid: Tensor) -> Tensor:
        """Network input (n, 2, side, side) from views (n, 1, side, side) with zero background."""
        image = standardise(signal, valid)
        if self.top_hat:
            image = image - _dilate(-_dilate(-image, self.top_hat), self.top_hat)
        if self.kind != "image":
            image = sobel(blur(image, self.blur)) * -_dilate(-valid, 2 * self.blur + 3)
            image = image / image.amax((1, 2, 3), keepdim=True).clamp_min(1e-6)
        if self.kind == "edges-otsu":
            levels = [float(threshold_otsu(edges.cpu().numpy())) for edges in image]
            image = image * (image > image.new_tensor(levels).view(-1, 1, 1, 1))
        return torch.cat([image, valid], 1)


def sobel(images: Tensor) -> Tensor:
    kernel = images.new_tensor([[-1, 0, 1], [-2, 0, 2], [-1, 0, 1]])
    kernels = torch.stack([kernel, kernel.T])[:, None]
    gradient = F.conv2d(F.pad(images, (1,) * 4, "replicate"), kernels)
    return gradient.square().sum(1, keepdim=True).sqrt()


def _dilate(images: Tensor, width: float) -> Tensor:
    half = int(width) // 2
    rows = F.max_pool2d(images, (1, 2 * half + 1), 1, (0, half))
    return F.max_pool2d(rows, (2 * half + 1, 1), 1, (half, 0))
