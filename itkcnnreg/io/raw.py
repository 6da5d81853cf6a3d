"""Planes that lie end to end in a file, plain or in one compressed stream."""

import math
import tempfile
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import BinaryIO

import numpy as np
from isal import isal_zlib

from ..errors import InputError
from ..workers import background

_CHUNK = 1 << 16
GZIP, ZLIB, _EITHER = 31, 15, 47  # zlib's `wbits` for each wrapper


class RawPlanes:
    """Reads planes by number. It holds no open file, and resumes decompression where it stopped.

    The data starts `start` bytes into the file, and the first plane `skip` bytes into the data.
    """

    def __init__(
        self,
        path: Path,
        dtype: np.dtype,
        shape: tuple[int, ...],
        count: int,
        *,
        compressed: bool,
        start: int = 0,
        skip: int = 0,
    ) -> None:
        self.path, self.dtype, self.shape, self.count = path, dtype, shape, count
        self.compressed, self.start, self.skip = compressed, start, skip
        self.length = math.prod(shape) * dtype.itemsize
        most = (path.stat().st_size - start) * (1032 if compressed else 1)  # deflate's best ratio
        if skip + count * self.length > most:
            raise self._truncated()
        self._rewind()

    def __call__(self, index: int) -> np.ndarray:
        offset = self.skip + index * self.length
        with self.path.open("rb") as file:
            if self.compressed:
                data = self._inflate(file, offset, to_end=index == self.count - 1)
            else:
                file.seek(self.start + offset)
                data = file.read(self.length)
        if len(data) < self.length:
            raise self._truncated()
        return np.frombuffer(data, self.dtype).reshape(self.shape)

    def _rewind(self) -> None:
        self._stream = zlib.decompressobj(_EITHER)
        self._consumed, self._produced = self.start, 0

    def _inflate(self, file: BinaryIO, offset: int, *, to_end: bool) -> bytes:
        if offset < self._produced:
            self._rewind()
        while self._produced < offset:
            self._next(file, min(offset - self._produced, 16 * _CHUNK))
        parts = []
        while self._produced < offset + self.length:
            parts.append(self._next(file, offset + self.length - self._produced))
        while to_end and not self._stream.eof:  # The checksum comes last.
            self._next(file, _CHUNK)
        return b"".join(parts)

    def _next(self, file: BinaryIO, limit: int) -> bytes:
        if self._stream.eof:  # A gzip file may be several streams in a row.
            self._stream = zlib.decompressobj(_EITHER)
        file.seek(self._consumed)
        chunk = file.read(_CHUNK)
        data = self._stream.decompress(chunk, limit)
        if not chunk and not data:
            raise self._truncated()
        unread = self._stream.unused_data if self._stream.eof else self._stream.unconsumed_tail
        self._consumed += len(chunk) - len(unread)
        self._produced += len(data)
        return data

    def _truncated(self) -> InputError:
        return InputError(f"{self.path}: the file is truncated; it ends before its last pixel")


def by_channel(bands: Iterable[np.ndarray], rows: int, folder: Path) -> Iterator[np.ndarray]:
    """Bands (y, x) of one channel after another, for each `rows`. Later ones wait in `folder`."""
    with tempfile.TemporaryFile(dir=folder) as waiting:
        heights: list[int] = []
        done = 0
        for band in bands:
            _, width, channels = band.shape
            for c in range(1, channels):
                waiting.seek(((c - 1) * rows + done) * width * band.itemsize)
                waiting.write(band[..., c].tobytes())
            yield band[..., 0]
            heights.append(len(band))
            if (done := done + len(band)) == rows:
                waiting.seek(0)
                for height in heights * (channels - 1):
                    data = waiting.read(height * width * band.itemsize)
                    yield np.frombuffer(data, band.dtype).reshape(height, width)
                heights, done = [], 0


def write_compressed(file: BinaryIO, chunks: Iterable[bytes | memoryview], wrapper: int) -> None:
    """Write one quickly compressed stream, with no name or date in it."""
    stream = isal_zlib.compressobj(2, wbits=wrapper)
    with background() as start:  # which works while the next chunk is made
        for chunk in chunks:
            start(lambda data: file.write(stream.compress(data)), chunk)
    file.write(stream.flush())
