"""Resampling images through a result: its own, another channel, another resolution or labels."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import SimpleITK as sitk

from ..geometry import Grid
from ..io.record import Record, Section
from ..io.series import Series, SeriesLike, open_series
from ..preprocess.labels import holds_labels
from ..preprocess.survey import survey
from ..resample import resample
from .counterparts import check_geometry, fineness, in_order_of


@dataclass(frozen=True)
class Replay:
    record: Record
    series: Series
    labels: bool
    own: bool  # whether these are the images that were registered
    factors: np.ndarray  # how many times finer they are, in x and y

    @classmethod
    def of_own(cls, record: Record, series: Series, labels: bool = False) -> Self:
        return cls(record, series, labels, own=True, factors=fineness(record, series))

    @classmethod
    def of_other(cls, record: Record, source: SeriesLike, labels: bool | None) -> Self:
        """Images that show the same fields of view, edge to edge, as those registered."""
        series = in_order_of(record, open_series(source, labels=bool(labels)))
        factors = fineness(record, series)
        check_geometry(record, series)
        if labels is None:
            labels = holds_labels(series[k] for k in _spread(len(series)))
            series = in_order_of(record, open_series(source, labels=True)) if labels else series
        return cls(record, series, labels, False, factors)

    @property
    def calibrated(self) -> bool:
        return self.record.calibrated or self.series.calibrated

    @property
    def output(self) -> Grid:
        """The result's space; in millimetres if only these images know their pixel size."""
        record, series = self.record, self.series
        grid = record.output.finer([*self.factors, 1][: len(record.output.size)])
        if record.calibrated or not series.calibrated:
            return grid
        thickness = grid.spacing[2:] if record.thickness_known else (series.thickness,)
        spacing = (*series.grids[0].spacing, *thickness)[: len(grid.size)]
        origin = np.multiply(grid.origin, spacing) / grid.spacing
        return replace(grid, spacing=spacing, origin=tuple(origin.tolist()))

    def images(self) -> Iterator[sitk.Image]:
        """Each section, where the registered one lay."""
        for section, image in zip(self.record.sections, self.series, strict=True):
            yield section.grid.resized(image.GetSize()).place(image)

    def planes(self, images: Iterator[sitk.Image] | None = None) -> Iterator[np.ndarray]:
        """The output's planes in order, from `images()`. A gap in z holds the background."""
        canvas, written = self.record.canvas.finer(self.factors), 0
        rows = zip(
            self.record.sections, self.record.transforms, images or self.images(), strict=True
        )
        for section, transform, image in rows:
            background = self._background(section, image)
            moved = resample(image, canvas, transform, background=background, labels=self.labels)
            pixels = sitk.GetArrayFromImage(moved)
            for _ in range(written, section.plane):
                yield np.full_like(pixels, background if len(background) > 1 else background[0])
            yield pixels
            written = section.plane + 1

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

    def _background(self, section: Section, image: sitk.Image) -> tuple[float, ...]:
        if self.labels and self.series.components == 1:
            return (0,)
        return section.background if self.own else survey(image).background


def _spread(count: int) -> list[int]:
    """Indices of up to 24 sections, evenly spread."""
    return np.unique(np.linspace(0, count - 1, 24).round().astype(int)).tolist()
