"""The command that tracks labels through a movie."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import itkcnnreg

from ..io.staging import check_target
from ..options import MethodName, MovieFormat, MovieLoss
from . import arguments as shared
from .terminal import progress_bar, summarise


def track(
    movie: Annotated[
        list[Path], Argument(help="A hyperstack, 4D NIfTI or HDF5 file, or frames or their folder.")
    ],
    output: shared.OutputFolder,
    atlas: Annotated[
        int | None, Option(help="The labelled frame, counting from 0. Chosen if left out.")
    ] = None,
    labels: Annotated[
        list[Path] | None,
        Option(help="A label image or a CSV of points, or a folder of them named by frame."),
    ] = None,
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
        int | None, Option(help="Of fitting the network: 150, or 0 with --model.")
    ] = None,
    loss: Annotated[MovieLoss, Option(help="Of that fit.")] = "mse",
    smoothness: Annotated[float | None, Option(help="The weight λ of a smooth field.")] = None,
    refine: Annotated[bool, Option(help="Improve on the network in each frame.")] = True,
    overwrite: shared.Overwrite = False,
) -> None:
    """Carry labels through a movie and measure their traces, or stabilise it."""
    sizes = shared.parse_spacing(spacing)
    check_target(output, overwrite=overwrite, inputs=[*movie, *(labels or [])], folder=True)
    with progress_bar() as progress:
        result = itkcnnreg.track(
            shared.sections_in(movie),
            atlas=atlas,
            labels=labels or None,
            units=units,
            channel=channel,
            activity=activity,
            spacing=sizes,
            project=project,
            mask=mask,
            crop=crop,
            spots=spots,
            method=method,
            model=model,
            steps=steps,
            loss=loss,
            smoothness=smoothness,
            refine=refine,
            progress=progress,
        )
        result.save(output, format=format, overwrite=overwrite, progress=progress)
    summarise_traces(result)
    summarise(result.record, output, format)


def summarise_traces(result: "itkcnnreg.Tracking") -> None:
    if count := len(set(result.traces["label"].tolist())):
        share = (result.traces["confidence"] >= 0.5).mean()
        print(
            f"Followed {count} labels, found in {share:.1%} of frames on average; see traces.csv."
        )
    if checked := result.validation:
        dice, frames = checked["dice"], len(checked["frames"])
        print(
            f"Dice on {frames} held-out frame(s): {dice['tracked']:.2f}, "
            f"from {dice['rigid']:.2f} after the rigid stage."
        )
