"""Tables of points, as spreadsheets save and open them."""

import csv
import io
import math
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import ArrayLike

from ..errors import InputError
from .stored import MILLIMETRES

SUFFIXES = (".csv", ".tsv", ".txt")
_NUMBER = re.compile(r"[+-]?(\d+[.,]?\d*|[.,]\d+)([eE][+-]?\d+)?")
_THOUSANDS = re.compile(r"[+-]?[1-9]\d{0,2}[.,]\d{3}")  # 1,234 reads two ways
_GROUPED = re.compile(r"[+-]?[1-9]\d{0,2}([., '\u2019\xa0\u202f])\d{3}(\1\d{3})*((?!\1)[.,]\d+)?")
_END = "end of file"
_FORMULA = re.compile(r"'*(\s*[=+\-@]|[\t\r])")
_AXIS = re.compile(r"([xyz])(?:[\s_.,/(\[-]+(?:in[ _])?(\w+)[\s.)\]]*)?")
_PIXELS = 0.0  # in place of a unit's length
_UNITS = MILLIMETRES | dict.fromkeys(["px", "pix", "pixel", "pixels", "voxel", "voxels"], _PIXELS)
_UNIT_NAMES = {_PIXELS: "pixels", 1e-6: "nm", 1e-3: "µm", 1.0: "mm"}
_FIJI = {"Area", "Mean", "StdDev", "Min", "Max", "XM", "YM", "Perim.", "IntDen", "Slice"}


class Coordinates(NamedTuple):
    values: np.ndarray  # (rows, axes), in pixels or mm
    physical: np.ndarray  # whether each axis is in mm
    unit: str  # as the table has it, in words
    converted: list[str]  # the columns that are not bare x, y or z in the usual unit

    def pixels(self, spacing: ArrayLike) -> np.ndarray:
        """Lengths count from the first pixel, as a viewer's do."""
        return self.values / np.where(self.physical, spacing, 1)


@dataclass(frozen=True)
class Table:
    """Cells as text. Column names match whatever their case and surrounding spaces."""

    columns: list[str]
    rows: list[list[str]]
    path: str = "the table"
    lines: list[int] = field(default_factory=list)  # each row's line in the file
    delimiter: str = ","

    def has(self, name: str) -> bool:
        return _key(name) in map(_key, self.columns)

    def text(self, name: str) -> list[str]:
        index = self._index(name)
        return [row[index].strip() for row in self.rows]

    def numbers(self, name: str) -> np.ndarray:
        cells, mark = self.text(name), self._decimal_mark()
        values = np.empty(len(cells))
        for row, cell in enumerate(cells):
            try:
                values[row] = _parse(cell, mark)
            except ValueError as error:
                line = self.lines[row] if self.lines else row + 2
                raise InputError(f"{self.path}, line {line}: {name} is {cell!r}, {error}") from None
        return values

    def axis(self, axis: str) -> str:
        """The column of x, y or z: the bare one, else one in pixels, else one in another unit."""
        units = {name: found[1] for name in self.columns if (found := _axis(name))[0] == axis}
        ranked = sorted(units, key=lambda name: (units[name] is not None, units[name] != _PIXELS))
        return ranked[0] if ranked else axis

    @property
    def from_fiji(self) -> bool:
        """Whether it is laid out as Fiji's Results, whose X and Y are in the image's own unit."""
        numbered = not self.columns[0] and all(re.match(r" *[1-9]", row[0]) for row in self.rows)
        measured = numbered or len(_FIJI & {*self.columns}) > 1
        applied = self.has("voxel_x") or self.has("volume_x")
        return measured and {"X", "Y"} <= {*self.columns} and not applied

    def indices(self, name: str) -> np.ndarray:
        """From 0, although Fiji counts from 1."""
        return self.numbers(name) - (self.from_fiji and name in ("frame", "slice"))

    def coordinates(self, axes: str, units: str | None, known: str, usual: str) -> Coordinates:
        """In the unit that each header states, else `units`, else the `usual` one.

        The images are calibrated along the `known` axes.
        """
        names = [self.axis(axis) for axis in axes]
        values, stated = np.transpose([*map(self.numbers, names)]), [_axis(n)[1] for n in names]
        bare = _UNITS.get(_key(units or ("px" if self.from_fiji else usual)))
        if bare is None:
            raise InputError(f"--units {units}: give px, or a length such as nm, um or mm")
        if units and None not in stated and bare not in stated:
            raise InputError(f"{self.path}: its header {names[0]!r} contradicts --units {units}")
        if not units and known and self.from_fiji:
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
        words = dict.fromkeys(_UNIT_NAMES.get(size, f"units of {size:g} mm") for size in sizes)
        converted = [n for n in names if _axis(n)[1] is not None or bare != _UNITS[usual]]
        scaled = values * [size or 1 for size in sizes]
        return Coordinates(scaled, np.array(sizes, bool), " and ".join(words), converted)

    def set_aside(self, names: Iterable[str]) -> Self:
        """A copy in which the columns of these names have the prefix previous_."""
        keys, columns = set(map(_key, names)), list(self.columns)
        for index, name in enumerate(self.columns):
            if _key(name) in keys:
                while _key(name) in map(_key, columns):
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
        kept = [index for index, name in enumerate(self.columns) if _key(name) not in dropped]
        columns, *rows = ([row[index] for index in kept] for row in [self.columns, *self.rows])
        return replace(self, columns=columns, rows=rows)

    def _index(self, name: str) -> int:
        keys = [_key(column) for column in self.columns]
        if (count := keys.count(_key(name))) != 1:
            raise InputError(f"{self.path}: has {'more than one' if count else 'no'} {name} column")
        return keys.index(_key(name))

    def _decimal_mark(self) -> str:
        """The mark that the coordinates show beyond doubt, else the delimiter's usual one."""
        indices = [i for i, name in enumerate(self.columns) if _axis(name)[0]]
        cells = [row[i].strip() for row in self.rows for i in indices]
        clear = (re.search(r"[.,](?=\d+$)", c) for c in cells if not _THOUSANDS.fullmatch(c))
        marks = {found[0] for found in clear if found}
        if len(marks) == 1:
            return marks.pop()
        return "," if self.delimiter == ";" and any("," in cell for cell in cells) else "."


