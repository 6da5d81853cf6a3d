"""What the results of `register` and `align_stack` share."""

import os
from collections import deque
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import cast

import numpy as np
import SimpleITK as sitk

from ..core.displacement import displacements
from ..core.geometry import Grid
from ..errors import InputError
from ..io.record import Record, numbered, write_record
from ..io.series import Series, SeriesLike, Source, open_series
from ..io.staging import staged_folder
from ..io.stored import band_height
from ..io.volume import FORMATS, check_writable, write_volume
from ..options import Format, check_choices
from ..progress import Progress, counted, silent
from ..report.page import write_page
from ..report.previews import Previews
from ..stack.filling import sources_of
from ..workers import Scheduler, Workers, background, workers_of
from .resampler import InverseResampler, Resampler
from .result import Result


class ResampledResult(Result):
    """Transforms from the aligned space to each input image, with what is needed to apply them."""

    def __init__(
        self, record: Record, series: Series | None = None, fixed: Series | None = None
    ) -> None:
        super().__init__(record, series is not None)
        self._series, self._fixed = series, fixed

    def resample(
        self, images: SeriesLike | None = None, *, labels: bool | None = None, inverse: bool = False
    ) -> sitk.Image:
        """The aligned image, from the registered images or from others that show the same fields.

        Those may have another pixel type and another resolution. Labels keep their exact values;
        they are recognised unless `labels` says otherwise. `inverse` takes an image of the aligned
        space back onto the inputs' pixels.
        """
        if images is not None:
            return (
                (InverseResampler if inverse else Resampler)
                .of_other(self.record, images, labels)
                .image()
            )
        if inverse:
            raise InputError("inverse needs an image of the aligned space")
        series = self._own()
        return Resampler.of_own(self.record, series, bool(labels)).image()

    def displacement(self, index: int = 0) -> sitk.Image:
        """A section's whole transform as a vector image on the aligned grid, in physical units."""
        return displacements(self.record.transforms[index], self.record.canvas)

    @check_choices
    def save(
        self,
        folder: str | os.PathLike[str],
        *,
        format: Format = "nii.gz",
        fields: bool = False,
        inverses: bool | None = None,
        overwrite: bool = False,
        scheduler: Scheduler = None,
        progress: Progress = silent,
    ) -> None:
        """Write the aligned image, the transforms and the report, whole or not at all.

        `fields` adds each transform as a vector image, and `inverses` its inverse, which by default
        only a deformable stack gets. `scheduler` is as in `align_stack`.
        """
        series = self._for_saving()
        if self.record.files("fixed"):
            self._check_sources("fixed")
        record, resampler, fixed = self.record, Resampler.of_own(self.record, series), self._fixed
        check_writable(name := f"aligned{FORMATS[format]}")
        small = resampler.series.overview()
        previews = Previews(record, small, fixed and fixed.overview())

        def bands(workers: Workers) -> Iterator[np.ndarray]:
            """Each section is drawn for the report while it is in memory for its plane."""
            waiting = deque(enumerate(record.sections))
            each = resampler.count() // (*record.output.size, 1)[2]
            with background() as start:
                for number, band in enumerate(resampler.bands(workers), 1):
                    yield band
                    while waiting and waiting[0][1].plane < number // each:
                        start(previews.add, small[waiting.popleft()[0]])
                for index, _ in waiting:
                    start(previews.add, small[index])

        with (
            workers_of(scheduler) as workers,
            staged_folder(folder, overwrite=overwrite, inputs=record.files()) as staged,
        ):
            write_volume(
                staged / name,
                counted(bands(workers), "Writing", resampler.count(), progress),
                record.output,
                resampler.series.dtype,
                resampler.series.components,
                calibrated=record.calibrated,
            )
            self._write_more(staged, series, FORMATS[format], progress)
            write_page(staged / "report.html", record, previews)
            write_record(
                staged,
                record,
                Path(folder),
                inverses=record.kind == "stack" if inverses is None else inverses,
            )
            if fields:
                self._write_fields(staged / "fields", "nii.gz" if "ome" in format else format)
            self._check_sources()  # they may have changed meanwhile

    def _for_saving(self) -> Series:
        return self._own()

    def _write_more(self, folder: Path, series: Series, suffix: str, progress: Progress) -> None:
        """The files that only one kind of result has."""

    def _write_fields(self, folder: Path, format: str) -> None:
        folder.mkdir()
        record, canvas = self.record, self.record.canvas
        width, height, *depth = canvas.size
        rows = height if depth else band_height(canvas)
        parts = [
            canvas.window((0, top, 0)[: record.dimension], (width, min(rows, height - top), *depth))
            for top in range(0, height, rows)
        ]
        for index, transform in enumerate(record.transforms):
            vectors = (sitk.GetArrayFromImage(displacements(transform, part)) for part in parts)
            bands = (b for v in vectors for b in v.astype(np.float32).reshape(-1, *v.shape[-3:]))
            path = folder / f"{numbered(record, index)}{FORMATS[format]}"
            write_volume(
                path, bands, canvas, np.float32, record.dimension, calibrated=record.calibrated
            )

    def _own(self) -> Series:
        """The input, once it is known to be unchanged. This may update the record's paths."""
        self._check_sources()
        return cast(Series, self._series)

    def _open(self, role: str) -> tuple[list[Source], list[Grid]]:
        record = self.record
        series = open_series(record.files(role), spacing=record.settings["spacing"])
        if record.dimension == 3:  # slices that were listed lie at equal distances
            series = (series if series.frame else series.take(range(len(series)))).as_volume()
        if role == "fixed":
            self._fixed = series
            return series.sources, series.grids
        grids = [section.grid for section in record.sections]
        self._series = replace(series, grids=grids, calibrated=record.calibrated)
        return series.sources, series.grids

    def _beside(self, volume: Path) -> Iterator[tuple[int, np.ndarray, np.ndarray]]:
        record, saved = self.record, open_series(volume)
        plan = sources_of(record) if record.kind == "stack" else [[(0, 1.0)]] * len(saved)
        (width, height), row = record.output.size[:2], 0
        if (*saved.grids[0].size, len(saved)) != (*record.output.size, 1)[:3]:
            return  # the user has put something else there
        for band in Resampler.of_own(record, cast(Series, self._series)).bands():
            (plane, top), row = divmod(row, height), row + len(band)
            if len(plan[plane]) == 1:
                part = saved.region(plane, (0, top, width, top + len(band)))
                yield plan[plane][0][0], band, np.atleast_3d(sitk.GetArrayFromImage(part))
