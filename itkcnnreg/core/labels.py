"""Telling label images from pictures, and noticing labels that resampling loses."""

import warnings
from collections.abc import Iterable
from typing import Any

import numpy as np
import SimpleITK as sitk


class LostLabelsWarning(UserWarning):
    """Labels of the input are missing from the output."""


class Tally:
    """Which labels go into each section or frame, and which of them come out."""

    def __init__(self, part: str) -> None:
        self._part = part
        self._awaited, self._missed, self._kept = set[Any](), set[Any](), set[Any]()

    def expect(self, pieces: Iterable[np.ndarray]) -> None:
        """Begin a section or frame, whose input is these (..., component) arrays."""
        self._missed |= self._awaited
        self._awaited = set().union(*map(_labels_in, pieces))

    def saw(self, output: np.ndarray) -> np.ndarray:
        found = _labels_in(output)
        self._awaited -= found
        self._kept |= found
        return output

    def warn(self) -> None:
        missed = self._missed | self._awaited
        for labels, where in (
            (missed - self._kept, "the output"),
            (missed & self._kept, f"some of the {self._part}s that held them"),
        ):
            if labels:
                message = (
                    f"Labels lost from {where}, as they fall between the new pixels or outside "
                    f"what is shown: {', '.join(map(str, sorted(labels)))}."
                )
                warnings.warn(message, LostLabelsWarning, stacklevel=4)


def _labels_in(pixels: np.ndarray) -> set[Any]:
    """Whole numbers other than 0, or colours."""
    rows = pixels.reshape(-1, pixels.shape[-1])
    rows = rows[np.r_[True, (rows[1:] != rows[:-1]).any(1)]]  # runs are long, and sorting is slow
    rows = rows[rows.any(1) & np.isfinite(rows).all(1) & (rows == rows.round()).all(1)]
    if rows.shape[1] == 1:
        return set(map(int, np.unique(rows)))
    return {tuple(map(int, colour)) for colour in np.unique(rows, axis=0)}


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
