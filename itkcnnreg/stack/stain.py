"""Evening out how strongly the sections are stained."""

from dataclasses import replace

import numpy as np
import SimpleITK as sitk
from scipy import ndimage as ndi

from ..core.foreground import Foreground
from ..io.record import Record
from ..io.series import Series
from ..progress import Progress, counted
from .tissue import density, outline_mask, scanned

_TREND = 15  # sections over which a change of strength counts as anatomy
_MOST = 4.0  # gain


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
