"""Text and workbooks as people's programs save them: their cells, and the numbers in those."""

import csv
import io
import math
import os
import re
import warnings
import zipfile
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

import charset_normalizer

from ..errors import InputError
from .stored import reading

MOST_TEXT = 2**30  # bytes of a table, or of a file of annotations
NUMBER = re.compile(r"[+-]?(\d+[.,]?\d*|[.,]\d+)([eE][+-]?\d+)?")
THOUSANDS = re.compile(r"[+-]?[1-9]\d{0,2}[.,]\d{3}")  # 1,234 reads two ways
_GROUPED = re.compile(r"[+-]?[1-9]\d{0,2}([., '\u2019\xa0\u202f])\d{3}(\1\d{3})*((?!\1)[.,]\d+)?")
_FORMULA = re.compile(r"'*(\s*[=+\-@]|[\t\r])")
_END = "end of file"
# Tables hold too few words to judge an encoding by, so the first that decodes them is taken.
_FIRST_THAT_FITS: dict[str, Any] = {
    "cp_isolation": ["utf_8", "utf_16", "cp1252"],
    **{"steps": 1, "chunk_size": 1, "threshold": 99, "preemptive_behaviour": False},
}

IsHeader: TypeAlias = Callable[[list[str]], bool]


class Sheet(NamedTuple):
    header: list[str]
    rows: dict[int, list[str]]  # by their line; none is blank
    delimiter: str = ","


def read_text(path: str | os.PathLike[str]) -> str:
    with reading(Path(path), "text"):
        _check_length(path, Path(path).stat().st_size)
        data = Path(path).read_bytes()
    if (text := charset_normalizer.from_bytes(data, **_FIRST_THAT_FITS).best()) is None:
        raise InputError(f"{path}: is not text in UTF-8, UTF-16 or Windows-1252")
    return str(text)


def read_sheet(path: str | os.PathLike[str], is_header: IsHeader) -> Sheet | None:
    """The first row that is a header, and those below it, from delimited text or a workbook."""
    if zipfile.is_zipfile(path):
        return _of_workbook(Path(path), is_header)
    # An unclosed quotation mark would swallow the rest of the file, and this last row with it.
    lines = [*io.StringIO(read_text(path), newline=""), _END]
    for delimiter in ",;\t":
        reader = csv.reader(lines, delimiter=delimiter)
        try:
            sheet = _below(((reader.line_num, row) for row in reader), is_header)
        except csv.Error as error:
            raise InputError(f"{path}, line {reader.line_num}: {error}") from error
        if sheet:
            if sheet.rows.pop(len(lines), None) != [_END]:
                raise InputError(f"{path}: a quotation mark is opened and never closed")
            return sheet._replace(delimiter=delimiter)
    return None


def _of_workbook(path: Path, is_header: IsHeader) -> Sheet | None:
    import openpyxl

    sheets = {}
    with reading(path, "a workbook"), path.open("rb") as file:
        _check_length(path, sum(part.file_size for part in zipfile.ZipFile(file).infolist()))
        with warnings.catch_warnings(action="ignore"):  # of styles that it does not know
            for page in openpyxl.load_workbook(file, read_only=True, data_only=True).worksheets:
                page.reset_dimensions()  # which some writers misstate
                rows = (["" if cell is None else str(cell) for cell in row] for row in page.values)
                if sheet := _below(enumerate(rows, 1), is_header):
                    sheets[page.title] = sheet
    if len(sheets) > 1:
        raise InputError(f"{path}: has points on sheets {', '.join(sheets)}; save one as CSV")
    return next(iter(sheets.values()), None)


def _below(rows: Iterable[tuple[int, list[str]]], is_header: IsHeader) -> Sheet | None:
    rows = iter(rows)
    header = next((row for _, row in rows if is_header(row)), None)
    return (
        Sheet(header, {k: row for k, row in rows if any(map(str.strip, row))}) if header else None
    )


def _check_length(path: object, size: int) -> None:
    if size > MOST_TEXT:
        raise InputError(f"{path}: holds {size / 2**30:.1f} GiB of text; the limit is 1")


def parse_number(cell: str, mark: str) -> float:
    """With this decimal mark. A ValueError says why it is none."""
    cell = cell.replace("−", "-")
    if THOUSANDS.fullmatch(cell):
        if mark not in cell:
            raise ValueError("which may be a decimal or thousands; remove thousands separators")
    elif grouped := _GROUPED.fullmatch(cell):
        cell = cell.replace(grouped[1], "")
    if not NUMBER.fullmatch(cell) or not math.isfinite(value := float(cell.replace(",", "."))):
        raise ValueError("which is not a number")
    return value


def escape(cell: str) -> str:
    """A leading apostrophe keeps a spreadsheet from running text as a formula."""
    return "'" + cell if _is_formula(cell) else cell


def unescape(cell: str) -> str:
    return cell[1:] if cell.startswith("'") and _is_formula(cell[1:]) else cell


def _is_formula(cell: str) -> bool:
    return bool(_FORMULA.match(cell)) and not NUMBER.fullmatch(cell.strip())
