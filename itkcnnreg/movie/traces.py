"""What each label's own pixels hold, frame by frame."""

from typing import Any

import numpy as np
from scipy import ndimage as ndi

from ..io.movies import Movie
from ..io.regions import Regions
from .frames import Frames, evenly
from .marker import camera_level, is_dense, level_and_noise

_SAMPLES, _SUGGESTED = 16, 5  # frames
_DARK = 0.01  # of a trace's greatest value
_AROUND = 12  # pixels beyond the labels within which the background is measured


def columns_of(channels: int) -> list[str]:
    levels = [f"{kind}_{k}" for kind in ("mean", "background") for k in range(channels)]
    return ["x", "y", "z", *levels, "ratio", "confidence"]


def measure(
    pixels: np.ndarray,
    mask: np.ndarray | None,
    regions: Regions,
    confidence: dict[int, float],
    marker: int,
    activity: int | None,
    exact: dict[int, np.ndarray],
    dark: np.ndarray | None,
) -> np.ndarray:
    """A row of `columns_of` for each label in `confidence`; NaN for those not among `regions`.

    `mask` is the marker's. A 2D label on a volume takes the voxels of the mask beneath it. One with
    `exact` points between the pixels is measured there, and `dark` stands in for the background.
    """
    rows = np.full((len(confidence), len(columns_of(pixels.shape[-1]))), np.nan)
    rows[:, -1] = list(confidence.values())
    found, parts, centres = [], [], []
    for number, name in enumerate(confidence):
        if name in regions:
            points, centre = exact.get(name, regions[name].voxels), [*regions[name].centre, 0.0][:3]
            if mask is not None and points.shape[1] < mask.ndim:
                depths, columns = np.nonzero(mask[:, *points.T[::-1]])
                if not len(depths):
                    rows[number, -1] = 0
                    continue
                points, centre[2] = np.c_[points[columns], depths], depths.mean()
            found.append(number)
            parts.append(points)
            centres.append(centre)
    if not found:
        return rows
    places, sizes = np.vstack(parts).T[::-1], np.array([*map(len, parts)])
    if exact:
        channels = np.moveaxis(pixels, -1, 0)
        values = np.transpose(
            [ndi.map_coordinates(c, places, float, 1, "nearest") for c in channels]
        )
    else:
        values = pixels[tuple(places)].astype(float)
    finite = np.isfinite(values).all(1, keepdims=True)
    sums = np.add.reduceat(np.c_[np.where(finite, values, 0), finite], sizes.cumsum() - sizes)
    means = sums[:, :-1] / np.where(sums[:, -1:] > 0, sums[:, -1:], np.nan)
    background, noise = (dark, 0 * dark) if dark is not None else _background(pixels, mask, regions)
    net = means - background
    usable = np.where(net[:, marker] > max(noise[marker] / 2, 0), net[:, marker], np.nan)
    ratios = np.nan * usable if activity is None else net[:, activity] / usable
    rows[found, :-1] = np.c_[centres, means, np.broadcast_to(background, means.shape), ratios]
    return rows


def dark_level(frames: Frames) -> np.ndarray | None:
    """Each channel's darkest values, if tissue fills the view and leaves no background."""
    chosen = evenly(len(frames), _SAMPLES)
    mean, lows = np.zeros(frames.movie.grid.size[::-1], np.float32), []
    for pixels in map(frames.movie.read, chosen):
        mean += np.nan_to_num(pixels[..., frames.channel].astype(np.float32)) / len(chosen)
        lows.append(np.nanquantile(pixels.reshape(-1, pixels.shape[-1]), 0.001, 0))
    return np.nanmedian(lows, 0) if frames.dense or is_dense(mean) else None


def table_of(
    values: np.ndarray,
    numbers: list[int],
    names: dict[int, str],
    movie: Movie,
    signal: int,
    baseline: float,
) -> dict[str, np.ndarray]:
    """The columns of traces.csv, from (frames, labels, `columns_of`). `signal` has the activity."""
    labels, count = np.array(numbers, int), len(movie)
    traces = {"frame": np.arange(count).repeat(len(labels)), "label": np.tile(labels, count)}
    if names:
        traces["name"] = np.tile([names.get(n, str(n)) for n in numbers], count)
    own = dict(zip(columns_of(movie.components), np.moveaxis(values, 2, 0), strict=True))
    own["dff"] = _relative(own[f"mean_{signal}"] - own[f"background_{signal}"], baseline)
    own["drr"] = _relative(own["ratio"], baseline)
    traces |= {name: column.reshape(-1) for name, column in own.items()}
    return traces | ({"time": traces["frame"] * movie.time_step} if movie.time_step else {})


def _relative(values: np.ndarray, baseline: float) -> np.ndarray:
    """(frames, labels): the change from each label's `baseline` percentile, as a share of that."""
    changes = np.full(values.shape, np.nan)
    for column, trace in zip(changes.T, values.T, strict=True):
        known = trace[np.isfinite(trace)]
        # A cell that is dark at rest has no baseline to divide by.
        if len(known) and (rest := np.percentile(known, baseline)) > _DARK * np.abs(known).max():
            column[:] = trace / rest - 1
    return changes


def suggest(confidence: np.ndarray, passed_over: set[int]) -> list[int]:
    """The few frames, apart in time, in which labels (frames, labels) are or become doubtful."""
    doubt = (1 - confidence).clip(0, 1) * (confidence < 0.9)
    doubt[sorted(passed_over)] = 0
    # A label that is never found is no reason to look at one frame more than another.
    doubt = (doubt - np.quantile(doubt, 0.25, 0)).clip(0)
    worth = 0.2 * doubt.sum(1) + np.diff(doubt, axis=0, prepend=doubt[:1]).clip(0).sum(1)
    worth, chosen, reach = worth * (doubt.max(1) > 0.3), list[int](), max(len(doubt) // 20, 2)
    while len(chosen) < _SUGGESTED and worth.max() > 0:
        chosen.append(best := int(worth.argmax()))
        worth[max(best - reach, 0) : best + reach + 1] = 0
    return chosen


def _background(pixels: np.ndarray, mask: Any, regions: Regions) -> np.ndarray:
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
