"""A text file that names the sections, in order."""

import re
from pathlib import Path

from ..errors import InputError
from .images import is_image_file
from .table import read_text

SUFFIXES = (".txt", ".lst", ".list")
_GAP = "-"


def is_listing(path: object) -> bool:
    """A .txt may also be a table of points."""
    if not (isinstance(path, Path) and path.suffix.lower() in SUFFIXES and path.is_file()):
        return False
    return all(line == _GAP or is_image_file(Path(line)) for _, line in _lines(path)[:1])


def read_listing(path: Path) -> list[Path | None]:
    """A name to a line, from the list's own folder. A dash is a missing section, and gives None."""
    files: list[Path | None] = []
    lines: dict[Path, int] = {}
    for number, line in _lines(path):
        file = None if line == _GAP else path.parent / line.replace("\\", "/")
        if file and not (file.exists() and is_image_file(file)):
            raise InputError(f"{path}, line {number}: {line!r} is no image file there")
        if file and lines.setdefault(file, number) != number:
            raise InputError(f"{path}, line {number}: {line!r} is listed twice")
        files.append(file)
    if not any(files):
        raise InputError(f"{path}: lists no image")
    return files


def _lines(path: Path) -> list[tuple[int, str]]:
    lines = (re.sub(r"(^|\s)#(\s.*|$)|^\s*#.*", "", line) for line in read_text(path).splitlines())
    return [(k, line.strip().strip('"')) for k, line in enumerate(lines, 1) if line.strip()]
