"""Training a rigid model from stacks of sections: its settings, losses and validation."""

import math
import multiprocessing
import os
from abc import abstractmethod
from collections.abc import Sequence
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.optim import Optimizer

from ..compute import beside, mixed_precision, one_blas_thread
from ..core.similarity import mse, ncc
from ..errors import InputError
from ..io.opening import SeriesLike, open_stacks
from ..networks.correlation import match_features
from ..networks.encoder import Features
from ..networks.model import DEFAULT, Model, ModelLike
from ..networks.poses import as_matrices, as_poses, distance, warp
from ..options import Input, Loss, Motion, Network, Schedule, check_choices
from ..progress import Progress, silent
from ..synthetic import phantoms
from .loop import Task
from .muon import optimisers_for
from .pairs import Pairs, Recipe, draw_pairs, in_four_turns
from .run import Run, check_start, given, starting_model
from .specimens import Pool, Specimen, hold_out, load_specimens
from .volumes import Rotations

_FINE_TUNING = 0.2  # of the learning rate
_BATCH = 12
# The correlation network searches all angles, so it is shown larger motions than a regressor.
_CORRELATION = {"rate": 6e-3, "schedule": "linear", "motion": "uniform", "max_angle": 180.0}
_REGRESSOR = {"rate": 2e-3, "schedule": "three-step", "motion": "normal", "max_angle": 45.0}
_PHANTOMS = 1500
_VALIDATION_BATCHES, _VALIDATION_BATCH = 6, 16
_LOST = 0.1  # of a view's half-width


@check_choices
@one_blas_thread()
def train_rigid(
    data: SeriesLike | Sequence[SeriesLike],
    output: str | os.PathLike[str],
    *,
    network: Network | None = None,
    start: ModelLike = None,
    from_scratch: bool = False,
    steps: int | None = None,
    minutes: float | None = None,
    input: Input | None = None,
    blur: float | None = None,
    top_hat: int | None = None,
    window: int = 12,
    motion: Motion | None = None,
    max_angle: float | None = None,
    loss: Loss = "supervised",
    l1: float = 0.0,
    l2: float = 0.0,
    rate: float | None = None,
    schedule: Schedule | None = None,
    batch: int | None = None,
    generated: float = 0.5,
    seed: int = 0,
    workers: int = 0,
    resume: bool = False,
    overwrite: bool = False,
    progress: Progress = silent,
) -> Model:
    """Train a rigid model, write it to `output` and its learning curve beside it as CSV.

    Args:
        data: A stack, or a list of stacks.
        network, start, from_scratch: Training goes on from the shipped weights of `network`, or
            from the model `start`, unless `from_scratch`.
        steps, minutes: How long to train; by default 2000 steps.

    docs/training.md describes the other options. Those left at None suit the network.

    Returns:
        The model as it was written, with its settings and learning curve in `training`.

    Example:
        >>> import tempfile
        >>> from itkcnnreg.synthetic.specimen import larva
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     model = train_rigid(larva(8, 48), f"{folder}/tuned", steps=1, generated=0)
        >>> model.kind, model.training["curve"][-1]["step"]
        ('rigid', 1)
    """
    if min(window, l1, l2, blur or 0, top_hat or 0, max_angle or 0, seed) < 0:
        raise InputError("window, l1, l2, blur, top-hat, max-angle and seed cannot be negative")
    if top_hat in (1, 2):
        raise InputError("top-hat must be at least 3 pixels wide, or nothing is left")
    if not 0 <= generated <= 1 or (batch is not None and batch < 2):
        raise InputError("generated must lie between 0 and 1, and batch be at least 2")
    if workers < 0:
        raise InputError("workers cannot be negative")
    if workers and "fork" not in multiprocessing.get_all_start_methods():
        raise InputError("workers need a system that can fork, such as Linux")
    stacks = open_stacks(data)
    run = Run(output, stacks, steps, minutes, rate, resume, overwrite)
    filters = given(kind=input, blur=blur, top_hat=top_hat)
    model = starting_model(network or DEFAULT, start, from_scratch, filters, seed)
    check_start(model, "rigid", network)
    if model.dimension == 3:
        if filters or motion or max_angle or l1 or l2 or workers or loss != "supervised":
            raise InputError(
                f"{model.architecture}: takes no options of input, motion, loss or workers"
            )
        chosen = given(batch=batch, rate=rate, schedule=schedule, generated=generated, seed=seed)
        usual = {
            "batch": 4,
            "rate": 6e-3 * (1 if from_scratch else _FINE_TUNING),
            "schedule": "linear",
        }
        model = run.begin(model, usual | chosen | {"sections": [len(stack) for stack in stacks]})
        return run.train(model, Rotations(model, load_specimens(stacks, progress)), progress)
    searches = model.architecture == "correlation"
    settings: dict[str, Any] = {"batch": _BATCH, "damage": 1.0 if searches else 0.2}
    settings |= _CORRELATION if searches else _REGRESSOR
    settings["rate"] *= 1 if from_scratch else _FINE_TUNING
    settings |= given(batch=batch, rate=rate, schedule=schedule, motion=motion, max_angle=max_angle)
    settings |= given(window=window, loss=loss, l1=l1, l2=l2, generated=generated, seed=seed)
    model = run.begin(model, settings | {"sections": [len(stack) for stack in stacks]})

    specimens = load_specimens(stacks, progress)
    model.training["aligned"] = [specimen.aligned for specimen in specimens]
    task = (_Correlation if searches else _Regression)(model, specimens)
    if workers:
        task.training.make_all(workers)
    return run.train(model, task, progress, workers)


