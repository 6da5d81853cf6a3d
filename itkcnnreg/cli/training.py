"""The commands that train a model."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import itkcnnreg

from ..options import FieldInput, Input, Loss, Motion, Network, Schedule, UNet
from .arguments import Channel, Overwrite
from .terminal import progress_bar

Output = Annotated[Path, Option("--output", "-o", help="The safetensors file to write.")]
Start = Annotated[str | None, Option(help="The model to fine-tune; by default, the shipped one.")]
FromScratch = Annotated[bool, Option("--from-scratch", help="Start untrained.")]
Steps = Annotated[int | None, Option(help="How long to train; by default, 2000.")]
Minutes = Annotated[float | None, Option(help="A time in place of --steps.")]
Rate = Annotated[float | None, Option(help="The highest learning rate.")]
Batch = Annotated[int | None, Option(help="Pairs drawn for each step.")]
Seed = Annotated[int, Option(help="Of the weights and of every draw.")]
Resume = Annotated[bool, Option("--resume", help="Go on from this run's checkpoint.")]


def rigid(
    data: Annotated[list[Path], Argument(help="Stack files, or folders of sections or of stacks.")],
    output: Output,
    network: Annotated[Network | None, Option(help="By default, correlation.")] = None,
    start: Start = None,
    from_scratch: FromScratch = False,
    steps: Steps = None,
    minutes: Minutes = None,
    input: Annotated[Input | None, Option(help="What the network is shown.")] = None,
    blur: Annotated[float | None, Option(help="Sigma before edges, in network pixels.")] = None,
    top_hat: Annotated[int | None, Option(help="Remove what is wider, in network pixels.")] = None,
    window: Annotated[int, Option(help="Pair sections up to this far apart; 0 is itself.")] = 12,
    motion: Annotated[Motion | None, Option(help="How random transforms are spread.")] = None,
    max_angle: Annotated[float | None, Option(help="Their limit in degrees.")] = None,
    loss: Annotated[Loss, Option(help="The known pose, or likeness after warping.")] = "supervised",
    l1: Annotated[float, Option(help="Weight of the L1 penalty.")] = 0.0,
    l2: Annotated[float, Option(help="Weight of the L2 penalty.")] = 0.0,
    rate: Rate = None,
    schedule: Annotated[Schedule | None, Option(help="How the rate falls.")] = None,
    batch: Batch = None,
    generated: Annotated[float, Option(help="The share of pairs from generated tissue.")] = 0.5,
    seed: Seed = 0,
    workers: Annotated[int, Option(help="Processes that draw pairs, to keep a GPU busy.")] = 0,
    resume: Resume = False,
    overwrite: Overwrite = False,
) -> None:
    """Train a rigid model on your own stacks."""
    options = locals().copy()
    with progress_bar() as progress:
        model = itkcnnreg.train_rigid(**options, progress=progress)
    if unaligned := model.training.get("aligned", []).count(False):
        print(
            f"{unaligned} stack(s) are not aligned, so their sections were paired only with "
            "themselves. Align them first to train on neighbours too."
        )
    curve = model.training["curve"]
    for when, row in (("Before", curve[0]), (f"After {curve[-1]['step']} steps", curve[-1])):
        print(f"{when}: median error {row['error']:.2f} network pixels, {row['lost']:.0%} lost.")
    _close(output, curve, "")


def deformable(
    data: Annotated[list[Path], Argument(help="Images, stacks or volumes, or folders of them.")],
    output: Output,
    labels: Annotated[
        list[Path] | None, Option(help="Label images for some or all, named as their images.")
    ] = None,
    atlas: Annotated[Path | None, Option(help="Pair every image with this one.")] = None,
    dimension: Annotated[
        int | None, Option(help="By default 3 for several volumes, else 2.")
    ] = None,
    channel: Channel = None,
    network: Annotated[UNet | None, Option(help="By default, voxelmorph.")] = None,
    start: Start = None,
    from_scratch: FromScratch = False,
    steps: Steps = None,
    minutes: Minutes = None,
    input: Annotated[FieldInput | None, Option(help="What the network is shown.")] = None,
    loss: Annotated[Loss, Option(help="Likeness after warping, or a known distortion.")] = "ncc",
    smoothness: Annotated[float | None, Option(help="λ, the weight of the field's slope.")] = None,
    dice: Annotated[float, Option(help="The weight of the labels' overlap.")] = 4.0,
    rate: Rate = None,
    schedule: Annotated[Schedule, Option(help="How the rate falls.")] = "linear",
    batch: Batch = None,
    generated: Annotated[
        float, Option(help="Under supervision, the share of generated pairs.")
    ] = 0.6,
    seed: Seed = 0,
    resume: Resume = False,
    overwrite: Overwrite = False,
) -> None:
    """Train a deformable model on your own images."""
    options = locals().copy()
    with progress_bar() as progress:
        model = itkcnnreg.train_deformable(**options, progress=progress)
    curve, used = model.training["curve"], model.training.get("used")
    if used:
        print(f"Used {used['images']} {model.dimension}D images, and labels of {used['labelled']}.")
    for when, row in (("Before", curve[0]), (f"After {curve[-1]['step']} steps", curve[-1])):
        figures = [f"{name} {row[name]:.3f}" for name in ("error", "ncc", "dice") if name in row]
        print(f"{when}: {', '.join(figures)}.")
    _close(output, curve, "--deformable ")


def _close(output: Path, curve: list[dict[str, float]], option: str) -> None:
    print(f"Wrote {output} and its learning curve, {output}.csv.")
    signs = {"error": -1, "lost": -1, "ncc": 1, "dice": 1}
    if any((curve[-1].get(name, 0) - curve[0].get(name, 0)) * signs[name] > 0 for name in signs):
        print(f"Use it with {option}--model {output}")
    else:
        print("It does no better than the model that it started from; try more steps.")
