"""The first reading of a series: what must not steer the matching, and where the tissue lies."""

import operator
import os
import shutil
import tempfile
import weakref
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import repeat
from threading import Lock
from typing import IO, Any

import numpy as np

from ..core.foreground import Foreground, Mask, find_foreground
from ..core.overlays import find_overlays
from ..io.planes import Plane
from ..io.series import OVERVIEW, Series
from ..io.stored import Box
from ..progress import Progress, counted
from ..workers import Workers, here

_SAMPLES = 7
_SPARE = 2**26  # bytes. A spool takes at most half of the room that is left beyond these.


def for_matching(
    series: Series, channel: int | None, ignore_marks: bool, side: int = OVERVIEW
) -> tuple[Series, bool]:
    """Reduced if it is large, and without hot pixels or marks; and whether it had any marks."""
    series = series.overview(side)
    chosen = np.unique(np.linspace(0.07, 0.93, _SAMPLES * ignore_marks) * len(series) // 1)
    overlays = find_overlays([series[int(index)] for index in chosen], channel)
    if not overlays.masks and series.dtype.itemsize == 1:
        return series, False
    return series.mapped(repeat(overlays.removed)), bool(overlays.masks)


def find_foregrounds(
    series: Series,
    channel: int | None,
    masks: Mapping[int, Mask],
    progress: Progress,
    workers: Workers = here,
) -> list[Foreground]:
    calls = ((series.take([index]), channel, masks.get(index)) for index in range(len(series)))
    return list(counted(workers(_foreground, calls), "Reading", len(series), progress))


def _foreground(section: Series, channel: int | None, mask: Mask | None) -> Foreground:
    return find_foreground(section[0], channel, mask)


def read_once(series: Series, side: int) -> Series:
    """The same sections, whose overviews up to `side` come from a temporary file once read."""
    rows = zip(series._planes, series.grids, series.overview(side).grids, strict=True)
    spool, planes = _Spool(), list[Plane]()
    for (plane, grid, small), source in zip(rows, series.sources, strict=True):
        factor = round(small.spacing[0] / grid.spacing[0])
        has = not source.path or (isinstance(plane, _Spooled) and plane.factor <= factor)
        planes.append(plane if has else _Spooled(plane, grid.size, factor, spool))
    return replace(series, _planes=planes)


class _Spool:
    def __init__(self) -> None:
        self.lock = Lock()

    @cached_property
    def file(self) -> IO[bytes]:
        file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
        weakref.finalize(self, file.close)
        return file


@dataclass(eq=False)
class _Spooled(Plane):
    plane: Plane
    size: tuple[int, ...]
    factor: int  # by which the copy is reduced
    spool: _Spool
    start: int | None = None  # of the copy in the spool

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
            if self.start is not None:
                spool.file.seek(self.start)
                return np.load(spool.file)
            plane = self.plane
            pixels = plane.reduced(self.size, self.factor) if self.factor > 1 else plane.whole()
            with suppress(OSError):  # with no room for it, the section is read again
                start = spool.file.seek(0, os.SEEK_END)
                if shutil.disk_usage(tempfile.gettempdir()).free > start + _SPARE:
                    np.save(spool.file, pixels)
                    self.start = start
            return pixels

    def __reduce__(self) -> Any:
        """Another process reads the section for itself."""
        return operator.getitem, ([self.plane], 0)
