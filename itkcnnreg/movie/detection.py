"""Finding the cells of a movie, in the whole of it and not in one noisy frame."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
from scipy import ndimage as ndi
from scipy.spatial import KDTree

from ..errors import InputError
from ..io.regions import MOST_LABELS, Region, Regions, regions_of
from .atlas import pin, with_masks
from .inspection import Inspected
from .marker import Marker
from .registered import Registered
from .resampling import resampled
from .spots import SpotFinder, bright, peaks_of

_MOST_FRAMES, _MOST_PIXELS = 1000, 2**26  # that are averaged
_SCALES = 2 ** np.arange(0, 3.6, 0.25)  # of cells, in pixels
_FAINTEST = 0.2  # of a clear cell's contrast
_LASTING = 8  # frames in which an object must be seen, or half of a shorter movie


class _Summary(NamedTuple):
    """Of registered frames."""

    halves: np.ndarray  # (2, *shape): the means of every other frame
    peak: np.ndarray  # each pixel's greatest value, a little smoothed


def with_cells(movie: Registered) -> Registered:
    """With a label for each cell, numbered from the top of the atlas down."""
    frames, atlas, later = movie.frames, movie.atlas, dict[int, Regions]()
    if movie.motion == "wandering":
        later = _lasting(movie)
        regions = later.pop(atlas.index, {})
    elif movie.steadied:
        movie, regions = _on_tissue(movie)
    else:
        mean = _summary(movie).halves.min(0)  # of which a passing speck is in one only
        finder = SpotFinder(Marker(mean, atlas.marker.grid, atlas.marker.noise / 2), frames.width)
        regions = with_masks(frames, _points(frames.grid.to_index(finder.find().points)))
    if not (regions or later):
        raise InputError(
            f"{frames.movie.name}: shows no cells in channel {frames.channel}; give --labels"
        )
    pinned = pin(regions, frames.grid.to_index(atlas.spots.points), frames.width)
    return replace(movie, atlas=replace(atlas, regions=regions, pinned=pinned), later=later)


def with_width(movie: Registered) -> Registered:
    """With the width of the cells in its mean, which one frame of a field of view seldom shows."""
    return _widened(movie, _scale(movie, _summary(movie))[0])


def _summary(movie: Registered) -> _Summary:
    """Of the marker: as recorded in a field of view, and else without its background."""
    frames, grid = movie.frames, movie.frames.grid
    canvas = grid if movie.steadied else movie.atlas.marker.grid
    sure = [k for k, section in enumerate(movie.sections) if not section.flagged]
    most = np.clip(_MOST_PIXELS // np.prod(canvas.size), 16, _MOST_FRAMES if movie.steadied else 64)
    sums, peak = np.zeros((2, 2, *canvas.size[::-1])), np.full(canvas.size[::-1], -np.inf)
    for number, index in enumerate(sure[:: -(-len(sure) // most)] * (1 + (len(sure) == 1))):
        if movie.steadied:
            values, on = frames.plain(frames.movie.read(index)), grid
        else:
            values, on = (marker := frames.marker(index)).signal, marker.grid
        seen = resampled(values[..., None], on, movie.warp(index), canvas, (np.nan,))[..., 0]
        shown = np.isfinite(seen)
        sums[number % 2] += np.where(shown, seen, 0), shown
        smooth = (
            ndi.gaussian_filter(seen, _along_axes(movie, 1.0), truncate=2)
            if movie.steadied
            else seen
        )
        peak = np.fmax(peak, smooth)
    whole = sums[:, 0].sum(0) / sums[:, 1].sum(0).clip(1)
    halves = np.where(sums[:, 1] > 0, sums[:, 0] / sums[:, 1].clip(1), whole)
    return _Summary(halves.astype(np.float32), np.where(np.isfinite(peak), peak, whole))


def _scale(movie: Registered, summary: _Summary) -> tuple[float, int]:
    """The width at which round things stand out most, and -1 if they are darker than the rest."""
    strengths, signs = [], []
    for scale in _SCALES[max(min(movie.frames.grid.size[:2]) / 24, 1) >= _SCALES]:
        first, second = (_contrast(movie, half, scale) for half in summary.halves)
        strengths.append(np.quantile(first * second, 0.98) + np.quantile(first * second, 0.02))
        signs.append(
            1
            if np.subtract(*np.quantile(first + second, [0.97, 0.5]))
            > 0.9 * np.subtract(*np.quantile(first + second, [0.5, 0.03]))
            else -1
        )
    # Tissue itself has more contrast at each larger scale, so the first summit is the cells'.
    best = int(np.argmax(np.diff(np.log(np.maximum(strengths, 1e-30)), append=-np.inf) < 0.03))
    return float(_SCALES[best]), signs[best]


def _on_tissue(movie: Registered) -> tuple[Registered, Regions]:
    """Cells that stand out in the mean, and those that only light up."""
    from skimage.segmentation import watershed

    summary = _summary(movie)
    scale, sign = _scale(movie, summary)
    first, second = (sign * _contrast(movie, half, scale) for half in summary.halves)
    rise = _contrast(
        movie,
        summary.peak - ndi.gaussian_filter(summary.halves.mean(0), _along_axes(movie, 1.0)),
        scale,
    )
    maps = (rise, 6 * _spread(rise)), ((first + second) / 2, 2.5 * _spread(first - second))
    widths, centres, height = (
        np.maximum(_along_axes(movie, scale), 0.5),
        list[np.ndarray](),
        np.zeros(rise.shape),
    )
    for contrast, noise in maps:
        peaks = peaks_of(contrast, max(noise, 1e-3 * contrast.max()))
        if len(peaks):
            levels = contrast[tuple(peaks.T)]
            peaks = peaks[levels > _FAINTEST * np.quantile(levels, 0.9)]
            far = (
                KDTree(np.array(centres) / widths).query(peaks / widths)[0] > 2.2
                if centres
                else slice(None)
            )
            centres += [*peaks[far]]
            nearest = KDTree(peaks / widths).query(
                np.indices(rise.shape).reshape(rise.ndim, -1).T / widths, distance_upper_bound=2.5
            )[1]
            height = np.maximum(
                height,
                contrast / np.r_[contrast[tuple(peaks.T)], np.inf][nearest].reshape(rise.shape),
            )
    seeds = np.zeros(rise.shape, np.int32)
    for number, centre in enumerate(sorted(centres[:MOST_LABELS], key=lambda at: (*at[-2:],)), 1):
        seeds[tuple(centre)] = number
    # A dark nucleus is ringed by its cell's bright cytoplasm, where the activity is.
    cells = watershed(-height, seeds, mask=(height > 0.25) | (seeds > 0))
    if sign < 0:
        gaps, nearest = ndi.distance_transform_edt(cells == 0, 1 / widths, return_indices=True)
        cells = cells[tuple(nearest)] * (gaps <= 1)
    return _widened(movie, scale), regions_of(cells)


def _lasting(movie: Registered) -> dict[int, Regions]:
    """The objects that are followed for some time: in the atlas, or else where first seen."""
    assert movie.links and isinstance(movie.frames, Inspected)
    frames, links, atlas = movie.frames, movie.links, movie.atlas.index
    clear = [ids[bright(spots)] for ids, spots in zip(links.ids, frames.spots, strict=True)]
    ids, counts = np.unique(np.concatenate(clear), return_counts=True)
    lasting = np.argsort(-counts, kind="stable")[:MOST_LABELS]
    waiting, found, count = ids[lasting[counts[lasting] >= min(_LASTING, len(frames) / 2)]], {}, 0
    for index in [atlas, *range(len(frames))]:
        if (new := np.isin(links.ids[index], waiting)).any():
            points = _points(frames.grid.to_index(links.points[index][new]), count + 1)
            found[index], count = with_masks(frames, points, True), count + len(points)
            waiting = np.setdiff1d(waiting, links.ids[index])
    return found


def _points(centres: np.ndarray, first: int = 1) -> Regions:
    centres = centres[np.lexsort(centres.T[:2])]
    return {n: Region(at, np.zeros((0, len(at)), np.int32)) for n, at in enumerate(centres, first)}


def _along_axes(movie: Registered, width: float) -> np.ndarray:
    """A width in the finest pixels as one along each axis of an array."""
    spacing = np.array(movie.frames.grid.spacing[::-1])
    return width * spacing.min() / spacing


def _contrast(movie: Registered, values: np.ndarray, scale: float) -> np.ndarray:
    near, far = (ndi.gaussian_filter(values, _along_axes(movie, k * scale)) for k in (0.75, 1.5))
    return near - far


def _spread(values: np.ndarray) -> float:
    return float(1.48 * np.median(np.abs(values - np.median(values))))


def _widened(movie: Registered, scale: float) -> Registered:
    return replace(
        movie, frames=replace(movie.frames, width=np.maximum(_along_axes(movie, scale), 0.5)[::-1])
    )
