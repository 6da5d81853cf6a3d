"""The deformable stage: a field between two images that have been laid on one another."""

from dataclasses import dataclass
from typing import Self

import numpy as np
import SimpleITK as sitk
import torch
from torch import Tensor

from ..compute import beside, device
from ..core.displacement import to_transform
from ..core.fields import pixel
from ..core.folds import fade, unfold
from ..core.geometry import Grid
from ..networks.demons import polish, stiffen
from ..networks.inputs import Inputs
from ..networks.model import Model
from ..networks.pyramid import build_pyramid
from ..networks.unets import FieldNetwork


@dataclass(frozen=True)
class Deformable:
    network: FieldNetwork
    inputs: Inputs
    stiffness: float
    refine: bool
    knows_labels: bool  # then the network sees more than the greys do, and is corrected less
    alike: bool  # whether the images are known to have one contrast

    @classmethod
    def of(cls, model: Model, stiffness: float, refine: bool, alike: bool = False) -> Self:
        assert isinstance(model.network, FieldNetwork)
        knows_labels = bool(model.training.get("settings", {}).get("dice"))
        return cls(model.network.to(device()), model.inputs, stiffness, refine, knows_labels, alike)

    @torch.inference_mode()
    def __call__(self, fixed: Tensor, moving: Tensor) -> Tensor:
        """The field, on half as many nodes a side, between maps (1, 2, *shape) on one grid."""
        levels = build_pyramid(*beside(self.network, (fixed, moving)), self.inputs)
        passes = 2 if self.refine and not self.knows_labels else 1
        field = stiffen(list(self.network(levels, passes))[-1], self.stiffness)
        if self.refine:
            field = polish(
                levels, field, self.stiffness, trusted=self.knows_labels, alike=self.alike
            )
        return field.cpu()

    @torch.inference_mode()
    def predict(self, fixed: Tensor, moving: Tensor) -> Tensor:
        """The network's own answer."""
        levels = build_pyramid(*beside(self.network, (fixed, moving)), self.inputs)
        return list(self.network(levels))[-1].cpu()


def export(field: Tensor, grid: Grid, canvas: Grid) -> sitk.DisplacementFieldTransform:
    """A field over `grid` as an ITK transform."""
    return to_transform(*one_to_one(field, grid, canvas))


@torch.inference_mode()
def one_to_one(field: Tensor, grid: Grid, canvas: Grid) -> tuple[np.ndarray, Grid]:
    """A field over `grid` as one in its own pixels that folds nowhere, with its nodes.

    ITK's displacement jumps to zero off the field's grid, so the grid is made to reach past
    `canvas`, which lies along the same axes, and the field fades out on the way.
    """
    nodes, field = grid.resized(field.shape[:1:-1]), field / pixel(field)
    indices, margins = nodes.to_index(canvas.corners), []
    for axis, side in enumerate(nodes.size):
        beyond = max(-indices[:, axis].min(), indices[:, axis].max() - side + 1)
        across = field[0, axis].movedim(-1 - axis, 0)[[0, -1]].abs().max()
        margins.append(int(np.ceil(max(beyond + 1, 2.5 * float(across) + 3))))
    return unfold(fade(field, margins))[0].numpy(), nodes.padded(margins)
