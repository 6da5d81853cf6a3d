"""Tracking labels through a movie."""

from itertools import starmap
from typing import Any, cast

import numpy as np

from .core.foreground import SMALLEST_SIDE
from .errors import InputError
from .io.movies import Movie, MovieLike, open_movie
from .io.record import Record, Section
from .io.regions import LabelsLike, Region, Regions, read_labelling
from .io.series import Spacing, recorded
from .io.transforms import Lazy
from .movie.atlas import canvas_around, make_atlas
from .movie.frames import Frames
from .movie.inspection import inspect
from .movie.labelling import check_labels, choose_atlas, with_masks
from .movie.measuring import Registrar, names_in
from .movie.placing import by_images, by_spots
from .movie.sampling import lay_frames
from .movie.store import Store
from .movie.traces import columns_of
from .movie.validation import Comparison, hold_out, summarise
from .movie.warping import Warper
from .networks.model import load_model, shipped_deformable
from .options import MethodName, MovieLoss, check_choices
from .progress import Progress, counted, silent
from .results.movie import Tracking
from .stages.deformable import Deformable
from .stages.linear import LinearStage
from .stages.pipeline import Models, make_stages, models_by_kind, settings_of
from .training.movie import Laid, fit_to_movie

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
        method: How frames are turned onto the atlas where they are matched as images.
        model: A deformable model, such as an earlier movie's, and perhaps a rigid one.
        steps: Of fitting the network to this movie; by default 150, or 0 with a deformable `model`.
        loss, smoothness: Of that fit, as in `train_deformable`.
        refine: Whether to improve on the network's field in each frame.
        progress: Called with a stage's name, how much is done and its total.
    """
    opened = open_movie(movie, spacing=spacing)
    _check(opened, atlas, channel, activity)
    if min(steps or 0, smoothness or 0) < 0:
        raise InputError("steps and smoothness cannot be negative")
    if activity is None:
        activity = next((k for k in range(opened.components) if k != channel), None)
    frames = Frames(opened, channel, project and len(opened.grid.size) == 3)
    grid, dimension = frames.grid, len(frames.grid.size)
    given = models_by_kind(model, dimension)
    (linear,) = stages = make_stages([method], dimension, models=given.get("rigid"))
    labelling = read_labelling(labels, opened, atlas, frames.projected, units)
    if labelling.frames and atlas is not None and atlas not in labelling.frames:
        some = ", ".join(map(str, sorted(labelling.frames)[:8]))
        raise InputError(f"atlas {atlas}: has no labels; counting from 0, frames {some} have")

    seen = inspect(frames, atlas, progress)
    labelled = {
        index: with_masks(_flattened(regions) if frames.projected else regions, seen.width, grid)
        for index, regions in labelling.frames.items()
    }
    mislabelled = check_labels(seen, labelled, atlas)
    labelled = {index: regions for index, regions in labelled.items() if index not in mislabelled}
    if atlas is None:
        usable = {k: regions for k, regions in labelled.items() if seen.statuses[k] == "ok"}
        atlas = choose_atlas(usable or labelled, grid) if labelled else seen.typical
    reference = make_atlas(seen, atlas, labelled.get(atlas, {}), spots)
    held_out = hold_out(list(labelled), atlas)
    taught = {k: regions for k, regions in labelled.items() if k not in {atlas, *held_out}}
    spotted = bool(len(reference.spots.points))
    if spotted:
        poses = by_spots(seen, reference, taught, progress)
    else:
        poses = by_images(seen, reference, cast(LinearStage, linear), progress)

    warper = Warper(reference, grid, seen.width)
    network = given.get("deformable") or load_model(shipped_deformable(dimension))
    steps = steps if steps is not None else 0 if "deformable" in given else DEFAULT_STEPS
    sound = [k for k, pose in enumerate(poses) if pose.confidence >= 0.5 and k != atlas]
    sound = [k for k in sound if seen.statuses[k] == "ok" and k not in held_out]
    start = network
    if steps := steps * bool(sound):
        laid = [*starmap(Laid, lay_frames(seen.frames, reference, warper, poses, sound, taught))]
        options = {"steps": steps, "loss": loss} | (
            {} if smoothness is None else {"smoothness": smoothness}
        )
        network = fit_to_movie(network, laid[0], laid[1:], options, progress)
    # Pinning the spots does the work of the optimisation on the images, in a tenth of its time.
    deformable = Deformable(network, refine=refine and not spotted)
    registrar = Registrar(seen, reference, warper, deformable, refine, activity)

    canvas = canvas_around(grid, reference.work) if crop else grid
    store, sections, regions, rows, comparisons = Store(canvas), [], [], [], dict[int, Comparison]()
    registered = registrar.frames(poses, labelled, held_out)
    for index, each in enumerate(counted(registered, "Registering", len(opened), progress)):
        store.add(each.warp)
        figures = each.status, each.confidence, each.similarity, 0.0, each.background
        sections.append(Section(opened.sources[index], grid, 0, *figures))
        regions.append(each.regions)
        rows.append(each.traces)
        comparisons |= {index: each.comparison} if each.comparison else {}

    settings: dict[str, Any] = settings_of(stages, dimension) | {
        "deformable": start.name,
        "atlas": int(atlas),
        "labels": list(labelling.files),
        "labelled": sorted(labelled),
        "mislabelled": mislabelled,
        "untracked": sorted(set(names_in(labelled)) - set(reference.regions)),
        "channel": int(channel),
        "activity": None if activity is None else int(activity),
        "spacing": recorded(spacing),
        "project": frames.projected,
        "mask": bool(mask or frames.projected),
        "dense": seen.frames.dense,
        "spots": spotted,
        "steps": int(steps),
        "fitted": bool(steps) and network.training != start.training,
        "loss": loss,
        "smoothness": smoothness,
        "refine": refine,
    }
    record = Record(
        kind="movie",
        settings=settings,
        sections=sections,
        transforms=Lazy(len(sections), store.transform),
        canvas=canvas,
        output=canvas,
        focus=(*reference.work.centre.tolist(), float(reference.work.extent.max()) / 2),
        calibrated=opened.calibrated,
        thickness_known=opened.thickness_known,
        missing=opened.missing,
        skipped=opened.skipped,
        assumptions=[
            f"Read the labelled points in {u}." for u in sorted({*labelling.files.values()}) if u
        ],
        validation=summarise(comparisons),
    )
    names = names_in(labelled)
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


def _flattened(regions: Regions) -> Regions:
    return {n: Region(r.centre[:2], np.unique(r.voxels[:, :2], axis=0)) for n, r in regions.items()}
