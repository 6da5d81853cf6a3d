"""Telling label images from pictures."""

from collections.abc import Iterable

import numpy as np
import SimpleITK as sitk


def holds_labels(images: Iterable[sitk.Image]) -> bool:
    """Whether the images are regions of whole numbers, which must not be blended.

    The edges of labels are steps, and those of a picture are ramps. Where a few labels lie in thin
    layers that look like ramps, most pixels still equal one beside and one above or below them.
    """
    flat = others = edges = ramps = values = 0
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
        values = max(values, len(np.unique(pixels[::2, ::2, 0])))
    return ramps <= (0.4 if flat >= 0.5 * others and values <= 24 else 0.12) * edges
