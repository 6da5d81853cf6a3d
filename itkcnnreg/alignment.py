"""Aligning a stack."""

from functools import partial
from itertools import compress
from typing import Any

from .core.displacement import chain
from .core.models import to_linear
from .errors import InputError
from .io.masks import read_masks
from .io.matches import MatchBook
from .io.record import Record, Section
from .io.series import SeriesLike, Spacing, check_scales, open_series, recorded
from .options import Drift, MethodName, Strategy, check_choices
from .progress import Progress, silent
from .results.stack import AlignedStack
from .stack.canvas import find_focus, find_tissue, output_grids
from .stack.distortion import FEWEST, find_corrections, tissue_grid
from .stack.place import place_sections
from .stack.reading import find_foregrounds, for_matching
from .stack.sections import Sections
from .stages.learned import Correlation
from .stages.pipeline import Models, make_stages, settings_of
from .workers import Scheduler, workers_of


@check_choices
def align_stack(
    sections: SeriesLike,
    *,
    method: MethodName = "learned",
    model: Models = None,
    deformable: bool = False,
    stiffness: float = 1.0,
    reference: int | None = None,
    drift: Drift = "auto",
    strategy: Strategy = "joint",
    spacing: Spacing | None = None,
    channel: int | None = None,
    mask: SeriesLike | None = None,
    search: bool = True,
    refine: bool = True,
    flip: bool = True,
    ignore_marks: bool = True,
    scheduler: Scheduler = None,
    progress: Progress = silent,
) -> AlignedStack:
    """Align serial sections.

    Args:
        sections: A folder, a list of files or 2D images in order, or a 3D image or file.
        method: How pairs are matched.
        model: A file, a shipped model's name or a loaded model; or a list of one rigid and one
            deformable model.
        deformable: Whether to undo each section's own distortion too.
        stiffness: Above 1 a field bends less and over longer distances; below 1, more.
        reference: The index, from 0, of a section to hold still.
        drift: "keep" takes slow motion for the specimen's shape; "remove" undoes it too.
            "auto" removes it only where the file says that its axis is time.
        strategy: "joint" solves all sections together; "middle-out" chains neighbours.
        spacing: (x, y, z) in mm, in place of the files'. z, or x and y, may be None.
        channel: The channel to match on, from 0. By default, the mean of all.
        mask: An image for each section, or one for all, that is not zero where it counts.
        search: Whether to try all angles, or only to improve on how the sections lie.
        refine: Whether to optimise on each pair, after the networks.
        flip: Whether to look for sections that lie face down, and turn them over.
        ignore_marks: Whether to match without the scale bars, lettering and defects that stay put.
        scheduler: The address of a Dask scheduler, or a client, to match on.
        progress: Called with a stage's name, how much is done and its total.
    """
    series = open_series(sections, spacing=spacing)
    name = series.sources[0].path or "the input"
    if len(series) < 2:
        hint = f" with {series.components} channels" if series.components > 1 else ""
        raise InputError(f"{name}: is a single image{hint}; a stack needs at least two sections")
    if deformable and len(series) < FEWEST:
        raise InputError(
            f"{name}: a deformable stack needs {FEWEST} sections; for two, use register"
        )
    if reference is not None and not 0 <= reference < len(series):
        raise InputError(f"reference {reference}: sections count from 0 to {len(series) - 1}")
    if (strategy, drift) == ("middle-out", "keep"):
        raise InputError("the middle-out strategy always removes drift")
    series.check(channel)
    check_scales([source.path or source.name for source in series.sources], series.grids)
    names = [method, *["deformable"] * deformable]
    stages: list[Any] = make_stages(names, 2, models=model, stiffness=stiffness, refine=refine)
    matcher, book = (
        stages[0].matcher(2),
        MatchBook(masks={} if mask is None else read_masks(mask, series)),
    )
    # Other methods score a mirror image too loosely to be trusted with this.
    flip &= search and isinstance(matcher, Correlation) and not series.is_time
    keep_shape = strategy == "joint" and (
        drift == "keep" or (drift == "auto" and not series.is_time)
    )

    with workers_of(scheduler) as workers:
        clean, marked = for_matching(series.in_usual_steps(), channel, ignore_marks)
        foregrounds = find_foregrounds(clean, channel, book.masks, progress, workers)
        matching = Sections(clean, foregrounds, matcher, search, progress, book, series, workers)
        place = partial(
            place_sections,
            strategy=strategy,
            keep_shape=keep_shape,
            reference=reference,
            refine=refine,
        )
        placed, bent = place(matching, flip=flip), None
        if deformable:
            canvas, _ = output_grids(series, placed.poses, reference)
            grid = tissue_grid(canvas, find_focus(foregrounds, placed.poses))
            bent = find_corrections(
                clean, foregrounds, placed, grid, stages[1], reference, progress
            )
            # Distortion had made the poses less exact.
            if refine and bent.reach > min(grid.spacing):
                book = book.emptied()
                undone = bent.undone(clean, foregrounds)
                matching = Sections(
                    undone, foregrounds, matcher, search, progress, book, None, workers
                )
                placed = place(matching, flip=False)
                bent = bent.before(placed.poses)
    canvas, volume = output_grids(series, placed.poses, reference, bent.reach if bent else 0)
    transforms = [to_linear(pose, canvas.centre) for pose in placed.poses]
    if bent:
        transforms = [chain(*parts) for parts in zip(transforms, bent.over(canvas), strict=True)]
    record = Record(
        kind="stack",
        settings=settings_of(stages, 2)
        | {
            "strategy": strategy,
            "drift": "keep" if keep_shape else "remove",
            "reference": None if reference is None else int(reference),
            "spacing": recorded(spacing),
            "channel": None if channel is None else int(channel),
            "search": search,
            "refine": refine,
            "flip": flip,
            "marks": marked,
        },
        sections=[
            Section(
                series.sources[k],
                series.grids[k],
                series.planes[k],
                placed.statuses[k],
                float(placed.confidence[k]),
                float(placed.similarity[k]),
                float(placed.kept_motion[k]),
                foregrounds[k].background,
            )
            for k in range(len(series))
        ],
        transforms=transforms,
        canvas=canvas,
        output=volume,
        focus=find_focus(foregrounds, placed.poses),
        calibrated=series.calibrated,
        thickness_known=series.thickness_known,
        missing=series.missing,
        skipped=series.skipped,
        assumptions=series.assumptions,
        tissue=find_tissue(
            list(compress(foregrounds, placed.placed)), placed.poses[placed.placed], canvas
        ),
    )
    return AlignedStack(record, series, matching.book, model)