def read_text(path: str | os.PathLike[str]) -> str:
    try:
        return Path(path).read_bytes().decode("utf-8-sig")
    except OSError as error:
        raise InputError(f"{path}: cannot be read ({error.strerror})") from error
    except UnicodeDecodeError as error:
        raise InputError(f"{path}: is not UTF-8 text; save it as UTF-8, or as CSV UTF-8") from error


def read_table(path: str | os.PathLike[str]) -> Table:
    """Read a CSV or TSV file. Its header is the first row with both an x and a y column."""
    text = read_text(path)
    for delimiter in ",;\t":
        # An unclosed quotation mark would swallow the rest of the file, and this last row with it.
        lines = [*io.StringIO(text, newline=""), _END]
        reader = csv.reader(lines, delimiter=delimiter)
        try:
            header = next((row for row in reader if {*"xy"} <= {_axis(c)[0] for c in row}), None)
            body = [(reader.line_num, row) for row in reader if any(map(str.strip, row))]
        except csv.Error as error:
            raise InputError(f"{path}, line {reader.line_num}: {error}") from error
        if header:
            break
    else:
        raise InputError(
            f"{path}: has no header row with columns named x and y, or x (µm) and y (µm)"
        )
    rows = dict(body)
    if rows.pop(len(lines), None) != [_END]:
        raise InputError(f"{path}: a quotation mark is opened and never closed")
    width = len(header)
    for line, row in rows.items():
        if any(map(str.strip, row[width:])):
            raise InputError(
                f"{path}, line {line}: has {len(row)} cells, but the header has {width}"
            )
        row += [""] * (width - len(row))
    used = [i for i in range(width) if header[i].strip() or any(row[i] for row in rows.values())]
    columns = [_unescape(header[i]).strip() for i in used]
    cells = [[_unescape(row[i]) for i in used] for row in rows.values()]
    return Table(columns, cells, str(path), list(rows), delimiter)


def write_table(path: str | os.PathLike[str], table: Table) -> None:
    """Write TSV if the name ends in .tsv, and otherwise CSV, with semicolons if it had them."""
    delimiter = ";" if table.delimiter == ";" else ","
    text = io.StringIO()
    writer = csv.writer(text, delimiter="\t" if Path(path).suffix.lower() == ".tsv" else delimiter)
    writer.writerows(map(_escape, row) for row in [table.columns, *table.rows])
    content = text.getvalue()
    # Excel needs the byte-order mark to read anything beyond ASCII.
    encoding = "ascii" if content.isascii() else "utf-8-sig"
    Path(path).write_bytes(content.encode(encoding, "backslashreplace"))


def _key(name: str) -> str:
    return name.strip().strip('"').casefold()


def _axis(name: str) -> tuple[str | None, float | None]:
    """The axis that a header names, and the unit that it states."""
    found = _AXIS.fullmatch(_key(name))
    if not found or (found[2] and found[2] not in _UNITS):
        return None, None
    return found[1], _UNITS.get(found[2])


def _parse(cell: str, mark: str) -> float:
    cell = cell.replace("−", "-")
    if _THOUSANDS.fullmatch(cell):
        if mark not in cell:
            raise ValueError("which may be a decimal or thousands; remove thousands separators")
    elif grouped := _GROUPED.fullmatch(cell):
        cell = cell.replace(grouped[1], "")
    if not _NUMBER.fullmatch(cell) or not math.isfinite(value := float(cell.replace(",", "."))):
        raise ValueError("which is not a number")
    return value


def _format(value: object, mark: str) -> str:
    if isinstance(value, float | np.floating):
        return "" if np.isnan(value) else f"{value + 0.0:.12g}".replace(".", mark)
    return "" if value is None else str(value)


def _is_formula(cell: str) -> bool:
    return bool(_FORMULA.match(cell)) and not _NUMBER.fullmatch(cell.strip())


def _escape(cell: str) -> str:
    """A leading apostrophe keeps a spreadsheet from running text as a formula."""
    return "'" + cell if _is_formula(cell) else cell


def _unescape(cell: str) -> str:
    return cell[1:] if cell.startswith("'") and _is_formula(cell[1:]) else cell
