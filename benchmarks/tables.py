"""Writing a benchmark's rows as JSON and as a Markdown table."""

import json
import os
import platform
from collections.abc import Iterable
from importlib.metadata import version
from pathlib import Path

from itkcnnreg.report.comparison import number


def write_results(folder: Path, settings: dict, rows: list[dict]) -> None:
    machine = {"processor": platform.machine(), "cores": os.cpu_count()}
    versions = {name: version(name) for name in ("itkcnnreg", "torch", "monai", "SimpleITK")}
    content = {"settings": settings, "machine": machine, "versions": versions, "rows": rows}
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "results.json").write_text(json.dumps(content, indent=1, default=str))
    (folder / "results.md").write_text(markdown([rows[0], *map(dict.values, rows)]), "utf-8")


def markdown(table: list[Iterable]) -> str:
    """The first row has the headings."""
    headings, *rows = ([*map(cell, row)] for row in table)
    lines = (f"| {' | '.join(line)} |\n".replace("|  ", "| ") for line in [headings, *rows])
    return next(lines) + "|---" * len(headings) + "|\n" + "".join(lines)


def cell(value: object) -> str:
    """Several figures, as a tuple, share one cell."""
    if isinstance(value, tuple):
        return " / ".join(map(cell, value)) if any(each is not None for each in value) else ""
    return number(value) if isinstance(value, float | None) else str(value)
