"""Telling label images from pictures."""

from collections.abc import Iterable

import numpy as np
import SimpleITK as sitk


def holds_labels(images: Iterable[sitk.Image]) -> bool:
    """Whether the images are flat regions of whole numbers, which must not be blended.

    Outside the most common value, nearly every pixel of a label image equals one beside it and one
    above or below it. Few pixels of a picture do, and its edges are ramps and not steps.
    """
    flat = others = edges = ramps = 0
    for image in images:
        pixels = sitk.GetArrayViewFromImage(image).reshape(*image.GetSize()[::-1], -1)
        if pixels.dtype.kind == "f" and (pixels != np.rint(pixels)).any():
            return False
        across, down = (pixels[:, 1:] == pixels[:, :-1]).all(2), (pixels[1:] == pixels[:-1]).all(2)
        joined = (across[1:-1, 1:] | across[1:-1, :-1]) & (down[1:, 1:-1] | down[:-1, 1:-1])
        usual = np.median(pixels[::4, ::4], (0, 1))
        other = (pixels[1:-1, 1:-1] != usual).any(2)
        flat, others = flat + int((joined & other).sum()), others + int(other.sum())
        left, middle, right = pixels[:, :-2], pixels[:, 1:-1], pixels[:, 2:]
        ramp = ((left < middle) & (middle < right)) | ((left > middle) & (middle > right))
        edges, ramps = edges + int((~across).sum()), ramps + int(ramp.any(2).sum())
    return flat >= 0.8 * others and ramps <= 0.1 * edges
