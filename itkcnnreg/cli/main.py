"""The `itkcnnreg` program. Commands import their work only when they run, so help is quick."""

import io
import signal
import sys
from collections.abc import Callable

import typer

from ..errors import InputError
from . import demo, finishing, scoring, tracking, training
from . import registration as registering
from .start import started

command: Callable[..., None]
app = typer.Typer(
    help="Align sections, register images and track neurons, with ITK transforms as the result.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
for command, networks in (
    (demo.demo, True),
    (registering.align, True),
    (finishing.finish, False),
    (registering.register, True),
    (tracking.track, True),
    (registering.apply, False),
    (scoring.score, True),
):
    app.command()(started(command, networks=networks))
train = typer.Typer(help="Train a model, or fine-tune one.", no_args_is_help=True)
for command in (training.rigid, training.deformable):
    train.command()(started(command))
app.add_typer(train, name="train")


def main() -> None:
    # Let a scheduler's request to stop clear away partial output, as Ctrl-C does.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    if isinstance(sys.stdout, io.TextIOWrapper):  # whose encoding may not hold a file's name
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        app()
    except (InputError, OSError) as error:  # such as a full disk under the temporary folder
        sys.exit(f"itkcnnreg: {error}")
