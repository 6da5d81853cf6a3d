"""Training a rigid model from stacks of sections."""

import copy
import csv
import math
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ..errors import InputError
from ..io.series import SeriesLike
from ..io.staging import check_target, staged_file
from ..networks.inputs import Inputs
from ..networks.model import Model, ModelLike, load_model, read_model_file
from ..options import Input, Loss, Motion, Network, Schedule, check_choices
from ..progress import Progress, silent
from .loop import Budget, fit
from .pairs import Recipe
from .specimens import Pool, hold_out, load_specimens, open_stacks
from .task import RigidTask

DEFAULT_STEPS = 2000
_FINE_TUNING = 0.2  # of the learning rate
_CORRELATION = {
    "batch": 12,
    "rate": 6e-3,
    "schedule": "linear",
    "motion": "uniform",
    "max_angle": 180.0,
    "damage": 1.0,
}
_REGRESSOR = {
    "batch": 12,
    "rate": 2e-3,
    "schedule": "three-step",
    "motion": "normal",
    "max_angle": 45.0,
    "damage": 0.2,
}


@check_choices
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
    resume: bool = False,
    overwrite: bool = False,
    progress: Progress = silent,
) -> Model:
    """Train a rigid model, write it to `output` and its learning curve beside it as CSV.

    `data` is a stack or a list of stacks. Training goes on from the shipped weights of `network`,
    or from the model `start`, unless `from_scratch`. Options left at None suit the network.
    docs/training.md describes each one.
    """
    if steps is not None and minutes is not None:
        raise InputError("give steps or minutes, not both")
    for name, value in {"steps": steps, "minutes": minutes, "rate": rate}.items():
        if value is not None and not value > 0:
            raise InputError(f"{name} must be above zero")
    if min(window, l1, l2, blur or 0, top_hat or 0, max_angle or 0, seed) < 0:
        raise InputError("window, l1, l2, blur, top-hat, max-angle and seed cannot be negative")
    if top_hat in (1, 2):
        raise InputError("top-hat must be at least 3 pixels wide, or nothing is left")
    if not 0 <= generated <= 1 or (batch is not None and batch < 2):
        raise InputError("generated must lie between 0 and 1, and batch be at least 2")
    output = Path(output)
    checkpoint, curve = (output.with_name(f"{output.name}.{end}") for end in ("checkpoint", "csv"))
    stacks = open_stacks(data if isinstance(data, list | tuple) else [data])
    files = {source.path for stack in stacks for source in stack.sources if source.path}
    for target in (output, curve):
        check_target(target, overwrite=overwrite, inputs=files, folder=False)
    if checkpoint.exists() and not (resume or overwrite):
        raise InputError(
            f"{checkpoint}: an unfinished run; pass --resume, or --overwrite to drop it"
        )

    filters = {"kind": input, "blur": blur, "top_hat": top_hat}
    model = _starting_model(network, start, from_scratch, _given(filters), seed)
    settings: dict[str, Any] = dict(
        _CORRELATION if model.architecture == "correlation" else _REGRESSOR
    )
    settings["rate"] *= 1 if from_scratch else _FINE_TUNING
    settings |= _given(
        {
            "batch": batch,
            "rate": rate,
            "schedule": schedule,
            "motion": motion,
            "max_angle": max_angle,
        }
    )
    settings |= {
        "steps": steps if steps or minutes else DEFAULT_STEPS,
        "minutes": minutes,
        "start": None if from_scratch else Path(model.name).name,
        "window": window,
        "loss": loss,
        "l1": l1,
        "l2": l2,
        "generated": generated,
        "seed": seed,
        "sections": [len(stack) for stack in stacks],
    }
    model.training = {"settings": settings, "curve": []}
    model, state = _resumed(checkpoint, model) if resume else (model, {})

    specimens = load_specimens(stacks, progress)
    model.training["aligned"] = [specimen.aligned for specimen in specimens]
    training, validation = hold_out(specimens)
    textures, angle = 0.35 * settings["damage"], math.radians(settings["max_angle"])
    task = RigidTask(
        model.network,
        Pool(training, generated, textures, (seed, 0)),
        Pool(validation, generated, textures, (seed, 1)),
        Recipe(
            model.network.side, model.inputs, window, settings["motion"], angle, settings["damage"]
        ),
        settings["batch"],
        settings["rate"],
        loss,
        l1,
        l2,
    )
    fit(
        model,
        task,
        budget=Budget(settings["steps"], minutes),
        schedule=settings["schedule"],
        seed=seed,
        checkpoint=checkpoint,
        state=state,
        progress=progress,
    )
    with staged_file(output, overwrite=overwrite, inputs=files) as staged:
        model.save(staged)
    with staged_file(curve, overwrite=overwrite, inputs=files) as staged:
        _write_curve(staged, model.training["curve"])
    checkpoint.unlink(missing_ok=True)
    return load_model(output.absolute())


def _given(options: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in options.items() if value is not None}


def _starting_model(
    network: Network | None,
    start: ModelLike,
    from_scratch: bool,
    filters: dict[str, Any],
    seed: int,
) -> Model:
    if from_scratch:
        if start is not None:
            raise InputError("give a model to start from, or from-scratch, not both")
        with torch.random.fork_rng():
            torch.manual_seed(seed)
            return Model.untrained(network or "correlation", Inputs(**filters))
    model = copy.deepcopy(load_model(start or network))
    if network not in (None, model.architecture):
        raise InputError(f"{model.name}: is a {model.architecture} model, not {network}")
    model.inputs = Inputs(**vars(model.inputs) | filters)
    return model


def _resumed(checkpoint: Path, asked: Model) -> tuple[Model, dict[str, Tensor]]:
    if not checkpoint.exists():
        raise InputError(f"{checkpoint}: no checkpoint to resume from")
    saved, state = read_model_file(checkpoint)
    before, now = (
        {"network": m.architecture, "input": m.inputs} | m.training["settings"]
        for m in (saved, asked)
    )
    if changed := [name for name in now if before.get(name) != now[name]]:
        raise InputError(f"{checkpoint}: was started with another {', '.join(changed)}")
    return saved, state


def _write_curve(path: Path, rows: list[dict[str, float]]) -> None:
    with path.open("w", newline="") as file:
        writer = csv.DictWriter(file, list(rows[0]))
        writer.writeheader()
        writer.writerows(rows)
