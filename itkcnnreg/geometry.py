"""Pixel grids and rigid motion: the one place where indices meet physical space.

Sizes, indices and points are x first, as in ITK; only array shapes are y first. Matrices are
homogeneous and act on column vectors.
"""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import SimpleITK as sitk
from numpy.typing import ArrayLike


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
    def matrix(self) -> np.ndarray:
        """From index to physical point."""
        n = len(self.size)
        matrix = np.eye(n + 1)
        matrix[:n, :n] = np.reshape(self.direction, (n, n)) * self.spacing
        matrix[:n, n] = self.origin
        return matrix

    @property
    def centre(self) -> np.ndarray:
        return self.to_physical((np.array(self.size) - 1) / 2)

    def to_physical(self, indices: ArrayLike) -> np.ndarray:
        return move(self.matrix, indices)

    def to_index(self, points: ArrayLike) -> np.ndarray:
        return move(np.linalg.inv(self.matrix), points)

    def resized(self, size: tuple[int, ...]) -> Self:
        """The same field of view, edge to edge, in another number of pixels."""
        ratio = np.divide(self.size, size)
        spacing, origin = ratio * self.spacing, self.to_physical((ratio - 1) / 2)
        return replace(
            self, size=size, spacing=tuple(spacing.tolist()), origin=tuple(origin.tolist())
        )

    def window(self, start: ArrayLike, size: tuple[int, ...]) -> Self:
        """`size` pixels of the same lattice from index `start`, which may lie outside."""
        return replace(self, size=size, origin=tuple(self.to_physical(start).tolist()))

    def place(self, image: sitk.Image) -> sitk.Image:
        """Give `image` this geometry, in place, and return it."""
        image.SetSpacing(self.spacing)
        image.SetOrigin(self.origin)
        image.SetDirection(self.direction)
        return image


def move(matrix: np.ndarray, points: ArrayLike) -> np.ndarray:
    """Apply a matrix to points of shape (..., dimension)."""
    return np.asarray(points, float) @ matrix[:-1, :-1].T + matrix[:-1, -1]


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


def to_euler(matrix: np.ndarray, centre: ArrayLike) -> sitk.Euler2DTransform:
    """A rigid matrix as an ITK transform that turns about `centre`."""
    centre = np.asarray(centre, float)
    shift = move(matrix, centre) - centre
    return sitk.Euler2DTransform(centre.tolist(), float(angle_of(matrix)), shift.tolist())


def to_matrix(transform: sitk.Transform) -> np.ndarray:
    """The matrix of a linear transform."""
    n = transform.GetDimension()
    origin = np.array(transform.TransformPoint([0.0] * n))
    matrix = np.eye(n + 1)
    for axis, unit in enumerate(np.eye(n).tolist()):
        matrix[:n, axis] = transform.TransformPoint(unit) - origin
    matrix[:n, n] = origin
    return matrix
