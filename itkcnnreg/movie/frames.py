"""A movie as the tracker sees it: the marker of each frame, in 3D or projected along z."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import islice
from typing import Self

import numpy as np
from scipy.special import ndtri

from ..core.foreground import middle_of
from ..core.geometry import Grid
from ..io.movies import Movie
from ..io.series import section_grid
from .marker import Marker, isolate

_BATCH = 2**18  # pixels that are worked on together
_TOGETHER = 16  # frames that are read in the file's order, whatever the order asked for


@dataclass(frozen=True)
class Frames:
    movie: Movie
    channel: int
    projected: bool
    dense: bool = False  # whether tissue fills the frames
    ceiling: float = np.inf  # of the marker; anything brighter is a fault of the camera

    def __len__(self) -> int:
        return len(self.movie)

    @property
    def grid(self) -> Grid:
        return section_grid(self.movie.grid) if self.projected else self.movie.grid

    def detached(self) -> Self:
        """Without the movie's files, to be sent to a worker with the pixels that it needs."""
        return replace(self, movie=replace(self.movie, sources=[], read=[].__getitem__))

    def batches(self, indices: Iterable[int]) -> Iterator[tuple[list[int], list[np.ndarray]]]:
        """A few frames at a time, with their indices."""
        remaining, count = (
            iter(indices),
            int(np.clip(_BATCH // np.prod(self.grid.size), 1, _TOGETHER)),
        )
        while some := list(islice(remaining, count)):
            yield some, [*map(self.movie.read, some)]

    def plain(self, pixels: np.ndarray) -> np.ndarray:
        """The marker's channel on `grid`, as it was recorded."""
        return (
            np.fmax.reduce(pixels[..., self.channel])
            if self.projected
            else pixels[..., self.channel]
        )

    def isolate(self, pixels: np.ndarray) -> Marker:
        """In the movie's own dimension."""
        marker = isolate(pixels[..., self.channel], self.movie.grid, dense=self.dense)
        return Marker(np.minimum(marker.signal, self.ceiling), marker.grid, marker.noise)

    def flatten(self, marker: Marker) -> Marker:
        """In the dimension of the registration."""
        if not self.projected:
            return marker
        depth = len(marker.signal)
        highest = marker.noise * float(ndtri((depth - 0.375) / (depth + 0.25)))  # of pure noise
        start = self.movie.grid.to_index(marker.grid.origin)[:2].round()
        box = self.grid.window(start, marker.grid.size[:2])
        return Marker(marker.signal.max(0) - highest, box, 0.6 * marker.noise)

    def marker(self, index: int) -> Marker:
        return self.flatten(self.isolate(self.movie.read(index)))

    def markers(self, indices: Iterable[int]) -> Iterator[tuple[int, Marker]]:
        remaining = iter(indices)
        while some := list(islice(remaining, _TOGETHER)):
            found = {k: self.marker(k) for k in sorted(some)}
            yield from ((index, found[index]) for index in some)

    def mask(self, marker: Marker) -> np.ndarray:
        """Of a whole frame, from what `isolate` gave."""
        x, y = self.movie.grid.to_index(marker.grid.origin)[:2].round().astype(int)
        whole = np.zeros(self.movie.grid.size[::-1], bool)
        whole[..., y : y + marker.grid.size[1], x : x + marker.grid.size[0]] = marker.mask
        return whole

    def background(self, pixels: np.ndarray) -> tuple[float, ...]:
        """Of each channel, to fill what a frame does not reach."""
        return middle_of(pixels.reshape(-1, pixels.shape[-1])[:: pixels.size // 20_000 | 1])

    def shown(self, pixels: np.ndarray, masked: bool) -> np.ndarray:
        """A frame on `grid`. `masked` leaves other channels only where the marker is."""
        if masked:
            outside, pixels = ~self.mask(self.isolate(pixels)), pixels.copy()
            for channel, level in enumerate(self.background(pixels)):
                if channel != self.channel:
                    pixels[outside, channel] = level
        return np.fmax.reduce(pixels, 0) if self.projected else pixels


def evenly(count: int, most: int) -> list[int]:
    """Up to `most` indices, from the first of `count` to the last."""
    return np.unique(np.linspace(0, count - 1, most).astype(int)).tolist()
