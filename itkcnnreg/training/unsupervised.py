"""The task of making pairs look alike, and their labels overlap, with a smooth field."""

from abc import ABC, abstractmethod
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from monai.losses import DiceLoss
from torch import Tensor

from ..compute import beside
from ..core.fields import roughness, warp
from ..core.filters import resize
from ..core.similarity import average, local_correlation, ncc
from ..networks.model import Model
from ..networks.pyramid import Level, build_pyramid
from .loop import Task

SMOOTHNESS = {"ncc": 0.5, "mse": 0.1}
_VALIDATION_PAIRS = 16
_COARSER = 0.5  # each level's weight beside the next finer one's
_DICE = DiceLoss(squared_pred=True, smooth_nr=0.1, smooth_dr=0.1)


class Batch(NamedTuple):
    fixed: Tensor  # (n, 2, *shape): the image and its mask
    moving: Tensor
    labels: list[tuple[Tensor, Tensor] | None]  # each (1, labels, *shape): those in both images


class PairSampler(ABC):
    """Draws pairs of images that lie roughly on one another, some of which have labels."""

    labelled: list[Any]  # the images that can give a labelled pair

    @abstractmethod
    def pair(self, labelled: bool, rng: np.random.Generator) -> Batch: ...

    @abstractmethod
    def validation(self, count: int) -> list[Batch]: ...

    def draw(self, count: int, rng: np.random.Generator) -> Batch:
        """Padded to one shape. Labelled pairs come up at least half of the time, however few."""
        pairs = [self.pair(bool(self.labelled) and rng.random() < 0.5, rng) for _ in range(count)]
        shape = np.max([pair.fixed.shape[2:] for pair in pairs], 0)

        def pad(maps: Tensor) -> Tensor:
            return F.pad(maps, [int(n) for gap in (shape - maps.shape[2:])[::-1] for n in (0, gap)])

        fixed, moving, labels = zip(*pairs, strict=True)
        masks = [both and (pad(both[0]), pad(both[1])) for (both,) in labels]
        return Batch(torch.cat([*map(pad, fixed)]), torch.cat([*map(pad, moving)]), masks)


def masks_of(labels: np.ndarray, names: np.ndarray) -> Tensor:
    """(1, names, *shape): 1 where the label image has each name."""
    return torch.from_numpy(np.equal.outer(names, labels))[None].float()


class Unsupervised(Task):
    def __init__(self, model: Model, images: PairSampler) -> None:
        super().__init__(model)
        self.images = images

    def draw(self, rng: np.random.Generator) -> Batch:
        return self.images.draw(self.settings["batch"], rng)

    def loss(self, batch: Batch) -> Tensor:
        levels = build_pyramid(batch.fixed, batch.moving, self.inputs)
        fields, total = (
            [flow.field for flow in self.network(levels)][::-1],
            batch.fixed.new_zeros(()),
        )
        labels = {index: torch.cat(both) for index, both in enumerate(batch.labels) if both}
        smoothness, dice = self.settings["smoothness"], self.settings["dice"]
        for coarseness, (level, field) in enumerate(zip(levels, fields, strict=True)):
            loss = (self._residual(level, field) + smoothness * roughness(field)).sum()
            for index, both in labels.items() if dice else ():
                labels[index] = both = resize(both, level.fixed.shape[2:], min(coarseness, 1))
                loss = loss + dice * _DICE(warp(both[1:], field[index, None]), both[:1])
            total = total + _COARSER**coarseness * loss / len(batch.fixed)
        return total

    @torch.no_grad()
    def validate(self) -> dict[str, float]:
        """The network alone: the mean NCC and, where both images have labels, the mean Dice."""
        similarity, overlaps = [], []
        for pair in self._validation_pairs:
            levels = build_pyramid(pair.fixed, pair.moving, self.inputs)
            *_, (field, _) = self.network(levels)
            similarity.append(float(ncc(levels[0].fixed[:, :1], *levels[0].seen(field))))
            if both := pair.labels[0]:
                wanted, found = (m[0].flatten(1) > 0.5 for m in (both[0], warp(both[1], field)))
                sizes = wanted.sum(1) + found.sum(1)
                overlaps += (2 * (wanted & found).sum(1) / sizes)[sizes > 0].tolist()
        figures = {"ncc": similarity} | ({"dice": overlaps} if overlaps else {})
        return {name: float(np.mean(values)) for name, values in figures.items()}

    @cached_property
    def _validation_pairs(self) -> list[Batch]:
        return beside(self.network, self.images.validation(_VALIDATION_PAIRS))

    def _residual(self, level: Level, field: Tensor) -> Tensor:
        fixed, (moved, weights) = level.fixed[:, :1], level.seen(field)
        if self.settings["loss"] == "mse":
            return average((fixed - moved).square(), weights).flatten()
        return 1 - average(*local_correlation(fixed, moved, weights, 1.4, 3e-3)).flatten()
