"""The command that repeats a call of `track`, which its page shows for applying corrections."""

import inspect
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

_OWN = "corrections", "reuse", "scheduler", "progress"  # to one run


def command_of(function: Callable[..., Any], given: Mapping[str, Any]) -> list[str] | None:
    """Its arguments and the options that are not defaults; None if some were only in memory."""
    words: list[str] = []
    for name, parameter in inspect.signature(function).parameters.items():
        value, option = given[name], f"--{name}"
        plain = isinstance(value, str | int | float | None)
        if name in _OWN or (plain and value == parameter.default):
            continue
        if isinstance(value, bool):
            words.append(option if value else f"--no-{name}")
        elif name == "spacing":
            x, y, z = (*value, None)[:3]
            if x != y and not z:
                return None
            words += [option, f"{x},{y},{z}mm" if x and z else f"{x}mm" if x else f"z={z}mm"]
        elif name in ("movie", "labels", "model"):
            files = value if isinstance(value, list | tuple) else [value]
            if not all(isinstance(each, str | os.PathLike) for each in files):
                return None
            paths = [str(Path(f).absolute() if Path(f).exists() else f) for f in files]
            if name == "movie":
                folder = Path(paths[0]).parent
                whole = len(paths) > 1 and {*map(Path, paths)} == {*folder.iterdir()}
                words += [str(folder)] if whole else paths
            else:
                words += [word for path in paths for word in (option, path)]
        else:
            words += [option, str(value)]
    return words
