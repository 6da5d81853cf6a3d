"""Training a deformable model."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ..compute import one_blas_thread
from ..errors import InputError
from ..io.images import ImageLike
from ..io.opening import SeriesLike, open_series, open_stacks
from ..io.paths import as_items
from ..io.series import Series
from ..networks.model import Model, ModelLike, load_model, shipped_deformable
from ..networks.unets import MEMORY, FieldNetwork
from ..options import FieldInput, Loss, Schedule, UNet, check_choices
from ..progress import Progress, silent
from .collection import Collection
from .examples import Example, attach_labels, open_groups
from .known_fields import KnownFields
from .run import Run, check_start, given, starting_model
from .specimens import load_specimens
from .unsupervised import SMOOTHNESS, Unsupervised

_RATE, _FINE_TUNING = 4e-3, 0.5  # the learning rate, and its share for a trained start
_KNOWN_BATCH, _BATCH = {2: 6, 3: 2}, 2


@check_choices
@one_blas_thread()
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

    Args:
        data: 2D images or volumes.
        labels: Label images for some or all of them.
        network, start, from_scratch: Training goes on from the shipped weights, or from the model
            `start`, unless `from_scratch` or another `network` is chosen.

    docs/training.md describes the other options.

    Returns:
        The model as it was written, with its settings and learning curve in `training`.

    Example:
        >>> import tempfile
        >>> from itkcnnreg.synthetic.specimen import larva
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     model = train_deformable(larva(30, 48)[10:13], f"{folder}/tuned", steps=1)
        >>> model.kind, model.dimension
        ('deformable', 2)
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
    label_files = [source.path for stack in label_stacks for source in stack.sources if source.path]
    stacks = open_stacks(data, without={Path(path).resolve() for path in label_files})
    if not stacks:
        raise InputError("the training data holds no image")
    atlases = [] if atlas is None else [open_series(atlas)]
    for stack in stacks + atlases:
        stack.check(channel)
    run = Run(output, stacks + label_stacks + atlases, steps, minutes, rate, resume, overwrite)

    if start is not None:
        start = load_model(start)
        check_start(start, "deformable", network)
        if dimension not in (None, start.dimension):
            raise InputError(f"{start.name}: is a {start.dimension}D model, not {dimension}D")
    dimension = start.dimension if start else dimension or _dimension(stacks + atlases)
    network = network or "voxelmorph"
    from_scratch |= start is None and network != "voxelmorph"
    start = start or (None if from_scratch else shipped_deformable(dimension))
    filters = given(kind=input)
    design = {"dimension": dimension, "memory": MEMORY[dimension] * (loss == "supervised")}
    model = starting_model(network, start, from_scratch, filters, seed, **design)
    settings: dict[str, Any] = {
        "batch": batch or (_KNOWN_BATCH[dimension] if loss == "supervised" else _BATCH),
        "rate": rate or _RATE * (1 if from_scratch else _FINE_TUNING),
        "schedule": schedule,
        "loss": loss,
        "seed": seed,
        "images": [len(stack) for stack in stacks],
    }
    if loss == "supervised":
        if isinstance(model.network, FieldNetwork) and not model.network.memory:
            grown: Any = starting_model(model.architecture, None, True, {}, seed, **design).network
            grown.take_over(model.network)
            model.network = grown
        model = run.begin(model, settings | {"generated": generated})
        return run.train(model, KnownFields(model, load_specimens(stacks, progress)), progress)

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
    return run.train(model, Unsupervised(model, images), progress)


def _dimension(stacks: list[Series]) -> int:
    """Several volumes are volumes; one is a stack of sections, and so is a folder of planes."""
    files = [s for s in stacks if len(s) > 1 and s.sources[0].path == s.sources[-1].path]
    return 3 if sum(not stack.is_time for stack in files) > 1 else 2


def _atlas_among(examples: list[Example], atlas: list[Example]) -> Example:
    """The example that is the atlas's own file, or else the atlas."""
    source = atlas[0].image.sources[0]
    if len(atlas) > 1:
        raise InputError(f"{source.path or 'the atlas'}: is a stack, but the model is to be 2D")
    own = (each for each in examples if _same_file(each.image.sources[0].path, source.path))
    return next(own, atlas[0])


def _same_file(first: str | None, second: str | None) -> bool:
    return bool(first and second and Path(first).samefile(second))
