"""What a rigid network is asked to do: its losses, its optimisers and its validation."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.optim import Optimizer

from ..compute import beside
from ..core.similarity import mse, ncc
from ..networks.correlation import CorrelationNetwork, match_features
from ..networks.encoder import Features
from ..networks.poses import as_matrices, as_poses, distance, warp
from ..networks.regressors import Regressor
from ..options import Loss
from .muon import optimisers_for
from .pairs import Pairs, Recipe, draw_pairs, in_four_turns
from .specimens import Pool

_VALIDATION_BATCHES, _VALIDATION_BATCH = 6, 16
_LOST = 0.1  # of a view's half-width


class _Drawn(NamedTuple):
    pairs: Pairs
    rivals: Tensor = torch.zeros(0)  # wrong angles to score, in steps from the true one
    slips: Tensor = torch.zeros(0)  # from the true poses to where refinement starts


@dataclass
class RigidTask:
    network: CorrelationNetwork | Regressor
    training: Pool
    validation: Pool
    recipe: Recipe
    batch: int
    rate: float
    objective: Loss
    l1: float
    l2: float

    def optimisers(self) -> list[Optimizer]:
        parameters = list(self.network.parameters())
        if isinstance(self.network, Regressor):
            return [torch.optim.Adam(parameters, self.rate, fused=parameters[0].is_cpu)]
        return optimisers_for(self.network, self.rate, slower=2)

    def draw(self, rng: np.random.Generator) -> _Drawn:
        pairs = self._pairs(self.training, self.batch, rng)
        if isinstance(self.network, Regressor):
            return _Drawn(in_four_turns(pairs))
        rivals = rng.integers(2, self.network.angles // 4, (self.batch, 2))
        slips = rng.normal(0, [0.03, 0.018, 0.018], (self.batch, 3))
        return _Drawn(pairs, torch.from_numpy(rivals), torch.from_numpy(slips).float())

    def loss(self, drawn: _Drawn) -> Tensor:
        if isinstance(self.network, Regressor):
            loss = self._pose_loss(_regress(self.network, drawn.pairs), drawn.pairs).mean()
        else:
            loss = self._correlation_loss(self.network, *drawn)
        if self.l1 or self.l2:
            weights = torch.cat([p.flatten() for p in self.network.parameters() if p.ndim > 1])
            loss = loss + self.l1 * weights.abs().sum() + self.l2 * weights.square().sum()
        return loss

    @torch.no_grad()
    def validate(self) -> dict[str, float]:
        """The median error in pixels of a view, and the share of pairs that are lost."""
        errors = torch.cat([distance(self._predict(p), p.poses) for p in self._validation_pairs])
        return {
            "error": float(errors.median()) * self.recipe.side / 2,
            "lost": float((errors > _LOST).float().mean()),
        }

    @cached_property
    def _validation_pairs(self) -> list[Pairs]:
        rng = np.random.default_rng(self.validation.seed)
        drawn = (
            self._pairs(self.validation, _VALIDATION_BATCH, rng) for _ in range(_VALIDATION_BATCHES)
        )
        return beside(self.network, list(drawn))

    def _pairs(self, pool: Pool, count: int, rng: np.random.Generator) -> Pairs:
        return draw_pairs(pool.draw(count, rng), self.recipe, rng)

    def _predict(self, pairs: Pairs) -> Tensor:
        if isinstance(self.network, Regressor):
            return _regress(self.network, pairs)
        fixed, moving = _encode(self.network, pairs)
        scores = self.network.correlate(
            fixed.coarse, self.network.spectra(moving.coarse), pairs.zoom
        )
        return _refine(fixed, moving, self.network.peaks(scores, 2)[0][:, 0], pairs)

    def _correlation_loss(
        self, network: CorrelationNetwork, pairs: Pairs, rivals: Tensor, slips: Tensor
    ) -> Tensor:
        """Teach the coarse maps to find the true pose, and the fine maps to lead back to it."""
        fixed, moving = _encode(network, pairs)
        search = network.log_likelihood(
            fixed.coarse, moving.coarse, pairs.zoom, pairs.poses, rivals
        )
        precision = self._pose_loss(_refine(fixed, moving, pairs.poses + slips, pairs), pairs)
        if self.objective == "supervised":  # on a log scale, so that hopeless pairs do not dominate
            precision = (precision * network.side / 2 + 0.15).log()
        # Hard pairs count for less, as some have no answer to be found.
        return (6 * torch.log1p(-search / 4) + precision).mean()

    def _pose_loss(self, poses: Tensor, pairs: Pairs) -> Tensor:
        if self.objective == "supervised":
            return distance(poses, pairs.poses)
        moved, fixed = warp(pairs.moving[:, :1], poses, pairs.zoom), pairs.fixed[:, :1]
        return mse(fixed, moved) if self.objective == "mse" else -ncc(fixed, moved)


def _mixed_precision(pairs: Pairs) -> torch.autocast:
    native = pairs.poses.is_cpu and torch.cpu.get_capabilities().get("avx512_bf16")
    return torch.autocast("cpu", enabled=bool(native))


def _regress(network: Regressor, pairs: Pairs) -> Tensor:
    moving = warp(pairs.moving, torch.zeros_like(pairs.poses), pairs.zoom)
    with _mixed_precision(pairs):
        poses = network(pairs.fixed, moving)
    return torch.cat([poses[:, :1], poses[:, 1:] * pairs.zoom[:, None]], 1)


def _encode(network: CorrelationNetwork, pairs: Pairs) -> tuple[Features, Features]:
    with _mixed_precision(pairs):
        features = network.encoder(torch.cat([pairs.fixed, pairs.moving]))
    return features.take(slice(len(pairs.poses))), features.take(slice(len(pairs.poses), None))


def _refine(fixed: Features, moving: Features, starts: Tensor, pairs: Pairs) -> Tensor:
    return as_poses(match_features(fixed, moving, as_matrices(starts, pairs.zoom), 3).matrices)
