"""The volume as atlas tools want it: grey tissue on black, and its mask."""

from collections.abc import Iterator
from functools import lru_cache, reduce
from itertools import compress

import numpy as np
import SimpleITK as sitk
from scipy import ndimage as ndi

from ...core.foreground import Foreground
from ...core.geometry import to_image
from ...core.resample import cast, resample
from ...io.record import Record
from ...io.series import Series
from ..filling import blend, sources_of
from .tissue import density, outline_mask, scanned

GREY_SIDE = 4096  # larger sections are halved until they fit
_SHARED = 0.4  # of a piece must lie on tissue in a neighbour: in both if small, in none if large
_SMALL, _LARGE = 0.02, 0.2  # of a section's tissue


class GreyVolume:
    def __init__(self, record: Record, series: Series, foregrounds: list[Foreground]) -> None:
        """`series` is free of fixtures, and may be reduced."""
        self.record, self.series, self.foregrounds = record, series, foregrounds
        factor = max(
            s.grid.spacing[0] / own.grid.spacing[0]
            for s, own in zip(foregrounds, record.sections, strict=True)
        )
        self.canvas, self.output = (
            record.canvas.finer([1 / factor] * 2),
            record.output.finer([1 / factor] * 2 + [1]),
        )
        self.dtype = np.dtype(series.dtype.str.replace("i", "u"))
        usable = [section.usable for section in record.sections]
        self.order = np.flatnonzero(usable).tolist()
        votes = [(s.dark, s.fills_frame) for s in compress(foregrounds, usable)] or [(False, False)]
        self.dark, self.full = np.mean(votes, 0) > 0.5
        # With no background to go by, colour means bright field.
        self.dark |= self.full and series.components == 3 and series.dtype == np.uint8
        self._laid, self._clean = lru_cache(4)(self._lay), lru_cache(2)(self._cleaned)

    def planes(self, mask: bool) -> Iterator[np.ndarray]:
        empty = np.zeros(self.canvas.size[::-1], np.uint8 if mask else self.dtype)
        for sources in sources_of(self.record):
            parts = [(self._clean(k), weight) for k, weight in sources if k in self.order]
            if not parts:
                yield empty
            elif mask:
                yield (blend([(both[1].astype(float), w) for both, w in parts]) >= 0.5).view(
                    np.uint8
                )
            else:
                yield cast(blend([(both[0], weight) for both, weight in parts]), self.dtype)

    def image(self, mask: bool) -> sitk.Image:
        return to_image(np.stack([*self.planes(mask)]), self.output)

    def box(self) -> list[list[float]]:
        """The mask's first and last pixel on the result's canvas, if it has any."""
        found = np.argwhere(reduce(np.maximum, self.planes(True)))[:, ::-1]
        ends = self.canvas.to_physical([found.min(0), found.max(0)]) if len(found) else None
        return [] if ends is None else self.record.canvas.to_index(ends).tolist()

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

    def _cleaned(self, index: int) -> tuple[np.ndarray, np.ndarray]:
        """Dust, unlike tissue, is not on the neighbouring sections too."""
        place = self.order.index(index)
        near = {k: self._laid(k) for k in self.order[max(place - 1, 0) : place + 2]}
        signal, mask = near.pop(index)
        if not near or self.full:
            return signal, mask
        beside, (pieces, _) = np.max([each[0] for each in near.values()], 0), ndi.label(mask)
        areas = np.bincount(pieces.ravel(), mask.ravel())
        shared = [np.bincount(pieces.ravel(), (mask & each[1]).ravel()) for each in near.values()]
        least = np.where(areas < _SMALL * areas.sum(), np.min(shared, 0), np.max(shared, 0))
        mask = mask & ((least > _SHARED * areas) | (areas > _LARGE * areas.sum()))[pieces]
        width = int(max(np.sqrt(mask.sum()) / 25, 5)) | 1
        under = ndi.grey_opening(signal, width)
        specks = signal > 1.4 * np.maximum(ndi.maximum_filter(beside, width), under)
        signal = np.where(ndi.binary_dilation(specks), under, signal)
        return signal * mask, mask
