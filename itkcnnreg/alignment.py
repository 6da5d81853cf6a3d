"""Aligning a stack: find the tissue, place the sections, undo their distortion, and record it."""

import warnings
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from .compute import one_blas_thread, spread
from .core.displacement import chain
from .core.models import TransformModel, to_linear
from .errors import InputError, NoMatchWarning
from .io.masks import read_masks
from .io.matches import MatchBook
from .io.opening import SeriesLike, Spacing, check_scales, open_series, recorded
from .io.record import Record, Section
from .io.series import Series
from .io.spool import AHEAD, read_once
from .options import Drift, MethodName, SectionTransform, Strategy, check_choices
from .progress import Progress, silent
from .report.wording import NO_MATCH
from .results.stack import AlignedStack
from .stack.distortion import FEWEST, find_corrections
from .stack.encoding import as_they_come, encode
from .stack.faces import looks_symmetric
from .stack.filling import made_up
from .stack.framing import find_focus, output_grids, respaced, with_tissue_box
from .stack.guiding import Guide, Reference, follow_reference
from .stack.placement import place_sections, tidied, with_tissue
from .stack.reading import Locator
from .stack.sections import Sections
from .stack.splitting import split_slides
from .stages.learned import Correlation
from .stages.pipeline import Models, make_stages, settings_of
from .workers import Scheduler


