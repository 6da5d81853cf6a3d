"""One float channel from any pixel type, and antialiased resizing of it."""

import numpy as np
import SimpleITK as sitk
from PIL import Image

from .geometry import Grid, to_image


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


def median(values: np.ndarray) -> np.ndarray:
    """Along the first axis. Where that is short, NumPy's own takes several times as long."""
    ordered = np.sort(values, 0) if len(values) > 2 else values
    return (ordered[(len(values) - 1) // 2] + ordered[len(values) // 2]) / 2


def resize(
    grey: np.ndarray, size: tuple[int, ...], box: tuple[float, float, float, float] | None = None
) -> np.ndarray:
    """`grey`, or the `box` of it (left, top, right, bottom edges), in `size` pixels, x first."""
    if grey.ndim == 3:
        planes = np.stack([resize(plane, size[:2], box).ravel() for plane in grey])
        return resize(planes, (planes.shape[1], size[2])).reshape(size[::-1])
    picture = Image.fromarray(grey)
    return np.asarray(picture.resize((size[0], size[1]), Image.Resampling.BILINEAR, box))
