"""Tracking labels through a movie."""

from typing import Any, cast

import numpy as np

from .core.foreground import SMALLEST_SIDE
from .errors import InputError
from .io.movies import Movie, MovieLike, open_movie
from .io.opening import Spacing, recorded
from .io.record import Record
from .io.regions import LabelsLike, read_labelling
from .io.transforms import Lazy
from .movie.atlas import canvas_around, check_labels, choose_atlas, make_atlas, with_masks
from .movie.frames import Frames
from .movie.inspection import inspect
from .movie.measuring import Registrar
from .movie.placing import by_images, by_spots
from .movie.traces import columns_of
from .movie.validation import Comparison, hold_out, summarise
from .movie.warping import Store, Warper
from .networks.model import load_model, shipped_deformable
from .options import MethodName, MovieLoss, check_choices
from .progress import Progress, counted, silent
from .results.movie import Tracking
from .stages.deformable import Deformable
from .stages.linear import LinearStage
from .stages.pipeline import Models, make_stages, models_by_kind, settings_of
from .training.movie import Laid, fit_to_movie, spread_frames
from .training.run import given

DEFAULT_STEPS = 150


@check_choices
def track(
    movie: MovieLike,
    *,
    atlas: int | None = None,
    labels: LabelsLike | None = None,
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
    progress: Progress = silent,
) -> Tracking:
    """Register every frame to one, carry its labels through the movie and measure them.

    Args:
        movie: A hyperstack, 4D NIfTI or HDF5 file, a folder or list of frames, or an array
            (t, [z,] y, x[, channel]).
        atlas: The frame to register to, from 0. By default the best of the labelled frames or,
            with no labels, a typical one.
        labels: A label image or a table of points for the atlas; files named by frame number, or
            their folder; or a dictionary by frame. By default, those that the movie has.
        units: Of the points in a table whose header states none: "px", or a length such as "um".
        channel: The marker, which is matched on.
        activity: The channel that `ratio` divides by the marker. By default the first other one.
        spacing: (x, y, z) in mm, in place of the file's.
        project: Whether to work in 2D, on maximum projections along z.
        mask: Whether the registered movie shows other channels only where the marker is.
        crop: Whether the registered movie of large frames is cut down around the animal.
        spots: Whether to match the frames' spots, or the frames as images. By default the
            marker decides.
        method: How frames are rotated onto the atlas where they are matched as images.
        model: A deformable model, such as an earlier movie's, and perhaps a rigid one.
        steps: Of fitting the network to this movie; by default 150, or 0 with a deformable `model`.
        loss, smoothness: Of that fit, as in `train_deformable`.
        refine: Whether to improve on the network's field in each frame.
        progress: Called with a stage's name, how much is done and its total.

    Returns:
        The transform, labels and traces of each frame, which `save` writes with the movie.

    Example:
        >>> from itkcnnreg.synthetic.worm import Worm
        >>> worm = Worm.crawling(4, 12, size=(72, 64), length=56)
        >>> result = track(worm.movie(), atlas=0, labels=worm.labels(0), steps=0)
        >>> result.trace(1).shape, result.flagged
        ((4,), [])
    """
    opened = open_movie(movie, spacing=spacing)
    _check(opened, atlas, channel, activity)
    if min(steps or 0, smoothness or 0) < 0:
        raise InputError("steps and smoothness cannot be negative")
    if activity is None:
        activity = next((k for k in range(opened.components) if k != channel), None)
    unread = Frames(opened, channel, project and len(opened.grid.size) == 3)
    grid, dimension = unread.grid, len(unread.grid.size)
    models = models_by_kind(model, dimension)
    (linear,) = stages = make_stages([method], dimension, models=models.get("rigid"))
    labelling = read_labelling(labels, opened, atlas, unread.projected, units)
    if labelling.frames and atlas is not None and atlas not in labelling.frames:
        some = ", ".join(map(str, sorted(labelling.frames)[:8]))
        raise InputError(f"atlas {atlas}: has no labels; counting from 0, frames {some} have")

    # Read the movie once, check the labels against it, and choose the atlas.
    frames = inspect(unread, atlas, progress)
    labelled = {index: with_masks(frames, regions) for index, regions in labelling.frames.items()}
    mislabelled = check_labels(frames, labelled, atlas)
    labelled = {index: regions for index, regions in labelled.items() if index not in mislabelled}
    names = sorted({name for regions in labelled.values() for name in regions})
    atlas = choose_atlas(frames, labelled) if atlas is None else atlas
    reference = make_atlas(frames, atlas, labelled.get(atlas, {}), spots)
    held_out = hold_out(list(labelled), atlas)
    taught = {k: regions for k, regions in labelled.items() if k not in {atlas, *held_out}}

    # Find each frame's rough pose.
    if spotted := bool(len(reference.spots.points)):
        poses = by_spots(frames, reference, taught, progress)
    else:
        poses = by_images(frames, reference, cast(LinearStage, linear), progress)

    # Fit the network to the frames whose pose is sound.
    warper = Warper(frames, reference)
    start = network = models.get("deformable") or load_model(shipped_deformable(dimension))
    steps = steps if steps is not None else 0 if "deformable" in models else DEFAULT_STEPS
    sound = [k for k, pose in enumerate(poses) if pose.confidence >= 0.5 and k != atlas]
    sound = [k for k in sound if frames.statuses[k] == "ok" and k not in held_out]
    if steps := steps * bool(sound):
        markers = frames.markers([atlas, *spread_frames(sound, taught)])
        laid = (Laid(*warper.laid(marker, poses[k], labelled.get(k, {}))) for k, marker in markers)
        options = given(steps=steps, loss=loss, smoothness=smoothness)
        network = fit_to_movie(start, laid, options, progress)

    # Give each frame its field, carry the labels into it and measure them. Pinning the spots does
    # the work of the optimisation on the images, in a tenth of its time.
    deformable = Deformable(network, refine=refine and not spotted)
    registrar = Registrar(frames, reference, warper, poses, deformable, refine, activity)
    canvas = canvas_around(grid, reference.work) if crop else grid
    store, sections, regions, rows, comparisons = Store(canvas), [], [], [], dict[int, Comparison]()
    for index in counted(range(len(frames)), "Registering", len(frames), progress):
        each = registrar.register(index, names, labelled.get(index, {}), index in held_out)
        store.add(each.warp)
        sections.append(each.section)
        regions.append(each.regions)
        rows.append(each.traces)
        comparisons |= {index: each.comparison} if each.comparison else {}

    settings: dict[str, Any] = settings_of(stages, dimension) | {
        "deformable": start.name,
        "atlas": int(atlas),
        "labels": list(labelling.files),
        "labelled": sorted(labelled),
        "mislabelled": mislabelled,
        "untracked": sorted(set(names) - set(reference.regions)),
        "channel": int(channel),
        "activity": None if activity is None else int(activity),
        "spacing": recorded(spacing),
        "project": frames.projected,
        "mask": bool(mask or frames.projected),
        "dense": frames.dense,
        "spots": spotted,
        "steps": int(steps),
        "fitted": bool(steps) and network.training != start.training,
        "loss": loss,
        "smoothness": smoothness,
        "refine": refine,
    }
    stated = sorted({*labelling.files.values()})
    record = Record(
        kind="movie",
        settings=settings,
        sections=sections,
        transforms=Lazy(len(sections), store.transform),
        canvas=canvas,
        output=canvas,
        focus=(*reference.work.centre.tolist(), reference.work.half_width),
        calibrated=opened.calibrated,
        thickness_known=opened.thickness_known,
        missing=opened.missing,
        skipped=opened.skipped,
        assumptions=[f"Read the labelled points in {unit}." for unit in stated if unit],
        validation=summarise(comparisons),
    )
    traces = {"frame": np.arange(len(rows)).repeat(len(names)), "label": np.tile(names, len(rows))}
    if labelling.names:
        traces["name"] = np.tile([labelling.names.get(n, str(n)) for n in names], len(rows))
    traces |= dict(zip(columns_of(opened.components), np.vstack(rows).T, strict=True))
    return Tracking(record, network, traces, regions, opened)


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
