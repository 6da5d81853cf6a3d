"""The commands that make a result folder or use one."""

import warnings
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import itkcnnreg

from ..io.staging import check_target
from ..options import Drift, Strategy, TransformName
from . import arguments as shared
from .terminal import progress_bar, summarise


def align(
    inputs: Annotated[
        list[Path],
        Argument(help="A folder of section images, the files, a .txt that lists them, or a stack."),
    ],
    output: shared.OutputFolder,
    deformable: shared.Deformable = False,
    stiffness: shared.Stiffness = 1.0,
    spacing: shared.Spacing = None,
    reference: Annotated[
        int | None, Option(help="Hold this section still, counting from 0 in order.")
    ] = None,
    drift: Annotated[
        Drift, Option(help="Keep slow motion as the specimen's shape, or remove it (time lapses).")
    ] = "auto",
    channel: shared.Channel = None,
    mask: Annotated[
        Path | None, Option(help="Not zero where sections count: one image, or a folder or stack.")
    ] = None,
    format: shared.OutputFormat = "nii.gz",
    fields: shared.Fields = False,
    method: shared.Method = "learned",
    model: shared.Model = None,
    strategy: Annotated[
        Strategy, Option(help="Solve all sections together, or chain them from the middle.")
    ] = "joint",
    search: Annotated[bool, Option(help="Try all angles, not only how the sections lie.")] = True,
    flip: Annotated[bool, Option(help="Find sections that lie face down, and turn them.")] = True,
    ignore_marks: shared.IgnoreMarks = True,
    refine: shared.Refine = True,
    scheduler: shared.Scheduler = None,
    overwrite: shared.Overwrite = False,
) -> None:
    """Align serial sections into a volume."""
    from ..io.volume import check_writable

    sizes = shared.parse_spacing(spacing)
    check_target(output, overwrite=overwrite, inputs=[*inputs, *filter(None, [mask])], folder=True)
    check_writable(f"aligned.{format}")
    with progress_bar() as progress:
        stack = itkcnnreg.align_stack(
            shared.sections_in(inputs),
            method=method,
            model=model,
            deformable=deformable,
            stiffness=stiffness,
            reference=reference,
            drift=drift,
            strategy=strategy,
            spacing=sizes,
            channel=channel,
            mask=mask,
            search=search,
            refine=refine,
            flip=flip,
            ignore_marks=ignore_marks,
            scheduler=scheduler,
            progress=progress,
        )
        stack.save(
            output,
            format=format,
            fields=fields,
            overwrite=overwrite,
            scheduler=scheduler,
            progress=progress,
        )
    summarise(stack.record, output, format)


def register(
    fixed: Annotated[Path, Argument(help="The image that stays still.")],
    moving: Annotated[Path, Argument(help="The image to bring onto it.")],
    output: shared.OutputFolder,
    transform: Annotated[TransformName, Option(help="The linear model to fit.")] = "rigid",
    stages: Annotated[
        str | None, Option(help="What to run, in order: learned,mattes:affine,deformable.")
    ] = None,
    fixed_mask: Annotated[
        Path | None, Option(help="Not zero where the fixed image counts.")
    ] = None,
    moving_mask: Annotated[Path | None, Option(help="The same for the moving image.")] = None,
    inverses: Annotated[
        bool, Option("--inverses", help="Also write the inverse transform.")
    ] = False,
    initial: Annotated[Path | None, Option(help="An ITK transform file to start from.")] = None,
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
    overwrite: shared.Overwrite = False,
) -> None:
    """Register one 2D or 3D image to another."""
    from ..io.transforms import read_transform

    sizes = shared.parse_spacing(spacing)
    inputs = filter(None, (fixed, moving, initial, fixed_mask, moving_mask))
    check_target(output, overwrite=overwrite, inputs=inputs, folder=True)
    result = itkcnnreg.register(
        fixed,
        moving,
        transform=transform,
        stages=stages,
        fixed_mask=fixed_mask,
        moving_mask=moving_mask,
        method=method,
        model=model,
        deformable=deformable,
        stiffness=stiffness,
        initial=read_transform(initial) if initial else None,
        spacing=sizes,
        channel=channel,
        search=search,
        refine=refine,
        ignore_marks=ignore_marks,
    )
    result.save(output, format=format, fields=fields, inverses=inverses, overwrite=overwrite)
    summarise(result.record, output, format)


def apply(
    result: Annotated[Path, Argument(help="A result folder.")],
    inputs: Annotated[
        list[Path], Argument(help="Images of the same sections, or a CSV table of points.")
    ],
    output: Annotated[Path, Option("--output", "-o", help="The image or table to write.")],
    labels: Annotated[
        bool | None,
        Option("--labels/--no-labels", help="Whether values are labels. Recognised by default."),
    ] = None,
    inverse: Annotated[
        bool, Option("--inverse", help="Go from the aligned space back to the inputs.")
    ] = False,
    units: shared.Units = None,
    scheduler: shared.Scheduler = None,
    overwrite: shared.Overwrite = False,
) -> None:
    """Replay a result on another channel or resolution, on labels or on points."""
    from ..core.labels import LostLabelsWarning
    from ..io.record import read_record
    from ..report.wording import filled_note

    lost = warnings.catch_warnings(record=True, action="always", category=LostLabelsWarning)
    with progress_bar() as progress, lost as caught:
        kind = itkcnnreg.apply(
            result,
            shared.sections_in(inputs),
            output,
            labels=labels,
            inverse=inverse,
            units=units,
            scheduler=scheduler,
            overwrite=overwrite,
            progress=progress,
        )
    how = f"from points read in {kind.unit}" if kind.unit else f"as {kind}"
    print(f"Wrote {output}, {how}{' with their values kept' * (kind == 'labels' and not caught)}.")
    for warning in caught:
        print(warning.message)
    record = read_record(result, lazy=True)
    if record.filled and kind != "points" and not inverse:
        print(filled_note(record))
    if kind == "points" and not all(map(record.shows, record.sections)):
        fate = "on their planes have no source" if inverse else "on them keep their last placement"
        print(f"Some sections are excluded or cropped away; points {fate}.")
