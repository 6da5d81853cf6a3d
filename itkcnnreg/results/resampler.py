"""Resampling images through a result: its own, another channel, another resolution or labels."""

from bisect import bisect_left
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import islice, product, starmap
from typing import Any, NamedTuple, Self

import numpy as np
import SimpleITK as sitk

from ..core.displacement import displacements, linear_part
from ..core.foreground import find_foreground
from ..core.geometry import Grid, to_image
from ..core.labels import Tally, holds_labels
from ..core.models import to_linear
from ..core.resample import cast, resample_pixels
from ..errors import InputError
from ..io.movies import Movie
from ..io.opening import SeriesLike, open_series
from ..io.record import Record
from ..io.series import OVERVIEW, Series, Source
from ..io.stored import Box, band_height, with_channels
from ..io.transforms import Lazy
from ..movie.frames import Frames
from ..stack.filling import blend, sources_of
from ..workers import Workers, here
from .counterparts import ABSENT, check_geometry, fineness, open_counterparts, some_planes

_TILE = 2048  # columns of a band that are resampled at a time
_PROBES = 17  # along each side of a tile, which find where a field takes it


class _Layer(NamedTuple):
    section: Series  # of one image
    transform: sitk.Transform | None  # None shows only the background
    background: tuple[float, ...]
    stain: tuple[tuple[float, ...], ...] | None
    weight: float


