"""Lettering that outshines the tissue, and so would be taken for it."""

import cv2
import numpy as np
import SimpleITK as sitk
from scipy import ndimage as ndi

from .geometry import Grid, to_image
from .grey import median, to_grey

_OUTSHINES = 4  # times the contrast of all else, from which a match follows the ink
_MOST = 0.04  # of the pixels that are ink
_KEPT = 2  # times the contrast of all else
_STROKE = 12  # a letter's area over the square of its half thickness; a disc's is π


def with_ink_dimmed(image: sitk.Image) -> sitk.Image:
    """Only a line of letters in one extreme value is dimmed, and never beads, cells or a body."""
    pixels = sitk.GetArrayViewFromImage(image).reshape(image.GetNumberOfPixels(), -1)
    sampled = pixels[:: len(pixels) // 6000 | 1].astype(np.float32)
    some = sampled @ np.full(sampled.shape[1], 1 / sampled.shape[1], np.float32)
    some = np.abs(some - (level := float(median(some))))
    peak = some.max()  # NaN, if any is, and then nothing is strong
    strong = (some > peak / _OUTSHINES).sum()
    if not (3 < strong < _MOST * len(some) and (some > 0.85 * peak).sum() > 0.1 * strong):
        return image
    signal = np.abs(grey := to_grey(image) - level)
    lettered = _lines_of_letters(signal > peak / 2)
    if not lettered.any() or lettered.all():
        return image
    if not 0 < (top := np.quantile(signal[~lettered], 0.999)) < peak / _OUTSHINES:
        return image
    rest = np.abs(ndi.uniform_filter(grey * ~lettered, 5))
    if (rest > top / 3).sum() < (signal > peak / 2).sum() * _KEPT:
        return image  # All else is noise, so those shapes are the specimen.
    gains = _KEPT * top / np.maximum(signal * lettered, _KEPT * top).reshape(-1, 1)
    levels = median(sampled)
    dimmed = np.where(gains < 1, levels + (pixels - levels) * gains, pixels)
    return to_image(dimmed.astype(pixels.dtype), Grid.of(image))


def _lines_of_letters(ink: np.ndarray) -> np.ndarray:
    """The boxes around three or more thin shapes that stand side by side."""
    _, shapes, boxes, _ = cv2.connectedComponentsWithStats(ink.view(np.uint8))
    strokes, heights = np.zeros_like(shapes), []
    for number, (x, y, width, height, area) in enumerate(boxes[1:].tolist(), 1):
        box = np.s_[y : y + height, x : x + width]
        if area > _STROKE and area > _STROKE * _half_thickness(own := shapes[box] == number) ** 2:
            strokes[box][own] = number
            heights.append(height)
    lettered = np.zeros_like(ink)
    if len(heights) < 3:
        return lettered
    height = int(np.median(heights))
    lines, _ = ndi.label(ndi.maximum_filter(ink, (7, 2 * height + 1)))
    for box in ndi.find_objects(lines):
        down, across = np.subtract(lines[box].shape, (6, 2 * height))
        if len(np.unique(strokes[box])) > 3 and down <= 2 * height and across > 2.5 * down:
            lettered[box] = True
    return lettered


def _half_thickness(shape: np.ndarray) -> float:
    return float(
        cv2.distanceTransform(
            np.pad(shape, 1).view(np.uint8), cv2.DIST_L2, cv2.DIST_MASK_PRECISE
        ).max()
    )
