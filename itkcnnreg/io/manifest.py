"""A table that gives each section's file and, if wanted, its z, pixel size and mask."""

import re
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ..errors import InputError
from .columns import UNITS, has_points, key
from .images import is_image_file
from .listing import beside
from .table import READ, Table, read_table
from .text import read_sheet

_NAMES = {
    "file": r"(?:file(?:[ _]?name)?|path|image)",
    "z": r"z(?:[ _.-]?(?:pos(?:ition)?|coord(?:inate)?|location|depth))?",
    "pixel_size": r"pixel[ _.-]?(?:size|width|spacing)",
    "pixel_height": r"pixel[ _.-]?height",
    "mask": r"mask(?:[ _]?file)?",
}
_LENGTHS = "z", "pixel_size", "pixel_height"
_UNIT = r"(?:[\s_.,/(\[-]+(?:in[ _])?([^\s/)\]]+)(?:/\w+)?[\s.)\]]*)?"
_FINEST = 8  # planes to the usual distance between sections, at most


class Manifest(NamedTuple):
    """In order of z. Lengths are in mm."""

    files: list[Path]
    z: np.ndarray | None
    pixel_sizes: np.ndarray | None
    masks: list[Path | None]
    unused: list[str]  # other columns of lengths


def is_manifest(path: object) -> bool:
    """A table with a column of files, unless it holds points."""
    if not (isinstance(path, Path) and path.suffix.lower() in READ and path.is_file()):
        return False
    sheet = read_sheet(path, lambda row: _lists_files(row) or has_points(row))
    return bool(sheet and not has_points(sheet.header))


def is_table(path: object) -> bool:
    """Whether it can only be meant as a manifest, where images are wanted. A .txt may be a list."""
    named = isinstance(path, Path) and path.suffix.lower() in {*READ} - {".txt"} and path.is_file()
    return named or is_manifest(path)


def read_manifest(path: Path) -> Manifest:
    if not read_sheet(path, _lists_files):
        raise InputError(f"{path}: as a manifest of sections, it needs a column named file")
    table = read_table(path, _lists_files)
    if not table.rows:
        raise InputError(f"{path}: lists no image")
    files, masks = (_files(table, path, role) for role in ("file", "mask"))
    z, sizes, heights = (_lengths(table, role) for role in _LENGTHS)
    if heights is not None and (sizes is None or not np.allclose(heights, sizes, 1e-3, 0)):
        raise InputError(f"{path}: its pixel height needs an equal width; else give --spacing")
    if (unused := _other_lengths(table)) and (z is None or sizes is None):
        raise InputError(
            f"{path}: its column {unused[0]!r} holds lengths that would not be used; "
            "name it z (um) or pixel_size (um), or remove it"
        )
    seen: set[object] = set()
    for k, (file, line) in enumerate(zip(files, table.lines, strict=True)):
        if not file or file in seen:
            raise InputError(f"{path}, line {line}: names {'a file again' if file else 'no file'}")
        if z is not None and z[k] in seen:
            raise InputError(f"{path}, line {line}: has the z of an earlier section")
        if sizes is not None and sizes[k] <= 0:
            raise InputError(f"{path}, line {line}: the pixel size must be positive")
        seen |= {file, None if z is None else z[k]}
    order = np.arange(len(files)) if z is None else np.argsort(z)
    z, sizes = (each if each is None else each[order] for each in (z, sizes))
    listed = [*filter(None, (files[k] for k in order))]
    return Manifest(listed, z, sizes, [masks[k] for k in order], unused)


def even_planes(z: np.ndarray) -> tuple[float, list[int], tuple[float, ...]]:
    """The step of planes that hold each section apart; its plane; and its z from that, in steps."""
    gaps = np.diff(z)
    step = max(gaps.min(), np.median(gaps) / _FINEST)
    step = float(np.ptp(z) / np.rint(np.ptp(z) / step))  # so that both ends lie on a plane
    depths, counts = (z - z[0]) / step, np.arange(len(z))
    planes = np.maximum.accumulate(np.rint(depths) - counts) + counts
    offsets = np.where(np.abs(depths - planes) < 1e-6, 0.0, depths - planes)
    return step, planes.astype(int).tolist(), tuple(offsets.tolist())


def _matches(names: list[str], role: str) -> dict[str, str | None]:
    """The columns of this role, each with any unit in its name."""
    pattern = _NAMES[role] + (_UNIT if role in _LENGTHS else "()")
    return {name: found[1] for name in names if (found := re.fullmatch(pattern, key(name)))}


def _lists_files(names: list[str]) -> bool:
    return bool(_matches(names, "file"))


def _column(table: Table, role: str) -> tuple[str | None, str | None]:
    if len(found := _matches(table.columns, role)) > 1:
        raise InputError(f"{table.path}: has more than one {role} column: {', '.join(found)}")
    return next(iter(found.items()), (None, None))


def _files(table: Table, path: Path, role: str) -> list[Path | None]:
    name, _ = _column(table, role)
    cells = table.text(name) if name else [""] * len(table.rows)
    files = [beside(path, cell) if cell else None for cell in cells]
    for file, cell, line in zip(files, cells, table.lines, strict=True):
        if file and not (file.exists() and is_image_file(file)):
            raise InputError(f"{path}, line {line}: {cell!r} is no image file there")
    return files


def _other_lengths(table: Table) -> list[str]:
    """The columns of numbers with a unit of length in their names, and no role."""
    used = {name for role in _NAMES for name in _matches(table.columns, role)}
    return [
        name
        for k, name in enumerate(table.columns)
        if name not in used
        and any(map(UNITS.get, re.split(r"[\W_]+", key(name))))
        and any(re.match(r"\W*\d", row[k]) for row in table.rows)
    ]


def _lengths(table: Table, role: str) -> np.ndarray | None:
    name, unit = _column(table, role)
    if not (name and any(table.text(name))):
        return None
    if not UNITS.get(unit or ""):
        raise InputError(f"{table.path}: give {name} a unit in the header, as in {role} (um)")
    return table.numbers(name) * UNITS[unit or ""]
