"""Training a deformable model."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ..errors import InputError
from ..io.images import ImageLike
from ..io.paths import as_items
from ..io.series import Series, SeriesLike, open_series, open_stacks
from ..networks.model import Model, ModelLike, load_model, shipped_deformable
from ..networks.unets import FieldNetwork
from ..options import FieldInput, Loss, Schedule, UNet, check_choices
from ..progress import Progress, silent
from .collection import Collection
from .distortions import DistortedPairs
from .examples import Example, attach_labels, open_groups
from .known_fields import KnownFields
from .loop import Task
from .run import Run, given, starting_model
from .specimens import hold_out, load_specimens
from .unsupervised import SMOOTHNESS, Unsupervised

_RATE, _FINE_TUNING = 4e-3, 0.5  # the learning rate, and its share for a trained start
_KNOWN_BATCH, _BATCH = {2: 6, 3: 2}, 2


@check_choices
def train_deformable(
    data: SeriesLike | Sequence[SeriesLike],
    output: str | os.PathLike[str],
    *,
    labels: SeriesLike | Sequence[SeriesLike | None] | None = None,
    atlas: ImageLike | None = None,
    dimension: int | None = None,
    channel: int | None = None,
    network: UNet | None = None,
    start: ModelLike = None,
    from_scratch: bool = False,
    steps: int | None = None,
    minutes: float | None = None,
    input: FieldInput | None = None,
    loss: Loss = "ncc",
    smoothness: float | None = None,
    dice: float = 4.0,
    rate: float | None = None,
    schedule: Schedule = "linear",
    batch: int | None = None,
    generated: float = 0.6,
    seed: int = 0,
    resume: bool = False,
    overwrite: bool = False,
    progress: Progress = silent,
) -> Model:
    """Train a deformable model, write it to `output` and its learning curve beside it as CSV.

    `data` holds 2D images or volumes, and `labels` label images for some or all of them. Training
    goes on from the shipped weights, or from the model `start`, unless `from_scratch` or another
    `network` is chosen. docs/training.md describes each option.
    """
    if min(smoothness or 0, dice, seed) < 0 or (batch is not None and batch < 1):
        raise InputError("smoothness, dice and seed cannot be negative, nor batch below 1")
    if dimension not in (None, 2, 3) or not 0 <= generated <= 1:
        raise InputError("dimension must be 2 or 3, and generated lie between 0 and 1")
    if loss == "supervised" and not (labels is None and atlas is None and channel is None):
        raise InputError(
            "the supervised loss makes its own pairs: give no labels, atlas or channel"
        )
    labelling = [] if labels is None else as_items(labels)
    label_stacks = open_stacks([item for item in labelling if item is not None], labels=True)
    label_files = {
        Path(s.path).resolve() for stack in label_stacks for s in stack.sources if s.path
    }
    stacks = open_stacks(data, without=label_files)
    if not stacks:
        raise InputError("the training data holds no image")
    atlases = [] if atlas is None else [open_series(atlas)]
    for stack in stacks + atlases:
        stack.check(channel)
    run = Run(output, stacks + label_stacks + atlases, steps, minutes, rate, resume, overwrite)

    start = None if start is None else load_model(start)
    if start and (start.kind != "deformable" or network not in (None, start.architecture)):
        raise InputError(
            f"{start.name}: is a {start.architecture} model, not {network or 'deformable'}"
        )
    dimension = dimension or (start.dimension if start else _dimension(stacks, atlases))
    if start and start.dimension != dimension:
        raise InputError(f"{start.name}: is a {start.dimension}D model, not {dimension}D")
    from_scratch |= start is None and network not in (None, "voxelmorph")
    start = start or (None if from_scratch else shipped_deformable(dimension))
    model = starting_model(
        network or "voxelmorph",
        start,
        from_scratch,
        given({"kind": input}),
        seed,
        dimension=dimension,
    )
    settings: dict[str, Any] = {
        "batch": batch or (_KNOWN_BATCH[dimension] if loss == "supervised" else _BATCH),
        "rate": rate or _RATE * (1 if from_scratch else _FINE_TUNING),
        "schedule": schedule,
        "loss": loss,
        "seed": seed,
        "images": [len(stack) for stack in stacks],
    }
    if loss == "supervised":
        model = run.begin(model, settings | {"generated": generated})
        return run.train(model, _known_fields(model, stacks, progress), progress)

    groups = open_groups(stacks, dimension)
    examples = [example for group in groups for example in group]
    template = _atlas_among(examples, open_groups(atlases, dimension)[0]) if atlases else None
    if labelling:
        attach_labels(examples, template, labelling, dimension)
    settings |= {
        "smoothness": SMOOTHNESS[loss] if smoothness is None else smoothness,
        "dice": dice if labelling else 0.0,
        "atlas": template is not None,
        "channel": channel,
    }
    model = run.begin(model, settings)
    images = Collection(groups, template, channel, progress)
    if settings["dice"] and not images.labelled:
        raise InputError(
            "no two labelled images form a training pair; label more, or the atlas too, "
            "and give --labels a folder or repeat it for each file"
        )
    model.training["used"] = {"images": len(images.usable), "labelled": len(images.labelled)}
    assert isinstance(model.network, FieldNetwork)
    weights = (settings[name] for name in ("batch", "rate", "loss", "smoothness", "dice"))
    return run.train(model, Unsupervised(model.network, model.inputs, images, *weights), progress)


def _dimension(stacks: list[Series], atlases: list[Series]) -> int:
    """Several volumes are volumes; one is a stack of sections, and so is a folder of planes."""
    volumes = [
        len(s) > 1 and s.sources[0].path == s.sources[-1].path and not s.is_time
        for s in stacks + atlases
    ]
    return 3 if sum(volumes) > 1 else 2


def _atlas_among(examples: list[Example], atlas: list[Example]) -> Example:
    """The example that is the atlas's own file, or else the atlas."""
    source = atlas[0].image.sources[0]
    if len(atlas) > 1:
        raise InputError(f"{source.path or 'the atlas'}: is a stack, but the model is to be 2D")
    own = (each for each in examples if _same_file(each.image.sources[0].path, source.path))
    return next(own, atlas[0])


def _same_file(first: str | None, second: str | None) -> bool:
    return bool(first and second and Path(first).samefile(second))


def _known_fields(model: Model, stacks: list[Series], progress: Progress) -> Task:
    settings, parts = model.training["settings"], hold_out(load_specimens(stacks, progress))
    training, validation = (
        DistortedPairs(part, model.dimension, settings["generated"], (settings["seed"], k))
        for k, part in enumerate(parts)
    )
    if not training.real and settings["generated"] < 1:
        raise InputError("the data holds no volume of 20 planes or more whose planes are aligned")
    assert isinstance(model.network, FieldNetwork)
    return KnownFields(
        model.network, model.inputs, training, validation, settings["batch"], settings["rate"]
    )
