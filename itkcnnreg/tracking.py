"""Tracking labels through a movie."""

import os
from collections.abc import Iterator
from typing import Any, cast

import numpy as np

from .compute import one_blas_thread
from .core.foreground import SMALLEST_SIDE
from .errors import InputError
from .io.corrections import (
    CorrectionsLike,
    Points,
    for_page,
    numbered,
    read_corrections,
)
from .io.movies import Movie, MovieLike, open_movie
from .io.opening import Spacing, recorded
from .io.record import Record
from .io.regions import Labelling, LabelsLike, Regions, read_labelling
from .io.sources import Input, fingerprinted
from .movie.archive import archived, key_of, restored
from .movie.atlas import (
    astray,
    canvas_around,
    with_masks,
)
from .movie.bending import Bender
from .movie.command import command_of
from .movie.frames import Frames
from .movie.inspection import glance
from .movie.measuring import carry_labels
from .movie.registered import Registered
from .movie.registering import Registrar
from .movie.traces import suggest, table_of
from .movie.validation import hold_out, summarise
from .networks.model import Model, load_model, shipped_deformable
from .options import MethodName, MovieLoss, MovieMotion, check_choices
from .progress import Progress, silent
from .results.movie import Tracking
from .stages.linear import LinearStage
from .stages.pipeline import Models, make_stages, models_by_kind, settings_of
from .training.run import given
from .workers import Scheduler, workers_of


