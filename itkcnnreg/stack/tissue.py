"""Where each section's tissue ends, and the volume that shows only the tissue."""

from collections.abc import Callable
from functools import lru_cache, reduce
from itertools import compress
from typing import Self

import cv2
import numpy as np
import SimpleITK as sitk
from scipy import ndimage as ndi

from ..core.foreground import Foreground
from ..core.geometry import to_image
from ..core.grey import to_grey
from ..core.resample import cast, resample
from ..io.record import Record
from ..io.series import Series
from .filling import blend, sources_of

_FAINTEST = 0.22  # of the tissue's mean contrast
_HOLES = 0.05  # of the tissue: smaller ones are pale tissue
GREY_SIDE = 4096  # larger sections are halved until they fit
_SHARED = 0.4  # of a piece must lie on tissue in a neighbour: in both if small, in none if large
_CROSS = cv2.getStructuringElement(cv2.MORPH_CROSS, (3, 3))
_SMALL, _LARGE = 0.02, 0.2  # of a section's tissue


def scanned(found: Foreground) -> np.ndarray:
    """False on padding."""
    x, y = map(np.arange, found.grid.size)
    return found.scan.holds(x, y, margin=1.5) if found.scan else np.ones((len(y), len(x)), bool)


def density(image: sitk.Image, found: Foreground, dark: bool, full: bool = False) -> np.ndarray:
    """Grey, bright on zero. `full` says that no background shows, so the palest tissue is zero."""
    grey, valid = to_grey(image, found.channel), scanned(found)
    if full:
        signal = grey - np.quantile(grey[valid][::7], 0.998 if dark else 0.002)
    else:
        signal = grey - found.background_at(*map(np.arange, found.grid.size))
    return (np.maximum(-signal if dark else signal, 0) * valid).astype(np.float32)


def outline_mask(signal: np.ndarray, found: Foreground) -> np.ndarray:
    """Without specks and fibres, which are much thinner than the tissue."""
    if not found.area:
        return np.zeros(signal.shape, bool)
    side = np.sqrt(found.area / np.prod(found.grid.spacing))
    smooth = ndi.gaussian_filter(signal, max(side / 250, 0.6))
    rough = smooth > _FAINTEST * found.mass / found.area
    thin = int(max(side / 40, 3)) | 1
    core = cv2.dilate(cv2.erode(rough.view(np.uint8), _square(thin)), _square(thin + 2)) > 0
    holes, _ = ndi.label(~(mask := rough & core))
    small = np.bincount(holes.ravel()) < _HOLES * mask.sum()
    small[np.concatenate([holes[0], holes[-1], holes[:, 0], holes[:, -1]])] = False
    return mask | small[holes]


def _square(side: int) -> np.ndarray:
    return np.ones((side, side), np.uint8)


class GreyVolume:
    """The volume as atlas tools want it: grey tissue on black, and its mask, plane by plane."""

    def __init__(self, record: Record, series: Series, foregrounds: list[Foreground]) -> None:
        """`series` is free of marks, and may be reduced."""
        self.record, self.series, self.foregrounds = record, series, foregrounds
        pairs = zip(foregrounds, record.sections, strict=True)
        factor = max(found.grid.spacing[0] / own.grid.spacing[0] for found, own in pairs)
        self.canvas = record.canvas.finer([1 / factor] * 2)
        self.output = record.output.finer([1 / factor] * 2 + [1])
        self.dtype = np.dtype(series.dtype.str.replace("i", "u"))
        usable = [section.usable for section in record.sections]
        self.order = [index for index in record.order if usable[index]]
        votes = [(s.dark, s.fills_frame) for s in compress(foregrounds, usable)] or [(False, False)]
        self.dark, self.full = np.mean(votes, 0) > 0.5
        # With no background to go by, colour means bright field.
        self.dark |= self.full and series.components == 3 and series.dtype == np.uint8
        self._laid = lru_cache(4)(self._lay)
        self._masks, self._greys = lru_cache(2)(self._mask), lru_cache(2)(self._grey)
        self._plan = [[s for s in sources if usable[s[0]]] for sources in sources_of(record)]

    def mask(self, plane: int) -> np.ndarray:
        return (self._blended(plane, self._masks) >= 0.5).view(np.uint8)

    def grey(self, plane: int) -> np.ndarray:
        return cast(self._blended(plane, self._greys), self.dtype)

    def image(self, kind: Callable[[Self, int], np.ndarray]) -> sitk.Image:
        """The whole of `mask` or of `grey`."""
        return to_image(np.stack([kind(self, k) for k in range(len(self._plan))]), self.output)

    def box(self) -> list[list[float]]:
        """The mask's first and last pixel on the result's canvas, if it has any."""
        found = np.argwhere(reduce(np.maximum, map(self.mask, range(len(self._plan)))))[:, ::-1]
        ends = self.canvas.to_physical([found.min(0), found.max(0)]) if len(found) else None
        return [] if ends is None else self.record.canvas.to_index(ends).tolist()

    def _blended(self, plane: int, sections: Callable[[int], np.ndarray]) -> np.ndarray:
        parts = [(sections(index), weight) for index, weight in self._plan[plane]]
        return blend(parts) if parts else np.zeros(self.canvas.size[::-1])

    def _lay(self, index: int) -> tuple[np.ndarray, np.ndarray]:
        section, found = self.record.sections[index], self.foregrounds[index]
        signal = density(self.series[index], found, self.dark, self.full)
        mask = scanned(found) if self.full else outline_mask(signal, found)
        if section.stain:
            gains = section.stain[0]
            signal *= np.mean(gains) if found.channel is None else gains[found.channel]
        both = to_image(np.dstack([signal, mask]), found.grid)
        moved = resample(both, self.canvas, self.record.transforms[index])
        values, shares = np.moveaxis(sitk.GetArrayFromImage(moved), 2, 0)
        return values, shares > 0.5

    def _beside(self, index: int) -> list[tuple[np.ndarray, np.ndarray]]:
        """The neighbours that tell dust from tissue: dust is not on them too."""
        place = self.order.index(index)
        near = self.order[max(place - 1, 0) : place + 2]
        laid = {k: self._laid(k) for k in ([] if self.full else near)}  # read in order
        return [each for k, each in laid.items() if k != index]

    def _mask(self, index: int) -> np.ndarray:
        near, (_, mask) = self._beside(index), self._laid(index)
        if not near:
            return mask
        pieces, count = ndi.label(mask)
        areas = np.bincount(pieces[mask], minlength=count + 1)
        shared = [np.bincount(pieces[mask & other], minlength=count + 1) for _, other in near]
        least = np.where(areas < _SMALL * areas.sum(), np.min(shared, 0), np.max(shared, 0))
        return mask & ((least > _SHARED * areas) | (areas > _LARGE * areas.sum()))[pieces]

    def _grey(self, index: int) -> np.ndarray:
        near, (signal, _) = self._beside(index), self._laid(index)
        if not near:
            return signal
        beside, mask = np.max([other for other, _ in near], 0), self._masks(index)
        width = int(max(np.sqrt(mask.sum()) / 25, 5)) | 1
        under = cv2.morphologyEx(signal, cv2.MORPH_OPEN, _square(width))
        specks = signal > 1.4 * np.maximum(cv2.dilate(beside, _square(width)), under)
        return np.where(cv2.dilate(specks.view(np.uint8), _CROSS), under, signal) * mask
