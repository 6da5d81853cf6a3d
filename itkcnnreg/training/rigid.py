"""Training a rigid model from stacks of sections."""

import math
import os
from collections.abc import Sequence
from typing import Any

from ..errors import InputError
from ..io.series import SeriesLike, open_stacks
from ..networks.model import DEFAULT, Model, ModelLike
from ..networks.unets import FieldNetwork
from ..options import Input, Loss, Motion, Network, Schedule, check_choices
from ..progress import Progress, silent
from .ahead import check_workers
from .pairs import Recipe
from .run import Run, given, starting_model
from .specimens import Pool, hold_out, load_specimens
from .task import RigidTask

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
    workers: int = 0,
    resume: bool = False,
    overwrite: bool = False,
    progress: Progress = silent,
) -> Model:
    """Train a rigid model, write it to `output` and its learning curve beside it as CSV.

    `data` is a stack or a list of stacks. Training goes on from the shipped weights of `network`,
    or from the model `start`, unless `from_scratch`. Options left at None suit the network.
    docs/training.md describes each one.
    """
    if min(window, l1, l2, blur or 0, top_hat or 0, max_angle or 0, seed) < 0:
        raise InputError("window, l1, l2, blur, top-hat, max-angle and seed cannot be negative")
    if top_hat in (1, 2):
        raise InputError("top-hat must be at least 3 pixels wide, or nothing is left")
    if not 0 <= generated <= 1 or (batch is not None and batch < 2):
        raise InputError("generated must lie between 0 and 1, and batch be at least 2")
    check_workers(workers)
    stacks = open_stacks(data)
    run = Run(output, stacks, steps, minutes, rate, resume, overwrite)
    filters = given({"kind": input, "blur": blur, "top_hat": top_hat})
    model = starting_model(network or DEFAULT, start, from_scratch, filters, seed)
    if model.kind != "rigid" or network not in (None, model.architecture):
        raise InputError(f"{model.name}: is a {model.architecture} model, not {network or 'rigid'}")
    settings: dict[str, Any] = dict(
        _CORRELATION if model.architecture == "correlation" else _REGRESSOR
    )
    settings["rate"] *= 1 if from_scratch else _FINE_TUNING
    settings |= given(
        {
            "batch": batch,
            "rate": rate,
            "schedule": schedule,
            "motion": motion,
            "max_angle": max_angle,
        }
    )
    settings |= {
        "window": window,
        "loss": loss,
        "l1": l1,
        "l2": l2,
        "generated": generated,
        "seed": seed,
        "sections": [len(stack) for stack in stacks],
    }
    model = run.begin(model, settings)
    assert not isinstance(model.network, FieldNetwork)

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
    if workers:
        task.training.make_all(workers)
    return run.train(model, task, progress, workers)