@check_choices
@one_blas_thread()
def track(
    movie: MovieLike,
    *,
    atlas: int | None = None,
    labels: LabelsLike | None = None,
    corrections: CorrectionsLike | None = None,
    reuse: Tracking | str | os.PathLike[str] | None = None,
    motion: MovieMotion = "auto",
    baseline: float = 20,
    units: str | None = None,
    channel: int = 0,
    activity: int | None = None,
    spacing: Spacing | None = None,
    project: bool = False,
    mask: bool = False,
    crop: bool = True,
    spots: bool | None = None,
    method: MethodName = "learned",
    model: Models = None,
    steps: int | None = None,
    loss: MovieLoss = "mse",
    smoothness: float | None = None,
    refine: bool = True,
    scheduler: Scheduler = None,
    progress: Progress = silent,
) -> Tracking:
    """Register every frame to one, carry its labels through the movie and measure them.

    Args:
        movie: A hyperstack, 4D NIfTI or HDF5 file, a folder or list of frames, or an array
            (t, [z,] y, x[, channel]).
        atlas: The frame to register to, from 0. By default the best of the labelled frames or,
            with no labels, a typical one.
        labels: A label image or a table of points for the atlas; files named by frame number, or
            their folder; or a dictionary by frame. By default, those that the movie has. "auto"
            finds the cells.
        corrections: `Corrections`, the corrections.json of a page, or a table of frame, label and
            coordinates. Points are obeyed in their frames and carried to those around them.
        reuse: An earlier result or its folder. If it is of the same movie, atlas and settings, its
            registration is kept and only the labels are carried again.
        motion: "shaking" for a field of view, "deforming" for tissue, "bending" for a body, and
            "wandering" for objects that move on their own. By default the movie decides.
        baseline: The percentile of each trace that `dff` and `drr` take as its rest.
        units: Of the points in a table whose header states none: "px", or a length such as "um".
        channel: The marker, which is matched on.
        activity: The channel that `ratio` divides by the marker. By default the first other one.
        spacing: (x, y, z) in mm, in place of the file's.
        project: Whether to work in 2D, on maximum projections along z.
        mask: Whether the registered movie shows other channels only where the marker is.
        crop: Whether the registered movie of large frames is cut down around the animal.
        spots: Whether a body is matched by its spots, or as images. By default the marker decides.
        method: How frames are rotated onto the atlas where they are matched as images.
        model: A deformable model, such as an earlier movie's, and perhaps a rigid one.
        steps: Of fitting the network to a body that bends. By default 150 if it is matched as
            images, and none if by its spots or with a deformable `model`.
        loss, smoothness: Of that fit, as in `train_deformable`.
        refine: Whether to improve on the network's field in each frame.
        scheduler: As in `align_stack`, for the work that each frame needs alone.
        progress: Called with a stage's name, how much is done and its total.

    Returns:
        The transform, labels and traces of each frame, which `save` writes with the movie.

    Example:
        >>> from itkcnnreg.synthetic.worm import Worm
        >>> worm = Worm.crawling(4, 12, size=(72, 64), length=56)
        >>> result = track(worm.movie(), atlas=0, labels=worm.labels(0))
        >>> result.motion, result.trace(1).shape, result.flagged
        ('bending', (4,), [])
    """
    command = command_of(track, locals())
    opened = open_movie(movie, spacing=spacing)
    _check(opened, atlas, channel, activity)
    if min(steps or 0, smoothness or 0) < 0:
        raise InputError("steps and smoothness cannot be negative")
    if not 0 <= baseline <= 100:
        raise InputError(f"baseline {baseline:g}: give a percentile, from 0 to 100")
    if activity is None:
        activity = next((k for k in range(opened.components) if k != channel), None)
    unread = Frames(opened, channel, project and len(opened.grid.size) == 3)
    grid, dimension = unread.grid, len(unread.grid.size)
    models = models_by_kind(model, dimension)
    (linear,) = stages = make_stages([method], dimension, models=models.get("rigid"))
    start = models.get("deformable") or load_model(shipped_deformable(dimension))
    auto = isinstance(labels, str) and labels == "auto"
    labelling = (
        Labelling({}, {}, {})
        if auto
        else read_labelling(labels, opened, atlas, unread.projected, units)
    )
    if labelling.frames and atlas is not None and atlas not in labelling.frames:
        some = ", ".join(map(str, sorted(labelling.frames)[:8]))
        raise InputError(f"atlas {atlas}: has no labels; counting from 0, frames {some} have")

    # All that the registration depends on says whether an earlier one serves.
    settings: dict[str, Any] = settings_of(stages, dimension) | {
        "deformable": start.name,
        "channel": int(channel),
        "spacing": recorded(spacing),
        "project": unread.projected,
        "loss": loss,
        "smoothness": smoothness,
        "refine": refine,
    }
    inputs = fingerprinted(dict.fromkeys(each.path for each in opened.sources if each.path))
    asked = {"asked": [atlas, auto, motion, spots, steps, opened.grid]}
    key = key_of(_contents(opened, inputs, models), settings | asked, labelling.frames, atlas)
    corrected = read_corrections(corrections, opened, grid, units, key[:16])
    earlier = Tracking.reusable(reuse)
    known = earlier and restored(earlier.archive, key, unread, earlier.record, earlier.model)

    steps = 0 if steps is None and "deformable" in models else steps
    fit, wanted = given(steps=steps, loss=loss, smoothness=smoothness), "deformable" in models
    with workers_of(scheduler) as workers:
        how = cast(LinearStage, linear), start, wanted or not refine, fit, refine
        job = Registrar(motion, spots, auto, *how, workers, progress)
        registered = known or job.register(glance(unread, atlas), labelling.frames, atlas)
        frames, reference = registered.frames, registered.atlas

        # The other labelled frames and the corrections guide the labels, and may move a body.
        labelled, mislabelled = _others(registered, labelling.frames)
        each = reference.regions, *labelled.values(), *registered.later.values()
        moved, names = numbered(corrected, {n for own in each for n in own}, labelling.names)
        points: Points = {k: {n: r.centre for n, r in own.items()} for k, own in labelled.items()}
        points |= {k: points.get(k, {}) | own for k, own in moved.items()}
        if registered.followed:
            bender = Bender(frames, reference, registered.network, refine, workers)
            registered = bender.guide(registered, points)
        held_out = hold_out(labelled, reference)
        measured = carry_labels(registered, labelled, points, held_out, activity, workers, progress)

    for swap in corrected.swaps:
        measured = measured.swapped(*swap)
    network, sections = registered.network or start, registered.sections
    # On tissue, a label is as sure as its frame, unless it is out of view.
    sure = (
        np.c_[[s.confidence for s in sections]] if registered.steadied else measured.values[..., -1]
    )
    empty = [k for k, section in enumerate(sections) if section.status == "empty"]
    suggested = suggest(sure, {*empty, *points, reference.index}) if measured.names else []
    settings |= {
        "motion": registered.motion,
        "atlas": int(reference.index),
        "labels": [*labelling.files],
        "labelled": sorted({*labelled, *[reference.index] * bool(measured.names)}),
        "detected": auto,
        "corrected": sorted(moved),
        "tracking": {
            "id": key[:16],
            "command": command,
            "corrections": for_page(
                corrected, moved, dict(names.items() - labelling.names.items())
            ),
        },
        "mislabelled": mislabelled,
        "suggested": suggested,
        "activity": None if activity is None else int(activity),
        "baseline": baseline,
        "time_step": opened.time_step,
        "mask": bool(mask or frames.projected),
        "dense": frames.dense,
        "spots": bool(registered.links),
        "network": bool(registered.network),
        "steps": registered.steps,
        "fitted": network.training != start.training,
    }
    canvas = canvas_around(grid, reference.work) if crop else grid
    stated = sorted({*labelling.files.values()})
    record = Record(
        kind="movie",
        settings=settings,
        sections=sections,
        transforms=registered.transforms,
        canvas=canvas,
        output=canvas,
        focus=(*reference.work.centre.tolist(), reference.work.half_width),
        calibrated=opened.calibrated,
        thickness_known=opened.thickness_known,
        missing=opened.missing,
        skipped=opened.skipped,
        assumptions=[f"Read the labelled points in {unit}." for unit in stated if unit],
        validation=summarise(measured.comparisons),
        inputs=inputs,
    )
    signal = channel if activity is None else activity
    traces = table_of(measured.values, measured.names, names, opened, signal, baseline)
    result = Tracking(record, network, traces, measured.regions, opened, archived(registered, key))
    if earlier and known:
        result.take_from(earlier, {*known.guided, *registered.guided})
    return result


