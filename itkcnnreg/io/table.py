"""Tables of points, as spreadsheets save and open them."""

import csv
import io
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import ArrayLike

from ..errors import InputError
from .columns import (
    COUNTERS,
    FIJI_MEASURES,
    PIXELS,
    QUPATH_POINTS,
    UNIT_NAMES,
    UNITS,
    axis_of,
    has_points,
    is_centroid,
    key,
    napari_axes,
    rank,
)
from .text import THOUSANDS, IsHeader, escape, parse_number, read_sheet, unescape

SUFFIXES = (".csv", ".tsv", ".txt")
READ = (*SUFFIXES, ".xlsx", ".xls")  # Fiji gives the last to tab-separated text
_SUMMARY = "mean", "sd", "min", "max"  # the rows that Fiji's Summarize adds
_MANIFEST_LENGTH = r"pixel|^z[\W_]?(pos|coord|location|depth)"
_TOTALS = {"total", "totals", "sum", "mean", "average"}


class Coordinates(NamedTuple):
    values: np.ndarray  # (rows, axes), in pixels or mm
    physical: np.ndarray  # whether each axis is in mm
    unit: str  # as the table has it, in words
    converted: list[str]  # the columns that are not bare x, y or z in the usual unit
    centre: np.ndarray  # of the first pixel: a half, where the table counts from its corner

    def pixels(self, spacing: ArrayLike) -> np.ndarray:
        """Lengths count from the first pixel, as a viewer's do."""
        return self.values / np.where(self.physical, spacing, 1) - self.centre


