"""The training loop that every network shares: schedule, validation, checkpoints and resuming."""

import itertools
import sys
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.utils.data import DataLoader

from ..compute import beside
from ..errors import InputError
from ..io.staging import staged_file
from ..networks.model import Model
from ..options import Schedule
from ..progress import Progress
from .muon import optimisers_for

_WARM_UP = 30  # steps
_MOST_FAILURES = 50  # non-finite steps in a row


class Task(ABC):
    """What a model is asked to do, under the settings in its `training` record."""

    def __init__(self, model: Model) -> None:
        self.network: Any = model.network
        self.inputs, self.settings = model.inputs, model.training["settings"]

    def optimisers(self) -> list[Optimizer]:
        return optimisers_for(self.network, self.settings["rate"])

    @abstractmethod
    def draw(self, rng: np.random.Generator) -> Any:
        """A new batch, on the CPU."""

    @abstractmethod
    def loss(self, batch: Any, /) -> Tensor: ...

    @abstractmethod
    def validate(self) -> dict[str, float]: ...


def fit(
    model: Model,
    task: Task,
    progress: Progress,
    *,
    workers: int = 0,
    checks: int = 20,
    checkpoint: Path | None = None,
    state: dict[str, Tensor] | None = None,
) -> None:
    """Train in place, going on from the last row of `model.training["curve"]` and from `state`.

    Each step's batch depends only on the seed and the step, so a resumed run repeats a whole one.
    It is validated `checks` times, each with a checkpoint.
    """
    network, optimisers = model.network, task.optimisers()
    _restore(optimisers, state or {})  # which replaces their groups, so take those afterwards
    groups = [(group, group["lr"]) for optimiser in optimisers for group in optimiser.param_groups]
    settings, curve = model.training["settings"], model.training["curve"]
    if not curve:
        network.eval()
        curve.append({"step": 0, "seconds": 0.0, "loss": None} | task.validate())
    step, started = curve[-1]["step"], time.monotonic() - curve[-1]["seconds"]
    losses, failures, done = [], 0, _share_done(settings, step, curve[-1]["seconds"])
    seed, steps = settings["seed"], itertools.count(step)
    batches = ahead(lambda k: task.draw(np.random.default_rng([seed, k])), steps, workers)
    network.train()
    while done < 1:
        for group, rate in groups:
            group["lr"] = rate * _share_of_rate(settings["schedule"], step, done)
        network.zero_grad()
        loss = task.loss(beside(network, next(batches)))
        loss.backward()
        if torch.nn.utils.clip_grad_norm_(network.parameters(), 5.0).isfinite():
            for optimiser in optimisers:
                optimiser.step()
            losses.append(loss.item())
            failures = 0
        elif (failures := failures + 1) >= _MOST_FAILURES:
            raise InputError("training diverged; try a lower learning rate")

        step, seconds = step + 1, time.monotonic() - started
        before, done = done, min(_share_done(settings, step, seconds), 1)
        if int(done * checks) > int(before * checks) and (len(losses) >= 10 or done == 1):
            network.eval()
            mean = float(np.mean(losses)) if losses else None
            curve.append({"step": step, "seconds": seconds, "loss": mean} | task.validate())
            if checkpoint:
                with staged_file(checkpoint, overwrite=True, inputs=[]) as staged:
                    model.save(staged, _state(optimisers))
            losses = []
            network.train()
        progress("Training", round(done * 1000), 1000)
    network.eval()


def ahead(make: Callable[[int], Any], numbers: Iterable[int], workers: int) -> Iterator[Any]:
    """`map(make, numbers)` in other processes, so that a GPU need not wait for its data.

    Workers are forks, so they share what was made before they start.
    """
    if not workers:
        return map(make, numbers)
    identity: Any = range(sys.maxsize)  # as a data set, so that each number itself is collated
    options: dict[str, Any] = {"multiprocessing_context": "fork", "collate_fn": make}
    return iter(DataLoader(identity, None, sampler=numbers, num_workers=workers, **options))


def _share_done(settings: dict[str, Any], step: int, seconds: float) -> float:
    return step / settings["steps"] if settings["steps"] else seconds / (60 * settings["minutes"])


def _share_of_rate(schedule: Schedule, step: int, done: float) -> float:
    if schedule == "constant":
        return 1.0
    falling = (1.0, 0.5, 0.1)[int(done * 3)] if schedule == "three-step" else (1 - done) / 0.7
    return min(falling, 1) * min((step + 1) / _WARM_UP, 1)


def _state(optimisers: list[Optimizer]) -> dict[str, Tensor]:
    return {
        f"optimiser.{number}.{index}.{name}": value
        for number, optimiser in enumerate(optimisers)
        for index, values in optimiser.state_dict()["state"].items()
        for name, value in values.items()
    }


def _restore(optimisers: list[Optimizer], state: dict[str, Tensor]) -> None:
    saved = [optimiser.state_dict() for optimiser in optimisers]
    for key, value in state.items():
        _, number, index, name = key.split(".")
        saved[int(number)]["state"].setdefault(int(index), {})[name] = value
    for optimiser, values in zip(optimisers, saved, strict=True):
        optimiser.load_state_dict(values)
