"""What the results of `register` and `align_stack` share."""

import os
from collections import deque
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import SimpleITK as sitk

from ..displacement import displacements
from ..errors import InputError
from ..io.record import Record, numbered, write_record
from ..io.series import Series, SeriesLike, open_series
from ..io.staging import staged_folder
from ..io.stored import band_height
from ..io.volume import FORMATS, check_writable, write_volume
from ..options import Format, check_choices
from ..progress import Progress, counted, silent
from ..report.page import write_page
from ..report.previews import Previews
from ..stack.replay import Replay, ReplayBack
from ..workers import Scheduler, Workers, background, workers_of


class Result:
    """Transforms from the aligned space to each input image, with what is needed to apply them."""

    def __init__(
        self, record: Record, series: Series | None = None, fixed: Series | None = None
    ) -> None:
        self.record, self._series, self._fixed = record, series, fixed

    def resample(
        self, images: SeriesLike | None = None, *, labels: bool | None = None, inverse: bool = False
    ) -> sitk.Image:
        """The aligned image, from the registered images or from others that show the same fields.

        Those may have another pixel type and another resolution. Labels keep their exact values;
        they are recognised unless `labels` says otherwise. `inverse` takes an image of the aligned
        space back onto the inputs' pixels.
        """
        if images is not None:
            return (ReplayBack if inverse else Replay).of_other(self.record, images, labels).image()
        if inverse:
            raise InputError("inverse needs an image of the aligned space")
        return Replay.of_own(self.record, self._own(), bool(labels)).image()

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
        overwrite: bool = False,
        scheduler: Scheduler = None,
        progress: Progress = silent,
    ) -> None:
        """Write the aligned image, the transforms and the report, whole or not at all.

        `fields` adds each transform as a vector image. `scheduler` is as in `align_stack`.
        """
        record, replay = self.record, Replay.of_own(self.record, self._own())
        fixed_path = record.settings.get("fixed")
        fixed = self._fixed or (self._reopened([fixed_path], "fixed") if fixed_path else None)
        inputs = {section.source.path for section in record.sections} | {fixed_path}
        check_writable(name := f"aligned{FORMATS[format]}")
        small = replay.series.overview()
        previews = Previews(record, small, fixed and fixed.overview())

        def bands(workers: Workers) -> Iterator[np.ndarray]:
            """Each section is drawn for the report while it is in memory for its plane."""
            waiting = deque(enumerate(record.sections))
            each = replay.count() // (*record.output.size, 1)[2]
            with background() as start:
                for number, band in enumerate(replay.bands(workers), 1):
                    yield band
                    while waiting and waiting[0][1].plane < number // each:
                        start(previews.add, small[waiting.popleft()[0]])
                for index, _ in waiting:
                    start(previews.add, small[index])

        with (
            workers_of(scheduler) as workers,
            staged_folder(folder, overwrite=overwrite, inputs=filter(None, inputs)) as staged,
        ):
            write_volume(
                staged / name,
                counted(bands(workers), "Writing", replay.count(), progress),
                record.output,
                replay.series.dtype,
                replay.series.components,
                calibrated=record.calibrated,
            )
            self._write_more(staged, FORMATS[format], progress)
            write_page(staged / "report.html", record, previews)
            write_record(staged, record)
            if fields:
                self._write_fields(staged / "fields", "nii.gz" if "ome" in format else format)

    def _write_more(self, folder: Path, suffix: str, progress: Progress) -> None:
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
        if self._series is None:
            paths = list(dict.fromkeys(section.source.path for section in self.record.sections))
            if None in paths:
                raise InputError(
                    "this result was made from images in memory; pass them to resample"
                )
            self._series = self._reopened([path for path in paths if path], "moving")
        return self._series

    def _reopened(self, paths: list[str], role: str) -> Series:
        paths = self.record.settings.get("slices", {}).get(role, paths)
        if moved := next((path for path in paths if not Path(path).exists()), None):
            raise InputError(
                f"{moved}: is no longer there; put it back, or pass the images to resample or apply"
            )
        series = open_series(paths, spacing=self.record.settings["spacing"])
        return series.as_volume() if self.record.dimension == 3 else series
