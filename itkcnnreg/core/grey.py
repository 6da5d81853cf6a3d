"""One float channel from any pixel type, and antialiased resizing of it."""

import numpy as np
import SimpleITK as sitk
from PIL import Image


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


def without_hot_pixels(grey: np.ndarray) -> np.ndarray:
    """Cut down what lies three times further from the median than nearly every pixel does."""
    some = grey.ravel()[:: grey.size // 200_000 | 1]
    if not len(some := some[np.isfinite(some)]):
        return grey
    low, middle, high = np.quantile(some, [0.0002, 0.5, 0.9998], method="nearest").tolist()
    reach = 3 * max(high - middle, middle - low)
    return grey.clip(middle - reach, middle + reach) if reach else grey


def median(values: np.ndarray) -> np.ndarray:
    """Along the first axis. Where that is short, NumPy's own takes several times as long."""
    ordered = np.sort(values, 0)
    return (ordered[(len(values) - 1) // 2] + ordered[len(values) // 2]) / 2


def resize(
    grey: np.ndarray,
    size: tuple[int, ...],
    box: tuple[float, float, float, float] | None = None,
    *,
    cubic: bool = False,
) -> np.ndarray:
    """`grey`, or the `box` of it (left, top, right, bottom edges), in `size` pixels, x first."""
    kernel = Image.Resampling.BICUBIC if cubic else Image.Resampling.BILINEAR
    return np.asarray(Image.fromarray(grey).resize((size[0], size[1]), kernel, box))


def sides(shape: tuple[int, ...]) -> np.ndarray:
    """True on the side faces of a volume. The first and last slices often cut the specimen."""
    outer = np.ones(shape, bool)
    outer[..., 1:-1, 1:-1] = False
    return outer
