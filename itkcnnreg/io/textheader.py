"""The few fields of a MetaImage's or NRRD's header that ITK reads but does not tell."""

import os
import re
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

from .raw import RawPlanes
from .stored import Stored

_LAST = re.compile(rb"\ANRRD.*?\n\r?\n|^\s*ElementDataFile[^\n]*\n", re.DOTALL | re.MULTILINE)


class TextHeader:
    def __init__(self, path: Path) -> None:
        with path.open("rb") as file:
            self.path, self._head = path, file.read(2**22)
        last = _LAST.search(self._head)
        self.text = self._head[: last.end()] if last else self._head

    def __getitem__(self, pattern: str) -> str:
        """The value of the field whose name matches, in any case; empty if there is none."""
        found = re.search(rf"(?im)^ *(?:{pattern}) *(?:=|:(?!=))(.*)".encode(), self.text)
        return found[1].strip().decode(errors="surrogateescape") if found else ""

    @property
    def data_name(self) -> str:
        """Empty if the pixels follow the header."""
        name = self["ElementDataFile|data ?file"]
        return "" if name.upper() == "LOCAL" else name

    def data_files(self) -> list[Path]:
        """Those that exist, whether named, listed or numbered."""
        names, folder = [self.data_name], self.path.parent
        if names[0].startswith("LIST"):
            names = [*map(os.fsdecode, self._head.partition(b"LIST")[2].splitlines()[1:])]
        elif numbered := re.fullmatch(r"(.*%\d*[di]\S*)(\s+-?\d+){0,4}", names[0]):
            return sorted(folder.glob(re.sub(r"%\d*[di]", "[-0-9 ]*", numbered[1])))
        return [*filter(os.path.isfile, (folder / name.strip() for name in names))]

    @property
    def data(self) -> Path | None:
        """The one file that holds all pixels, if there is one."""
        path = self.path.parent / self.data_name if self.data_name else self.path
        return path if os.path.isfile(path) else None  # noqa: PTH113

    def streamed(self, stored: Stored, *, big_endian: bool, compressed: bool) -> Stored:
        """The same image, read a plane at a time from `data`."""
        shape, count = (*stored.grid.size[1::-1], stored.components), stored.depth * stored.frames
        dtype = stored.dtype.newbyteorder(">" if big_endian else "<")
        layout = self.data or self.path, dtype, shape, count
        start = 0 if self.data_name else len(self.text)
        return replace(stored, read=RawPlanes(*layout, compressed=compressed, start=start))


def joined(values: Iterable[object], separator: str = " ") -> str:
    return separator.join(map(str, values))
