"""Tables of points, as spreadsheets save and open them."""

import csv
import io
import math
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Self

import numpy as np

from ..errors import InputError

SUFFIXES = (".csv", ".tsv", ".txt")
_NUMBER = re.compile(r"[+-]?(\d+[.,]?\d*|[.,]\d+)([eE][+-]?\d+)?")
_THOUSANDS = re.compile(r"[+-]?[1-9]\d{0,2}[.,]\d{3}")  # 1,234 reads two ways
_GROUPED = re.compile(r"[+-]?[1-9]\d{0,2}([., '\u2019\xa0\u202f])\d{3}(\1\d{3})*((?!\1)[.,]\d+)?")
_END = "end of file"
_FORMULA = re.compile(r"'*(\s*[=+\-@]|[\t\r])")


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

    def rows_with(self, names: Sequence[str]) -> Self:
        """A copy without the rows in which all these columns are empty."""
        kept = [k for k, cells in enumerate(zip(*map(self.text, names), strict=True)) if any(cells)]
        return replace(self, rows=[self.rows[k] for k in kept], lines=[self.lines[k] for k in kept])

    def without(self, prefix: str) -> Self:
        """A copy without the columns that are named this prefix and x, y or z."""
        dropped = {prefix + axis for axis in "xyz"}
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
        indices = [i for i, name in enumerate(self.columns) if _key(name) in ("x", "y", "z")]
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
            header = next((row for row in reader if {"x", "y"} <= set(map(_key, row))), None)
            body = [(reader.line_num, row) for row in reader if any(map(str.strip, row))]
        except csv.Error as error:
            raise InputError(f"{path}, line {reader.line_num}: {error}") from error
        if header:
            break
    else:
        raise InputError(f"{path}: has no header row with columns named x and y")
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
    Path(path).write_bytes(content.encode("ascii" if content.isascii() else "utf-8-sig"))


def _key(name: str) -> str:
    return name.strip().strip('"').casefold()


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
