"""The tissue of each section: where it lies, where it ends, and how strongly it is stained."""

from collections import deque
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import lru_cache, reduce
from itertools import compress
from typing import Self

import cv2
import numpy as np
import SimpleITK as sitk
from scipy import ndimage as ndi

from ..core.foreground import Foreground, Mask, find_foreground
from ..core.geometry import to_image
from ..core.grey import to_grey
from ..core.overlays import Overlays, find_overlays
from ..core.resample import cast, resample
from ..io.record import Record
from ..io.series import Series
from ..progress import Progress, counted
from ..workers import Workers, here, readers
from .filling import blend, sources_of

_SAMPLES = 7  # sections in which marks are looked for
_FAINTEST = 0.22  # of the tissue's mean contrast
_HOLES = 0.05  # of the tissue: smaller ones are pale tissue
_TREND = 15  # sections over which a change of strength counts as anatomy
_MOST = 4.0  # gain
GREY_SIDE = 4096  # larger sections are halved until they fit
_SHARED = 0.4  # of a piece must lie on tissue in a neighbour: in both if small, in none if large
_CROSS = cv2.getStructuringElement(cv2.MORPH_CROSS, (3, 3))
_SMALL, _LARGE = 0.02, 0.2  # of a section's tissue


def locate_tissue(
    series: Series,
    channel: int | None,
    ignore_marks: bool,
    masks: Mapping[int, Mask],
    progress: Progress,
    workers: Workers = here,
) -> tuple[Series, list[Foreground], bool]:
    """The sections without hot pixels or marks, their foregrounds, and whether they had marks."""
    locator = Locator(series, channel, ignore_marks)
    for _ in locator.run(masks, progress, workers):
        pass
    return locator.clean, locator.foregrounds, locator.had_marks


class Locator:
    """Finds the tissue of one section after another, so that other work can follow closely."""

    def __init__(self, series: Series, channel: int | None, ignore_marks: bool) -> None:
        self._series, self._channel = series.in_usual_steps(), channel
        chosen = np.unique(np.linspace(0.07, 0.93, _SAMPLES * ignore_marks) * len(series) // 1)
        self._overlays = find_overlays([series[int(index)] for index in chosen], channel)
        self.had_marks = bool(self._overlays.masks)
        self.foregrounds: list[Foreground] = []
        self._changes: list[Callable | None] = []

    @property
    def clean(self) -> Series:
        """All sections without hot pixels or marks, once they have been run through."""
        return self._series.mapped(self._changes)

    def run(
        self, masks: Mapping[int, Mask], progress: Progress, workers: Workers
    ) -> Iterator[tuple[Series, Foreground]]:
        """Each clean section, which need not be read again, and its foreground."""
        count, held = len(self._series), deque[Series]()

        def call(index: int) -> tuple:
            held.append(self._series.handed([index], workers))
            return held[-1], self._overlays, self._channel, masks.get(index)

        answers = readers(workers)(_foreground, map(call, range(count)))
        for found, changed in counted(answers, "Reading", count, progress):
            self.foregrounds.append(found)
            self._changes.append(self._overlays.removed if changed else None)
            yield held.popleft().mapped(self._changes[-1:]), found


def _foreground(
    section: Series, overlays: Overlays, channel: int | None, mask: Mask | None
) -> tuple[Foreground, bool]:
    """Also whether anything had to be removed from it."""
    clean = overlays.removed(image := section[0])
    return find_foreground(clean, channel, mask), clean is not image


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


def evened(
    record: Record, series: Series, foregrounds: list[Foreground], progress: Progress
) -> Record:
    """Each section gets the gain and offset that put its two levels on the stack's trend."""
    usable = [k for k in record.order if record.sections[k].usable and foregrounds[k].area]
    if not usable:
        return record
    full = bool(np.mean([foregrounds[k].fills_frame for k in usable]) > 0.5)
    measured = counted(usable, "Measuring the stain", len(usable), progress)
    low, high = np.stack([_levels(series[k], foregrounds[k], full) for k in measured], 1)
    contrast, base = high - low, np.median(low, 0)
    padded = np.pad(contrast, [(_TREND, _TREND), (0, 0)], "median", stat_length=_TREND)
    trend = ndi.gaussian_filter1d(ndi.median_filter(padded, (_TREND, 1)), _TREND / 4, 0)
    trend = trend[_TREND:-_TREND]
    # A channel in which the tissue barely shows says nothing of the stain's strength.
    floor = 0.02 * np.abs(trend).max(1, keepdims=True) * np.sign(trend) + 1e-30
    gains = ((trend + floor) / (contrast + floor)).clip(1 / _MOST, _MOST)
    sections, unit = list(record.sections), (1.0,) * len(base)
    if not full:  # those with no tissue get the usual background
        for k, each in enumerate(record.sections):
            sections[k] = replace(each, stain=(unit, tuple((base - each.background).tolist())))
    for k, gain, offset in zip(usable, gains, base - gains * low, strict=True):
        sections[k] = replace(sections[k], stain=(tuple(gain.tolist()), tuple(offset.tolist())))
    return replace(record, sections=sections)


def _levels(image: sitk.Image, found: Foreground, full: bool) -> np.ndarray:
    """(2, channels): background and tissue or, where tissue fills the frame, dark and light."""
    pixels = np.atleast_3d(sitk.GetArrayViewFromImage(image))
    valid = scanned(found) & np.isfinite(pixels).all(2)
    tissue = outline_mask(density(image, found, found.dark), found) & valid
    if full or tissue.sum() < 20:
        some = pixels[valid][:: valid.sum() // 100_000 | 1]
        levels = np.quantile(some.astype(float), [0.1, 0.9], 0)
        return levels if full else np.stack([found.background, levels[int(not found.dark)]])
    return np.stack([found.background, pixels[tissue].mean(0, dtype=float)])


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
