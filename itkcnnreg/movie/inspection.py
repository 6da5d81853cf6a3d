"""A first reading of a movie: its spots, its empty and smeared frames, and a typical frame."""

from dataclasses import dataclass, replace

import numpy as np

from ..errors import InputError
from ..progress import Progress, counted
from .frames import Frames
from .marker import is_dense
from .spots import SpotFinder, Spots, spot_width

_SAMPLES = 7  # frames that give the spots' width and the marker's ceiling
_EMPTY = 0.12  # of the usual peak
_SMEARED = 0.55  # of the usual sharpness


@dataclass(frozen=True, kw_only=True)
class Inspected(Frames):
    """Frames that have been read once."""

    width: np.ndarray  # of a spot along each axis, in pixels
    spots: list[Spots]  # none in an empty frame
    statuses: list[str]
    typical: int


def inspect(frames: Frames, atlas: int | None, progress: Progress) -> Inspected:
    nothing = f"{frames.movie.name}: channel {frames.channel} shows nothing to follow"
    chosen = {*np.linspace(0, len(frames) - 1, _SAMPLES).astype(int).tolist(), atlas or 0}
    dense = [is_dense(frames.movie.read(k)[..., frames.channel]) for k in sorted(chosen)]
    frames = replace(frames, dense=bool(np.mean(dense) > 0.5))
    samples = [*map(frames.marker, sorted(chosen))]
    peaks = np.array([marker.signal.max() for marker in samples])
    if not peaks.max() > 0:
        raise InputError(nothing)
    usual = float(np.median(peaks[peaks > _EMPTY * np.sort(peaks)[-2:][0]]))
    widths = [spot_width(m) for m, peak in zip(samples, peaks, strict=True) if peak >= usual / 2]
    frames, width = replace(frames, ceiling=4 * usual), np.median(widths, 0)

    spots, figures = [], []
    for index in counted(range(len(frames)), "Reading", len(frames), progress):
        finder = SpotFinder(frames.marker(index), width)
        spots.append(finder.find())
        figures.append(_figures(finder))
    peak, sharpness, *_ = table = np.transpose(figures)
    empty = peak <= _EMPTY * np.quantile(peak, 0.8, method="higher")
    if empty.all():
        raise InputError(nothing)
    smeared = ~empty & (sharpness < _SMEARED * np.median(sharpness[~empty]))
    logs = np.log(np.vstack([table[1:], [len(each.points) + 1 for each in spots]]) + 1e-30)
    oddness = np.abs(logs - np.median(logs[:, ~empty], 1, keepdims=True)).sum(0)
    return Inspected(
        **vars(frames),
        width=width,
        spots=[each.take([]) if none else each for each, none in zip(spots, empty, strict=True)],
        statuses=np.select([empty, smeared], ["empty", "smeared"], "ok").tolist(),
        typical=int(np.where(empty | smeared, np.inf, oddness).argmin()),
    )


def _figures(finder: SpotFinder) -> list[float]:
    """The peak, the sharpness in the most blurred direction, and the spread along each axis."""
    smooth = finder.smooth
    clear = smooth > max(0.15 * smooth.max(), 2 * finder.noise)
    if clear.sum() < 3 or min(smooth.shape[-2:]) < 2:
        return [0.0] * (2 + smooth.ndim)
    power, gradient = np.square(smooth[clear], dtype=float), np.gradient(smooth, axis=(-2, -1))
    gradient = np.array([part[clear] for part in gradient], float)
    points = np.argwhere(clear) * finder.grid.spacing[::-1]
    spreads = np.linalg.eigvalsh(np.cov(points.T, aweights=power, ddof=0)).clip(0)
    sharpness = np.linalg.eigvalsh(gradient @ gradient.T)[0] / power.sum()
    return [float(smooth.max()), float(sharpness), *np.sqrt(spreads)]
