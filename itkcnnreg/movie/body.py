"""How an animal's spots lie and move together: a mean shape, its bends, and each spot's jitter."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np
from scipy.spatial.distance import cdist

from ..core.geometry import Grid
from .spots import Spots, brightness_of

_MODES = 36
_PRIOR_FRAMES = 6.0  # what the first guess is worth beside frames that were matched
# Smooth bends that any body may make: each one's reach and size, in lengths of the body.
_BENDS = (2.0, 0.35), (0.8, 0.07)
_FLICKER = 0.45  # of the log of a spot's height, until frames say otherwise
_STRAIN = 0.15  # of even stretching and shear


@dataclass(frozen=True)
class Body:
    """In the physical space of the atlas frame."""

    mean: np.ndarray  # (n, dimension)
    modes: np.ndarray  # (n, dimension, k): displacements of unit variance
    jitter: np.ndarray  # (n, dimension): the variance that no mode holds
    brightness: np.ndarray  # (n,): the log of each spot's height over its frame's usual one
    flicker: float  # the variance of that
    seen: np.ndarray  # (n,): the chance that a spot in view is found
    width: float  # of a spot
    view: Grid  # what a frame shows

    @classmethod
    def guess(cls, spots: Spots, width: np.ndarray, view: Grid) -> Self:
        """From one frame. `width` is a spot's along each axis of `view`, in pixels."""
        width = np.sqrt(np.square(view.axes) @ np.square(width * view.spacing))
        points, (count, dimension) = spots.points, spots.points.shape
        spread = np.linalg.svd(points - points.mean(0), compute_uv=False)[0] / np.sqrt(count)
        squares = cdist(points, points, "sqeuclidean") / spread**2
        kernel = sum((size * spread) ** 2 * np.exp(-squares / 2 / r**2) for r, size in _BENDS)
        values, vectors = np.linalg.eigh(kernel)
        shapes = (vectors * np.sqrt(values.clip(0)))[:, -(_MODES // dimension) :]
        # A body that is mounted flat bends mostly within its plane.
        freedom = np.diag([1, 1, 0.5][:dimension])
        modes = np.einsum("nk,de->ndke", shapes, freedom).reshape(count, dimension, -1)
        arms = (points - points.mean(0)) * _STRAIN
        strains = np.einsum("nk,de->ndke", arms, np.eye(dimension)).reshape(count, dimension, -1)
        modes = np.dstack([modes, strains])
        jitter = np.tile(np.square(0.7 * width), (count, 1))
        level, seen = brightness_of(spots), np.full(count, 0.85)
        return cls(points, modes, jitter, level, _FLICKER**2, seen, float(width.mean()), view)

    def learned(
        self, shapes: np.ndarray, brightness: np.ndarray, found: np.ndarray, shown: np.ndarray
    ) -> Self:
        """This guess, corrected by frames: `shapes` (frames, n, dimension) are their spots once
        rotated onto the mean, with estimates for those that are not `found`."""
        counts = found.sum(0)
        mean = (shapes.sum(0) + self.mean) / (len(shapes) + 1)
        rows = np.vstack([shapes - mean, np.sqrt(_PRIOR_FRAMES) * np.moveaxis(self.modes, 2, 0)])
        rows = rows.reshape(len(rows), -1) / np.sqrt(len(shapes) + _PRIOR_FRAMES)
        values, vectors = np.linalg.eigh(rows.T @ rows)
        kept = min(_MODES, len(values) // 2 + 1)
        modes = (vectors * np.sqrt(values.clip(0)))[:, -kept:]
        rest = (np.square(rows).sum(0) - np.square(modes).sum(1)).reshape(mean.shape).clip(0)
        # What the modes leave of the frames that made them understates the jitter of others.
        rest *= (len(shapes) + _PRIOR_FRAMES) * 1.3
        jitter = (rest + 2 * _PRIOR_FRAMES * self.jitter) / (counts[:, None] + 2 * _PRIOR_FRAMES)
        level = (np.sum(brightness * found, 0) + self.brightness) / (counts + 1)
        residual = np.sum(np.square(brightness - level) * found) + 20 * self.flicker
        seen = (counts + 3 * self.seen) / ((shown | found).sum(0) + 3)
        return replace(
            self,
            mean=mean,
            modes=modes.reshape(*mean.shape, -1),
            jitter=(jitter + jitter.mean(0)) / 2,
            brightness=level,
            flicker=float(residual / (np.maximum(counts - 1, 0).sum() + 20)) + 0.05**2,
            seen=seen.clip(0.1, 0.97),
        )

    def in_view(self, points: np.ndarray) -> np.ndarray:
        return self.view.holds(self.view.to_index(points))

    @cached_property
    def gap(self) -> float:
        """The usual distance from a spot to its nearest neighbour."""
        return float(np.median(np.sort(cdist(self.mean, self.mean), 1)[:, 1]))

    @cached_property
    def freedoms(self) -> np.ndarray:
        """(n × dimension, k): the modes, and then small rotations and shifts."""
        arms, dimension = self.mean - self.mean.mean(0), self.mean.shape[1]
        units, reach = np.eye(dimension), np.linalg.norm(arms, axis=1).mean()
        planes = [np.outer(a, b) - np.outer(b, a) for k, a in enumerate(units) for b in units[:k]]
        rigid = [0.2 * arms @ plane for plane in planes] + [0 * arms + reach * u for u in units]
        return np.dstack([self.modes, *rigid]).reshape(self.mean.size, -1)


def fit_rigid(sources: np.ndarray, targets: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The rotations and shifts with `sources @ rotations + shifts` nearest to `targets`.

    Unlike `TransformModel.fit`, it takes batches (..., n, dimension) and points along a line.
    """
    a, b = sources.mean(-2, keepdims=True), targets.mean(-2, keepdims=True)
    moments = np.swapaxes(sources - a, -1, -2) @ (targets - b)
    # Such points leave the roll about their line open; choose the one that keeps z upright.
    moments[..., -1, -1] += 1e-3 * np.linalg.norm(moments, axis=(-2, -1))
    left, _, right = np.linalg.svd(moments)
    left[..., -1] *= np.sign(np.linalg.det(left @ right))[..., None]
    return left @ right, b - a @ left @ right
