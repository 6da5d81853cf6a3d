"""Which files are sections: those of a folder, or those that a list file names."""

import os
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

from ..errors import InputError
from .dicom import in_order
from .formats import NAMES, companions
from .images import is_image_file
from .ordering import all_dicom, order_files
from .paths import as_items, is_folder
from .text import read_text

_LISTS = ".txt", ".lst", ".list"
_GAP = "-"  # a line of a list file that stands for a missing section


def list_items(source: Any) -> tuple[list[Any], list[str], list[Path | None]]:
    """The files or images to open, in order; the names of stray files; any list file's lines."""
    items, name = as_items(source), "the list of sections"
    listed = _read_listing(items[0]) if len(items) == 1 and is_listing(items[0]) else []
    items = [*filter(None, listed)] or items
    others: set[Path] = set()
    if len(items) == 1:
        if not (isinstance(folder := items[0], Path) and is_folder(folder)):
            return items, [], listed
        name, (items, others) = str(folder), files_in(folder)
        items = order_files(items)
    kept, skipped = [], sorted(path.name for path in others)
    for item in items:
        is_file = isinstance(item, Path) and os.path.lexists(item) and not is_folder(item)
        if is_file and item.name.startswith("."):
            continue
        if is_file and not is_image_file(item):
            skipped.append(item.name)
        else:
            kept.append(item)
    if not kept:
        raise InputError(f"{name}: holds no image, outside any subfolders; formats are {NAMES}")
    if not listed and all_dicom(kept):
        with suppress(InputError):  # Files of several series keep the order that they were given.
            kept = in_order(kept)
    return kept, skipped, listed


def files_in(folder: Path) -> tuple[list[Path], set[Path]]:
    """A folder's files, and apart from them the images that are no part of its series."""
    try:
        files = [path for path in folder.iterdir() if not is_folder(path)]
    except OSError as error:
        raise InputError(f"{folder}: cannot be read ({error.strerror})") from error
    others = companions([path for path in files if path.name[0] != "." and is_image_file(path)])
    return [path for path in files if path not in others], others


def is_listing(path: object) -> bool:
    """A .txt may also be a table of points."""
    if not (isinstance(path, Path) and path.suffix.lower() in _LISTS and path.is_file()):
        return False
    return all(line == _GAP or is_image_file(beside(path, line)) for _, line in _lines(path)[:1])


def _read_listing(path: Path) -> list[Path | None]:
    """A name to a line, from the list's own folder. A dash is a missing section, and gives None."""
    files: list[Path | None] = []
    lines: dict[Path, int] = {}
    for number, line in _lines(path):
        file = None if line == _GAP else beside(path, line)
        if file and not (file.exists() and is_image_file(file)):
            raise InputError(f"{path}, line {number}: {line!r} is no image file there")
        if file and lines.setdefault(file, number) != number:
            raise InputError(f"{path}, line {number}: {line!r} is listed twice")
        files.append(file)
    if not any(files):
        raise InputError(f"{path}: lists no image")
    return files


def beside(listing: Path, line: str) -> Path:
    """A file that a list names, from the list's own folder."""
    return listing.parent / line.replace("\\", "/")


def _lines(path: Path) -> list[tuple[int, str]]:
    lines = (re.sub(r"(^|\s)#(\s.*|$)|^\s*#.*", "", line) for line in read_text(path).splitlines())
    return [(k, line.strip().strip('"')) for k, line in enumerate(lines, 1) if line.strip()]
