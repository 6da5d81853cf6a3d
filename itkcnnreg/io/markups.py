"""3D Slicer's markups: .mrk.json, .fcsv, and its tables of l, p, s or r, a, s."""

import csv
import io
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ..errors import InputError
from .columns import slicer_axes
from .geojson import write_json
from .stored import MILLIMETRES
from .table import Table, write_table
from .text import read_text

_SIGNS = {"LPS": (1, 1, 1), "RAS": (-1, -1, 1), "1": (1, 1, 1), "0": (-1, -1, 1)}  # to LPS


class Markups(NamedTuple):
    labels: list[str]
    points: np.ndarray  # (n, 3), in LPS and mm
    write: Callable[[Path, np.ndarray], None]  # the same file, with other points


def of_json(document: Any, path: Path) -> Markups:
    nodes, factors = [], []
    try:
        for markup in document["markups"]:
            if markup.get("type") in ("ROI", "Plane"):
                raise InputError(f"{path}: a {markup['type']} is more than points; leave it out")
            unit = markup.get("coordinateUnits", "mm")  # which may be a coded term
            size = MILLIMETRES[(unit if isinstance(unit, str) else unit[0]).lower()]
            placed = [p for p in markup.get("controlPoints", []) if p.get("position")]
            nodes += (placed := [p for p in placed if p.get("positionStatus") != "undefined"])
            signs = _SIGNS[markup.get("coordinateSystem", "LPS")]
            factors += [np.multiply(signs, size)] * len(placed)
        scales = np.reshape(factors, (-1, 3))
        points = np.array([node["position"] for node in nodes], float).reshape(scales.shape)
    except InputError:
        raise
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        raise InputError(f"{path}: its markups are damaged ({error})") from error

    def write(target: Path, moved: np.ndarray) -> None:
        for node, position in zip(nodes, (moved / scales).tolist(), strict=True):
            node["position"] = position
        write_json(target, document)

    return Markups([str(node.get("label", "")) for node in nodes], points * scales, write)


def of_fcsv(path: Path) -> Markups:
    """Its columns are id, x, y, z and so on, with the label twelfth. The oldest files are RAS."""
    lines = read_text(path).splitlines(keepends=True)
    notes = "".join(line for line in lines if line.startswith("#"))
    system = re.search(r"CoordinateSystem\s*=\s*(\w+)", notes)
    try:
        rows = [*csv.reader(line for line in lines if line.strip() and line[0] != "#")]
        signs = _SIGNS[system[1].upper() if system else "RAS"]
        points = np.array([row[1:4] for row in rows], float).reshape(len(rows), 3)
    except (KeyError, ValueError, csv.Error) as error:
        raise InputError(f"{path}: is not a list of points in LPS or RAS ({error})") from error

    def write(target: Path, moved: np.ndarray) -> None:
        text = io.StringIO()
        pairs = zip(rows, (moved * signs).tolist(), strict=True)
        csv.writer(text, lineterminator="\n").writerows([r[0], *p, *r[4:]] for r, p in pairs)
        target.write_bytes((notes + text.getvalue()).encode())

    return Markups([(row[11:] or row)[0] for row in rows], points * signs, write)


def of_table(table: Table) -> Markups | None:
    """None for any other table."""
    if not (system := slicer_axes(table.columns)):
        return None
    signs = _SIGNS[system.upper()]

    def write(target: Path, moved: np.ndarray) -> None:
        write_table(target, table.with_columns(dict(zip(system, (moved * signs).T, strict=True))))

    return Markups(table.text("label"), np.transpose([*map(table.numbers, system)]) * signs, write)
