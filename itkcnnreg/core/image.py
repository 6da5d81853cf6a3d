"""Reduced grey copies of 2D and 3D images, which can be seen on any grid."""

from dataclasses import dataclass
from typing import Self

import numpy as np
import SimpleITK as sitk
import torch
from torch import Tensor

from .fields import lattice, moved, sample
from .filters import resize_axis
from .geometry import Grid
from .grey import to_grey, without_hot_pixels
from .padding import find_scan

_MOST_PIXELS = {2: 512 * 512, 3: 200**3}


def working_grid(grid: Grid) -> Grid:
    """The same field of view in square pixels: as many as it has, up to a limit."""
    count = min(np.prod(grid.size), _MOST_PIXELS[len(grid.size)])
    return grid.with_pixel((np.prod(grid.extent) / count) ** (1 / len(grid.size)))


def points_on(source: Grid, grid: Grid, matrix: np.ndarray) -> Tensor:
    """Where a physical `matrix` takes each pixel of `grid`, in the coordinates of `source`."""
    return moved(lattice(grid.size[::-1], torch.zeros(())), source.seen_from(grid, matrix))


@dataclass(frozen=True)
class MaskedImage:
    maps: Tensor  # (1, 2, *shape): the image less its median, and 1 where it was scanned
    grid: Grid

    @classmethod
    def of(cls, image: sitk.Image, channel: int | None, pixel: float) -> Self:
        """No finer than `pixel`, with hot pixels cut down and padding masked."""
        grid, grey = Grid.of(image), without_hot_pixels(to_grey(image, channel))
        scan = find_scan(grey) if grey.ndim == 2 else None
        grey = grey - np.median(grey.ravel()[:: grey.size // 200_000 | 1])
        grey /= np.abs(grey).max() or 1
        values, small = _reduce(torch.from_numpy(grey).float()[None, None], grid, pixel)
        valid = torch.ones_like(values)
        if scan is not None:
            ratios = np.divide(grid.size, small.size)
            x, y = ((np.arange(n) + 0.5) * r - 0.5 for n, r in zip(small.size, ratios, strict=True))
            valid[0, 0] = torch.from_numpy(scan.holds(x, y, ratios.max() + 1.5))
        return cls(torch.cat([values, valid], 1), small)

    def reduced(self, pixel: float) -> Self:
        return type(self)(*_reduce(self.maps, self.grid, pixel))

    def on(self, grid: Grid, matrix: np.ndarray | None = None) -> Tensor:
        """The maps on `grid`, whose physical points `matrix` takes to this image's."""
        if matrix is None and grid == self.grid:
            return self.maps
        points = points_on(
            self.grid, grid, np.eye(len(grid.size) + 1) if matrix is None else matrix
        )
        seen = sample(self.maps, points)
        seen[:, 1:] *= points.abs().amax(1, keepdim=True) < 1
        return seen


def _reduce(maps: Tensor, grid: Grid, pixel: float) -> tuple[Tensor, Grid]:
    wanted = grid.with_pixel(pixel).size
    size = tuple(
        new if new < 0.9 * old else old for old, new in zip(grid.size, wanted, strict=True)
    )
    for axis, (old, new) in enumerate(zip(grid.size[::-1], size[::-1], strict=True), 2):
        if new < old:
            maps = resize_axis(maps, axis, new, 0.45 * old / new)
    return maps, grid.resized(size)
