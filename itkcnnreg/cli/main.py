"""The `itkcnnreg` program. Commands import their work only when they run, so help is quick."""

import atexit
import io
import os
import signal
import sys
from contextlib import suppress

import typer

from ..errors import InputError
from ..libraries import own_process
from . import demo, measuring, registration, results, training
from .start import started

app = typer.Typer(
    help="Align sections, register images and track neurons, with ITK transforms as the result.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
app.command()(started(demo.demo))
app.command()(started(registration.align))
app.command()(started(results.finish))
app.command()(started(registration.register))
app.command()(started(registration.template))
app.command()(started(registration.verify))
app.command()(started(registration.track))
app.command()(started(results.apply))
app.command()(started(results.score))
app.command()(started(measuring.evaluate))
app.command()(measuring.benchmark)
train = typer.Typer(help="Train a model, or fine-tune one.", no_args_is_help=True)
train.command()(started(training.rigid))
train.command()(started(training.deformable))
app.add_typer(train, name="train")


def main() -> None:
    """As a process of its own."""
    own_process()
    status: list[object] = []
    atexit.register(_leave, status)  # which is called after all that the libraries register
    try:
        run()
    except SystemExit as stop:
        status.append(stop.code)
        raise


def _leave(status: list[object]) -> None:
    """Without taking the libraries apart, which takes as long as registering a pair."""
    if status and isinstance(status[0], int):
        with suppress(OSError):  # which Python's own exit meets again, and reports
            for stream in filter(None, (sys.stdout, sys.stderr)):
                stream.flush()
            os._exit(status[0])


def run() -> None:
    # Let a scheduler's request to stop clear away partial output, as Ctrl-C does.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    if isinstance(sys.stdout, io.TextIOWrapper):  # whose encoding may not hold a file's name
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        app()
    except (InputError, OSError) as error:  # such as a full disk under the temporary folder
        sys.exit(f"itkcnnreg: {error}")
