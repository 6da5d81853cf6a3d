"""The commands that make a result folder: align, register, template, verify and track."""

import json
from pathlib import Path
from typing import Annotated
from warnings import catch_warnings

from typer import Argument, Option

import itkcnnreg

from ..errors import NoMatchWarning
from ..io.staging import check_target
from ..options import (
    Drift,
    MethodName,
    MovieFormat,
    MovieLoss,
    MovieMotion,
    SectionTransform,
    Strategy,
    TransformName,
)
from . import arguments as shared
from .terminal import progress_bar, summarise, summarise_group, summarise_traces


def align(
    inputs: Annotated[
        list[Path],
        Argument(help="A folder of section images, the files, a list or manifest, or a stack."),
    ],
    output: shared.OutputFolder,
    transform: Annotated[
        SectionTransform, Option(help="Also undo each section's own shrinkage, or its stretch.")
    ] = "rigid",
    deformable: shared.Deformable = False,
    stiffness: shared.Stiffness = 1.0,
    spacing: shared.Spacing = None,
    reference: Annotated[
        int | None, Option(help="Hold this section still, counting from 0 in order.")
    ] = None,
    reference_volume: Annotated[
        Path | None, Option(help="Place the stack in this block-face stack, MRI or atlas.")
    ] = None,
    split: Annotated[
        bool, Option("--split", help="Each image is a slide with several sections.")
    ] = False,
    drift: Annotated[
        Drift, Option(help="Keep slow motion as the specimen's shape, or remove it (time lapses).")
    ] = "auto",
    channel: shared.Channel = None,
    mask: Annotated[
        Path | None, Option(help="Not zero where sections count: one image, or a folder or stack.")
    ] = None,
    format: shared.OutputFormat = "nii.gz",
    fields: shared.Fields = False,
    sections: shared.Sections = False,
    method: shared.Method = "learned",
    model: shared.Model = None,
    strategy: Annotated[
        Strategy, Option(help="Solve all sections together, or chain them from the middle.")
    ] = "joint",
    search: Annotated[bool, Option(help="Try all angles, not only how the sections lie.")] = True,
    flip: Annotated[bool, Option(help="Find sections that lie face down, and turn them.")] = True,
    rescale: Annotated[bool, Option(help="Undo a lasting change of magnification.")] = True,
    ignore_marks: shared.IgnoreMarks = True,
    refine: shared.Refine = True,
    scheduler: shared.Scheduler = None,
    overwrite: shared.Overwrite = False,
) -> bool:
    """Align serial sections into a volume."""
    options, saving = shared.keywords(locals(), "inputs")
    from ..io.opening import open_series
    from ..io.spool import reading_ahead
    from ..io.volume import check_writable

    given = [*inputs, *filter(None, [mask, reference_volume])]
    check_target(output, overwrite=overwrite, inputs=given, folder=True)
    check_writable(f"aligned.{format}")
    with reading_ahead(open_series(shared.sections_in(inputs), spacing=options["spacing"])) as read:
        align_stack = itkcnnreg.align_stack  # which loads torch
    # The summary says it.
    with progress_bar() as progress, catch_warnings(action="ignore", category=NoMatchWarning):
        stack = align_stack(read, **options, progress=progress)
        stack.save(output, **saving, progress=progress)
    unmatched = bool(reference_volume) and not stack.record.guided
    return summarise(stack.record, output, format) or unmatched


