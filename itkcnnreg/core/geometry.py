"""Pixel grids and rigid motion: the one place where indices meet physical space.

Sizes, indices and points are x first, as in ITK; only array shapes are y first. Matrices are
homogeneous and act on column vectors.
"""

import itertools
import math
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from typing import Self

import numpy as np
import SimpleITK as sitk
from numpy.typing import ArrayLike

TISSUE = 0.6  # of a view's half-width: how far out its tissue usually lies, where turns are felt


@dataclass(frozen=True)
class Grid:
    """Where an image's pixels lie in physical space."""

    size: tuple[int, ...]
    spacing: tuple[float, ...]
    origin: tuple[float, ...]
    direction: tuple[float, ...]

    @classmethod
    def of(cls, image: sitk.Image | sitk.ImageFileReader) -> Self:
        return cls(image.GetSize(), image.GetSpacing(), image.GetOrigin(), image.GetDirection())

    @classmethod
    def plain(cls, size: tuple[int, ...], spacing: tuple[float, ...] | None = None) -> Self:
        """A grid along the axes with its first pixel at the origin."""
        n = len(size)
        return cls(size, spacing or (1.0,) * n, (0.0,) * n, tuple(np.eye(n).ravel().tolist()))

    @property
    @lru_cache(64)  # noqa: B019
    def matrix(self) -> np.ndarray:
        """From index to physical point."""
        matrix = affine(self.axes * self.spacing, self.origin)
        matrix.flags.writeable = False
        return matrix

    @cached_property
    def centre(self) -> np.ndarray:
        return self.to_physical((np.array(self.size) - 1) / 2)

    @property
    def extent(self) -> np.ndarray:
        """The length of each side, edge to edge."""
        return np.multiply(self.size, self.spacing)

    @property
    def axes(self) -> np.ndarray:
        """The direction as a matrix, whose columns are the grid's axes."""
        return np.reshape(self.direction, (len(self.size), -1))

    @cached_property
    def half_width(self) -> float:
        """Of the longest side."""
        return float(self.extent.max()) / 2

    @cached_property
    def frame(self) -> np.ndarray:
        """From the networks' coordinates, -1 to 1 between the edges, to physical points."""
        return affine(self.axes * self.extent / 2, self.centre)

    @property
    def corners(self) -> np.ndarray:
        signs = list(itertools.product((-1, 1), repeat=len(self.size)))
        return move(self.frame, signs)

    @property
    def mirrored(self) -> bool:
        return bool(np.linalg.det(self.matrix) < 0)

    def seen_from(self, other: "Grid", matrix: np.ndarray) -> np.ndarray:
        """A physical `matrix` as one from the networks' coordinates on `other` to those here."""
        return np.linalg.inv(self.frame) @ matrix @ other.frame

    def to_physical(self, indices: ArrayLike) -> np.ndarray:
        return move(self.matrix, indices)

    def to_index(self, points: ArrayLike) -> np.ndarray:
        return move(self.inverse, points)

    @property
    @lru_cache(64)  # noqa: B019
    def inverse(self) -> np.ndarray:
        """From physical point to index."""
        return np.linalg.inv(self.matrix)

    def holds(self, indices: ArrayLike) -> np.ndarray:
        """Whether each index (..., dimension) lies on a pixel."""
        indices = np.asarray(indices) + 0.5
        return ((indices >= 0) & (indices < self.size)).all(-1)

    def box_around(self, points: ArrayLike) -> tuple[int, int, int, int] | None:
        """Left, top, right and bottom of the pixels that interpolation at these points needs."""
        indices = self.to_index(points)
        low, high = np.floor(indices.min(0)) - 1, np.ceil(indices.max(0)) + 2
        (left, top), (right, bottom) = np.clip([low, high], 0, self.size).astype(int).tolist()
        return (left, top, right, bottom) if left < right and top < bottom else None

    def resized(self, size: tuple[int, ...]) -> Self:
        """The same field of view, edge to edge, in another number of pixels."""
        ratio = np.divide(self.size, size)
        spacing = tuple((ratio * self.spacing).tolist())
        origin = tuple(self.to_physical((ratio - 1) / 2).tolist())
        return replace(self, size=size, spacing=spacing, origin=origin)

    def with_pixel(self, pixel: ArrayLike) -> Self:
        """The same field of view in pixels of about this size."""
        return self.resized(tuple(np.rint(self.extent / pixel).clip(1).astype(int).tolist()))

    def pixel_for(self, count: int, *, coarser: bool = True) -> float:
        """The side of square pixels of which at most `count` fill the grid, or one layer of it.

        If the grid has fewer, they are as many as it has or, without `coarser`, as its finest.
        """
        if not coarser and math.prod(self.size) <= count:
            return min(self.spacing)
        sides, count = np.sort(self.extent)[::-1], min(count, int(np.prod(self.size)))
        return max(float(sides[:k].prod() / count) ** (1 / k) for k in range(2, len(sides) + 1))

    @property
    @lru_cache(64)  # noqa: B019 (the sections of a stack share a few grids)
    def upright(self) -> Self:
        """The same pixels, stored right-handed along the axes that are nearest to the world's."""
        n = len(self.size)
        orders = np.array(list(itertools.permutations(range(n))))
        order = orders[np.abs(self.axes)[range(n), orders].sum(1).argmax()]
        signs = np.where(self.axes[range(n), order] < 0, -1, 1)
        signs[-1] *= np.sign(np.linalg.det(self.axes[:, order] * signs))
        size, spacing = np.take(self.size, order), np.take(self.spacing, order)
        axes = self.axes[:, order]
        origin = self.origin + axes @ ((signs < 0) * (size - 1) * spacing)
        parts = size, spacing, origin, axes * signs
        return type(self)(*(tuple(part.flatten().tolist()) for part in parts))

    def reordered(self, maps: np.ndarray, other: "Grid") -> np.ndarray:
        """Maps (channels, *shape) as they are stored on `other`, which has the same pixels."""
        if other == self:
            return maps
        steps = np.rint(np.linalg.solve(self.axes, other.axes)).astype(int)[::-1, ::-1]
        flips = (slice(None, None, sign) for sign in steps.sum(0))
        return np.ascontiguousarray(maps.transpose(0, *np.abs(steps).argmax(0) + 1)[:, *flips])

    @property
    def points(self) -> np.ndarray:
        """(*shape, dimension): the physical point of each pixel."""
        return self.to_physical(np.moveaxis(np.indices(self.size[::-1])[::-1], 0, -1))

    def padded(self, margin: ArrayLike) -> Self:
        """With this many more pixels at both ends of each axis."""
        margins = np.broadcast_to(margin, len(self.size))
        return self.window(-margins, tuple((self.size + 2 * margins).tolist()))

    def finer(self, factors: ArrayLike) -> Self:
        """Pixels smaller by exactly `factors`, from the same corner, covering at least as much."""
        ratios = np.asarray(factors, float)
        counts = np.ceil(ratios * self.size - 1e-6).astype(int)
        steps, corner = np.divide(self.spacing, ratios), self.to_physical((1 / ratios - 1) / 2)
        size, spacing, origin = (tuple(each.tolist()) for each in (counts, steps, corner))
        return replace(self, size=size, spacing=spacing, origin=origin)

    def window(self, start: ArrayLike, size: tuple[int, ...]) -> Self:
        """`size` pixels of the same lattice from index `start`, which may lie outside."""
        return replace(self, size=size, origin=tuple(self.to_physical(start).tolist()))

    def moved(self, matrix: np.ndarray) -> Self:
        """The same pixels, where a physical `matrix` takes them."""
        whole = matrix @ self.matrix
        steps = np.linalg.norm(whole[:-1, :-1], axis=0)
        parts = steps, whole[:-1, -1], (whole[:-1, :-1] / steps).ravel()
        return type(self)(self.size, *(tuple(part.tolist()) for part in parts))

    def place(self, image: sitk.Image) -> sitk.Image:
        """Give `image` this geometry, in place, and return it."""
        image.SetSpacing(self.spacing)
        image.SetOrigin(self.origin)
        image.SetDirection(self.direction)
        return image


