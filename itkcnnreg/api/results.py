"""What `register` and `align_stack` return, and `load` reads back."""

import os
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import SimpleITK as sitk
from numpy.typing import ArrayLike

from ..errors import InputError
from ..geometry import to_3d
from ..io.record import Record, Section, read_record, write_record
from ..io.series import Series, SeriesLike, open_series
from ..io.staging import staged_folder
from ..io.volume import FORMATS, write_volume
from ..options import Format, check_choices
from ..progress import Progress, counted, silent
from ..report.page import write_page
from ..report.previews import Previews
from ..stack.points import to_aligned, to_source
from ..stack.replay import Replay


class Result:
    """Transforms from the aligned space to each input image, with what is needed to apply them."""

    def __init__(
        self, record: Record, series: Series | None = None, fixed: Series | None = None
    ) -> None:
        self.record, self._series, self._fixed = record, series, fixed

    def resample(
        self, images: SeriesLike | None = None, *, labels: bool | None = None
    ) -> sitk.Image:
        """The aligned image, from the registered images or from others that show the same fields.

        Those may have another pixel type and another resolution. Labels keep their exact values;
        they are recognised unless `labels` says otherwise.
        """
        if images is None:
            return Replay.of_own(self.record, self._own(), bool(labels)).image()
        return Replay.of_other(self.record, images, labels).image()

    @check_choices
    def save(
        self,
        folder: str | os.PathLike[str],
        *,
        format: Format = "nii.gz",
        overwrite: bool = False,
        progress: Progress = silent,
    ) -> None:
        """Write the aligned image, the transforms and the report, whole or not at all."""
        record, replay = self.record, Replay.of_own(self.record, self._own())
        fixed_path = record.settings.get("fixed")
        fixed = self._fixed or (open_series(fixed_path) if fixed_path else None)
        inputs = {section.source.path for section in record.sections} | {fixed_path}
        with staged_folder(folder, overwrite=overwrite, inputs=filter(None, inputs)) as staged:
            previews = Previews(record, replay.series, fixed)
            images = counted(replay.images(), "Writing", len(record.sections), progress)
            write_volume(
                staged / f"aligned{FORMATS[format]}",
                replay.planes(map(previews.add, images)),
                record.output,
                replay.series.dtype,
                replay.series.components,
                calibrated=record.calibrated,
            )
            write_page(staged / "report.html", record, previews)
            write_record(staged, record)

    def _own(self) -> Series:
        if self._series is None:
            paths = list(dict.fromkeys(section.source.path for section in self.record.sections))
            if None in paths:
                raise InputError(
                    "this result was made from images in memory; pass them to resample"
                )
            files = [Path(path) for path in paths if path]
            if moved := next((file for file in files if not file.exists()), None):
                raise InputError(
                    f"{moved}: is no longer there; pass the images to resample or apply"
                )
            self._series = open_series(files, spacing=self.record.settings["spacing"])
        return self._series


class AlignedStack(Result):
    @property
    def transforms(self) -> list[sitk.Transform]:
        """One for each section, in order."""
        return self.record.transforms

    @property
    def transforms_3d(self) -> list[sitk.Euler3DTransform]:
        """The same in the volume's space, for tools that take only 3D transforms."""
        return [to_3d(each, self.record.canvas, self.record.output) for each in self.transforms]

    @property
    def sections(self) -> list[Section]:
        """Each section's source, status, confidence, plane and geometry."""
        return self.record.sections

    @property
    def confidence(self) -> np.ndarray:
        return np.array([section.confidence for section in self.sections])

    @property
    def flagged(self) -> list[int]:
        """The indices of the sections that need a look."""
        return [index for index, section in enumerate(self.sections) if section.status != "ok"]

    def to_volume(self, sections: int | Sequence[int], pixels: ArrayLike) -> np.ndarray:
        """Physical points (n, 3) of the volume from (x, y) pixels (n, 2) of sections."""
        return to_aligned(self.record, sections, pixels)

    def to_sections(self, points: ArrayLike) -> tuple[np.ndarray, np.ndarray]:
        """The section (n,) and pixel (n, 2) of volume points; -1 and NaN where no section lies."""
        return to_source(self.record, points)


class Registration(Result):
    @property
    def transform(self) -> sitk.Transform:
        """From physical points of the fixed image to those of the moving image."""
        return self.record.transforms[0]

    @property
    def confidence(self) -> float:
        """From 0 to 1; below one half the result needs a look."""
        return self.record.sections[0].confidence

    @property
    def status(self) -> str:
        return self.record.sections[0].status


def load(folder: str | os.PathLike[str]) -> AlignedStack | Registration:
    """Open a result folder."""
    record = read_record(Path(folder))
    return AlignedStack(record) if record.kind == "stack" else Registration(record)
