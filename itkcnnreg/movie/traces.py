"""What each label's own pixels hold, frame by frame."""

from typing import Any

import numpy as np

from ..io.regions import Regions
from .marker import camera_level, level_and_noise

_AROUND = 12  # pixels beyond the labels within which the background is measured


def columns_of(channels: int) -> list[str]:
    levels = [f"{kind}_{k}" for kind in ("mean", "background") for k in range(channels)]
    return ["x", "y", "z", *levels, "ratio", "confidence"]


def measure(
    pixels: np.ndarray,
    mask: np.ndarray,
    regions: Regions,
    confidence: dict[int, float],
    marker: int,
    activity: int | None,
) -> np.ndarray:
    """A row of `columns_of` for each label in `confidence`; NaN for those not among `regions`.

    `mask` is the marker's. A 2D label on a volume takes the voxels of the mask beneath it.
    """
    rows = np.full((len(confidence), len(columns_of(pixels.shape[-1]))), np.nan)
    rows[:, -1] = list(confidence.values())
    if not regions:
        return rows
    background, noise = _background(pixels, mask, regions)
    for row, name in zip(rows, confidence, strict=True):
        if name not in regions:
            continue
        place, centre = tuple(regions[name].voxels.T[::-1]), [*regions[name].centre, 0.0][:3]
        if len(place) < mask.ndim:
            depths, columns = np.nonzero(mask[:, *place])
            if not len(depths):
                row[-1] = 0
                continue
            place, centre[2] = (depths, *(axis[columns] for axis in place)), depths.mean()
        values = pixels[place].astype(float)
        values = values[np.isfinite(values).all(1)]
        means = values.mean(0) if len(values) else np.full(len(background), np.nan)
        net = means - background
        usable = activity is not None and net[marker] > max(noise[marker] / 2, 0)
        row[:-1] = [*centre, *means, *background, net[activity] / net[marker] if usable else np.nan]
    return rows


def _background(pixels: np.ndarray, mask: np.ndarray, regions: Regions) -> np.ndarray:
    """The level and noise of each channel, near the labels but off them and the marker."""
    voxels = np.vstack([region.voxels for region in regions.values()])
    low, high = (voxels.min(0) - _AROUND).clip(0), voxels.max(0) + _AROUND + 1
    box: Any = (..., *map(slice, low[::-1], high[::-1]))
    free = ~mask[box]
    free[(..., *(voxels - low).T[::-1])] = False
    near, places = pixels[(*box, slice(None))], np.flatnonzero(free)
    if len(places) < 20:
        near, places = pixels, np.arange(mask.size)
    values = near[np.unravel_index(places[:: len(places) // 10_000 | 1], near.shape[:-1])]
    values = values[np.isfinite(values).all(1)]
    lit = values[values.any(1)]
    values = lit if len(lit) > 20 and camera_level(lit[:, 0]) else values
    return np.array([level_and_noise(channel) for channel in values.T]).T
