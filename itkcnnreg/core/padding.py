"""Finding the scan inside an image that software has padded or turned."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from scipy import ndimage as ndi
from scipy.spatial import ConvexHull, QhullError

from .grey import median

_SAMPLES = 320  # along the longer side
_RINGING = 0.025  # of the range: what resampling and JPEG leave in the padding
_PALE = 0.15  # of white, or of the range: how far empty glass may lie from its padding


@dataclass(frozen=True)
class Scan:
    """A rectangle at any angle, in pixel indices."""

    axes: np.ndarray  # (2, 2): unit rows
    low: np.ndarray
    high: np.ndarray

    def holds(self, *indices: np.ndarray, margin: float = 0.0) -> np.ndarray:
        """Whether the pixels at these columns and rows lie `margin` or more inside."""
        x, y = indices
        inside = np.ones((len(y), len(x)), bool)
        for (dx, dy), low, high in zip(self.axes, self.low, self.high, strict=True):
            along = dx * x + dy * y[:, None]
            inside &= (along >= low + margin) & (along <= high - margin)
        return inside


def find_scan(grey: np.ndarray) -> Scan | None:
    """The rectangle of real pixels, if one flat value surrounds it on some side.

    A specimen on a clean background is no rectangle, and a drawn one is flat: neither counts.
    Glass may be flat too, but is nearly as white or as black as the padding.
    """
    step = -(-max(grey.shape) // _SAMPLES)
    sample = grey[::step, ::step]
    sides = sample[0], sample[-1], sample[:, 0], sample[:, -1]
    low, high = float(sample.min()), float(sample.max())
    corner = float(median(sample[[0, 0, -1, -1], [0, -1, 0, -1]]))
    values = dict.fromkeys((high, low, corner))
    fills = [v for v in values if any(_has_run(side == v, 0.15 * len(side)) for side in sides)]
    for real, glass in _guesses(sample, fills, low, high):
        if scan := _rectangle(sample, real, glass):
            return Scan(scan.axes, scan.low * step, scan.high * step)
    return None


def find_fill(grey: np.ndarray) -> float | None:
    """The flat value around a volume's scan, which is a box at any angle.

    A specimen on a clean background fills less of its box, even a cylinder. A drawn one is flat.
    """
    sample = grey[(slice(None, None, -(-max(grey.shape) // 40)),) * 3]
    corners = sample[np.ix_(*[[0, -1]] * 3)]
    fill = min(corners.flat, key=lambda value: -np.count_nonzero(sample == value))
    real = ndi.binary_fill_holes(sample != fill)
    if not 0.1 < real.mean() < 0.99 or np.mean(sample[real] == np.median(sample[real])) > 0.6:
        return None
    points = np.argwhere(real & ~ndi.binary_erosion(real))
    try:
        hull = ConvexHull(points)
    except QhullError:
        return None
    sides = points[hull.simplices[:, 1:]] - points[hull.simplices[:, :1]]
    areas = np.linalg.norm(np.cross(*sides.swapaxes(0, 1)), axis=1)
    normals = hull.equations[np.argsort(-areas)[:12], :3]
    pairs = itertools.combinations(normals, 2)
    boxes = [np.linalg.qr(np.transpose(pair), "complete").Q for pair in pairs]
    tightest = (np.ptp(points[hull.vertices] @ boxes, axis=1) + 1).prod(1).min()
    return float(fill) if real.sum() > 0.82 * tightest else None


def _guesses(
    sample: np.ndarray, fills: list[float], low: float, high: float
) -> Iterator[tuple[np.ndarray, bool]]:
    """Which pixels may be real, and whether they take in glass: perhaps flat, and found blurred."""
    ringing = _RINGING * (high - low)
    for fill in fills:
        if fill in (high, low):
            yield np.abs(sample - fill) > ringing, False
        else:  # the scan holds this value too, but not in patches that reach the edge
            yield ndi.binary_fill_holes(sample != fill), False
    for fill in (fill for fill in fills if fill in (high, low)):
        depth = np.abs(sample - fill, dtype=np.float32)
        some = depth[::3, ::3]
        within = ndi.minimum_filter(ndi.uniform_filter(np.sign(some), 3) > 0.4, 3)
        if not within.any():
            continue
        glass, more = np.quantile(ndi.uniform_filter(some, 3)[within], [0.2, 0.4])
        # On black, a dim margin is common and harmless unless it is a plateau.
        matters = fill == high or glass > max(2 * ringing, 0.85 * more)
        if matters and glass < _PALE * max(high, high - low):
            yield ndi.uniform_filter(np.minimum(depth, 1.5 * glass), 5) > glass / 2, True


def _has_run(flags: np.ndarray, length: float) -> bool:
    return b"\1" * math.ceil(length) in flags.tobytes()


def _rectangle(sample: np.ndarray, real: np.ndarray, glass: bool) -> Scan | None:
    rows = np.flatnonzero(real.any(1))
    first, last = real[rows].argmax(1), real.shape[1] - 1 - real[rows, ::-1].argmax(1)
    if len(rows) < 8 or real.sum() < 0.85 * (last - first + 1).sum():
        return None
    values = sample[real]
    if not glass and np.mean(values == np.median(values[::7])) > 0.6:
        return None
    try:
        hull = ConvexHull(np.concatenate([np.c_[first, rows], np.c_[last, rows]]))
    except QhullError:
        return None
    corners = hull.points[hull.vertices]
    edges = np.roll(corners, -1, 0) - corners
    lengths = np.hypot(*edges.T)
    y, x = (np.arange(0, n, 2) for n in sample.shape)
    for dx, dy in (edges / lengths[:, None])[np.argsort(-lengths)[:6]]:
        axes = np.array([[dx, dy], [-dy, dx]])
        along = corners @ axes.T
        scan = Scan(axes, along.min(0) + 1.5 * glass, along.max(0) - 1.5 * glass)
        inside = scan.holds(x, y)
        if inside.any() and real[::2, ::2][inside].mean() > 0.9:
            rim = inside & ~ndi.binary_erosion(inside, iterations=3, border_value=1)
            if rim.any() and real[::2, ::2][rim].mean() > 0.8:
                return scan
    return None
