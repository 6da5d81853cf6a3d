"""Keeping reduced copies of sections in a temporary file, so that each is decoded only once."""

import math
import operator
import os
import shutil
import sys
import tempfile
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import takewhile
from threading import Event, Lock
from typing import Any

import numpy as np

from ..workers import background
from .planes import Plane
from .series import OVERVIEW, Series
from .stored import Box

AHEAD = 2**30  # bytes that are kept only to save decoding them again
_SPARE = 2**26  # bytes. A spool takes at most half of the room that is left beyond these.


def read_once(series: Series, side: int = OVERVIEW, most: float = math.inf) -> Series:
    """The same sections, whose overviews up to `side` come from a temporary file once read.

    That holds the first of them, up to `most` bytes.
    """
    rows = zip(series._planes, series.grids, series.overview(side).grids, strict=True)
    spool, planes = _Spool(most), list[Plane]()
    for (plane, grid, small), source in zip(rows, series.sources, strict=True):
        factor = round(small.spacing[0] / grid.spacing[0])
        has = not source.path or (isinstance(plane, _Spooled) and plane.factor <= factor)
        planes.append(plane if has else _Spooled(plane, grid.size, factor, spool))
    return replace(series, _planes=planes)


@contextmanager
def reading_ahead(series: Series) -> Iterator[Series]:
    """As `read_once`, while another thread reads as many sections as it can meanwhile."""
    series, ended, interval = read_once(series, most=AHEAD), Event(), sys.getswitchinterval()

    def read(small: Series) -> None:
        for index in takewhile(lambda _: not ended.is_set(), range(len(small))):
            small.pixels(index)

    with background() as start:
        try:
            sys.setswitchinterval(2e-4)  # or it would wait 5 ms for Python after each decoding
            start(read, series.overview())
            yield series
        finally:
            ended.set()
            sys.setswitchinterval(interval)


class _Spool:
    def __init__(self, most: float) -> None:
        self.lock, self.most = Lock(), most

    @cached_property
    def file(self) -> Any:
        file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
        weakref.finalize(self, file.close)
        return file


@dataclass(eq=False)
class _Spooled(Plane):
    plane: Plane
    size: tuple[int, ...]
    factor: int  # by which the copy is reduced
    spool: _Spool
    place: tuple[int, tuple[int, ...], np.dtype] | None = None  # the copy's start, shape and type

    def whole(self) -> np.ndarray:
        return self._copy() if self.factor == 1 else self.plane.whole()

    def window(self, box: Box, level: int = 0) -> np.ndarray:
        return super().window(box) if self.factor == 1 else self.plane.window(box)

    def reduced(self, size: tuple[int, ...], factor: int) -> np.ndarray:
        if factor < self.factor:
            return self.plane.reduced(size, factor)
        copy, rest = self._copy(), factor // self.factor
        return Plane(copy.view).reduced(copy.shape[1::-1], rest) if rest > 1 else copy

    def _copy(self) -> np.ndarray:
        spool = self.spool
        with spool.lock:
            if self.place:
                spool.file.seek(self.place[0])
                spool.file.readinto(pixels := np.empty(*self.place[1:]))
                return pixels
            plane = self.plane
            pixels = plane.reduced(self.size, self.factor) if self.factor > 1 else plane.whole()
            with suppress(OSError):  # with no room for it, the section is read again
                start = spool.file.seek(0, os.SEEK_END)
                free = shutil.disk_usage(tempfile.gettempdir()).free
                room = start < min(free - _SPARE, spool.most)
                if room and spool.file.write(np.ascontiguousarray(pixels)) == pixels.nbytes:
                    self.place = start, pixels.shape, pixels.dtype
            return pixels

    def __reduce__(self) -> Any:
        """Another process reads the section for itself."""
        return operator.getitem, ([self.plane], 0)
