"""A generated movie of a crawling worm's head, whose neurons and their activity are known."""

from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy import ndimage as ndi

from ..core.geometry import Grid

_OFFSET, _GLOW = 90, 4.0  # the camera's level, and the photons of the background


@dataclass(frozen=True)
class Worm:
    """Lengths are in micrometres."""

    grid: Grid
    points: np.ndarray  # (frames, neurons, dimension); NaN hides a neuron
    radii: np.ndarray  # (neurons,)
    marker: np.ndarray  # (frames, neurons): the photons of red at each centre
    activity: np.ndarray  # (frames, neurons): green over red
    seed: int

    @classmethod
    def crawling(
        cls,
        frames: int = 60,
        neurons: int = 24,
        *,
        size: tuple[int, ...] = (96, 88, 18),
        spacing: tuple[float, ...] = (1.0, 1.0, 1.6),
        length: float = 62,
        radius: float = 2.3,
        turning: float = 12,
        seed: int = 0,
    ) -> Self:
        """`turning` is the usual change of heading from frame to frame, in degrees."""
        rng, grid = np.random.default_rng(seed), Grid.plain(size, spacing[: len(size)])
        body = _scatter(rng, neurons, np.array([length, 0.3 * length, 0.22 * length])[: len(size)])
        time = np.arange(frames)[:, None]
        phase = 0.8 * time + rng.normal(0, 0.2, time.shape).cumsum(0)
        headings = np.radians(turning) * rng.normal(0.3, 1, frames).cumsum()
        rolls = ndi.gaussian_filter1d(rng.normal(0, 0.35, frames), 3)
        postures = zip(phase[:, 0], headings, rolls, strict=True)
        points = np.array([_posed(body, length, *each) for each in postures])
        points += rng.normal(0, 0.2 * radius, points.shape)
        drift = rng.normal(0, 1.5, (frames, 1, len(size))) * [1, 1, 0.3][: len(size)]
        points += grid.centre + drift - points.mean(1, keepdims=True)
        bleaching = np.exp(-0.3 * time / frames) * rng.normal(1, 0.05, (frames, neurons))
        bursts = ndi.gaussian_filter1d(rng.normal(size=(frames, neurons)), 2.5, 0)
        return cls(
            grid,
            points,
            radius * rng.uniform(0.9, 1.1, neurons),
            rng.uniform(60, 130, neurons) * bleaching,
            0.2 + 0.9 / (1 + np.exp(-5 * bursts)),
            seed,
        )

    def __len__(self) -> int:
        return len(self.points)

    @property
    def spacing(self) -> tuple[float, float, float | None]:
        """In mm, as `track` takes it."""
        x, y, *z = (step / 1000 for step in self.grid.spacing)
        return x, y, z[0] if z else None

    def frame(self, index: int) -> np.ndarray:
        """([z,] y, x, 2): red and green, with shot noise."""
        light = np.full((*self.grid.size[::-1], 2), _GLOW, np.float32)
        for neuron, box, squares in self._near(index):
            colour = self.marker[index, neuron] * np.array([1, self.activity[index, neuron]])
            light[box] += np.exp(-squares)[..., None] * colour
        counts = np.random.default_rng([self.seed, index]).poisson(light)
        return (counts + _OFFSET).astype(np.uint16)

    def movie(self) -> np.ndarray:
        return np.stack([self.frame(index) for index in range(len(self))])

    def labels(self, index: int) -> np.ndarray:
        """Neurons count from 1."""
        labels, nearest = np.zeros(self.grid.size[::-1], np.uint16), np.ones(self.grid.size[::-1])
        for neuron, box, squares in self._near(index):
            labels[box][squares < nearest[box]] = neuron + 1
            nearest[box] = np.minimum(nearest[box], squares)
        return labels

    def dice(self, index: int, found: np.ndarray) -> float:
        return mean_dice(found, self.labels(index))

    def _near(self, index: int) -> list[tuple[int, tuple[slice, ...], np.ndarray]]:
        """For each neuron, a box around it and the squared distances there, in radii."""
        boxes = []
        for neuron in np.flatnonzero(np.isfinite(self.points[index, :, 0])).tolist():
            centre = self.grid.to_index(self.points[index, neuron])
            reach = self.radii[neuron] / np.array(self.grid.spacing)
            low = (centre - 3 * reach + 1).clip(0, self.grid.size).astype(int)
            high = (centre + 3 * reach + 1).clip(0, self.grid.size).astype(int)
            box = tuple(map(slice, low[::-1], high[::-1]))
            squares = np.square((np.mgrid[box].T[..., ::-1] - centre) / reach).sum(-1).T
            boxes.append((neuron, box, squares))
        return boxes


def mean_dice(found: np.ndarray, true: np.ndarray) -> float:
    """Over the labels that `true` holds."""
    sizes = np.bincount(true.ravel())
    both = np.bincount(true[found == true], minlength=len(sizes))
    others = np.bincount(found.ravel(), minlength=len(sizes))
    names = np.flatnonzero(sizes[1:]) + 1
    return float(np.mean(2 * both[names] / (sizes[names] + others[names])))


def _scatter(rng: np.random.Generator, count: int, box: np.ndarray) -> np.ndarray:
    """Points that keep apart, in a body that narrows towards the nose."""
    points = np.zeros((0, len(box)))
    for _ in range(count):
        tries = rng.uniform(-0.5, 0.5, (12, len(box)))
        tries[:, 1:] *= 0.85 - 0.5 * tries[:, :1]
        gaps = np.linalg.norm(tries[:, None] * box - points, axis=2).min(1, initial=np.inf)
        points = np.vstack([points, tries[gaps.argmax()] * box])
    return points


def _posed(
    body: np.ndarray, length: float, phase: float, heading: float, roll: float
) -> np.ndarray:
    """Along a midline that carries a wave."""
    along, across, *depth = body.T
    if depth:
        rolled = (across + 1j * depth[0]) * np.exp(1j * roll)
        across, depth = rolled.real, [rolled.imag]
    steps = np.linspace(-length / 2, length / 2, 200)
    directions = np.exp(1j * (heading + 0.5 * np.sin(phase + 2.5 * steps / length)))
    midline = np.cumsum(directions) * length / 200 * (1 + 0.05 * np.cos(1.7 * phase))
    flat = np.interp(along, steps, midline) + 1j * across * np.interp(along, steps, directions)
    return np.stack([flat.real, flat.imag, *depth], 1)
