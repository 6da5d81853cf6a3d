"""Running a measurement in a process of its own, so that the peak memory is that one's."""

from collections.abc import Callable
from typing import Any

from itkcnnreg.benchmarking.isolation import Isolated
from itkcnnreg.benchmarking.isolation import peak_megabytes as peak_megabytes


def isolated(name: str, threads: int, function: Callable, *arguments: object) -> Any:
    """The function's result, or None if it needs a package that is missing."""
    with Isolated(threads) as process:
        try:
            result = process.call(None, function, *arguments)
        except ModuleNotFoundError as error:
            print(f"{name}: skipped, as {error.name} is missing; install the bench extra")
            return None
    print(f"{name}: done", flush=True)
    return result