def register(
    fixed: Annotated[Path, Argument(help="The image that stays still.")],
    moving: Annotated[
        list[Path], Argument(help="The image to bring onto it; or several, or a folder of them.")
    ],
    output: shared.OutputFolder,
    transform: Annotated[TransformName, Option(help="The linear model to fit.")] = "rigid",
    stages: Annotated[
        str | None, Option(help="What to run, in order: learned,mattes:affine,deformable.")
    ] = None,
    fixed_mask: shared.FixedMask = None,
    moving_mask: shared.MovingMask = None,
    inverses: Annotated[
        bool, Option("--inverses", help="Also write the inverse transform.")
    ] = False,
    initial: Annotated[
        list[Path] | None,
        Option(help="A start from ITK, ANTs or elastix. Repeat it for a warp's affine."),
    ] = None,
    deformable: shared.Deformable = False,
    stiffness: shared.Stiffness = 1.0,
    spacing: shared.Spacing = None,
    channel: shared.Channel = None,
    format: shared.OutputFormat = "nii.gz",
    fields: shared.Fields = False,
    method: shared.Method = "learned",
    model: shared.Model = None,
    search: Annotated[
        bool | None,
        Option(
            "--search/--no-search",
            help="Try all angles. Off for a classical method with --initial.",
        ),
    ] = None,
    ignore_marks: shared.IgnoreMarks = True,
    refine: shared.Refine = True,
    scheduler: shared.Scheduler = None,
    overwrite: shared.Overwrite = False,
) -> bool:
    """Register one 2D or 3D image, or many, to another."""
    options, saving = shared.keywords(locals(), "moving", "scheduler")
    from ..groups import register_into
    from ..io.batches import holds_several

    if moving[1:] or holds_several(moving[0], fixed):
        del saving["scheduler"]  # each is saved where it is registered
        with progress_bar() as progress:
            options |= {"moving": moving, "scheduler": scheduler, "progress": progress}
            outcomes = register_into(output, saving, **options)
        return summarise_group(outcomes, output)
    inputs = filter(None, (fixed, *moving, *(initial or []), fixed_mask, moving_mask))
    check_target(output, overwrite=overwrite, inputs=inputs, folder=True)
    result = itkcnnreg.register(moving=moving[0], **options)
    result.save(output, **saving)
    return summarise(result.record, output, format)


def template(
    images: Annotated[list[Path], Argument(help="Two or more 2D or 3D images, or their folder.")],
    output: shared.OutputFolder,
    transform: Annotated[TransformName, Option(help="The linear model to fit.")] = "affine",
    deformable: Annotated[bool, Option(help="Add a displacement field.")] = True,
    rounds: Annotated[int, Option(min=1, help="How often the average is made anew.")] = 3,
    stiffness: shared.Stiffness = 1.0,
    spacing: shared.Spacing = None,
    channel: shared.Channel = None,
    format: shared.OutputFormat = "nii.gz",
    method: shared.Method = "learned",
    model: shared.Model = None,
    scheduler: shared.Scheduler = None,
    overwrite: shared.Overwrite = False,
) -> bool:
    """Build the unbiased average of many images, and register each to it."""
    options, _ = shared.keywords(locals())
    from ..averaging import check_output
    from ..groups import listed, outcome_of
    from ..io.batches import names_of

    path = check_output(output, names_of(files := listed(images)), format, overwrite, files)
    with progress_bar() as progress:
        found = itkcnnreg.template(**options, progress=progress)
        found.save(output, format=format, overwrite=overwrite, progress=progress)
    print(f"Wrote {path} ({'×'.join(map(str, found.image.GetSize()))}).")
    if found.left_out:
        print(f"Left out of the average: {', '.join(found.names[k] for k in found.left_out)}")
    return summarise_group([*map(outcome_of, found.names, found.results)], output)


