"""A benchmark's folder, in which each run is kept as it ends, so that the rest can follow later."""

import hashlib
import inspect
import json
import os
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from types import CodeType
from typing import Any

import numpy as np
import SimpleITK as sitk

from ..core.displacement import parts_of
from ..core.geometry import Grid
from ..errors import InputError
from ..evaluation import FIGURES
from ..io.sources import digest
from ..io.staging import staged_beside, staged_file
from ..io.table import Table, write_table

COLUMNS = (
    *("case", "method", "status", *FIGURES, "shape_error", "joint_error", "lost_joints"),
    *("sections", "seconds", "cpu_seconds", "peak_mb", "flagged", "group", "unit", "message"),
)
RUNS = "runs"
_SETTINGS, _EACH_RUN = "benchmark.json", f"run-{'[0-9a-f]' * 20}.json"
_DATA = int, float, str, os.PathLike, list, tuple, dict, partial, sitk.Image, sitk.Transform

Run = dict[str, Any]
"""The columns that apply, a picture, and the keys of its case and method."""


@dataclass
class Journal:
    folder: Path
    runs: dict[tuple[str, str], Run]  # by the case's key and the method's name

    @classmethod
    def open(
        cls, folder: Path, settings: dict[str, Any], keys: dict[str, str], overwrite: bool
    ) -> "Journal":
        """With its earlier runs. `keys` has each case's, by name. It writes nothing."""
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
            files = sorted(marker.parent.glob(_EACH_RUN), key=os.path.getmtime)
            runs = {_key(run): run for run in (json.loads(f.read_bytes()) for f in files)}
            known = {run[name] for run in runs.values() for name in ("case", "case_key")}
        except (ValueError, KeyError, TypeError) as error:
            raise InputError(f"{marker.parent}: is damaged; pass --overwrite") from error
        changes = [f"with {k} {before.get(k)}" for k, v in settings.items() if before.get(k) != v]
        changes += ["of other cases"] * known.isdisjoint([*keys, *keys.values()])
        if changes and runs:
            raise InputError(
                f"{folder}: holds a benchmark {changes[0]}; choose another folder, or pass "
                "--overwrite to start again"
            )
        return cls(folder, runs)

    def begin(self, settings: dict[str, Any], overwrite: bool) -> None:
        for file in (self.folder / RUNS).glob(_EACH_RUN) if overwrite else ():
            file.unlink()
        self._write(_SETTINGS, settings)

    def add(self, run: Run) -> None:
        self.runs[key := _key(run)] = run
        self._write(f"run-{fingerprint(repr(key).encode())}.json", run)

    def write_results(self, runs: list[Run]) -> None:
        table = Table([], [[] for _ in runs])
        table = table.with_columns({name: [_cell(r.get(name)) for r in runs] for name in COLUMNS})
        with staged_beside(self.folder / "results.csv") as staged:
            write_table(staged, table)

    def _write(self, name: str, content: dict[str, Any]) -> None:
        with staged_file(self.folder / RUNS / name, overwrite=True, inputs=[]) as staged:
            staged.write_text(json.dumps(content))


def _key(run: Run) -> tuple[str, str]:
    return run["case_key"], run["method"]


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
        defaults = value.__defaults__, value.__kwdefaults__
        return inner([value.__code__, *defaults, cells, dict(_globals(value, value.__code__))])
    if inspect.ismethod(value):
        return inner([value.__func__, value.__self__])
    if hasattr(value, "__dict__"):
        return type(value).__name__, inner(vars(value))
    if isinstance(value, set | frozenset):
        return sorted(map(repr, value))
    return re.sub(r" at 0x\w+", "", repr(value))


def _globals(function: Any, code: CodeType) -> Iterator[tuple[str, Any]]:
    """The data, networks and functions of its own module that a function names."""
    for name in code.co_names:
        value = function.__globals__.get(name)
        own = inspect.isfunction(value) and value.__module__ == function.__module__
        holds = any(hasattr(type(value), each) for each in ("__array__", "state_dict"))
        if own or holds or isinstance(value, _DATA):
            yield name, value
    for nested in filter(inspect.iscode, code.co_consts):
        yield from _globals(function, nested)