@dataclass
class Resampler:
    record: Record
    series: Series  # an image for each section
    labels: bool = False
    given: Series | None = None  # unless they are the result's own: with planes that none takes
    canvases: list[Grid] | None = None  # for each section, in place of the record's one

    def __post_init__(self) -> None:
        self._factors = fineness(self.record, self.series)
        self._plan = sources_of(self.record, self.labels)

    @classmethod
    def of_other(
        cls, record: Record, source: SeriesLike, labels: bool | None, inverse: bool
    ) -> Self:
        """Images that show the same fields, edge to edge, as the inputs or else as the output."""
        series, given = open_counterparts(record, source, bool(labels), inverse)
        through, canvases = _reversed(record) if inverse else (record, None)
        # Most of a reference volume lies on no slide, and is not lost for that.
        whole = series if inverse and record.guided else given
        resampler = cls(through, series, bool(labels), whole, canvases)
        check_geometry(through, series)
        if labels is None and holds_labels(some_planes(given)):
            return cls.of_other(record, source, True, inverse)
        return resampler

    @cached_property
    def output(self) -> Grid:
        """The result's space; in millimetres if only these images know their pixel size."""
        record, series = self.record, self.series
        grid = record.output.finer([*self._factors, 1][: len(record.output.size)])
        if record.calibrated or record.guided or not series.calibrated:
            return grid
        thickness = grid.spacing[2:] if record.thickness_known else (series.thickness,)
        spacing = (*series.grids[0].spacing, *thickness)[: len(grid.size)]
        origin = grid.axes @ (np.linalg.solve(grid.axes, grid.origin) * spacing / grid.spacing)
        return replace(grid, spacing=spacing, origin=tuple(origin.tolist()))

    def count(self) -> int:
        """Of the bands."""
        rows = self.output.size[1] if self.record.dimension == 3 else band_height(self.output)
        return -(-self.output.size[1] // rows) * (*self.output.size, 1)[2]

    def bands(self, workers: Workers = here) -> Iterator[np.ndarray]:
        """The output as (y, x, component): its planes in order or, if large, their bands.

        Once they are exhausted, a warning names any labels that were lost.
        """
        bands = self._bands(workers)
        if not self.labels:
            yield from bands
            return
        tally, given = Tally("section"), self.given or self.series
        each, unused = self.count() // len(self._plan), {*map(_scan, given.sources)}
        for sources in self._plan:
            tally.expect(piece for k, _ in sources for piece in _pieces(self.series, k))
            unused -= {_scan(self.series.sources[k]) for k, _ in sources}
            yield from map(tally.saw, islice(bands, each))
        for index, source in enumerate(given.sources):
            tally.expect(_pieces(given, index) if _scan(source) in unused else ())
        tally.warn()

    def image(self) -> sitk.Image:
        """The whole output, in memory."""
        pixels = np.empty((*self.output.size[::-1], self.series.components), self.series.dtype)
        rows, top = pixels.reshape(-1, *pixels.shape[-2:]), 0
        for band in self.bands():
            rows[top : top + len(band)] = band
            top += len(band)
        return with_channels(to_image(pixels, self.output), self.series.channels)

    def one_by_one(self) -> Iterator[tuple[int, Self]]:
        """Each section that is shown and has an image, as a 2D output of its own."""
        record, plain = self.record, {"kind": "pair", "settings": {}}
        for index, section in enumerate(record.sections):
            if record.shows(section) and self.series.sources[index] is not ABSENT:
                grid = self.canvases[index] if self.canvases else record.canvas
                parts: Any = plain | {
                    "sections": [section],
                    "transforms": [_transform(record, index)],
                }
                alone, series = (
                    replace(record, canvas=grid, output=grid, **parts),
                    self.series.take([index]),
                )
                one = type(self)(alone, series, self.labels, self.given and series)
                one._factors = self._factors
                yield index, one

    def _bands(self, workers: Workers) -> Iterator[np.ndarray]:
        if self.record.dimension == 3:
            yield from _draw(*next(self._tiles()))
            return
        calls = self._tiles() if workers is here else starmap(_cut_out, self._tiles())
        tiles, width = workers(_draw, calls), self.output.size[0]
        for tile in tiles:
            rest = [*islice(tiles, -(-width // tile.shape[1]) - 1)]
            yield np.concatenate([tile, *rest], 1) if rest else tile

    def _tiles(self) -> Iterator[tuple[list[_Layer], Grid, bool]]:
        """The arguments of `_draw`. An empty plane takes the next section's background."""
        shown = [plane for plane, sources in enumerate(self._plan) if sources]
        for plane, sources in enumerate(self._plan):
            following = min(bisect_left(shown, plane), len(shown) - 1)
            index = self._plan[shown[following]][0][0] if shown else 0
            layers = [self._layer(*source) for source in sources]
            layers = layers or [self._layer(index, 1.0)._replace(transform=None)]
            canvas = self.canvases[index] if self.canvases else self.record.canvas
            grid = replace(canvas, size=self.record.output.size[: len(canvas.size)]).finer(
                self._factors
            )
            if self.record.dimension == 3 or band_height(grid) == grid.size[1]:
                yield layers, grid, self.labels
                continue
            for left, top, right, bottom in _boxes(grid):
                yield layers, grid.window((left, top), (right - left, bottom - top)), self.labels

    def _layer(self, index: int, weight: float) -> _Layer:
        section, one = self.record.sections[index], self.series.take([index])
        one = replace(one, grids=[section.grid.resized(one.grids[0].size)])
        background = section.background
        if self.labels and self.series.components == 1:
            background = (0,)
        elif self.given:
            background = find_foreground(one.overview()[0]).beyond
        stain = None if self.given or self.labels else section.stain
        return _Layer(one, _transform(self.record, index), background, stain, weight)


def resample_frame(
    record: Record, index: int, pixels: np.ndarray, background: tuple[float, ...], labels: bool
) -> np.ndarray:
    """A frame of a movie, on the canvas."""
    own, transform = record.sections[index].grid, _transform(record, index)
    pixels = pixels.reshape(*own.size[::-1], -1)
    return resample_pixels(pixels, own, record.canvas, transform, background, labels)


def resample_movie(record: Record, movie: Movie, labels: bool) -> Iterator[np.ndarray]:
    """The frames of another movie of the same size. A warning then names any lost labels."""
    projected = record.settings["project"] and len(movie.grid.size) == 3
    frames, wanted = Frames(movie, 0, projected), record.sections[0].grid.size
    if (len(movie), frames.grid.size) != (len(record.sections), wanted):
        found, needed = ("×".join(map(str, size)) for size in (frames.grid.size, wanted))
        raise InputError(
            f"{movie.name}: has {len(movie)} frames of {found}, "
            f"but the result has {len(record.sections)} of {needed}"
        )
    tally = Tally("frame")
    for index in range(len(movie)):
        pixels = movie.read(index)
        background = (0,) if labels else frames.background(pixels)
        moved = resample_frame(record, index, frames.shown(pixels, False), background, labels)
        if labels:
            tally.expect([pixels])
            tally.saw(moved)
        yield moved
    tally.warn()


def _reversed(record: Record) -> tuple[Record, list[Grid]]:
    """The way from the aligned space back to the inputs, and the grid of each of those.

    Smaller sections get padded at their far ends. A plane that was made up says nothing of the
    blank section whose place it took.
    """
    count, filled = len(record.sections), {each["plane"] for each in record.filled}
    size = tuple(np.max([section.grid.size for section in record.sections], 0).tolist())
    canvases = [section.grid for section in record.sections]
    output = first = canvases[0]
    if record.kind == "stack":
        output = record.output.window([*record.canvas.to_index(first.origin), 0], (*size, count))
        output = replace(output, spacing=(*first.spacing, output.spacing[2]))
    aligned, sections = Source("the aligned image", None), []
    for index, each in enumerate(record.sections):
        status = "ok" if record.shows(each) and each.plane not in filled else "excluded"
        shown = replace(each, source=aligned, grid=record.canvas)
        sections.append(replace(shown, plane=index, status=status))
    settings, inverses = {"spacing": record.settings["spacing"]}, Lazy(count, record.inverse)
    back = replace(record, settings=settings, sections=sections, transforms=inverses, output=output)
    return back, canvases


def _scan(source: Source) -> tuple[str | None, int | None]:
    return source.path, source.page


def _transform(record: Record, index: int) -> sitk.Transform:
    """The field of a reference section or an atlas frame is zero, so spare it interpolation."""
    if index == record.settings.get("atlas"):
        return sitk.Transform(record.dimension, sitk.sitkIdentity)
    transform, placed = record.transforms[index], record.sections[index].status == "placed"
    if index == record.settings.get("reference") and record.deformable and not placed:
        return to_linear(linear_part(transform), record.canvas.centre)
    return transform


def _draw(layers: list[_Layer], grid: Grid, labels: bool) -> np.ndarray:
    """One tile ([z,] y, x, component) in the sections' type, from no more of them than it shows."""
    parts = []
    for section, transform, background, stain, weight in layers:
        part = None if transform is None else _needed(section, grid, transform)
        if part is None:
            fill = cast(np.array(background, float), section.dtype)
            pixels = np.full((*grid.size[::-1], section.components), fill)
        else:
            pixels = resample_pixels(*part, grid, transform, background, labels)
        if stain:
            pixels = cast(pixels * np.array(stain[0]) + stain[1], section.dtype)
        parts.append((pixels, weight))
    return pixels if len(parts) == 1 else cast(blend(parts), pixels.dtype)


def _cut_out(layers: list[_Layer], grid: Grid, labels: bool) -> tuple[list[_Layer], Grid, bool]:
    """The same arguments, with only what the tile shows of sections that no worker can read."""
    cut = []
    for layer in layers:
        if layer.transform and not layer.section.sources[0].path:
            part = _needed(layer.section, grid, layer.transform)
            layer = (
                layer._replace(transform=None)
                if part is None
                else layer._replace(section=open_series(to_image(*part)))
            )
        if not layer.transform:
            layer = layer._replace(section=replace(layer.section, _planes=[]))
        cut.append(layer)
    return cut, grid, labels


def _needed(
    section: Series, grid: Grid, transform: sitk.Transform
) -> tuple[np.ndarray, Grid] | None:
    own = section.grids[0]
    if len(own.size) == 3 or max(own.size) <= OVERVIEW:
        return section.pixels(0)
    # Probes reach past the tile, by more than a one-to-one field can bulge between two of them.
    probes = grid.resized((_PROBES, _PROBES)).padded(1 if transform.IsLinear() else 2)
    points = probes.points + sitk.GetArrayFromImage(displacements(transform, probes))
    box = own.box_around(points.reshape(-1, 2))
    return section.pixels(0, box) if box else None


def _boxes(grid: Grid) -> Iterator[Box]:
    (width, height), rows = grid.size, band_height(grid)
    for top, left in product(range(0, height, rows), range(0, width, _TILE)):
        yield left, top, min(left + _TILE, width), min(top + rows, height)


def _pieces(series: Series, index: int) -> Iterator[np.ndarray]:
    """All pixels of an image as (..., component), and of a large one a tile at a time."""
    grid = series.grids[index]
    for box in _boxes(grid) if len(grid.size) == 2 else [None]:
        yield from series.pixels(index, box)[0].reshape((*grid.size, 1)[2], -1, series.components)
