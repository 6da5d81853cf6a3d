"""Writing a benchmark's rows as JSON and as a Markdown table."""

import json
import os
import platform
from importlib.metadata import version
from pathlib import Path


def write_results(folder: Path, settings: dict, rows: list[dict]) -> None:
    machine = {"processor": platform.machine(), "cores": os.cpu_count()}
    versions = {name: version(name) for name in ("itkcnnreg", "torch", "monai", "SimpleITK")}
    content = {"settings": settings, "machine": machine, "versions": versions, "rows": rows}
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "results.json").write_text(json.dumps(content, indent=1, default=str))
    lines = [list(rows[0]), ["---"] * len(rows[0]), *(map(_cell, row.values()) for row in rows)]
    table = "".join(f"| {' | '.join(line)} |\n" for line in lines)
    (folder / "results.md").write_text(table, encoding="utf-8")


def _cell(value: object) -> str:
    if isinstance(value, float):
        return f"{value:.0f}" if abs(value) >= 100 else f"{value:.3g}" if value else "0"
    return str(value)
