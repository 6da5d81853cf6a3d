"""The task of recovering a known field, which is how the general weights are made."""

from functools import cached_property

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ..compute import device_of
from ..core.fields import inside, pixel, roughness, sample, targets
from ..core.filters import gradient, halved, resize
from ..core.similarity import average
from ..networks.model import Model
from ..networks.pyramid import build_pyramid
from ..networks.unets import Flow
from .distortions import Distorted, Distortions
from .loop import Task
from .specimens import Specimen, hold_out

_VALIDATION_BATCHES = 4
_SHAPES: dict[int, list[tuple[int, ...]]] = {
    2: [(96, 96), (96, 128)],
    3: [(32, 48, 48), (32, 40, 64)],
}


class KnownFields(Task):
    def __init__(self, model: Model, specimens: list[Specimen]) -> None:
        super().__init__(model)
        self.dimension, generated = model.dimension, self.settings["generated"]
        self.training, self.validation = (
            Distortions(part, self.dimension, generated, device_of(self.network))
            for part in hold_out(specimens)
        )
        self.training.check()

    def draw(self, rng: np.random.Generator) -> tuple[Distorted, int]:
        return self._pairs(self.training, rng), 2 + int(rng.random() < 0.25)

    def loss(self, batch: tuple[Distorted, int]) -> Tensor:
        """On log scales, since some pairs are hopeless and others can be exact."""
        pairs, passes = batch
        total, subjects, levels = pairs.truth.new_zeros(()), pairs.subjects, _truths(pairs)
        for flow in self._flows(pairs, passes):
            coarseness = [*levels].index(flow.field.shape[2:])
            truth, weights, counterpart, anatomy = levels[flow.field.shape[2:]]
            distance = _distance(flow.field, truth, pairs)
            loss = (average(distance, weights) + 0.15 * 2**coarseness).log() * (1 - 0.5 * subjects)
            if coarseness < 3:  # Two subjects' shapes are to be matched, whatever made them differ.
                rough = roughness(flow.field - truth).view(subjects.shape)
                loss = loss + 1.5 * subjects * (_mismatch(flow.field, anatomy) + 3 * rough).log()
            if flow.state.numel():
                found, spread = flow.state[:, :1], flow.state[:, 1:2]
                doubt = (distance.detach() / 2**coarseness + 0.03) / spread.exp() + spread
                missed = F.binary_cross_entropy_with_logits(found, counterpart, reduction="none")
                loss = loss + average(0.1 * doubt + missed, weights)
            total = total + loss.mean() * (0.3 if coarseness else 1 / (passes - 1))
        return total

    @torch.no_grad()
    def validate(self) -> dict[str, float]:
        """The median error in pixels."""
        errors = []
        for pairs in self._validation_pairs:
            (truth, weights, *_), *_ = _truths(pairs).values()
            errors.append(
                average(_distance(self._flows(pairs, 2)[-1].field, truth, pairs), weights)
            )
        return {"error": float(torch.cat(errors).median())}

    @cached_property
    def _validation_pairs(self) -> list[Distorted]:
        rng = np.random.default_rng([self.settings["seed"], 0, 1])
        return [self._pairs(self.validation, rng) for _ in range(_VALIDATION_BATCHES)]

    def _pairs(self, source: Distortions, rng: np.random.Generator) -> Distorted:
        shape = rng.permutation(rng.choice(_SHAPES[self.dimension])).tolist()
        return source.draw(rng, self.settings["batch"], shape)

    def _flows(self, pairs: Distorted, passes: int) -> list[Flow]:
        return list(self.network(build_pyramid(pairs.fixed, pairs.moving, self.inputs), passes))


def _truths(pairs: Distorted) -> dict[tuple[int, ...], tuple[Tensor, ...]]:
    """By each level's nodes: the field, its weights, the counterparts, and the masked anatomy."""
    shape = pairs.fixed.shape[2:]
    points, nodes = targets(pairs.truth, shape), halved(shape)
    shown = pairs.fixed[:, 1:] * sample(pairs.moving[:, 1:], points) * inside(points, pairs.moving)
    edges = resize(_steepness(pairs.anatomy[:, :1]).square(), nodes, 2.0).sqrt()
    edges = edges / (edges + 1.5 * average(edges, torch.ones_like(edges)) + 1e-3)
    weights = (0.15 + 2 * edges) * (0.15 + 0.85 * resize(shown, nodes))
    on_nodes = pairs.truth, weights, resize(pairs.counterpart, nodes)
    levels = dict[tuple[int, ...], tuple[Tensor, ...]]()
    levels[nodes] = (*on_nodes, torch.cat([pairs.anatomy, shown * pairs.counterpart], 1))
    while max(nodes) > 3:
        finer, nodes = levels[nodes], halved(nodes)
        levels[nodes] = tuple(resize(each, halved(each.shape[2:]), 1.0) for each in finer)
    return levels


def _distance(field: Tensor, truth: Tensor, pairs: Distorted) -> Tensor:
    """At each node, in the finest pixels."""
    return (((field - truth) / pixel(pairs.fixed)).square().sum(1, keepdim=True) + 1e-4).sqrt()


def _mismatch(field: Tensor, anatomy: Tensor) -> Tensor:
    """About how many pixels the borders of the anatomy still lie apart, and a little more."""
    fixed, moving, weights = anatomy.split(1, 1)
    difference = (fixed - sample(moving, targets(field, fixed.shape[2:]))).abs()
    return average(difference, weights) / (average(_steepness(fixed), weights) + 1e-3) + 0.2


def _steepness(image: Tensor) -> Tensor:
    return gradient(image).square().sum(1, keepdim=True).sqrt()
