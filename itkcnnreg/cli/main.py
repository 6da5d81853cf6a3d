"""The `itkcnnreg` program. Commands import their work only when they run, so help is quick."""

import signal
import sys

import typer

from ..errors import InputError
from . import demo, finishing, registering, scoring, tracking, training

app = typer.Typer(
    help="Align sections, register images and track neurons, with ITK transforms as the result.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
for command in (
    demo.demo,
    registering.align,
    finishing.finish,
    registering.register,
    tracking.track,
    registering.apply,
    scoring.score,
):
    app.command()(command)
app.add_typer(training.app, name="train")


def main() -> None:
    # Let a scheduler's request to stop clear away partial output, as Ctrl-C does.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        app()
    except InputError as error:
        sys.exit(f"itkcnnreg: {error}")
