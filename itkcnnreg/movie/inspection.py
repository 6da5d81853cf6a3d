"""The spots of a few frames and then of all, with the empty, smeared and typical frames."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from ..errors import InputError
from ..progress import Progress, counted
from ..workers import Workers
from .frames import Frames, evenly
from .judging import EMPTY, statuses_of
from .marker import is_dense
from .spots import SpotFinder, Spots, bright, spot_width

_SAMPLES = 7  # frames that give the spots' width and the marker's ceiling
_RESOLVED = 4.5  # pixels of width, from which a nucleus shows its texture
_DOUBLED = 0.1  # the share of spots that may be parts of one object
_FEWEST = 6  # spots, in a frame that is followed by them
_EXPLAINED = 0.7, 0.9  # the share of its power that they hold, and that if tissue fills it


@dataclass(frozen=True, kw_only=True)
class Glanced(Frames):
    """Frames of which a few have been read."""

    width: np.ndarray  # of a spot along each axis, in pixels
    sampled: dict[int, Spots]
    spotted: bool  # whether the marker is mostly spots

    def spots_of(self, index: int) -> Spots:
        return SpotFinder(self.marker(index), self.width).find()


@dataclass(frozen=True, kw_only=True)
class Inspected(Glanced):
    """Frames that have all been read once."""

    spots: list[Spots]  # none in an empty frame
    statuses: list[str]
    typical: int

    def spots_of(self, index: int) -> Spots:
        return self.spots[index]

    def detached(self) -> Self:
        return replace(super().detached(), spots=[], statuses=[])


def glance(frames: Frames, atlas: int | None) -> Glanced:
    chosen = sorted({*evenly(len(frames), _SAMPLES), atlas or 0})
    pixels = [frames.movie.read(k)[..., frames.channel].copy() for k in chosen]
    if not any(
        np.nanmax(each, initial=-np.inf) > np.nanmin(each, initial=np.inf)
        for each in (p.astype(float) for p in pixels)
    ):
        raise _nothing(frames)
    frames = replace(frames, dense=bool(np.mean([*map(is_dense, pixels)]) > 0.5))
    markers = [*map(frames.marker, chosen)]
    peaks = np.array([marker.signal.max() for marker in markers])
    if not peaks.max() > 0:
        return Glanced(
            **vars(frames), width=np.ones(len(frames.grid.size)), sampled={}, spotted=False
        )
    usual = float(np.median(peaks[peaks > EMPTY * np.sort(peaks)[-2:][0]]))
    shown = {k: m for k, m, peak in zip(chosen, markers, peaks, strict=True) if peak >= usual / 2}
    width = np.median([*map(spot_width, shown.values())], 0)
    # A large nucleus has a flat, mottled top, which is wider than its brightest patch.
    for width in width * 1.2 ** np.arange(4 if width[:2].min() > _RESOLVED else 1)[:, None]:  # noqa: B020
        finders = {k: SpotFinder(marker, width) for k, marker in shown.items()}
        sampled = {k: finder.find() for k, finder in finders.items()}
        if np.mean([finders[k].doubled(spots) for k, spots in sampled.items()]) < _DOUBLED:
            break
    explained = np.median([finders[k].explained(spots) for k, spots in sampled.items()])
    count = max(len(bright(spots)) for spots in sampled.values())
    spotted = bool(count >= _FEWEST and explained >= _EXPLAINED[frames.dense])
    frames = replace(frames, ceiling=4 * usual)
    return Glanced(**vars(frames), width=width, sampled=sampled, spotted=spotted)


def inspect(frames: Glanced, workers: Workers, progress: Progress) -> Inspected:
    light = frames.detached()
    calls = ((light, pixels) for _, pixels in frames.batches(range(len(frames))))
    found = (each for batch in workers(_find, calls) for each in batch)
    spots, figures = zip(*counted(found, "Finding spots", len(frames), progress), strict=True)
    table = np.transpose(figures)
    statuses = statuses_of(*table[:2])
    if (empty := statuses == "empty").all():
        raise _nothing(frames)
    logs = np.log(np.vstack([table[1:], [len(each.points) + 1 for each in spots]]) + 1e-30)
    oddness = np.abs(logs - np.median(logs[:, ~empty], 1, keepdims=True)).sum(0)
    return Inspected(
        **vars(frames),
        spots=[each.take([]) if none else each for each, none in zip(spots, empty, strict=True)],
        statuses=statuses.tolist(),
        typical=int(np.where(statuses == "ok", oddness, np.inf).argmin()),
    )


def _nothing(frames: Frames) -> InputError:
    return InputError(f"{frames.movie.name}: channel {frames.channel} shows nothing to follow")


def _find(frames: Glanced, pixels: list[np.ndarray]) -> list[tuple[Spots, list[float]]]:
    finders = (SpotFinder(frames.flatten(frames.isolate(each)), frames.width) for each in pixels)
    return [(finder.find(), _figures(finder)) for finder in finders]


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
