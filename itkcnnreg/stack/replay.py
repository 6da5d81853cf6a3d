"""Resampling images through a result: its own, another channel, another resolution or labels."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Self

import numpy as np
import SimpleITK as sitk

from ..errors import InputError
from ..geometry import Grid
from ..io.record import Record
from ..io.series import Series, SeriesLike, open_series
from ..preprocess.labels import holds_labels
from ..preprocess.survey import survey
from ..resample import resample


@dataclass(frozen=True)
class Replay:
    record: Record
    series: Series
    labels: bool
    own: bool  # whether these are the images that were registered
    factors: np.ndarray  # how many times finer they are, in x and y

    @classmethod
    def of_own(cls, record: Record, series: Series) -> Self:
        return cls(record, series, labels=False, own=True, factors=_factors(record, series))

    @classmethod
    def of_other(cls, record: Record, source: SeriesLike, labels: bool | None) -> Self:
        """Images that show the same fields of view, edge to edge, as those registered."""
        series = open_series(source, labels=bool(labels))
        factors = _factors(record, series)
        if labels is None:
            labels = holds_labels(series[k] for k in _spread(len(series)))
            series = open_series(source, labels=True) if labels else series
        return cls(record, series, labels, False, factors)

    @property
    def output(self) -> Grid:
        return self.record.output.finer([*self.factors, 1][: len(self.record.output.size)])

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
            background = section.background if self.own else self._background(image)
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

    def _background(self, image: sitk.Image) -> tuple[float, ...]:
        if self.labels and self.series.components == 1:
            return (0,)
        return survey(image).background


def _spread(count: int) -> list[int]:
    """Indices of up to 24 sections, evenly spread."""
    return np.unique(np.linspace(0, count - 1, 24).round().astype(int)).tolist()


def _factors(record: Record, series: Series) -> np.ndarray:
    sections, first = record.sections, series.sources[0]
    if len(series) != len(sections):
        raise InputError(
            f"{first.path or 'the input'}: is part of {len(series)} section(s), "
            f"but the result has {len(sections)}"
        )
    planes = [section.plane for section in sections]
    if series.missing and record.missing and series.planes != planes:
        raise InputError(
            f"{first.path}: its series lacks sections {series.missing}, "
            f"but the aligned one lacked {record.missing}"
        )
    sizes, known = (
        np.array([g.size for g in gs]) for gs in (series.grids, [s.grid for s in sections])
    )
    factors = np.median(sizes / known, 0)
    # A reduced copy's size is rounded, so allow a pixel and a half of the coarser image.
    scale = sizes.sum() / known.sum() if (sizes != known).any() else 1
    wrong = (np.abs(sizes - scale * known) > 1.5 * max(scale, 1)).any(1)
    if np.allclose(factors, 1) and (sizes != known).any():
        wrong = (sizes != known).any(1)
    if wrong.any():
        index = int(wrong.argmax())
        source, (width, height) = series.sources[index], sizes[index]
        raise InputError(
            f"{source.path or source.name}: is {width}×{height}, so it does not show the same "
            f"field as {sections[index].source.name} ({known[index, 0]}×{known[index, 1]})"
        )
    return factors
