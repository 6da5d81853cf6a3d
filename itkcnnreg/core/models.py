"""The linear transform models, from translation to affine, in any dimension."""

import itertools
from enum import IntEnum

import numpy as np
import SimpleITK as sitk
from numpy.typing import ArrayLike

from .geometry import angle_of, move

_EXACT = 1e-6  # files hold directions in single precision


class TransformModel(IntEnum):
    """Each holds those before it, so `max` gives the model of a composition."""

    translation, rigid, similarity, affine = range(4)

    @classmethod
    def of(cls, matrix: np.ndarray) -> "TransformModel":
        """The narrowest that holds `matrix`. Only an affine mirrors."""
        return next(m for m in cls if np.abs(m.project(matrix) - matrix)[:, :-1].max() < _EXACT)

    def generators(self, dimension: int) -> np.ndarray:
        """(parameters, dimension + 1, dimension + 1): the matrix's derivative by each parameter.

        Rotations come first, and then translations. The exponential of any sum is of this model.
        """
        unit, axes = np.eye(dimension + 1), range(dimension)
        entry = {(i, j): np.outer(unit[i], unit[j]) for i in axes for j in range(dimension + 1)}
        planes = list(itertools.combinations(axes, 2))
        rotations = [entry[j, i] - entry[i, j] for i, j in planes if self >= self.rigid]
        scales = [entry[i, i] for i in axes]
        shears = [entry[j, i] + entry[i, j] for i, j in planes]
        rest: dict[int, list] = {self.similarity: [sum(scales)], self.affine: scales + shears}
        return np.array([*rotations, *(entry[i, dimension] for i in axes), *rest.get(self, [])])

    def project(self, matrices: np.ndarray) -> np.ndarray:
        """The nearest matrices (..., n, n) of this model that move the origin alike."""
        nearest = np.array(matrices, float)
        if self == self.translation:
            nearest[..., :-1, :-1] = np.eye(nearest.shape[-1] - 1)
        elif self != self.affine:
            left, scales, right = np.linalg.svd(nearest[..., :-1, :-1])
            left[..., -1] *= np.sign(np.linalg.det(left @ right))[..., None]
            scale = scales.mean(-1)[..., None, None] if self == self.similarity else 1
            nearest[..., :-1, :-1] = scale * left @ right
        return nearest

    def fit(self, sources: np.ndarray, targets: np.ndarray) -> np.ndarray:
        """The matrix that takes points (n, dimension) nearest to `targets`, by least squares."""
        before, after = sources - sources.mean(0), targets - targets.mean(0)
        matrix = np.eye(sources.shape[1] + 1)
        if self == self.affine:
            matrix[:-1, :-1] = np.linalg.lstsq(before, after)[0].T
        else:
            matrix[:-1, :-1] = after.T @ before
            matrix = min(self, self.rigid).project(matrix)
        if self == self.similarity:
            matrix[:-1, :-1] *= np.sum(move(matrix, before) * after) / np.sum(before**2)
        matrix[:-1, -1] = targets.mean(0) - move(matrix, sources.mean(0))
        return matrix

    def to_itk(self, matrix: np.ndarray, centre: ArrayLike) -> sitk.Transform:
        """As this model's own ITK type, about `centre`."""
        centre, dimension = np.asarray(centre, float), len(matrix) - 1
        shift = (move(matrix, centre) - centre).tolist()
        if self == self.translation:
            return sitk.TranslationTransform(dimension, shift)
        if self == self.rigid and dimension == 2:
            return sitk.Euler2DTransform(centre.tolist(), float(angle_of(matrix)), shift)
        if self == self.affine:
            transform = sitk.AffineTransform(dimension)
        else:
            name = "Euler" if self == self.rigid else "Similarity"
            transform = getattr(sitk, f"{name}{dimension}DTransform")()
        transform.SetCenter(centre.tolist())
        transform.SetMatrix(self.project(matrix)[:-1, :-1].ravel().tolist())
        transform.SetTranslation(shift)
        return transform


RIGID = TransformModel.rigid


def to_linear(matrix: np.ndarray, centre: ArrayLike) -> sitk.Transform:
    """A section's pose: the narrowest type from Euler up or, if it mirrors, a composite affine."""
    if np.linalg.det(matrix) > 0:
        return max(TransformModel.of(matrix), RIGID).to_itk(matrix, centre)
    return sitk.CompositeTransform([TransformModel.affine.to_itk(matrix, np.zeros_like(centre))])


def to_matrix(transform: sitk.Transform) -> np.ndarray:
    """The matrix of a linear transform."""
    n = transform.GetDimension()
    origin = np.array(transform.TransformPoint([0.0] * n))
    matrix = np.eye(n + 1)
    for axis, unit in enumerate(np.eye(n).tolist()):
        matrix[:n, axis] = transform.TransformPoint(unit) - origin
    matrix[:n, n] = origin
    return matrix


def is_rigid(transform: sitk.Transform) -> bool:
    return transform.IsLinear() and TransformModel.of(to_matrix(transform)) <= RIGID