class RigidTask(Task):
    """Finding the pose between two views of a specimen."""

    def __init__(self, model: Model, specimens: list[Specimen]) -> None:
        super().__init__(model)
        settings = self.settings
        motion = settings["window"], settings["motion"], math.radians(settings["max_angle"])
        self.recipe = Recipe(self.network.side, model.inputs, *motion, settings["damage"])
        phantom = partial(_phantom, textures=0.35 * settings["damage"])
        generated, seed, parts = settings["generated"], settings["seed"], hold_out(specimens)
        self.training = Pool(parts[0], generated, _PHANTOMS, phantom, (seed, 0))
        self.validation = Pool(parts[1], generated, _PHANTOMS, phantom, (seed, 1))

    def loss(self, batch: Any) -> Tensor:
        loss, l1, l2 = self._losses(batch).mean(), self.settings["l1"], self.settings["l2"]
        if l1 or l2:
            weights = torch.cat([p.flatten() for p in self.network.parameters() if p.ndim > 1])
            loss = loss + l1 * weights.abs().sum() + l2 * weights.square().sum()
        return loss

    @torch.no_grad()
    def validate(self) -> dict[str, float]:
        """The median error in pixels of a view, and the share of pairs that are lost."""
        errors = torch.cat([distance(self._predict(p), p.poses) for p in self._validation_pairs])
        error = float(errors.median()) * self.recipe.side / 2
        return {"error": error, "lost": float((errors > _LOST).float().mean())}

    @abstractmethod
    def _predict(self, pairs: Pairs) -> Tensor: ...

    @abstractmethod
    def _losses(self, batch: Any, /) -> Tensor: ...

    @cached_property
    def _validation_pairs(self) -> list[Pairs]:
        rng, batches = np.random.default_rng(self.validation.seed), range(_VALIDATION_BATCHES)
        drawn = [self._pairs(self.validation, _VALIDATION_BATCH, rng) for _ in batches]
        return beside(self.network, drawn)

    def _pairs(self, pool: Pool, count: int, rng: np.random.Generator) -> Pairs:
        return draw_pairs([pool.draw(rng) for _ in range(count)], self.recipe, rng)

    def _pose_loss(self, poses: Tensor, pairs: Pairs) -> Tensor:
        if self.settings["loss"] == "supervised":
            return distance(poses, pairs.poses)
        moved, fixed = warp(pairs.moving[:, :1], poses, pairs.zoom), pairs.fixed[:, :1]
        return mse(fixed, moved) if self.settings["loss"] == "mse" else -ncc(fixed, moved)


class _Regression(RigidTask):
    def optimisers(self) -> list[Optimizer]:
        parameters = list(self.network.parameters())
        return [torch.optim.Adam(parameters, self.settings["rate"], fused=parameters[0].is_cpu)]

    def draw(self, rng: np.random.Generator) -> Pairs:
        return in_four_turns(self._pairs(self.training, self.settings["batch"], rng))

    def _losses(self, pairs: Pairs) -> Tensor:
        return self._pose_loss(self._predict(pairs), pairs)

    def _predict(self, pairs: Pairs) -> Tensor:
        moving = warp(pairs.moving, torch.zeros_like(pairs.poses), pairs.zoom)
        with mixed_precision(self.network):
            poses = self.network(pairs.fixed, moving)
        return torch.cat([poses[:, :1], poses[:, 1:] * pairs.zoom[:, None]], 1)


class _Correlation(RigidTask):
    def optimisers(self) -> list[Optimizer]:
        return optimisers_for(self.network, self.settings["rate"], slower=2)

    def draw(self, rng: np.random.Generator) -> tuple[Pairs, Tensor, Tensor]:
        """Pairs, wrong angles in steps from the true one, and offsets where refinement starts."""
        count = self.settings["batch"]
        pairs = self._pairs(self.training, count, rng)
        rivals = rng.integers(2, self.network.angles // 4, (count, 2))
        offsets = rng.normal(0, [0.03, 0.018, 0.018], (count, 3))
        return pairs, torch.from_numpy(rivals), torch.from_numpy(offsets).float()

    def _losses(self, batch: tuple[Pairs, Tensor, Tensor]) -> Tensor:
        """Teach the coarse maps to find the true pose, and the fine maps to lead back to it."""
        network, (pairs, rivals, offsets) = self.network, batch
        fixed, moving = self._encode(pairs)
        search = network.log_likelihood(
            fixed.coarse, moving.coarse, pairs.zoom, pairs.poses, rivals
        )
        precision = self._pose_loss(_refine(fixed, moving, pairs.poses + offsets, pairs), pairs)
        if self.settings["loss"] == "supervised":  # a log, so that hopeless pairs do not dominate
            precision = (precision * network.side / 2 + 0.15).log()
        # Hard pairs count for less, as some have no answer to be found.
        return 6 * torch.log1p(-search / 4) + precision

    def _predict(self, pairs: Pairs) -> Tensor:
        network, (fixed, moving) = self.network, self._encode(pairs)
        scores = network.correlate(fixed.coarse, network.spectra(moving.coarse), pairs.zoom)
        return _refine(fixed, moving, network.peaks(scores, 2)[0][:, 0], pairs)

    def _encode(self, pairs: Pairs) -> tuple[Features, Features]:
        with mixed_precision(self.network):
            features = self.network.encoder(torch.cat([pairs.fixed, pairs.moving]))
        return features.take(slice(len(pairs.poses))), features.take(slice(len(pairs.poses), None))


def _phantom(rng: np.random.Generator, index: int, textures: float) -> Specimen:
    fills_frame = index < textures * _PHANTOMS
    return Specimen(phantoms.generate(rng, fills_frame).half(), True, fills_frame)


def _refine(fixed: Features, moving: Features, starts: Tensor, pairs: Pairs) -> Tensor:
    return as_poses(match_features(fixed, moving, as_matrices(starts, pairs.zoom), 3).matrices)
