"""Having ITK read a file: under any name, without its noise, and with errors of one line."""

import math
import os
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import lru_cache
from pathlib import Path
from threading import RLock

import numpy as np
import SimpleITK as sitk

from ..core.geometry import Grid
from ..errors import InputError
from .stored import Stored, check_whole, itk_dtype, seconds, stated_calibration

_STDERR = RLock()  # all threads share the one descriptor
_ENCODING = "ascii" if os.name == "nt" else "utf-8"  # of the names that ITK can open


@contextmanager
def quiet() -> Iterator[None]:
    """Silence ITK's file readers, which write to the process's stderr from C++."""
    with _STDERR, Path(os.devnull).open("wb") as nowhere:
        saved = os.dup(2)
        try:
            os.dup2(nowhere.fileno(), 2)
            yield
        finally:
            os.dup2(saved, 2)
            os.close(saved)


@contextmanager
def itk_name(path: Path, data: Sequence[Path] = (), *, writing: bool = False) -> Iterator[str]:
    """A name that ITK can open, with the file's `data` files beside it.

    Another name might abort the process, so ITK is led to a link or, failing that, to a copy.
    """
    if _encodable(path) == str(path):
        yield str(path)
        return
    with tempfile.TemporaryDirectory() as folder:
        other = Path(folder, _encodable(path.name))
        beside = {Path(folder, file.name): file for file in data} | {other: path}
        for place, file in {} if writing else beside.items():
            try:
                place.symlink_to(file.absolute())
            except OSError:  # Windows allows links only to some users
                shutil.copyfile(file, place)
        yield str(other)
        if writing:
            shutil.copyfile(other, path)


def _encodable(name: Path | str) -> str:
    return str(name).encode(_ENCODING, "replace").decode().replace("?", "_")


class ItkFile:
    """An image whose header ITK has read. It may be shown other `content` in the file's stead."""

    def __init__(
        self, path: Path, image_io: str, content: bytes | None = None, data: Sequence[Path] = ()
    ) -> None:
        self.path, self._content, self._data = path, content, data
        self.reader = sitk.ImageFileReader()
        self.reader.SetImageIO(image_io)
        path.open("rb").close()  # ITK gives no usable reason when it cannot open a file.
        try:
            with self._named():
                self.reader.ReadImageInformation()
        except RuntimeError as error:
            cause = "its header is damaged, or its data file is missing"
            if "orthonormal" in str(error):
                cause = "its axes are sheared; resample it to square axes"
            raise InputError(f"{path}: {cause}") from error
        self.grid = Grid.of(self.reader)

    def stored(self, *, streams: bool = False) -> Stored:
        """A fourth axis is time. Unless ITK `streams` this file, it reads all planes at once."""
        whole, reader, n = self.grid, self.reader, min(len(self.grid.size), 3)
        if len(whole.size) not in (2, 3, 4):
            raise InputError(f"{self.path}: has {len(whole.size)} dimensions; 2 to 4 are read")
        direction = tuple(whole.axes[:n, :n].ravel().tolist())
        grid = Grid(whole.size[:n], whole.spacing[:n], whole.origin[:n], direction)
        pixel = sitk.GetArrayFromImage(sitk.Image([1, 1], reader.GetPixelID()))
        dtype, components = itk_dtype(pixel.dtype, self.path), reader.GetNumberOfComponents()
        counts = whole.size[:1:-1]

        def read(index: int) -> np.ndarray:
            if math.prod(counts) == 1:
                return self._pixels()
            if streams and _encodable(self.path) == str(self.path):
                reader.SetExtractIndex([0, 0, *map(int, np.unravel_index(index, counts)[::-1])])
                reader.SetExtractSize([*whole.size[:2], *[1] * len(counts)])
                return self._pixels()
            check_whole(self.path, math.prod(whole.size) * components * dtype.itemsize)
            return _kept(self).reshape(math.prod(counts), -1)[index]

        frames, step = (*whole.size, 1, 1)[3], (*whole.spacing, 1, 1)[3]
        stored = Stored(grid, dtype, components, read, *stated_calibration(grid), frames=frames)
        return replace(stored, time_step=seconds(step, "" if step == 1 else "s"))

    def _pixels(self) -> np.ndarray:
        with self._named():
            return sitk.GetArrayFromImage(self.reader.Execute())

    @contextmanager
    def _named(self) -> Iterator[None]:
        with quiet(), self._file() as path, itk_name(path, self._data) as name:
            self.reader.SetFileName(name)
            yield

    @contextmanager
    def _file(self) -> Iterator[Path]:
        if self._content is None:
            yield self.path
            return
        with tempfile.TemporaryDirectory() as folder:
            # Of ITK's readers, only that of NIfTI heeds the name.
            (path := Path(folder, "image.nii")).write_bytes(self._content)
            yield path


@lru_cache(2)
def _kept(file: ItkFile) -> np.ndarray:
    return file._pixels()
