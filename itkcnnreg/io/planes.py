"""One plane of an image, read whole, in part or reduced. Planes can be sent to other machines."""

import uuid
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from functools import lru_cache, partial
from itertools import product
from pathlib import Path
from threading import Lock, RLock
from typing import Any

import numpy as np

from ..core.resample import block_means
from .alpha import without_alpha
from .images import flattened, read_header
from .stored import Box, Level, Stored, paste

_KEPT, _KEPT_BYTES = 3, 400e6
_BLOCK, _BLOCK_BYTES = 512, 192e6  # a side; and what a band of 20,000 pixels, turned, reaches
_BAND = 2**23  # pixels that are reduced at a time


class Recent:
    """The last few planes that were read, or the last one if they are large, or its last blocks."""

    def __init__(self) -> None:
        self._planes: dict[Hashable, np.ndarray] = {}
        self._blocks: dict[Box, np.ndarray] = {}
        self._owner: Hashable = None  # of the blocks
        self.lock = Lock()  # readers keep their place in a file

    def get(self, key: Hashable, read: Callable[[], np.ndarray]) -> np.ndarray:
        with self.lock:
            kept = self._planes
            if key not in kept:
                while len(kept) >= _KEPT or sum(p.nbytes for p in kept.values()) > _KEPT_BYTES:
                    del kept[next(iter(kept))]
                kept[key] = read()
            return kept[key]

    def block(self, key: Hashable, box: Box, read: Callable[[Box], np.ndarray]) -> np.ndarray:
        with self.lock:
            kept = self._blocks = self._blocks if key == self._owner else {}
            self._owner = key
            block = kept[box] = kept.pop(box) if box in kept else read(box)
            while len(kept) * block.nbytes > _BLOCK_BYTES:
                del kept[next(iter(kept))]
            return block


class Kept:
    """What has been made of an image that is in many pairs. Each process makes its own."""

    def __init__(self, name: str | None = None) -> None:
        self._name, self._lock = name or uuid.uuid4().hex, RLock()
        self._made: dict[Hashable, Any] = {}

    def get(self, key: Hashable, make: Callable[[], Any]) -> Any:
        with self._lock:
            if key not in self._made:
                self._made[key] = make()
            return self._made[key]

    def __reduce__(self) -> tuple[Any, ...]:
        return _kept, (self._name,)


@lru_cache(2)  # an image and its mask
def _kept(name: str) -> Kept:
    return Kept(name)


class Plane:
    """Pixels are (y, x, component), and must not be changed."""

    def __init__(self, read: Callable[[], np.ndarray]) -> None:
        self._read = read

    @property
    def levels(self) -> tuple[Level, ...]:
        return ()

    def whole(self) -> np.ndarray:
        return self._read()

    def window(self, box: Box, level: int = 0) -> np.ndarray:
        left, top, right, bottom = box
        return self.whole()[top:bottom, left:right]

    def reduced(self, size: tuple[int, ...], factor: int) -> np.ndarray:
        """Means of `factor` pixels a side, from the smallest level of a pyramid that has them."""
        level, step, wanted = 0, factor, [-(-side // factor) for side in size]
        for number, each in enumerate(self.levels):
            scale = round(size[0] / each.size[0])
            exact = all(abs(a / scale - b) <= 1 for a, b in zip(size, each.size, strict=True))
            if exact and factor % scale == 0 and factor // scale < step:
                level, step = number, factor // scale
        width, height = self.levels[level].size if level else size
        rows = max(_BAND // width // 512, 1) * 512 // step * step or step
        bands = [
            block_means(self.window((0, top, width, min(top + rows, height)), level), step)
            for top in range(0, height, rows)
        ]
        small = np.concatenate(bands)[: wanted[1], : wanted[0]]
        short = np.subtract(wanted[::-1], small.shape[:2])  # a level's size may be rounded down
        return np.pad(small, [(0, short[0]), (0, short[1]), (0, 0)], "edge")


@dataclass(eq=False)
class Part(Plane):
    """A box on another plane."""

    plane: Plane
    box: Box

    def whole(self) -> np.ndarray:
        return self.plane.window(self.box)

    def window(self, box: Box, level: int = 0) -> np.ndarray:
        (left, top), (x, y, right, bottom) = self.box[:2], box
        return self.plane.window((left + x, top + y, left + right, top + bottom))


@dataclass(eq=False)
class StoredPlane(Plane):
    stored: Stored
    index: int
    recent: Recent
    origin: tuple[str, bool, int] | None  # the file, whether it holds labels, and its part

    @property
    def levels(self) -> tuple[Level, ...]:
        return self.stored.levels

    def whole(self) -> np.ndarray:
        return self.recent.get((id(self.stored), self.index), lambda: self.stored.read(self.index))

    def window(self, box: Box, level: int = 0) -> np.ndarray:
        if not self.levels:
            return super().window(box)
        (width, height), read, tile = self.levels[level]
        left, top, right, bottom = box
        if not tile or right - left == width:
            with self.recent.lock:
                return read(self.index, box)
        # The windows for a turned section's output overlap, so each tile is needed three times.
        across, down = (side * max(round(_BLOCK / side), 1) for side in tile)
        pixels = np.empty((bottom - top, right - left, self.stored.components), self.stored.dtype)
        key, rows = (id(self.stored), self.index, level), range(top // down * down, bottom, down)
        for y, x in product(rows, range(left // across * across, right, across)):
            whole = x, y, min(x + across, width), min(y + down, height)
            paste(
                pixels, self.recent.block(key, whole, partial(read, self.index)), x - left, y - top
            )
        return pixels

    def __reduce__(self) -> tuple[Any, ...]:
        """Another process opens the file for itself."""
        if self.origin:
            return _LaterPlane, (*self.origin, self.index, self.stored.components)
        # A copy, since Dask may send the pixels after the image that they view is gone.
        return Plane, (self.whole().copy().view,)


@dataclass(eq=False)
class _LaterPlane(Plane):
    """Opens its file on first use, because a scheduler unpacks tasks too."""

    path: str
    labels: bool
    part: int
    index: int
    components: int  # which tell whether the series kept its alpha

    @property
    def levels(self) -> tuple[Level, ...]:
        return self._opened().levels

    def whole(self) -> np.ndarray:
        return self._opened().whole()

    def window(self, box: Box, level: int = 0) -> np.ndarray:
        return self._opened().window(box, level)

    def _opened(self) -> StoredPlane:
        path = Path(self.path)
        parts, recent = _open(path, self.labels, path.exists() and path.stat().st_mtime_ns)
        stored = next(each for each in parts[self.part] if each.components == self.components)
        return StoredPlane(stored, self.index, recent, None)


@lru_cache(2)
def _open(path: Path, labels: bool, modified: int) -> tuple[list[list[Stored]], Recent]:
    parts = map(flattened, read_header(path, labels))
    return [[part, without_alpha(part)] for part in parts], Recent()