def to_image(pixels: np.ndarray, grid: Grid) -> sitk.Image:
    """From an array of the grid's shape, with any channels last."""
    pixels = pixels.reshape(*grid.size[::-1], -1)
    if pixels.shape[-1] == 1:
        return grid.place(sitk.GetImageFromArray(pixels[..., 0], False))
    # This is three times quicker than making a vector image, which ITK first clears pixel by pixel.
    return grid.place(sitk.GetImageFromArray(pixels, False).ToVectorImage())


def gap(first: np.ndarray, second: np.ndarray, centre: np.ndarray, reach: ArrayLike) -> np.ndarray:
    """The root-mean-square distance between rigid maps of the points `reach` from `centre`."""
    apart = footprint(first, centre, reach) - footprint(second, centre, reach)
    return np.linalg.norm(apart, axis=-1)


def footprint(matrices: np.ndarray, centre: np.ndarray, reach: ArrayLike) -> np.ndarray:
    """A point for each map, such that the distance between two is their `gap`.

    A rotation's last column follows from the others, so it is left out.
    """
    n = centre.shape[-1]
    columns = [matrices[..., :n, k] for k in range(n + 1)]
    moved = sum((columns[k] * centre[..., k, None] for k in range(n)), columns[n])
    arms = (column * np.asarray(reach)[..., None] / np.sqrt(n - 1) for column in columns[: n - 1])
    return np.concatenate(np.broadcast_arrays(moved, *arms), -1)


