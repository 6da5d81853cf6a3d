"""The task of making pairs look alike, and their labels overlap, with a smooth field."""

from dataclasses import dataclass
from functools import cached_property
from typing import Protocol

import numpy as np
import torch
from monai.losses import DiceLoss
from torch import Tensor
from torch.optim import Optimizer

from ..compute import beside
from ..core.fields import roughness, warp
from ..core.filters import blur, halved, resize
from ..core.similarity import average, ncc
from ..networks.inputs import Inputs
from ..networks.pyramid import Level, build_pyramid
from ..networks.unets import FieldNetwork
from ..options import Loss
from .collection import Batch
from .muon import optimisers_for

SMOOTHNESS = {"ncc": 0.5, "mse": 0.1}
_VALIDATION_PAIRS = 16
_COARSER = 0.5  # each level's weight beside the next finer one's
_DICE = DiceLoss(squared_pred=True, smooth_nr=0.1, smooth_dr=0.1)


class Pairs(Protocol):
    def draw(self, count: int, rng: np.random.Generator) -> Batch: ...

    def validation(self, count: int) -> list[Batch]: ...


@dataclass
class Unsupervised:
    network: FieldNetwork
    inputs: Inputs
    images: Pairs
    batch: int
    rate: float
    objective: Loss
    smoothness: float
    dice: float

    def optimisers(self) -> list[Optimizer]:
        return optimisers_for(self.network, self.rate)

    def draw(self, rng: np.random.Generator) -> Batch:
        return self.images.draw(self.batch, rng)

    def loss(self, batch: Batch) -> Tensor:
        levels = build_pyramid(batch.fixed, batch.moving, self.inputs)
        fields, total = list(self.network(levels))[::-1], batch.fixed.new_zeros(())
        labels = {index: torch.cat(both) for index, both in enumerate(batch.labels) if both}
        for coarseness, (level, field) in enumerate(zip(levels, fields, strict=True)):
            losses = self._residual(level, field) + self.smoothness * roughness(field)
            loss = losses.sum()
            for index, both in labels.items() if self.dice else ():
                labels[index] = both = resize(both, level.fixed.shape[2:], min(coarseness, 1))
                loss = loss + self.dice * _DICE(warp(both[1:], field[index, None]), both[:1])
            total = total + _COARSER**coarseness * loss / self.batch
        return total

    @torch.no_grad()
    def validate(self) -> dict[str, float]:
        """The network alone: the mean NCC and, where both images have labels, the mean Dice."""
        similarity, overlaps = [], []
        for pair in self._validation_pairs:
            levels = build_pyramid(pair.fixed, pair.moving, self.inputs)
            *_, field = self.network(levels)
            similarity.append(float(ncc(levels[0].fixed[:, :1], *levels[0].seen(field))))
            if both := pair.labels[0]:
                wanted, found = (
                    both[0][0].flatten(1) > 0.5,
                    warp(both[1], field)[0].flatten(1) > 0.5,
                )
                sizes = wanted.sum(1) + found.sum(1)
                overlaps += (2 * (wanted & found).sum(1) / sizes)[sizes > 0].tolist()
        figures = {"ncc": similarity} | ({"dice": overlaps} if overlaps else {})
        return {name: float(np.mean(values)) for name, values in figures.items()}

    @cached_property
    def _validation_pairs(self) -> list[Batch]:
        return beside(self.network, self.images.validation(_VALIDATION_PAIRS))

    def _residual(self, level: Level, field: Tensor) -> Tensor:
        """(n,). MONAI's local NCC takes no mask, and is unstable on a flat background."""
        fixed, (moved, weights) = level.fixed[:, :1], level.seen(field)
        if self.objective == "mse":
            return average((fixed - moved).square(), weights).flatten()
        terms = torch.cat([fixed, moved, fixed.square(), moved.square(), fixed * moved], 1)
        sums = blur(
            resize(torch.cat([terms * weights, weights], 1), halved(fixed.shape[2:]), 1.1), 1.4
        )
        cover = sums[:, 5:]
        f, m, ff, mm, fm = (sums[:, :5] / (cover + 1e-3)).split(1, 1)
        squared = (fm - f * m).square() / (
            ((ff - f * f).relu() + 3e-3) * ((mm - m * m).relu() + 3e-3)
        )
        return 1 - average(squared, cover).flatten()