def _contents(movie: Movie, inputs: dict[str, Input], models: dict[str, Model]) -> Iterator[Any]:
    """The hashes of the movie's files, any frames that have none, and the user's weights."""
    yield from (each.sha256 for each in inputs.values())
    yield from (movie.read(k) for k, each in enumerate(movie.sources) if not each.path)
    for model in models.values():
        yield from (each.cpu().numpy() for each in model.network.state_dict().values())


def _others(movie: Registered, given: dict[int, Regions]) -> tuple[dict[int, Regions], list[int]]:
    """The labels of frames other than the atlas; and the frames whose labels miss the marker."""
    frames, atlas = movie.frames, movie.atlas
    labelled = {k: with_masks(frames, own) for k, own in given.items() if k != atlas.index}
    missed = [] if movie.steadied else astray(frames, labelled | {atlas.index: atlas.regions})
    return {k: own for k, own in labelled.items() if k not in missed}, [
        *filter(labelled.get, missed)
    ]


def _check(movie: Movie, atlas: int | None, channel: int, activity: int | None) -> None:
    if len(movie) < 2:
        raise InputError(f"{movie.name}: is a single frame; a movie needs at least two")
    if min(movie.grid.size[:2]) < SMALLEST_SIDE:
        size = "×".join(map(str, movie.grid.size))
        raise InputError(
            f"{movie.name}: its frames are {size}; x and y need {SMALLEST_SIDE} pixels"
        )
    if atlas is not None and not 0 <= atlas < len(movie):
        raise InputError(f"atlas {atlas}: frames count from 0 to {len(movie) - 1}")
    if activity == channel:
        raise InputError(f"activity {activity}: is the marker's own channel")
    for each in (channel, activity or 0):
        if not 0 <= each < movie.components:
            raise InputError(
                f"{movie.name}: has no channel {each}, only 0 to {movie.components - 1}"
            )
