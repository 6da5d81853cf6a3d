"""A training run's files: the model that it starts from, its checkpoint and what it writes."""

import copy
import csv
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ..compute import device
from ..errors import InputError
from ..io.series import Series
from ..io.staging import check_target, staged_file
from ..networks.inputs import Inputs
from ..networks.model import Model, ModelLike, load_model, read_model_file
from ..options import Network, UNet
from ..progress import Progress
from .loop import Task, fit

DEFAULT_STEPS = 2000


class Run:
    def __init__(
        self,
        output: str | os.PathLike[str],
        data: Iterable[Series],
        steps: int | None,
        minutes: float | None,
        rate: float | None,
        resume: bool,
        overwrite: bool,
    ) -> None:
        """Refuse at once what would otherwise fail after the training."""
        if steps is not None and minutes is not None:
            raise InputError("give steps or minutes, not both")
        for name, value in {"steps": steps, "minutes": minutes, "rate": rate}.items():
            if value is not None and not value > 0:
                raise InputError(f"{name} must be above zero")
        self.budget = {"steps": steps if steps or minutes else DEFAULT_STEPS, "minutes": minutes}
        self.output, self.resume, self.overwrite = Path(output), resume, overwrite
        self.checkpoint = self.output.with_name(f"{self.output.name}.checkpoint")
        self.curve = self.output.with_name(f"{self.output.name}.csv")
        self.inputs = {source.path for series in data for source in series.sources if source.path}
        self.state: dict[str, Tensor] = {}
        for target in (self.output, self.curve):
            check_target(target, overwrite=overwrite, inputs=self.inputs, folder=False)
        if self.checkpoint.exists() and not (resume or overwrite):
            raise InputError(
                f"{self.checkpoint}: an unfinished run; pass --resume, or --overwrite to drop it"
            )

    def begin(self, model: Model, settings: dict[str, Any]) -> Model:
        """The model to train: this one, or the checkpoint's if it had the same settings."""
        start = Path(model.name).name if model.training else None
        model.training = {"settings": settings | self.budget | {"start": start}, "curve": []}
        model.network.to(device())
        if not self.resume:
            return model
        if not self.checkpoint.exists():
            raise InputError(f"{self.checkpoint}: no checkpoint to resume from")
        saved, self.state = read_model_file(self.checkpoint)
        before, now = (
            {"network": m.architecture, "dimension": m.dimension, "input": m.inputs}
            | m.training["settings"]
            for m in (saved, model)
        )
        if changed := [name for name in now if before.get(name) != now[name]]:
            raise InputError(f"{self.checkpoint}: was started with another {', '.join(changed)}")
        saved.network.to(device())
        return saved

    def train(self, model: Model, task: Task, progress: Progress, workers: int = 0) -> Model:
        """Train, write the model and its learning curve, and return the model as written."""
        fit(model, task, progress, workers=workers, checkpoint=self.checkpoint, state=self.state)
        with staged_file(self.output, overwrite=self.overwrite, inputs=self.inputs) as staged:
            model.save(staged)
        with (
            staged_file(self.curve, overwrite=self.overwrite, inputs=self.inputs) as staged,
            staged.open("w", newline="") as file,
        ):
            writer = csv.DictWriter(file, list(model.training["curve"][0]))
            writer.writeheader()
            writer.writerows(model.training["curve"])
        self.checkpoint.unlink(missing_ok=True)
        return load_model(self.output.absolute())


def given(**options: Any) -> dict[str, Any]:
    return {name: value for name, value in options.items() if value is not None}


def check_start(model: Model, kind: str, network: str | None) -> None:
    if model.kind != kind or network not in (None, model.architecture):
        raise InputError(f"{model.name}: is a {model.architecture} model, not {network or kind}")


def starting_model(
    network: Network | UNet,
    start: ModelLike,
    from_scratch: bool,
    filters: dict[str, Any],
    seed: int,
    **settings: int,
) -> Model:
    """An untrained `network`, or a copy of `start`, or else of the shipped model of that name."""
    if from_scratch:
        if start is not None:
            raise InputError("give a model to start from, or from-scratch, not both")
        with torch.random.fork_rng():
            torch.manual_seed(seed)
            return Model.untrained(network, Inputs(**filters), **settings)
    model = copy.deepcopy(load_model(start or network))
    model.inputs = Inputs(**vars(model.inputs) | filters)
    return model
