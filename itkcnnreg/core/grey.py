"""One float channel from any pixel type, and antialiased resizing of it."""

from collections.abc import Sequence
from functools import lru_cache
from typing import cast

import numpy as np
import SimpleITK as sitk
from scipy.sparse import csr_array

from .geometry import Grid, to_image

_FEW = 8  # rows, that are sorted by exchanging them whole


def to_grey(image: sitk.Image, channel: int | None = None) -> np.ndarray:
    """The chosen channel, or the mean of all. Pixels that are not finite take the median."""
    pixels, count = sitk.GetArrayViewFromImage(image), image.GetNumberOfComponentsPerPixel()
    channels = pixels.reshape(*image.GetSize()[::-1], count)
    grey = channels[..., channel or 0].astype(np.float32)
    if channel is None and count > 1:
        for other in range(1, count):
            grey += channels[..., other]
        grey /= count
    if pixels.dtype.kind == "f" and not (finite := np.isfinite(grey)).all():
        grey[~finite] = np.median(grey[finite]) if finite.any() else 0
    return grey


def without_hot_pixels(image: sitk.Image) -> sitk.Image:
    """Cut down what lies three times further from the median than nearly every pixel does."""
    pixels = sitk.GetArrayViewFromImage(image)
    rows = None
    for index, channel in enumerate(pixels.reshape(image.GetNumberOfPixels(), -1).T):
        some = channel[:: len(channel) // 200_000 | 1]
        if pixels.itemsize > 1 and len(some := some[np.isfinite(some)]):
            low, middle, high = np.quantile(some, [0.0002, 0.5, 0.9998], method="nearest").tolist()
            reach = 3 * max(high - middle, middle - low)
            floor, ceiling = middle - reach, middle + reach
            if reach and (np.nanmin(channel) < floor or np.nanmax(channel) > ceiling):
                rows = np.array(pixels).reshape(len(channel), -1) if rows is None else rows
                rows[:, index] = channel.clip(floor, ceiling)
    return image if rows is None else to_image(rows, Grid.of(image))


def in_order(values: np.ndarray) -> Sequence[np.ndarray]:
    """Sorted along the first axis. Where that is short, NumPy's own takes many times as long."""
    if len(values) > _FEW:
        return cast(Sequence[np.ndarray], np.sort(values, 0))
    rows = list(values)
    for last in range(1, len(rows)):
        for k in range(last, 0, -1):
            pair = rows[k - 1 : k + 1]
            rows[k - 1 : k + 1] = np.minimum(*pair), np.maximum(*pair)
    return rows


def median(values: np.ndarray) -> np.ndarray:
    """Along the first axis."""
    ordered = in_order(values)
    return (ordered[(len(values) - 1) // 2] + ordered[len(values) // 2]) / 2


def resize(grey: np.ndarray, size: tuple[int, ...], box: np.ndarray | None = None) -> np.ndarray:
    """`grey`, or the `box` of it (first and last edges), in `size` pixels. Both are x first."""
    edges = [(0, side) for side in grey.shape] if box is None else box.T[::-1].tolist()
    axes = zip(grey.shape, size[::-1], edges, strict=True)
    return along_each(grey, [_weights(old, new, *ends) for old, new, ends in axes])


def along_each(values: np.ndarray, matrices: Sequence[np.ndarray | csr_array]) -> np.ndarray:
    """Multiply the lines along each axis by its matrix."""
    for matrix in matrices:  # each turns the first axis into the last
        lines = matrix @ values.reshape(len(values), -1)
        values = np.ascontiguousarray(lines.T).reshape(*values.shape[1:], -1)
    return values


@lru_cache(16)
def _weights(old: int, new: int, start: float, stop: float) -> csr_array:
    """Triangles that reach to the next pixel of the coarser line."""
    step = (stop - start) / new
    centres, reach = start + step * (np.arange(new)[:, None] + 0.5) - 0.5, max(step, 1)
    taps = np.ceil(centres - reach).astype(np.int32) + np.arange(int(2 * reach) + 1, dtype=np.int32)
    within = np.minimum(np.maximum(taps, 0), old - 1)
    weights = np.maximum(reach - np.abs(taps - centres), 0) * (within == taps)
    weights = (weights / weights.sum(1, keepdims=True)).astype(np.float32)
    rows = np.arange(new + 1, dtype=np.int32) * taps.shape[1]
    return csr_array((weights.ravel(), within.ravel(), rows), (new, old))
