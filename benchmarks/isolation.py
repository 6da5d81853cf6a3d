"""Running a measurement in a process of its own, so that the peak memory is that one's."""

import argparse
from collections.abc import Callable
from typing import Any

from tables import write_results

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


def run_part(part: Callable, options: argparse.Namespace, *, in_process: bool) -> None:
    """Measure, write and print one table. A part that starts its own processes runs in this one."""
    rows = part(options) if in_process else isolated(options.part, options.threads, part, options)
    if rows:
        write_results(options.output, vars(options), rows)
        print((options.output / "results.md").read_text(encoding="utf-8"))
