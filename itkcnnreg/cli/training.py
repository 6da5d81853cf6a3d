"""The commands that train a model."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

import itkcnnreg

from ..options import Input, Loss, Motion, Network, Schedule
from .arguments import Overwrite
from .terminal import progress_bar

app = typer.Typer(help="Train a model, or fine-tune one.", no_args_is_help=True)


@app.command()
def rigid(
    data: Annotated[list[Path], Argument(help="Stack files, or folders of sections or of stacks.")],
    output: Annotated[Path, Option("--output", "-o", help="The safetensors file to write.")],
    network: Annotated[Network | None, Option(help="By default, correlation.")] = None,
    start: Annotated[
        str | None, Option(help="The model to fine-tune; by default, the shipped one.")
    ] = None,
    from_scratch: Annotated[bool, Option("--from-scratch", help="Start untrained.")] = False,
    steps: Annotated[int | None, Option(help="How long to train; by default, 2000.")] = None,
    minutes: Annotated[float | None, Option(help="A time in place of --steps.")] = None,
    input: Annotated[Input | None, Option(help="What the network is shown.")] = None,
    blur: Annotated[float | None, Option(help="Sigma before edges, in network pixels.")] = None,
    top_hat: Annotated[int | None, Option(help="Remove what is wider, in network pixels.")] = None,
    window: Annotated[int, Option(help="Pair sections up to this far apart; 0 is itself.")] = 12,
    motion: Annotated[Motion | None, Option(help="How random transforms are spread.")] = None,
    max_angle: Annotated[float | None, Option(help="Their limit in degrees.")] = None,
    loss: Annotated[Loss, Option(help="The known pose, or likeness after warping.")] = "supervised",
    l1: Annotated[float, Option(help="Weight of the L1 penalty.")] = 0.0,
    l2: Annotated[float, Option(help="Weight of the L2 penalty.")] = 0.0,
    rate: Annotated[float | None, Option(help="The highest learning rate.")] = None,
    schedule: Annotated[Schedule | None, Option(help="How the rate falls.")] = None,
    batch: Annotated[int | None, Option(help="Pairs drawn for each step.")] = None,
    generated: Annotated[float, Option(help="The share of pairs from generated tissue.")] = 0.5,
    seed: Annotated[int, Option(help="Of the weights and of every draw.")] = 0,
    resume: Annotated[bool, Option("--resume", help="Go on from this run's checkpoint.")] = False,
    overwrite: Overwrite = False,
) -> None:
    """Train a rigid model on your own stacks."""
    options = locals().copy()
    with progress_bar() as progress:
        model = itkcnnreg.train_rigid(**options, progress=progress)
    if unaligned := model.training["aligned"].count(False):
        print(
            f"{unaligned} stack(s) are not aligned, so their sections were paired only with "
            "themselves. Align them first to train on neighbours too."
        )
    curve = model.training["curve"]
    for when, row in (("Before", curve[0]), (f"After {curve[-1]['step']} steps", curve[-1])):
        print(f"{when}: median error {row['error']:.2f} network pixels, {row['lost']:.0%} lost.")
    print(f"Wrote {output} and its learning curve, {output}.csv. Use it with --model {output}")