def affine(linear: np.ndarray, shift: ArrayLike) -> np.ndarray:
    matrix = np.eye(len(linear) + 1)
    matrix[:-1, :-1], matrix[:-1, -1] = linear, shift
    return matrix


def move(matrix: np.ndarray, points: ArrayLike) -> np.ndarray:
    """Apply a matrix to points of shape (..., dimension)."""
    return np.asarray(points, float) @ matrix[:-1, :-1].T + matrix[:-1, -1]


def move_back(matrices: np.ndarray, points: np.ndarray) -> np.ndarray:
    """Apply the inverse of each matrix (n, 3, 3) to its own point (n, 2)."""
    return np.linalg.solve(matrices[:, :2, :2], (points - matrices[:, :2, 2])[..., None])[..., 0]


def about(linear: np.ndarray, centre: np.ndarray) -> np.ndarray:
    """The matrix with this linear part that leaves `centre` where it is."""
    return affine(linear, centre - linear @ centre)


def rigid(angle: ArrayLike = 0.0, shift: ArrayLike = (0.0, 0.0)) -> np.ndarray:
    """Matrices (..., 3, 3) that turn about the origin, +x towards +y in radians, then shift."""
    angle, shift = np.asarray(angle, float), np.asarray(shift, float)
    matrix = np.zeros((*np.broadcast_shapes(angle.shape, shift.shape[:-1]), 3, 3))
    matrix[..., 0, 0] = matrix[..., 1, 1] = np.cos(angle)
    matrix[..., 1, 0], matrix[..., 0, 1] = np.sin(angle), -np.sin(angle)
    matrix[..., :2, 2], matrix[..., 2, 2] = shift, 1
    return matrix


def angle_of(matrix: np.ndarray) -> np.ndarray:
    return np.arctan2(matrix[..., 1, 0], matrix[..., 0, 0])


def wrap(angle: ArrayLike) -> np.ndarray:
    """The same angle within ±π."""
    return (np.asarray(angle) + np.pi) % (2 * np.pi) - np.pi


def lift(plane: Grid, volume: Grid) -> np.ndarray:
    """(4, 3): from physical points of `plane` to those of the first plane of `volume`."""
    return volume.matrix[:, [0, 1, 3]] @ np.linalg.inv(plane.matrix)


def to_3d(matrix: np.ndarray, plane: Grid, volume: Grid) -> np.ndarray:
    """A matrix of `plane` as one of the `volume` whose planes have that grid."""
    lifted, kept = np.eye(4), np.array([0, 1, 3])
    lifted[kept[:, None], kept] = np.linalg.inv(plane.matrix) @ matrix @ plane.matrix
    return volume.matrix @ lifted @ np.linalg.inv(volume.matrix)


def to_vectors(field: np.ndarray, grid: Grid) -> np.ndarray:
    """Physical vectors (*shape, dimension) from a field (dimension, *shape) in `grid`'s pixels."""
    return np.moveaxis(field, 0, -1) @ grid.matrix[:-1, :-1].T


def to_pixels(vectors: np.ndarray, grid: Grid) -> np.ndarray:
    """The reverse of `to_vectors`."""
    return np.moveaxis(vectors @ np.linalg.inv(grid.matrix[:-1, :-1]).T, -1, 0)
