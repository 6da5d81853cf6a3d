"""What is kept of each section for matching: a view around its tissue, encoded."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import chain, islice
from math import isqrt, prod
from typing import NamedTuple

import numpy as np
import torch
from scipy import ndimage as ndi
from torch import Tensor

from ..core.filters import smoothed
from ..core.foreground import Foreground
from ..core.image import MaskedImage
from ..io.series import Series
from ..stages.agreement import PIXELS
from ..stages.matcher import Matcher, Prepared
from ..workers import Workers

_SWAYED = 11  # sections on either side that have a say in the width of a view
_MOST, _MOST_PIXELS = 12, 2e6  # sections that one task holds


class Showing(NamedTuple):
    """How a section is shown."""

    section: Series  # of this one alone
    found: Foreground
    shear: np.ndarray | None  # what the foreground's grid cannot hold of its stretch
    half_width: float

    def image(self) -> MaskedImage:
        image = MaskedImage.of(self.found.grid.place(self.section[0]), self.found, flat=True)
        if self.shear is None:
            return image
        image = image.reduced(self.half_width / 192)
        return replace(image.resampled(image.grid, self.shear), found=self.found)


class Encoded(NamedTuple):
    thumbnail: Tensor  # masked maps, for the verifier
    prepared: Prepared | None


def encode(
    showings: Iterable[Showing], matcher: Matcher | None, workers: Workers
) -> Iterator[Encoded]:
    """A few at a time."""

    def calls(rest: Iterator[Showing]) -> Iterator[tuple]:
        for first in rest:
            count = int(np.clip(_MOST_PIXELS / prod(first.found.grid.size), 1, _MOST))
            yield [first, *islice(rest, count - 1)], matcher

    return chain.from_iterable(workers(_encode, calls(iter(showings))))


def as_they_come(located: Iterable[tuple[Series, Foreground]]) -> Iterator[Showing]:
    """Those with tissue, as they were scanned, each as soon as the width of its view is known."""
    waiting, foregrounds = list[Series](), list[Foreground]()

    def first(count: int) -> list[Showing]:
        near = foregrounds[-len(waiting) - _SWAYED :]
        rows = [*zip(near, half_widths(near), strict=True)][-len(waiting) :]
        return [Showing(waiting.pop(0), found, None, width) for found, width in rows[:count]]

    for section, found in located:
        if found.area:
            waiting.append(section)
            foregrounds.append(found)
        if len(waiting) == _SWAYED + _MOST // 2:
            yield from first(_MOST // 2)
    yield from first(len(waiting)) if waiting else ()


def half_widths(foregrounds: Sequence[Foreground]) -> list[float]:
    """Views that follow the tissue's size smoothly, unmoved by a torn or dirty section."""
    wishes = np.log([found.half_width for found in foregrounds])
    if len(wishes) < 5:
        return [float(np.exp(wishes.max()))] * len(wishes)
    usual = ndi.maximum_filter1d(ndi.median_filter(wishes, 5, mode="mirror"), 3)
    return np.exp(ndi.gaussian_filter1d(usual, 2, mode="nearest", radius=_SWAYED - 3)).tolist()


def _encode(showings: list[Showing], matcher: Matcher | None) -> list[Encoded]:
    images, widths = [each.image() for each in showings], [each.half_width for each in showings]
    side = isqrt(PIXELS[2])
    # At twice its size a thumbnail is the default network's view, which is then not cut again.
    views = torch.cat([i.view(width, 2 * side) for i, width in zip(images, widths, strict=True)])
    values, masks = smoothed(views, (side, side), 0.7).split(1, 1)
    values = values * (masks := masks > 0.8)
    values /= values.abs().amax((1, 2, 3), keepdim=True).clamp_min(1e-30)
    prepared = matcher.prepare(images, widths) if matcher else [None] * len(images)
    return [*map(Encoded, torch.cat([values, masks], 1).half(), prepared)]