def verify(
    fixed: Annotated[Path, Argument(help="The image that stayed still.")],
    moving: Annotated[
        Path, Argument(help="The image that was registered to it, as it was before.")
    ],
    transform: Annotated[
        list[Path],
        Argument(help="ITK transforms, vector images or elastix parameters; several as ANTs has."),
    ],
    output: Annotated[
        Path | None, Option("--output", "-o", help="A result folder to write, with its page.")
    ] = None,
    fixed_mask: shared.FixedMask = None,
    moving_mask: shared.MovingMask = None,
    spacing: shared.Spacing = None,
    channel: shared.Channel = None,
    ignore_marks: shared.IgnoreMarks = True,
    as_json: Annotated[bool, Option("--json", help="Print the verdict as JSON.")] = False,
    overwrite: shared.Overwrite = False,
) -> bool:
    """Judge whether a transform from any tool is right."""
    options, saving = shared.keywords(locals(), "as_json")
    if output:
        inputs = filter(None, (fixed, moving, *transform, fixed_mask, moving_mask))
        check_target(output, overwrite=overwrite, inputs=inputs, folder=True)
    result = itkcnnreg.verify(**options)
    if output:
        result.save(output, **saving)
    if as_json:
        print(json.dumps({k: getattr(result, k) for k in ("status", "confidence", "reason")}))
    else:
        why = f": {result.reason}" if result.reason else ""
        print(f"The transform is {result.status}, with confidence {result.confidence:.2f}{why}.")
        print(f"Open {output / 'report.html'}\n" if output else "", end="")
    return bool(result.flagged)


def track(
    movie: Annotated[
        list[Path], Argument(help="A hyperstack, NIfTI, HDF5 or video, or frames or their folder.")
    ],
    output: shared.OutputFolder,
    atlas: Annotated[
        int | None, Option(help="The labelled frame, counting from 0. Chosen if left out.")
    ] = None,
    labels: Annotated[
        list[str] | None,
        Option(help="auto, a label image, a CSV of points, or a folder of them named by frame."),
    ] = None,
    corrections: Annotated[
        Path | None, Option(help="From the page, or a table. With --overwrite, this is quick.")
    ] = None,
    motion: Annotated[MovieMotion, Option(help="The kind that the movie has.")] = "auto",
    baseline: Annotated[float, Option(help="The percentile of a trace that is its rest.")] = 20,
    units: shared.Units = None,
    channel: Annotated[int, Option(help="The marker, such as red, counting from 0.")] = 0,
    activity: Annotated[
        int | None, Option(help="The channel to divide by the marker. By default the other one.")
    ] = None,
    spacing: Annotated[str | None, Option(help="The voxel size, such as 0.3,0.3,1.5um.")] = None,
    project: Annotated[
        bool, Option("--project", help="Work in 2D, on maximum projections along z.")
    ] = False,
    mask: Annotated[
        bool, Option("--mask", help="Show other channels only where the marker is.")
    ] = False,
    crop: Annotated[
        bool, Option(help="Cut large registered frames down around the animal.")
    ] = True,
    format: Annotated[MovieFormat, Option("--format", help="Of the registered movie.")] = "nii.gz",
    spots: Annotated[
        bool | None,
        Option("--spots/--no-spots", help="Match spots, or whole images. The marker decides."),
    ] = None,
    method: Annotated[MethodName, Option(help="How whole images are turned.")] = "learned",
    model: shared.Model = None,
    steps: Annotated[
        int | None, Option(help="Of fitting the network to a body: 150 without spots, else 0.")
    ] = None,
    loss: Annotated[MovieLoss, Option(help="Of that fit.")] = "mse",
    smoothness: Annotated[float | None, Option(help="The weight λ of a smooth field.")] = None,
    refine: Annotated[bool, Option(help="Improve on the network in each frame.")] = True,
    transform_files: Annotated[
        bool, Option("--transform-files", help="Write one for each frame, even past 2,000 frames.")
    ] = False,
    scheduler: shared.Scheduler = None,
    overwrite: shared.Overwrite = False,
) -> bool:
    """Carry labels through a movie and measure their traces, or stabilise it."""
    options, saving = shared.keywords(locals(), "movie", "labels")
    inputs = [*movie, *map(Path, labels or [])]
    check_target(output, overwrite=overwrite, inputs=inputs, folder=True)
    with progress_bar() as progress:
        frames = shared.sections_in(movie)
        given = "auto" if labels == ["auto"] else labels or None
        result = itkcnnreg.track(frames, labels=given, reuse=output, **options, progress=progress)
        result.save(output, **saving, progress=progress)
    summarise_traces(result)
    return summarise(result.record, output, format)