@check_choices
@one_blas_thread()
def align_stack(
    sections: SeriesLike,
    *,
    transform: SectionTransform = "rigid",
    method: MethodName = "learned",
    model: Models = None,
    deformable: bool = False,
    stiffness: float = 1.0,
    reference: int | None = None,
    reference_volume: SeriesLike | None = None,
    drift: Drift = "auto",
    strategy: Strategy = "joint",
    split: bool = False,
    spacing: Spacing | None = None,
    channel: int | None = None,
    mask: SeriesLike | None = None,
    search: bool = True,
    refine: bool = True,
    flip: bool = True,
    rescale: bool = True,
    ignore_marks: bool = True,
    scheduler: Scheduler = None,
    progress: Progress = silent,
) -> AlignedStack:
    """Align serial sections.

    Args:
        sections: A folder, a list of files or 2D images in order, a 3D image or file, or a
            manifest: a table of each section's file and perhaps its z, pixel_size and mask.
        transform: "similarity" and "affine" also undo each section's own shrinkage and stretch.
        method: How pairs are matched.
        model: A file, a shipped model's name or a loaded model; or a list of one rigid and one
            deformable model.
        deformable: Whether to undo each section's own distortion too.
        stiffness: Above 1 a field bends less and over longer distances; below 1, more.
        reference: The index, from 0, of a section to hold still.
        reference_volume: A block-face stack, an MRI or an atlas, in any contrast and at any tilt.
            It gives the stack its shape, and the output lies in its physical space.
        drift: "keep" takes slow motion for the specimen's shape; "remove" undoes it too.
            "auto" removes it only where the file says that its axis is time.
        strategy: "joint" solves all sections together; "middle-out" chains neighbours.
        split: Whether each image is a slide with several sections, to be taken in reading order.
        spacing: (x, y, z) in mm, in place of the files'. z, or x and y, may be None.
        channel: The channel to match on, from 0. By default, the mean of all.
        mask: An image for each section, or one for all, that is not zero where it counts.
        search: Whether to try all angles, or only to improve on how the sections lie.
        refine: Whether to optimise on each pair, after the networks.
        flip: Whether to look for sections that lie face down, and turn them over.
        rescale: Whether to undo a clear, lasting change of magnification.
        ignore_marks: Whether to match without the scale bars, lettering and defects that stay put.
        scheduler: The address of a Dask scheduler, or a client, to match on.
        progress: Called with a stage's name, how much is done and its total.

    Returns:
        A transform, a status and a confidence for each section.

    >>> from skimage.data import camera
    >>> align_stack([camera()[k : k + 400, :400] for k in (0, 30, 10)]).flagged
    []
    """
    series = open_series(sections, spacing=spacing)
    name = series.sources[0].path or "the input"
    series.check(channel)
    if split and (mask is not None or series.offsets or any(series.masks)):
        raise InputError("slides that are to be split can have no masks, and no z of their own")
    slides = [grid.size for grid in series.grids]
    series = split_slides(series, channel, progress) if split else series
    series = read_once(series, most=AHEAD)
    if len(series) < 2 and reference_volume is None:
        hint = f" with {series.components} channels" if series.components > 1 else ""
        raise InputError(f"{name}: is a single image{hint}; a stack needs at least two sections")
    if deformable and len(series) < FEWEST and reference_volume is None:
        raise InputError(
            f"{name}: a deformable stack needs {FEWEST} sections; for two, use register"
        )
    if reference is not None and not 0 <= reference < len(series):
        raise InputError(f"reference {reference}: sections count from 0 to {len(series) - 1}")
    if reference is not None and reference_volume is not None:
        raise InputError("a reference volume places every section, so none can be held still")
    if (strategy, drift) == ("middle-out", "keep"):
        raise InputError("the middle-out strategy always removes drift")
    check_scales([source.path or source.name for source in series.sources], series.grids)

    names = [method, *["deformable"] * deformable]
    stages: list[Any] = make_stages(names, 2, models=model, stiffness=stiffness, refine=refine)
    matcher = stages[0].matcher(2)
    if drift == "auto":
        drift = "keep" if strategy == "joint" and not series.is_time else "remove"
    # Other methods score too loosely to tell a mirror image, a piece or a better order.
    inspect = search and isinstance(matcher, Correlation) and not series.is_time
    settings = settings_of(stages, 2) | {
        "strategy": strategy,
        "drift": drift,
        "reference": None if reference is None else int(reference),
        "spacing": recorded(spacing),
        "channel": None if channel is None else int(channel),
        "search": search,
        "refine": refine,
        "transform": transform,
        "inspect": inspect,
        "flip": flip and inspect,
        "rescale": rescale and refine and not series.is_time,
    }
    settings |= {"slides": slides} if split else {}
    book = MatchBook(masks=read_masks(mask, series))
    volume = None if reference_volume is None else Reference.read(reference_volume)

    with spread(scheduler, len(series)) as workers:
        locator = Locator(series.overview(), channel, ignore_marks)
        located = locator.run(book.masks, progress, workers)
        encoded = [*encode(as_they_come(located), matcher, workers)]
        foregrounds, settings["marks"] = locator.foregrounds, locator.had_marks
        matching = Sections(
            locator.clean, foregrounds, lambda: matcher, search, progress, book, series, workers
        )
        matching.keep(matching.chosen, encoded)
        matching, faint = with_tissue(matching)
        matching = tidied(matching, settings)
        settings["symmetric"] = settings["flip"] and len(matching) > 1 and looks_symmetric(matching)
        placed, bent, guide = place_sections(matching, faint, settings), None, None
        if volume:
            guided = follow_reference(matching, placed, series, volume, TransformModel[transform])
            placed, guide = guided or (placed, None)
        if deformable:
            canvas, _ = output_grids(series, placed.poses, reference)
            bent = find_corrections(matching, placed, canvas, stages[1], reference, guide)
            # The distortion had made the poses less exact.
            if refine and not guide and bent.reach > min(bent.grid.spacing):
                matching = matching.anew(bent.undone(matching))
                placed = place_sections(matching, faint, settings)
                bent = bent.before(placed.poses)

    settings |= placed.findings(book)
    canvas, output = output_grids(series, placed.poses, reference, bent.reach if bent else 0)
    transforms = [to_linear(pose, canvas.centre) for pose in placed.poses]
    if bent:
        transforms = [chain(*parts) for parts in zip(transforms, bent.over(canvas), strict=True)]
    rows = zip(series.sources, series.grids, series.planes, strict=True)
    offsets = series.offsets or [0.0] * len(series)
    settings |= {"own_z": True} if series.offsets else {}
    settings |= {"own_sizes": True} if series.own_sizes else {}
    record = Record(
        kind="stack",
        settings=settings,
        sections=[
            Section(
                *row, **placed.figures(k), background=foregrounds[k].background, offset=offsets[k]
            )
            for k, row in enumerate(rows)
        ],
        transforms=transforms,
        canvas=canvas,
        output=output,
        focus=find_focus(foregrounds, placed.poses),
        calibrated=series.calibrated,
        thickness_known=series.thickness_known,
        missing=series.missing,
        skipped=series.skipped,
        assumptions=series.assumptions,
    )
    record = with_tissue_box(replace(record, filled=made_up(record)), foregrounds, series.grids)
    book = matching.book
    if volume:
        record, series, book = _in_reference(record, series, book, volume, guide)
    own_model = stages[0].model if method == "learned" else None
    return AlignedStack(record, series, book, own_model)


def _in_reference(
    record: Record, series: Series, book: MatchBook, volume: Reference, guide: Guide | None
) -> tuple[Record, Series, MatchBook]:
    """With the output in the volume's space. Sections of unknown size take theirs from it."""
    noted = {"name": Path(volume.name).name, "matched": bool(guide), "grid": asdict(volume.grid)}
    if guide:
        output = guide.output(record.canvas, record.output.size[2])
        noted |= {"mirrored": guide.mirrored}
        if volume.calibrated and series.calibrated:
            known = series.thickness_known and len(series) > 1
            noted["scales"] = [guide.zoom, output.spacing[2] / series.thickness if known else 1]
        elif volume.calibrated:
            x, y, z = output.spacing
            (record, moves), series = (
                respaced(record, (x, y, z)),
                open_series(series, spacing=(x, y, z)),
            )
            book = book.scaled(moves)
        record = replace(record, output=output, thickness_known=True)
    else:
        warnings.warn(NO_MATCH.format(noted["name"]), NoMatchWarning, stacklevel=4)
    return replace(record, settings=record.settings | {"reference_volume": noted}), series, book