@dataclass(frozen=True)
class Table:
    """Cells as text. Column names match whatever their case and surrounding spaces."""

    columns: list[str]
    rows: list[list[str]]
    path: str = "the table"
    lines: list[int] = field(default_factory=list)  # each row's line in the file
    delimiter: str = ","

    def has(self, name: str) -> bool:
        return key(name) in map(key, self.columns)

    def text(self, name: str) -> list[str]:
        index = self._index(name)
        return [row[index].strip() for row in self.rows]

    def numbers(self, name: str) -> np.ndarray:
        cells, mark = self.text(name), self._decimal_mark()
        values = np.empty(len(cells))
        for row, cell in enumerate(cells):
            try:
                values[row] = parse_number(cell, mark)
            except ValueError as error:
                line = self.lines[row] if self.lines else row + 2
                raise InputError(f"{self.path}, line {line}: {name} is {cell!r}, {error}") from None
        return values

    def axis(self, axis: str) -> str:
        """The column of x, y or z."""
        if napari := napari_axes(self.columns)["xyz".index(axis) :]:
            return napari[0]
        named = sorted((name for name in self.columns if axis_of(name)[0] == axis), key=rank)
        return named[0] if named else (axis == "z" and self.counter("z", 2)) or axis

    @cached_property
    def viewer(self) -> str | None:
        """Fiji, QuPath or napari, if the table is laid out as theirs are."""
        names, x = {*self.columns}, self.axis("x")
        if napari_axes(self.columns):
            return "napari"
        if is_centroid(x) or {"x", "y", "class", "name", "color"} <= names <= QUPATH_POINTS:
            return "QuPath"
        numbered = not self.columns[0] and all(re.match(r" *[1-9]", row[0]) for row in self.rows)
        measured = numbered or len(FIJI_MEASURES & names) > 1
        applied = self.has("voxel_x") or self.has("volume_x")
        return "Fiji" if measured and x in ("X", "XM") and not applied else None

    def counter(self, axis: str, dimension: int) -> str | None:
        """The column that counts images of this dimension along "z" or "t", if there is one."""
        own = COUNTERS.get(self.viewer or "", {}).get(axis, ())
        names = [*["frame"] * (axis == "t"), *own, *napari_axes(self.columns)[dimension:]]
        return next(filter(self.has, names), None)

    def indices(self, name: str) -> np.ndarray:
        """From 0, although Fiji counts from 1."""
        return self.numbers(name) - (self.viewer == "Fiji" and key(name) in ("frame", "slice"))

    def coordinates(self, axes: str, units: str | None, known: str, usual: str) -> Coordinates:
        """In the unit that each header states, else `units`, else the `usual` one.

        The images are calibrated along the `known` axes.
        """
        names = [self.axis(axis) for axis in axes]
        values, stated = np.transpose([*map(self.indices, names)]), [axis_of(n)[1] for n in names]
        if self.viewer in COUNTERS and axes[2:] and key(names[2]) == self.counter("z", 2):
            stated[2] = PIXELS
        bare = UNITS.get(key(units or ("px" if self.viewer else usual)))
        if bare is None:
            raise InputError(f"--units {units}: give px, or a length such as nm, um or mm")
        if units and None not in stated and bare not in stated:
            raise InputError(f"{self.path}: its header {names[0]!r} contradicts --units {units}")
        if not units and known and self.viewer == "Fiji":
            raise InputError(
                f"{self.path}: is laid out as Fiji's Results, whose X and Y may be pixels or "
                "lengths; give --units px, or the image's unit, such as --units um"
            )
        if not units and None in stated and set(stated) - {None, bare}:
            raise InputError(
                f"{self.path}: {names[stated.index(None)]} states no unit, unlike the other "
                "coordinates; give --units, such as px or um"
            )
        sizes = [bare if size is None else size for size in stated]
        for axis, name, size, own in zip(axes, names, sizes, stated, strict=True):
            if size and (own or units) and axis not in known:
                raise InputError(
                    f"{self.path}: {name} is a length, but the images' spacing along {axis} is "
                    "unknown; give the points in pixels, or make the result with --spacing"
                )
        words = dict.fromkeys(UNIT_NAMES.get(size, f"units of {size:g} mm") for size in sizes)
        centre = np.outer(self._from_corner(), [0.5, 0.5, 0][: len(axes)])
        changed = bare != UNITS[usual] or centre.any()
        converted = [n for n in names if axis_of(n)[1] is not None or (changed and axis_of(n)[0])]
        scaled = values * [size or 1 for size in sizes]
        return Coordinates(scaled, np.array(sizes, bool), " and ".join(words), converted, centre)

    def _from_corner(self) -> np.ndarray:
        """For each row. Fiji measures areas from the first pixel's corner, but not points."""
        if self.viewer == "Fiji" and self.axis("x") == "X" and self.has("Area"):
            return np.array([bool(re.search("[1-9]", cell)) for cell in self.text("Area")])
        return np.full(len(self.rows), self.viewer == "QuPath" or self.axis("x") == "XM")

    def set_aside(self, names: Iterable[str]) -> Self:
        """A copy in which the columns of these names have the prefix previous_."""
        keys, columns = set(map(key, names)), list(self.columns)
        for index, name in enumerate(self.columns):
            if key(name) in keys:
                while key(name) in map(key, columns):
                    name = f"previous_{name}"
                columns[index] = name
        return replace(self, columns=columns)

    def with_columns(self, columns: Mapping[str, Sequence | np.ndarray]) -> Self:
        """A copy with these columns added or replaced. None and NaN become empty cells."""
        names, rows = list(self.columns), [list(row) for row in self.rows]
        mark = self._decimal_mark() if self.delimiter != "," else "."
        for name, values in columns.items():
            index = self._index(name) if self.has(name) else len(names)
            names[index : index + 1] = [self.columns[index] if self.has(name) else name]
            for row, value in zip(rows, values, strict=True):
                row[index : index + 1] = [_format(value, mark)]
        return replace(self, columns=names, rows=rows)

    def rows_with(self, axes: str) -> Self:
        """A copy without the rows that are empty along all these axes."""
        columns = [self.text(self.axis(axis)) for axis in axes]
        kept = [k for k, cells in enumerate(zip(*columns, strict=True)) if any(cells)]
        return replace(self, rows=[self.rows[k] for k in kept], lines=[self.lines[k] for k in kept])

    def without(self, names: Iterable[str]) -> Self:
        dropped = set(names)
        kept = [index for index, name in enumerate(self.columns) if key(name) not in dropped]
        columns, *rows = ([row[index] for index in kept] for row in [self.columns, *self.rows])
        return replace(self, columns=columns, rows=rows)

    def _index(self, name: str) -> int:
        keys = [key(column) for column in self.columns]
        if (count := keys.count(key(name))) != 1:
            raise InputError(f"{self.path}: has {'more than one' if count else 'no'} {name} column")
        return keys.index(key(name))

    def _decimal_mark(self) -> str:
        """The mark that the coordinates show beyond doubt, else the delimiter's usual one."""
        lengths = (key(n) for n in self.columns if re.search(_MANIFEST_LENGTH, key(n)))
        napari = [*napari_axes(self.columns), *lengths]
        indices = [
            i for i, name in enumerate(self.columns) if axis_of(name)[0] or key(name) in napari
        ]
        cells = [row[i].strip() for row in self.rows for i in indices]
        clear = (re.search(r"[.,](?=\d+$)", c) for c in cells if not THOUSANDS.fullmatch(c))
        marks = {found[0] for found in clear if found}
        if len(marks) == 1:
            return marks.pop()
        return "," if self.delimiter == ";" and any("," in cell for cell in cells) else "."


