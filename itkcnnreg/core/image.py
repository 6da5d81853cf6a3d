"""The masked image: the grey copy of a 2D or 3D image that every stage works on."""

from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np
import SimpleITK as sitk
import torch
from torch import Tensor

from .displacement import displacements
from .fields import lattice, moved, sample
from .filters import smoothed
from .foreground import Foreground, Mask, find_foreground
from .geometry import Grid, to_image
from .grey import resize, to_grey, without_hot_pixels
from .models import to_matrix

_FIELD_PIXELS = {2: 512**2, 3: 128**3}  # a field has a node for every second one
# Finer copies would take gigabytes, and the last step of a fit is already a fraction of a pixel.
_MOST_PIXELS = {2: 1536**2, 3: 200**3}


@dataclass(frozen=True)
class MaskedImage:
    maps: Tensor  # (1, channels + 1, *shape): the image, and then 1 where it counts
    grid: Grid
    found: Foreground | None = None
    _views: dict[tuple[float, int], Tensor] = field(default_factory=dict, init=False, compare=False)

    @classmethod
    def read(cls, image: sitk.Image, channel: int | None = None, mask: Mask | None = None) -> Self:
        """From an image that has not been looked at, and so may have hot pixels."""
        image = without_hot_pixels(image)
        return cls.of(image, find_foreground(image, channel, mask))

    @classmethod
    def of(cls, image: sitk.Image, found: Foreground, *, flat: bool = False) -> Self:
        """Less its background level, and along the world's axes, however its file orders them.

        Padding, pixels that are not finite and those off the foreground's mask do not count.
        `flat` takes the slope of the light off too, as `flattened` does.
        """
        grid = Grid.of(image)
        maps = np.empty((2, *grid.size[::-1]), np.float32)
        light = found.background_at(*map(np.arange, grid.size)) if flat else found.shading.flat[0]
        np.subtract(to_grey(image, found.channel), light, out=maps[0])
        maps[1] = valid = found.valid(image)
        if valid is not True:
            maps[0] *= valid
        whole = cls(torch.from_numpy(grid.reordered(maps, grid.upright))[None], grid.upright, found)
        return whole.reduced(grid.pixel_for(_MOST_PIXELS[len(grid.size)], coarser=False))

    @property
    def foreground(self) -> Foreground:
        if self.found:
            return self.found
        values, mask = self.maps[0].numpy()
        return find_foreground(to_image(values * mask, self.grid), None, Mask.of(mask > 0.5))

    def flattened(self) -> Self:
        """At most 1, and without the slope of the light in 2D. It must not have been resampled.

        Fields do without this: where tissue fills a frame, the slope is partly anatomy.
        """
        found, maps = self.foreground, self.maps.clone()
        if found.shading.flat[1:].any():
            light = found.background_at(*map(np.arange, found.grid.size)) - found.shading.flat[0]
            light = found.grid.reordered(light[None], self.grid)[0]
            maps[0, 0] -= torch.from_numpy(light) * maps[0, 1]
        maps[0, 0] /= maps[0, 0].abs().max().clamp_min(1e-30)
        return type(self)(maps, self.grid, found)

    def located(self) -> Self:
        """With its foreground found once and for all."""
        return replace(self, found=self.foreground)

    def scaled(self, factor: float) -> Self:
        """The same pixels, this many times as large and as far from the origin."""
        found = self.foreground.moved(matrix := np.diag([*[factor] * len(self.grid.size), 1]))
        return type(self)(self.maps, self.grid.moved(matrix), found)

    def negated(self) -> Self:
        return replace(self, maps=torch.cat([-self.maps[:, :-1], self.maps[:, -1:]], 1))

    def view(self, half_width: float, side: int) -> Tensor:
        """The maps of a square around the tissue of a 2D image. They must not be changed."""
        if (half_width, side) not in self._views:
            grid = self.foreground.view(half_width).resized((side, side))
            self._views[half_width, side] = self.cut(grid)
        return self._views[half_width, side]

    def cut(self, view: Grid) -> Tensor:
        """The maps on a 2D grid along the same axes, antialiased, and zero where masked."""
        step, size = np.divide(view.spacing, self.grid.spacing), self.grid.size
        corner = self.grid.to_index(view.origin) + 0.5 - step / 2
        ends = [np.ceil(-corner / step - 1e-6), (size - corner) / step + 1e-6]
        start, stop = np.clip(ends, 0, view.size).astype(int)
        maps = np.zeros((1, 2, *view.size[::-1]), np.float32)
        if (stop > start).all():
            box = np.clip(corner + step * [start, stop], 0, size)
            values, mask = self.maps[0].numpy()
            whole = mask.min() == 1
            shares = 1.0 if whole else resize(mask, tuple(stop - start), box)
            part = maps[0, :, start[1] : stop[1], start[0] : stop[0]]
            part[1] = shares > 0.8
            means = resize(values if whole else values * mask, tuple(stop - start), box)
            part[0] = means * part[1] / (shares + 1e-9)
        return torch.from_numpy(maps)

    def reduced(self, pixel: float) -> Self:
        """No finer than `pixel`, in the same field of view."""
        if pixel <= min(self.grid.spacing):
            return self
        sides = zip(self.grid.size, self.grid.with_pixel(pixel).size, strict=True)
        size = tuple(new if new < 0.9 * old else old for old, new in sides)
        if size == self.grid.size:
            return self
        sides = zip(self.grid.size, size, strict=True)
        sigmas = [0.45 * old / new * (new < old) for old, new in sides]
        maps = smoothed(self.maps, size[::-1], sigmas[::-1])
        maps[:, -1] = maps[:, -1] > 0.5
        return replace(self, maps=maps, grid=self.grid.resized(size))

    def pyramid(self, pixels: list[float]) -> list[Self]:
        """Levels in square pixels of each size, coarsest first, cut down around the tissue."""
        levels, finer = [], self.cropped()
        for pixel in pixels[::-1]:
            finer = finer.reduced(pixel)
            square = np.allclose(finer.grid.spacing, pixel, 0.12, 0)
            levels.append(finer if square else finer.resampled(finer.grid.with_pixel(pixel)))
        return levels[::-1]

    def cropped(self) -> Self:
        """To the tissue, with a margin in which its outline shows at every level."""
        if not self.foreground.area:
            return self
        outline, size = self.grid.to_index(self.foreground.outline), self.grid.size
        margin = 0.2 * self.foreground.radius / np.array(self.grid.spacing) + 1
        corners = [outline.min(0) - margin, outline.max(0) + margin + 2]
        low, high = np.clip(corners, 0, size).astype(int)
        part = self.maps[:, :, *map(slice, low[::-1], high[::-1])]
        return replace(self, maps=part, grid=self.grid.window(low, tuple((high - low).tolist())))

    def resampled(self, grid: Grid, transform: np.ndarray | sitk.Transform | None = None) -> Self:
        """On `grid`, whose points `transform` takes to this image's. Edge values go on, masked."""
        if transform is None and grid == self.grid:
            return self
        points = points_on(self.grid, grid, transform)
        maps = sample(self.maps, points)
        maps[:, -1] *= points.abs().amax(1) < 1
        return type(self)(maps, grid, self.found if transform is None else None)


def working_grid(grid: Grid) -> Grid:
    """Where a field is estimated: upright square pixels, as many as `grid` has, up to a limit."""
    return grid.upright.with_pixel(grid.pixel_for(_FIELD_PIXELS[len(grid.size)]))


def points_on(source: Grid, grid: Grid, transform: np.ndarray | sitk.Transform | None) -> Tensor:
    """Where a physical transform takes each pixel of `grid`, in the coordinates of `source`."""
    points, unmoved = lattice(grid.size[::-1], torch.zeros(())), np.eye(len(grid.size) + 1)
    if isinstance(transform, sitk.Transform) and not transform.IsLinear():
        vectors = sitk.GetArrayFromImage(displacements(transform, grid))
        vectors = vectors @ np.linalg.inv(source.frame)[:-1, :-1].T
        return points_on(source, grid, None) + torch.from_numpy(vectors).float().movedim(-1, 0)
    matrix = to_matrix(transform) if isinstance(transform, sitk.Transform) else transform
    return moved(points, source.seen_from(grid, unmoved if matrix is None else matrix))
