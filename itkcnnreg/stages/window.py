"""Square views of an image's tissue, with the background taken off."""

from dataclasses import dataclass
from typing import Self

import numpy as np
import SimpleITK as sitk

from ..core.foreground import Foreground
from ..core.geometry import View
from ..core.grey import resize, to_grey


def view_around(find_foreground: Foreground, half_width: float) -> View:
    """Centred on the tissue, but no further off the frame than it has to be."""
    grid = find_foreground.grid
    middle = (np.array(grid.size) - 1) / 2
    slack = np.abs(np.array(grid.size) / 2 - half_width / np.array(grid.spacing))
    index = np.clip(grid.to_index(find_foreground.centre), middle - slack, middle + slack)
    return View.along(grid, grid.to_physical(index), half_width)


@dataclass(frozen=True)
class Window:
    """An image and the part of it to register."""

    image: sitk.Image
    find_foreground: Foreground
    view: View

    @classmethod
    def around_tissue(
        cls, image: sitk.Image, find_foreground: Foreground, half_width: float
    ) -> Self:
        return cls(image, find_foreground, view_around(find_foreground, half_width))

    @property
    def native_side(self) -> int:
        """The view's width in the image's own pixels."""
        return round(2 * self.view.half_width / min(self.find_foreground.grid.spacing))

    def cut(self, side: int, *, cubic: bool = False) -> np.ndarray:
        """(2, side, side): the image less its background, and 1 where the scan covers the view."""
        grid = self.find_foreground.grid
        step = 2 * self.view.half_width / side / np.array(grid.spacing)
        corner = grid.to_index(self.view.centre) + 0.5 - step * side / 2
        start = np.clip(np.ceil(-corner / step - 1e-6), 0, side).astype(int)
        stop = np.clip(np.floor((grid.size - corner) / step + 1e-6), 0, side).astype(int)
        out = np.zeros((2, side, side), np.float32)
        if (stop > start).all():
            (left, top), (right, bottom) = (
                np.clip(corner + step * edge, 0, grid.size) for edge in (start, stop)
            )
            grey = to_grey(self.image, self.find_foreground.channel)
            pixels = resize(grey, tuple(stop - start), (left, top, right, bottom), cubic=cubic)
            x, y = (
                corner[k] + step[k] * (np.arange(start[k], stop[k]) + 0.5) - 0.5 for k in (0, 1)
            )
            scan = self.find_foreground.scan
            valid = 1.0 if scan is None else scan.holds(x, y, step.max() + 1.5)
            part = out[:, start[1] : stop[1], start[0] : stop[0]]
            part[0], part[1] = (pixels - self.find_foreground.background_at(x, y)) * valid, valid
        return out[:, ::-1].copy() if grid.mirrored else out
