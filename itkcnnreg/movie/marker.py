"""The marker channel of a fluorescence frame, freed of outliers, background and empty space."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from scipy import ndimage as ndi

from ..core.geometry import Grid
from ..core.resample import block_means

_BLOCKS = 32  # along a side of the copy on which the background is found
_OPENING = 13  # of those blocks: anything wider is background
_CLEAR = 4.0  # times the noise


@dataclass(frozen=True)
class Marker:
    signal: np.ndarray  # above the background, in the box around the animal
    grid: Grid  # of that box
    noise: float

    @cached_property
    def smooth(self) -> np.ndarray:
        return ndi.gaussian_filter(self.signal, 0.7, truncate=2)

    @cached_property
    def threshold(self) -> float:
        """Above which the marker is clearly present."""
        peak = float(self.smooth.max())
        return min(max(self.noise, 0.04 * peak), 0.5 * peak)

    @property
    def mask(self) -> np.ndarray:
        return self.smooth > self.threshold

    @property
    def compressed(self) -> np.ndarray:
        """Without the background's noise, and so that faint neurites count beside cell bodies."""
        power = np.square(self.smooth / np.float32(self.signal.max() or 1))
        floor = np.float32((1.3 * self.noise / (self.signal.max() or 1)) ** 2 + 1e-12)
        knee = np.float32(max(8 * self.noise, self.signal.max() / 16) or 1)
        return np.arcsinh(self.signal / knee * power / (power + floor))

    def at(self, points: np.ndarray) -> np.ndarray:
        """The smooth signal at physical points (n, dimension)."""
        indices = self.grid.to_index(points).T[::-1]
        return ndi.map_coordinates(self.smooth, indices, order=1, mode="grid-constant")


def isolate(values: np.ndarray, grid: Grid, *, dense: bool = False) -> Marker:
    """From one channel of a 2D or 3D frame. A `dense` one has no background to remove."""
    values, noise = _cleaned(values)
    if dense:
        return Marker(values - np.quantile(values.flat[::7], 0.02).astype(np.float32), grid, noise)
    block, coarse, floor = _background(values)
    above = (coarse - floor).reshape(-1, *coarse.shape[-2:]).max(0)
    rows, columns = np.nonzero(above > max(6 * noise / block, 0.02 * above.max()))
    if not len(rows):
        nothing = np.zeros_like(values[..., :8, :8])
        return Marker(nothing, replace(grid, size=nothing.shape[::-1]), noise)
    low = np.maximum(np.array([columns.min(), rows.min()]) * block - block - 4, 0)
    high = np.minimum(np.array([columns.max(), rows.max()]) * block + 2 * block + 4, grid.size[:2])
    across = _spreading(np.arange(low[0], high[0]), block, coarse.shape[-1])
    down = _spreading(np.arange(low[1], high[1]), block, coarse.shape[-2])
    signal = values[..., low[1] : high[1], low[0] : high[0]] - down @ floor @ across.T
    return Marker(signal, grid.window([*low, 0][: signal.ndim], signal.shape[::-1]), noise)


def is_dense(values: np.ndarray) -> bool:
    """Whether tissue covers much of a frame."""
    values, noise = _cleaned(values)
    block, coarse, floor = _background(values)
    above = coarse - floor
    return bool(np.mean(above > max(4 * noise / block, 0.06 * np.quantile(above, 0.999))) > 0.35)


def level_and_noise(values: np.ndarray) -> tuple[float, float]:
    """The mean and spread of the background, which most pixels are taken to show."""
    some = values.flat[:: values.size // 20_000 | 1].astype(float)
    low, middle = np.quantile(some, [0.16, 0.5])
    near = some[np.abs(some - middle) <= _CLEAR * (middle - low)]
    return (float(near.mean()), float(near.std())) if len(near) else (float(middle), 0.0)


def camera_level(lit: np.ndarray) -> float | None:
    """The background among pixels that are not zero, if so high that zeros must be padding."""
    level, noise = level_and_noise(lit)
    return level if 0 < 8 * noise < level else None


def despeckle(signal: np.ndarray, noise: float) -> np.ndarray:
    """Give the 3×3 median to each pixel that no spot could explain; the rest stay sharp."""
    places, cleaned = np.flatnonzero(np.abs(signal) > 6 * noise), signal.copy()
    values, median = signal.ravel()[places], _median(signal, places)
    odd = np.abs(values - median) > 2.5 * np.abs(median) + 6 * noise
    cleaned.flat[places[odd]] = median[odd]
    return cleaned


def _cleaned(values: np.ndarray) -> tuple[np.ndarray, float]:
    values = _filled(values)
    level, noise = level_and_noise(values)
    rows = values.reshape(-1, values.shape[-1])[:: values.size // 50_000 | 1]
    noise = min(noise, level_and_noise(np.diff(rows))[1] / 1.3)  # texture is no noise
    return despeckle(values - np.float32(level), noise), noise


def _background(values: np.ndarray) -> tuple[int, np.ndarray, np.ndarray]:
    """The side of a block, and the mean and the background of each."""
    block = -(-max(values.shape[-2:]) // _BLOCKS)
    coarse = block_means(np.moveaxis(values, (-2, -1), (0, 1)), block)
    coarse = np.moveaxis(coarse, (0, 1), (-2, -1))
    floor = ndi.grey_opening(coarse, (1,) * (values.ndim - 2) + (_OPENING,) * 2, mode="nearest")
    # An opening follows the troughs of the noise.
    return block, coarse, floor + np.quantile(coarse - floor, 0.25).astype(np.float32)


def _filled(values: np.ndarray) -> np.ndarray:
    """As floats, with the background in place of NaN and of the zeros around an aligned frame."""
    values = np.nan_to_num(values.astype(np.float32), copy=False, posinf=0, neginf=0)
    some = values.ravel()[:: values.size // 20_000 | 1]
    if 0.1 < np.count_nonzero(some) / len(some) < 1 and (level := camera_level(some[some != 0])):
        values[values == 0] = level
    return values


def _median(values: np.ndarray, places: np.ndarray) -> np.ndarray:
    """Of the 3×3 pixels in their plane around flat indices. SciPy's filter is far slower."""

    def ranked(a: np.ndarray, b: np.ndarray, c: np.ndarray) -> list[np.ndarray]:
        low, high = np.minimum(a, b), np.maximum(a, b)
        return [np.minimum(low, c), np.maximum(low, np.minimum(high, c)), np.maximum(high, c)]

    (height, width), flat = values.shape[-2:], values.ravel()
    x, y = places % width, places // width % height
    rows = places - width * (y > 0), places, places + width * (y < height - 1)
    steps = -1 * (x > 0), 0, 1 * (x < width - 1)
    columns = [ranked(*(flat[row + step] for row in rows)) for step in steps]
    low, middle, high = (ranked(*each) for each in zip(*columns, strict=True))
    return ranked(low[2], middle[1], high[0])[1]


def _spreading(pixels: np.ndarray, block: int, count: int) -> np.ndarray:
    """The matrix that interpolates blocks at these pixels."""
    places = ((pixels + 0.5) / block - 0.5).clip(0, count - 1)
    return (1 - np.abs(places[:, None] - np.arange(count))).clip(0).astype(np.float32)
