"""What every command does first: take the options that all share."""

import functools
import inspect
import os
from collections.abc import Callable
from typing import Annotated, Any

from typer import Exit, Option

import itkcnnreg

from ..libraries import thread_settings
from ..options import Device
from .arguments import DeviceChoice, Threads

_STRICT = Annotated[bool, Option("--strict", help="Exit with status 3 if anything is flagged.")]


def started(command: Callable[..., bool | None]) -> Callable[..., None]:
    """A `command` that returns whether anything is flagged gets --strict."""

    @functools.wraps(command)
    def run(*, device: Device, threads: int | None, strict: bool = False, **options: Any) -> None:
        # Through the environment, so that torch is loaded only if and when it is needed.
        if threads:
            os.environ.update(thread_settings(threads))
        if device == "cpu":
            os.environ["CUDA_VISIBLE_DEVICES"] = "-1"
        elif device != "auto":
            itkcnnreg.configure(device=device)
        if command(**options) and strict:
            raise Exit(3)

    signature = inspect.signature(command)
    added: list[Any] = [("strict", False, _STRICT)] * (signature.return_annotation is bool)
    added += [("device", "auto", DeviceChoice), ("threads", None, Threads)]
    shared = [
        inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=hint)
        for name, default, hint in added
    ]
    whole = signature.replace(parameters=[*signature.parameters.values(), *shared])
    vars(run)["__signature__"] = whole
    run.__annotations__ = {name: each.annotation for name, each in whole.parameters.items()}
    return run
