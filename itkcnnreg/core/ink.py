"""Lettering and other drawn marks that outshine the tissue, and so would be taken for it."""

import numpy as np
import SimpleITK as sitk
from scipy import ndimage as ndi

from .geometry import Grid, to_image
from .grey import median, to_grey

_OUTSHINES = 4  # times the contrast of all else, from which a match follows the ink
_MOST = 0.04  # of the pixels that are ink
_KEPT = 2  # times that contrast, so that a real bright object still counts for much


def with_ink_dimmed(image: sitk.Image) -> sitk.Image:
    """Ink has one extreme value and hard edges. It is dimmed only if the rest is no mere noise."""
    pixels = sitk.GetArrayViewFromImage(image).reshape(image.GetNumberOfPixels(), -1)
    some = pixels[:: len(pixels) // 6000 | 1].mean(1, dtype=np.float32)
    some = np.abs(some - (level := float(median(some))))
    peak = some.max()  # NaN, if any is, and then nothing is strong
    strong = (some > peak / _OUTSHINES).sum()
    if not (3 < strong < _MOST * len(some) and (some > 0.85 * peak).sum() > 0.1 * strong):
        return image
    signal = to_grey(image) - level
    away = ~ndi.maximum_filter(abs(signal) > peak / 2, 7)
    if not away.any():
        return image
    top, smooth = np.quantile(abs(signal[away]), 0.999), ndi.uniform_filter(signal * away, 5)
    if not (0 < top < peak / _OUTSHINES and smooth[away].std() > 0.6 * signal[away].std()):
        return image
    gains = _KEPT * top / np.maximum(abs(signal), _KEPT * top).reshape(-1, 1)
    return to_image((level + (pixels - level) * gains).astype(pixels.dtype), Grid.of(image))
