"""Resampling images through a result: its own, another channel, another resolution or labels."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import SimpleITK as sitk

from ..displacement import parts_of
from ..errors import InputError
from ..geometry import Grid
from ..io.record import Record, Section
from ..io.series import Series, SeriesLike, Source, open_series
from ..preprocess.labels import holds_labels
from ..preprocess.survey import background_of
from ..resample import resample
from .counterparts import check_geometry, fineness, in_order_of


@dataclass(frozen=True)
class Replay:
    record: Record
    series: Series
    labels: bool
    own: bool  # whether these are the images that were registered
    factors: np.ndarray  # how many times finer they are, along each axis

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
        origin = np.multiply(grid.origin, spacing) / grid.spacing
        return replace(grid, spacing=spacing, origin=tuple(origin.tolist()))

    def images(self) -> Iterator[sitk.Image]:
        """Each section, where the registered one lay."""
        for section, image in zip(self._expected(self.record).sections, self.series, strict=True):
            yield section.grid.resized(image.GetSize()).place(image)

    def planes(self, images: Iterator[sitk.Image] | None = None) -> Iterator[np.ndarray]:
        """The output's planes in order, from `images()`. A gap in z holds the background."""
        written = 0
        rows = zip(self.record.sections, images or self.images(), strict=True)
        for index, (section, image) in enumerate(rows):
            grid, transform, plane = self._move(index)
            background = self._background(section, image)
            moved = resample(
                image,
                grid.finer(self.factors),
                transform,
                background=background,
                labels=self.labels,
            )
            pixels = sitk.GetArrayFromImage(moved)
            for _ in range(written, plane):
                yield np.full_like(pixels, background if len(background) > 1 else background[0])
            yield from pixels if self.record.dimension == 3 else [pixels]
            written = plane + 1

    def image(self) -> sitk.Image:
        """The whole output, in memory."""
        count = self.series.components
        pixels = np.empty((*self.output.size[::-1], count), self.series.dtype)
        slots = pixels.reshape(-1, *pixels.shape[-3:])
        for slot, plane in zip(slots, self.planes(), strict=True):
            slot[:] = plane.reshape(slot.shape)
        return self.output.place(
            sitk.GetImageFromArray(pixels if count > 1 else pixels[..., 0], count > 1)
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

    def _space(self) -> Grid:
        return self.record.output

    def _move(self, index: int) -> tuple[Grid, sitk.Transform, int]:
        """The grid that an image goes onto, the transform from there, and its plane."""
        record, transform = self.record, self.record.transforms[index]
        if index == record.settings.get("reference"):  # its field is zero; spare it interpolation
            transform = parts_of(transform)[0]
        return record.canvas, transform, record.sections[index].plane

    def _background(self, section: Section, image: sitk.Image) -> tuple[float, ...]:
        if self.labels and self.series.components == 1:
            return (0,)
        return section.background if self.own else background_of(image)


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
        return series.take([section.plane for section in record.sections])

    @staticmethod
    def _expected(record: Record) -> Record:
        aligned = Source("the aligned image", None)
        sections = [replace(each, grid=record.canvas, source=aligned) for each in record.sections]
        return replace(record, sections=sections)

    def _space(self) -> Grid:
        record, plane = self.record, self._frame(0)
        if record.kind == "pair":
            return plane
        corner = [*record.canvas.to_index(plane.origin), 0]
        volume = record.output.window(corner, (*plane.size, len(record.sections)))
        return replace(volume, spacing=(*plane.spacing, volume.spacing[2]))

    def _move(self, index: int) -> tuple[Grid, sitk.Transform, int]:
        return self._frame(index), self.record.inverse(index), index

    def _frame(self, index: int) -> Grid:
        grids = [section.grid for section in self.record.sections]
        return replace(grids[index], size=tuple(np.max([g.size for g in grids], 0).tolist()))


def _some_planes(series: Series) -> Iterator[sitk.Image]:
    """Up to 24 planes, evenly spread."""
    volume = series[0] if len(series.grids[0].size) == 3 else None
    count = len(series) if volume is None else volume.GetDepth()
    for index in np.unique(np.linspace(0, count - 1, 24).round().astype(int)).tolist():
        yield series[index] if volume is None else volume[:, :, index]