def read_table(
    path: str | os.PathLike[str],
    is_header: IsHeader = has_points,
    wanted: str = "columns named x and y, or x (µm) and y (µm)",
) -> Table:
    """Read CSV, TSV or a workbook. By default the header is the first row with an x and a y."""
    if not (sheet := read_sheet(path, is_header)):
        raise InputError(f"{path}: has no header row with {wanted}")
    header, rows, delimiter = sheet
    ends = [(line, {*map(key, row[:2])}) for line, row in [*rows.items()][-4:]]
    if len(ends) == 4 and all(
        word in cells for word, (_, cells) in zip(_SUMMARY, ends, strict=True)
    ):
        rows = dict([*rows.items()][:-4])
    elif ends and ends[-1][1] & _TOTALS:
        raise InputError(
            f"{path}, line {ends[-1][0]}: looks like a row of totals; remove or rename it"
        )
    width = len(header)
    for line, row in rows.items():
        if any(map(str.strip, row[width:])):
            raise InputError(
                f"{path}, line {line}: has {len(row)} cells, but the header has {width}"
            )
        row += [""] * (width - len(row))
    used = [i for i in range(width) if header[i].strip() or any(row[i] for row in rows.values())]
    columns = [unescape(header[i]).strip() for i in used]
    cells = [[unescape(row[i]) for i in used] for row in rows.values()]
    return Table(columns, cells, str(path), list(rows), delimiter)


def write_table(path: str | os.PathLike[str], table: Table) -> None:
    """Write TSV if the name ends in .tsv, and otherwise CSV, with semicolons if it had them."""
    delimiter = ";" if table.delimiter == ";" else ","
    text = io.StringIO()
    writer = csv.writer(text, delimiter="\t" if Path(path).suffix.lower() == ".tsv" else delimiter)
    writer.writerows(map(escape, row) for row in [table.columns, *table.rows])
    content = text.getvalue()
    # Excel needs the byte-order mark to read anything beyond ASCII.
    encoding = "ascii" if content.isascii() else "utf-8-sig"
    Path(path).write_bytes(content.encode(encoding, "backslashreplace"))


def write_columns(path: Path, columns: Mapping[str, np.ndarray], figures: int) -> None:
    """A long CSV, a few rows at a time, with numbers to so many figures and NaN left empty."""

    def cells(values: np.ndarray) -> list[str]:
        if values.dtype.kind == "f":
            return [f"{v + 0.0:.{figures}g}" if v == v else "" for v in values.tolist()]
        return [*map(escape, values.tolist())] if values.dtype.kind == "U" else values.tolist()

    texts = [text for v in columns.values() if v.dtype.kind == "U" for text in np.unique(v)]
    encoding = "ascii" if "".join(texts).isascii() else "utf-8-sig"
    with path.open("w", encoding=encoding, errors="backslashreplace", newline="") as file:
        (writer := csv.writer(file)).writerow(columns)
        for start in range(0, len(next(iter(columns.values()))), 10_000):
            parts = (cells(values[start : start + 10_000]) for values in columns.values())
            writer.writerows(zip(*parts, strict=True))


def _format(value: object, mark: str) -> str:
    if isinstance(value, float | np.floating):
        return "" if np.isnan(value) else f"{value + 0.0:.12g}".replace(".", mark)
    return "" if value is None else str(value)
