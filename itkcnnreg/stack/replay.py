"""Resampling images through a result: its own, another channel, another resolution or labels."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np
import SimpleITK as sitk

from ..displacement import linear_part
from ..errors import InputError
from ..geometry import Grid, to_linear
from ..io.record import Record
from ..io.series import Series, SeriesLike, Source, open_series
from ..io.stored import to_image
from ..preprocess.labels import holds_labels
from ..preprocess.survey import background_of
from ..resample import cast, resample
from .counterparts import check_geometry, fineness, in_order_of
from .planes import Sources, blend, sources_of

_KEPT = 3  # sections in memory


@dataclass(frozen=True)
class Replay:
    record: Record
    series: Series
    labels: bool
    own: bool  # whether these are the images that were registered
    factors: np.ndarray  # how many times finer they are, along each axis
    _recent: dict[int, sitk.Image] = field(default_factory=dict)

    @classmethod
    def of_own(cls, record: Record, series: Series, labels: bool = False) -> Self:
        return cls(record, series, labels, own=True, factors=fineness(record, series))

    @classmethod
    def of_other(cls, record: Record, source: SeriesLike, labels: bool | None) -> Self:
        """Images that show the same fields of view, edge to edge, as those registered."""
        series = cls._open(record, source, bool(labels))
        factors = fineness(cls._expected(record), series)
        check_geometry(cls._expected(record), series)
        if labels is None:
            labels = holds_labels(_some_planes(series))
            series = cls._open(record, source, True) if labels else series
        return cls(record, series, labels, False, factors)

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

    def section(self, index: int) -> sitk.Image:
        """Where the registered one lay."""
        if index not in self._recent:
            if len(self._recent) == _KEPT:
                del self._recent[next(iter(self._recent))]
            image = self.series[index]
            self._recent[index] = self._laid(index).resized(image.GetSize()).place(image)
        return self._recent[index]

    def planes(self) -> Iterator[np.ndarray]:
        """The output's planes in order, as (y, x, component). One with no source is background."""
        plan = self._plan()
        following = [sources[0][0] for sources in plan if sources] or [0]
        for sources in plan:
            if sources:
                parts = [(self._moved(index), weight) for index, weight in sources]
                pixels = parts[0][0] if len(parts) == 1 else cast(blend(parts), self.series.dtype)
                following = following[1:] or following
            else:
                level = self._stained(following[0], np.array(self._background(following[0])))
                shape = (*self.output.size[1::-1], self.series.components)
                pixels = np.broadcast_to(cast(level, self.series.dtype), shape)
            yield from pixels if self.record.dimension == 3 else [pixels]

    def image(self) -> sitk.Image:
        """The whole output, in memory."""
        pixels = np.empty((*self.output.size[::-1], self.series.components), self.series.dtype)
        for slot, plane in zip(pixels.reshape(-1, *pixels.shape[-3:]), self.planes(), strict=True):
            slot[:] = plane
        return to_image(pixels, self.output)

    def _moved(self, index: int) -> np.ndarray:
        grid, transform = self._move(index)
        grid, background = grid.finer(self.factors), self._background(index)
        image = resample(
            self.section(index), grid, transform, background=background, labels=self.labels
        )
        return self._stained(index, sitk.GetArrayFromImage(image).reshape(*grid.size[::-1], -1))

    def _stained(self, index: int, pixels: np.ndarray) -> np.ndarray:
        stain = self.record.sections[index].stain
        if not (stain and self.own) or self.labels:
            return pixels
        return cast(pixels * np.array(stain[0]) + stain[1], self.series.dtype)

    def _background(self, index: int) -> tuple[float, ...]:
        if self.labels and self.series.components == 1:
            return (0,)
        return (
            self.record.sections[index].background
            if self.own
            else background_of(self.section(index))
        )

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
    def _expected(record: Record) -> Record:
        """A record whose sections have the grids that the images must show."""
        return record

    def _laid(self, index: int) -> Grid:
        return self.record.sections[index].grid

    def _space(self) -> Grid:
        return self.record.output

    def _plan(self) -> list[Sources]:
        return sources_of(self.record, self.labels) if self.record.kind == "stack" else [[(0, 1.0)]]

    def _move(self, index: int) -> tuple[Grid, sitk.Transform]:
        """The grid that an image goes onto, and the transform from there."""
        record, transform = self.record, self.record.transforms[index]
        placed = record.sections[index].status == "placed"
        if index == record.settings.get("reference") and record.deformable and not placed:
            transform = to_linear(linear_part(transform), record.canvas.centre)  # its field is zero
        return record.canvas, transform


class ReplayBack(Replay):
    """From the aligned space onto the inputs' pixels. Smaller sections get padded at far ends."""

    @staticmethod
    def _open(record: Record, source: SeriesLike, labels: bool) -> Series:
        if record.kind == "pair":
            return Replay._open(record, source, labels)
        series, depth = open_series(source, labels=labels), record.output.size[2]
        if len(series) != depth:
            name = series.sources[0].path or "the input"
            raise InputError(f"{name}: has {len(series)} plane(s), but the volume has {depth}")
        return series.take([min(max(section.plane, 0), depth - 1) for section in record.sections])

    @staticmethod
    def _expected(record: Record) -> Record:
        aligned = Source("the aligned image", None)
        sections = [replace(each, grid=record.canvas, source=aligned) for each in record.sections]
        return replace(record, sections=sections)

    def _laid(self, index: int) -> Grid:
        return self.record.canvas

    def _space(self) -> Grid:
        record, plane = self.record, self._frame(0)
        if record.kind == "pair":
            return plane
        corner = [*record.canvas.to_index(plane.origin), 0]
        volume = record.output.window(corner, (*plane.size, len(record.sections)))
        return replace(volume, spacing=(*plane.spacing, volume.spacing[2]))

    def _plan(self) -> list[Sources]:
        rows = enumerate(self.record.sections)
        return [[(k, 1.0)] if self.record.shows(section) else [] for k, section in rows]

    def _move(self, index: int) -> tuple[Grid, sitk.Transform]:
        return self._frame(index), self.record.inverse(index)

    def _frame(self, index: int) -> Grid:
        grids = [section.grid for section in self.record.sections]
        return replace(grids[index], size=tuple(np.max([g.size for g in grids], 0).tolist()))


def _some_planes(series: Series) -> Iterator[sitk.Image]:
    """Up to 24 planes, evenly spread."""
    volume = series[0] if len(series.grids[0].size) == 3 else None
    count = len(series) if volume is None else volume.GetDepth()
    for index in np.unique(np.linspace(0, count - 1, 24).round().astype(int)).tolist():
        yield series[index] if volume is None else volume[:, :, index]
