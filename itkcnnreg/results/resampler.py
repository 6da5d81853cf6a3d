"""Resampling images through a result: its own, another channel, another resolution or labels."""

from bisect import bisect_left
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import islice, product
from typing import Self

import numpy as np
import SimpleITK as sitk

from ..core.displacement import linear_part
from ..core.foreground import find_foreground
from ..core.geometry import Grid, to_image
from ..core.grey import to_grey
from ..core.labels import Tally, holds_labels
from ..core.models import to_linear
from ..errors import InputError
from ..io.record import Record
from ..io.series import OVERVIEW, Series, SeriesLike, Source, open_series
from ..io.stored import Box, band_height
from ..stack.filling import Sources, sources_of
from ..workers import Workers, here
from .counterparts import check_geometry, fineness, in_order_of
from .drawing import Layer, draw

_TILE = 2048  # columns of a band that are resampled at a time


@dataclass(frozen=True)
class Resampler:
    record: Record
    series: Series
    labels: bool
    own: bool  # whether these are the images that were registered
    factors: np.ndarray  # how many times finer they are, along each axis
    whole: Series  # as it was given, with any planes that no section takes

    @classmethod
    def of_own(cls, record: Record, series: Series, labels: bool = False) -> Self:
        return cls(record, series, labels, True, fineness(record, series), series)

    @classmethod
    def of_other(cls, record: Record, source: SeriesLike, labels: bool | None) -> Self:
        """Images that show the same fields of view, edge to edge, as those registered."""
        whole = cls._open(record, source, bool(labels))
        series = cls._paired(record, whole)
        factors = fineness(cls._expected(record), series)
        check_geometry(cls._expected(record), series)
        if labels is None and holds_labels(_some_planes(series)):
            return cls.of_other(record, source, True)
        return cls(record, series, bool(labels), False, factors, whole)

    @property
    def calibrated(self) -> bool:
        return self.record.calibrated or self.series.calibrated

    @property
    def output(self) -> Grid:
        """The result's space; in millimetres if only these images know their pixel size."""
        record, series, space = self.record, self.series, self._space()
        grid = space.finer([*self.factors, 1][: len(space.size)])
        if record.calibrated or not series.calibrated:
            return grid
        thickness = grid.spacing[2:] if record.thickness_known else (series.thickness,)
        spacing = (*series.grids[0].spacing, *thickness)[: len(grid.size)]
        origin = grid.axes @ (np.linalg.solve(grid.axes, grid.origin) * spacing / grid.spacing)
        return replace(grid, spacing=spacing, origin=tuple(origin.tolist()))

    def bands(self, workers: Workers = here) -> Iterator[np.ndarray]:
        """The output as (y, x, component): its planes in order or, if large, their bands.

        Once they are exhausted, a warning names any labels that were lost.
        """
        bands = self._bands(workers)
        if not self.labels:
            yield from bands
            return
        tally, plan = Tally("section"), self._plan()
        each, unused = self.count() // len(plan), set(self.whole.sources)
        for sources in plan:
            tally.expect(piece for k, _ in sources for piece in _pieces(self.series, k))
            unused -= {self.series.sources[k] for k, _ in sources}
            yield from map(tally.saw, islice(bands, each))
        for index, source in enumerate(self.whole.sources):
            tally.expect(_pieces(self.whole, index) if source in unused else ())
        tally.warn()

    def _bands(self, workers: Workers) -> Iterator[np.ndarray]:
        output = self.output
        if self.record.dimension == 3:
            yield from draw(*next(self._tiles(*next(self._layered()))))
            return
        tiles = workers(draw, (tile for each in self._layered() for tile in self._tiles(*each)))
        for tile in tiles:
            if tile.shape[1] < output.size[0]:
                rest = islice(tiles, -(-output.size[0] // tile.shape[1]) - 1)
                tile = np.concatenate([tile, *rest], 1)
            yield tile

    def count(self) -> int:
        """Of the bands."""
        rows = self.output.size[1] if self.record.dimension == 3 else band_height(self.output)
        return -(-self.output.size[1] // rows) * (*self.output.size, 1)[2]

    def image(self) -> sitk.Image:
        """The whole output, in memory."""
        pixels = np.empty((*self.output.size[::-1], self.series.components), self.series.dtype)
        rows, top = pixels.reshape(-1, *pixels.shape[-2:]), 0
        for band in self.bands():
            rows[top : top + len(band)] = band
            top += len(band)
        return to_image(pixels, self.output)

    def _layered(self) -> Iterator[tuple[int, list[Layer]]]:
        """Each plane's chief section and layers. An empty plane takes the next one's background."""
        plan = self._plan()
        shown = [plane for plane, sources in enumerate(plan) if sources]
        for plane, sources in enumerate(plan):
            index = (
                plan[shown[min(bisect_left(shown, plane), len(shown) - 1)]][0][0] if shown else 0
            )
            layers = [self._layer(*source) for source in sources]
            yield index, layers or [self._layer(index, 1.0)._replace(transform=None)]

    def _tiles(self, index: int, layers: list[Layer]) -> Iterator[tuple[list[Layer], Grid, bool]]:
        grid = self._onto(index).finer(self.factors)
        if self.record.dimension == 3 or band_height(grid) == grid.size[1]:
            yield layers, grid, self.labels
            return
        for left, top, right, bottom in _boxes(grid):
            yield layers, grid.window((left, top), (right - left, bottom - top)), self.labels

    def _layer(self, index: int, weight: float) -> Layer:
        section, own = self.record.sections[index], self.series.take([index])
        own = replace(own, grids=[self._laid(index).resized(own.grids[0].size)])
        if self.labels and self.series.components == 1:
            background: tuple[float, ...] = (0,)
        else:
            background = (
                section.background if self.own else find_foreground(own.overview()[0]).background
            )
        stain = section.stain if self.own and not self.labels else None
        return Layer(own, self._transform(index), background, stain, weight)

    @staticmethod
    def _open(record: Record, source: SeriesLike, labels: bool) -> Series:
        series = open_series(source, labels=labels)
        if record.dimension == 2:
            return in_order_of(record, series)
        if len(series) == 1:
            raise InputError(
                f"{series.sources[0].path or 'the input'}: is 2D, but the result is 3D"
            )
        return series.as_volume()

    @staticmethod
    def _paired(record: Record, whole: Series) -> Series:
        """An image for each section."""
        return whole

    @staticmethod
    def _expected(record: Record) -> Record:
        """A record whose sections have the grids that the images must show."""
        return record

    def _laid(self, index: int) -> Grid:
        return self.record.sections[index].grid

    def _space(self) -> Grid:
        return self.record.output

    def _plan(self) -> list[Sources]:
        return sources_of(self.record, self.labels) if self.record.kind == "stack" else [[(0, 1.0)]]

    def _onto(self, index: int) -> Grid:
        return self.record.canvas

    def _transform(self, index: int) -> sitk.Transform:
        record, transform = self.record, self.record.transforms[index]
        placed = record.sections[index].status == "placed"
        if index == record.settings.get("reference") and record.deformable and not placed:
            transform = to_linear(linear_part(transform), record.canvas.centre)  # its field is zero
        return transform


class InverseResampler(Resampler):
    """From the aligned space onto the inputs' pixels. Smaller sections get padded at far ends."""

    @staticmethod
    def _open(record: Record, source: SeriesLike, labels: bool) -> Series:
        if record.kind == "pair":
            return Resampler._open(record, source, labels)
        series, depth = open_series(source, labels=labels), record.output.size[2]
        if (frame := series.frame) and _is_turned(frame, record.output):
            # As an atlas tool may save it: the same volume, with its axes swapped or reversed.
            code = sitk.DICOMOrientImageFilter.GetOrientationFromDirectionCosines(
                record.output.direction
            )
            series = open_series(sitk.DICOMOrient(series.as_volume()[0], code))
        if len(series) != depth:
            name = series.sources[0].path or "the input"
            raise InputError(f"{name}: has {len(series)} plane(s), but the volume has {depth}")
        return series

    @staticmethod
    def _paired(record: Record, whole: Series) -> Series:
        if record.kind == "pair":
            return whole
        return whole.take([min(max(each.plane, 0), len(whole) - 1) for each in record.sections])

    @staticmethod
    def _expected(record: Record) -> Record:
        aligned = Source("the aligned image", None)
        sections = [replace(each, grid=record.canvas, source=aligned) for each in record.sections]
        return replace(record, sections=sections)

    def _laid(self, index: int) -> Grid:
        return self.record.canvas

    def _space(self) -> Grid:
        record, plane = self.record, self._onto(0)
        if record.kind == "pair":
            return plane
        corner = [*record.canvas.to_index(plane.origin), 0]
        volume = record.output.window(corner, (*plane.size, len(record.sections)))
        return replace(volume, spacing=(*plane.spacing, volume.spacing[2]))

    def _plan(self) -> list[Sources]:
        """A plane that was made up says nothing of the blank section whose place it took."""
        record, filled = self.record, {each["plane"] for each in self.record.filled}
        shown = [
            record.shows(section) and section.plane not in filled for section in record.sections
        ]
        return [[(k, 1.0)] if each else [] for k, each in enumerate(shown)]

    def _onto(self, index: int) -> Grid:
        return replace(self.record.sections[index].grid, size=self._largest)

    def _transform(self, index: int) -> sitk.Transform:
        return self.record.inverse(index)

    @cached_property
    def _largest(self) -> tuple[int, ...]:
        return tuple(np.max([section.grid.size for section in self.record.sections], 0).tolist())


def _boxes(grid: Grid) -> Iterator[Box]:
    (width, height), rows = grid.size, band_height(grid)
    for top, left in product(range(0, height, rows), range(0, width, _TILE)):
        yield left, top, min(left + _TILE, width), min(top + rows, height)


def _pieces(series: Series, index: int) -> Iterator[np.ndarray]:
    """All pixels of an image as (..., component), and of a large one a tile at a time."""
    grid = series.grids[index]
    tiles = (series.region(index, box) for box in _boxes(grid))
    for image in tiles if len(grid.size) == 2 else [series[index]]:
        yield from sitk.GetArrayFromImage(image).reshape(
            image.GetDepth() or 1, -1, series.components
        )


def _some_planes(series: Series) -> Iterator[sitk.Image]:
    """Up to 24 planes, evenly spread; of large ones, a few parts with edges in them."""
    volume = series[0] if len(series.grids[0].size) == 3 else None
    count = len(series) if volume is None else volume.GetDepth()
    large = volume is None and max(series.grids[0].size) > 2 * OVERVIEW
    for index in sorted({round(k) for k in np.linspace(0, count - 1, 4 if large else 24)}):
        if large:
            yield from _parts_with_edges(series.take([index]))
        else:
            yield series[index] if volume is None else volume[:, :, index]


def _parts_with_edges(section: Series) -> Iterator[sitk.Image]:
    grey, size = to_grey(section.overview(256)[0]), section.grids[0].size
    edges = np.abs(np.diff(grey, append=grey[:, -1:])).ravel()
    strongest = np.argsort(-edges)[: max(np.count_nonzero(edges) // 4, 1)]
    for place in strongest[:: len(edges) // 50 + 1][:8]:
        middle = np.array(np.unravel_index(place, grey.shape))[::-1] * size // grey.shape[::-1]
        (left, top), (right, bottom) = np.clip([middle - 256, middle + 256], 0, size).tolist()
        yield section.region(0, (left, top, right, bottom))


def _is_turned(given: Grid, wanted: Grid) -> bool:
    """Whether a volume lies where another does, and is stored along other axes."""
    near = np.linalg.norm(given.centre - wanted.centre) < max(*given.spacing, *wanted.spacing)
    return bool(near and not np.allclose(given.axes, wanted.axes, atol=1e-3))
