"""The task of recovering a known field, which is how the general weights are made."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor
from torch.optim import Optimizer

from ..compute import beside
from ..core.fields import pixel
from ..core.filters import resize
from ..core.similarity import average
from ..networks.inputs import Inputs
from ..networks.pyramid import build_pyramid
from ..networks.unets import FieldNetwork
from .distortions import Distorted, DistortedPairs
from .muon import optimisers_for

_VALIDATION_BATCHES = 12


@dataclass
class KnownFields:
    network: FieldNetwork
    inputs: Inputs
    training: DistortedPairs
    validation: DistortedPairs
    batch: int
    rate: float

    def optimisers(self) -> list[Optimizer]:
        return optimisers_for(self.network, self.rate)

    def draw(self, rng: np.random.Generator) -> Distorted:
        return self.training.draw(self.batch, rng)

    def loss(self, pairs: Distorted) -> Tensor:
        """The field's error and the clean pair's misfit, on log scales: some pairs are hopeless."""
        cleans = build_pyramid(pairs.clean_fixed, pairs.clean_moving, Inputs())
        total = pairs.fixed.new_zeros(())
        for coarseness, field in enumerate(self._fields(pairs)):
            total = total + (0.6 if coarseness else 1) * (_error(field, pairs) + 0.5).log().mean()
            if coarseness < 3:
                moved, weights = cleans[coarseness].seen(field)
                residual = ((cleans[coarseness].fixed[:, :1] - moved).square() + 1e-3).sqrt()
                residual = (average(residual, weights) + 0.08).log().mean()
                total = total + (0.6 if coarseness else 1.5) * residual
        return total

    @torch.no_grad()
    def validate(self) -> dict[str, float]:
        """The median error in pixels."""
        errors = [_error(self._fields(pairs)[0], pairs) for pairs in self._validation_pairs]
        return {"error": float(torch.cat(errors).median())}

    @cached_property
    def _validation_pairs(self) -> list[Distorted]:
        rng = np.random.default_rng(self.validation.seed)
        drawn = [self.validation.draw(self.batch, rng) for _ in range(_VALIDATION_BATCHES)]
        return beside(self.network, drawn)

    def _fields(self, pairs: Distorted) -> list[Tensor]:
        """The finest first."""
        return list(self.network(build_pyramid(pairs.fixed, pairs.moving, self.inputs)))[::-1]


def _error(field: Tensor, pairs: Distorted) -> Tensor:
    """For each pair, the mean distance in pixels from the truth as this field's nodes see it."""
    nodes = field.shape[2:]
    ratio = round(max(pairs.truth.shape[2:]) / max(nodes))
    truth, weights = (resize(m, nodes, ratio // 2) for m in (pairs.truth, pairs.weights))
    squares = ((field - truth) / pixel(pairs.fixed)).square().sum(1, keepdim=True)
    return average((squares + 1e-3).sqrt(), weights)
