"""A benchmark's folder, in which each run is kept as it ends, so that the rest can follow later."""

import hashlib
import inspect
import json
import os
import re
import shutil
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import SimpleITK as sitk

from ..core.displacement import parts_of
from ..core.geometry import Grid
from ..errors import InputError
from ..evaluation import FIGURES
from ..io.sources import digest
from ..io.staging import staged_file
from ..io.table import Table, write_table

COLUMNS = (
    *("case", "method", "status", *FIGURES, "shape_error", "joint_error", "lost_joints"),
    *("sections", "seconds", "cpu_seconds", "peak_mb", "flagged", "group", "unit", "message"),
)
RUNS = "runs"
_SETTINGS = "settings.json"

Run = dict[str, Any]
"""The columns that apply, a picture, and the keys of its case and method."""


@dataclass
class Journal:
    folder: Path
    runs: dict[tuple[str, str], Run]  # by case and method

    @classmethod
    def open(
        cls, folder: Path, settings: dict[str, Any], keys: dict[str, str], overwrite: bool
    ) -> "Journal":
        """With the earlier runs of the cases whose `keys` are unchanged. It writes nothing."""
        marker = folder / RUNS / _SETTINGS
        if not marker.is_file():
            if folder.exists() and (folder.is_file() or any(folder.glob("[!.]*"))):
                raise InputError(
                    f"{folder}: is not empty and holds no benchmark; choose a new or empty folder"
                )
            return cls(folder, {})
        if overwrite:
            return cls(folder, {})
        try:
            before = json.loads(marker.read_bytes())
            files = sorted(marker.parent.glob("run-*.json"), key=os.path.getmtime)
            runs = {
                (r["case"], r["method"]): r for r in (json.loads(f.read_bytes()) for f in files)
            }
        except (ValueError, KeyError, TypeError) as error:
            raise InputError(f"{marker.parent}: is damaged; pass --overwrite") from error
        changes = [f"with {k} {before.get(k)}" for k, v in settings.items() if before.get(k) != v]
        changes += [f"of another case, {case!r}" for case, _ in runs if case not in keys]
        if changes and runs:
            raise InputError(
                f"{folder}: holds a benchmark {changes[0]}; choose another folder, or pass "
                "--overwrite to start again"
            )
        return cls(folder, {k: run for k, run in runs.items() if run["case_key"] == keys[k[0]]})

    def begin(self, settings: dict[str, Any], overwrite: bool) -> None:
        if overwrite:
            shutil.rmtree(self.folder / RUNS, ignore_errors=True)
        self._write(_SETTINGS, settings)

    def add(self, run: Run) -> None:
        self.runs[key := (run["case"], run["method"])] = run
        self._write(f"run-{fingerprint(repr(key).encode())}.json", run)

    def write_results(self, runs: list[Run]) -> None:
        table = Table([], [[] for _ in runs])
        table = table.with_columns({name: [_cell(r.get(name)) for r in runs] for name in COLUMNS})
        with staged_file(self.folder / "results.csv", overwrite=True, inputs=[]) as staged:
            write_table(staged, table)

    def _write(self, name: str, content: dict[str, Any]) -> None:
        with staged_file(self.folder / RUNS / name, overwrite=True, inputs=[]) as staged:
            staged.write_text(json.dumps(content))


def _cell(value: Any) -> Any:
    return float(f"{value:.6g}") if isinstance(value, float) else value


def fingerprint(value: Any) -> str:
    """Of files and images by their content, of functions by their code, and of nests of those."""
    return hashlib.sha256(repr(_described(value, ())).encode()).hexdigest()[:20]


def _described(value: Any, within: tuple[int, ...]) -> Any:
    if id(value) in within:
        return None
    inner = partial(_described, within=(*within, id(value)))
    if inspect.ismodule(value) or inspect.isclass(value):
        return value.__name__
    if isinstance(value, os.PathLike):
        return digest(Path(value)) if Path(value).exists() else os.fspath(value)
    if isinstance(value, str):  # which may name a model file, and a transform after a colon
        return value, [*map(digest, filter(os.path.isfile, (value, value.rpartition(":")[0])))]
    if isinstance(value, sitk.Transform):
        return [(p.GetName(), p.GetFixedParameters(), p.GetParameters()) for p in parts_of(value)]
    if isinstance(value, sitk.Image):
        return inner(sitk.GetArrayViewFromImage(value)), Grid.of(value)
    if hasattr(value, "__array__"):  # with tensors
        array = np.ascontiguousarray(value.cpu() if hasattr(value, "cpu") else value)
        return array.shape, hashlib.sha256(array.data).hexdigest()
    if hasattr(value, "state_dict"):
        return inner(value.state_dict())
    if isinstance(value, Mapping):
        return [(key, inner(each)) for key, each in value.items()]
    if isinstance(value, list | tuple):
        return [*map(inner, value)]
    if isinstance(value, partial):
        return inner([value.func, value.args, value.keywords])
    if inspect.iscode(value):
        return value.co_code, value.co_names, inner(value.co_consts)
    if inspect.isfunction(value):
        cells = [cell.cell_contents for cell in value.__closure__ or ()]
        return inner([value.__code__, value.__defaults__, value.__kwdefaults__, cells])
    if inspect.ismethod(value):
        return inner([value.__func__, value.__self__])
    if hasattr(value, "__dict__"):
        return type(value).__name__, inner(vars(value))
    if isinstance(value, set | frozenset):
        return sorted(map(repr, value))
    return re.sub(r" at 0x\w+", "", repr(value))
