"""Lettering and other drawn marks that outshine the tissue, and so would be taken for it."""

import numpy as np
import SimpleITK as sitk
from scipy import ndimage as ndi

from .geometry import Grid, to_image
from .grey import median, to_grey

_OUTSHINES = 4  # times the contrast of all else, from which a match follows the ink
_KEPT = 2  # times that contrast, so that a real bright object still counts for much


def with_ink_dimmed(image: sitk.Image) -> sitk.Image:
    """Ink has one extreme value and hard edges. It is dimmed only if the rest is no mere noise."""
    pixels = sitk.GetArrayViewFromImage(image).reshape(image.GetNumberOfPixels(), -1)
    some = np.nan_to_num(pixels[:: len(pixels) // 8000 | 1].astype(np.float32), posinf=0, neginf=0)
    some = abs(some.mean(1) - (level := median(some.mean(1))))
    peak = some.max()
    if not (some > 0.85 * peak).sum() > 0.1 * (some > peak / _OUTSHINES).sum() > 0.3:
        return image
    signal = to_grey(image) - level
    away = ~ndi.maximum_filter(abs(signal) > peak / 2, 7)
    if away.mean() < 0.8:
        return image
    top, smooth = np.quantile(abs(signal[away]), 0.999), ndi.uniform_filter(signal * away, 5)
    if not (0 < top < peak / _OUTSHINES and smooth[away].std() > 0.6 * signal[away].std()):
        return image
    gains = _KEPT * top / np.maximum(abs(signal), _KEPT * top).reshape(-1, 1)
    return to_image((level + (pixels - level) * gains).astype(pixels.dtype), Grid.of(image))
