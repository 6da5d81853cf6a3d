"""What pairs, stacks and movies share: resampling and saving, from inputs that have not changed."""

import os
from collections import Counter, deque
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, get_args

import numpy as np
import SimpleITK as sitk
from scipy import ndimage as ndi

from ..core.displacement import displacements
from ..core.geometry import Grid
from ..errors import InputError
from ..io.opening import SeriesLike, open_series
from ..io.record import Record, Section, numbered, write_record
from ..io.series import Series, Source
from ..io.sources import fingerprinted, found, has_changed
from ..io.staging import staged_folder
from ..io.stored import band_height
from ..io.transforms import Lazy
from ..io.volume import FORMATS, check_writable, write_volume
from ..options import Format
from ..progress import Progress, counted, silent
from ..report.page import write_page
from ..report.previews import Previews
from ..report.wording import with_reasons
from ..stack.filling import sources_of
from ..workers import Scheduler, Workers, background, workers_of
from .counterparts import cut_alike
from .resampler import Resampler
from .separate import write_sections


class Result:
    """Transforms from the aligned space to each input image, with what is needed to apply them."""

    _formats = get_args(Format)

    def __init__(self, record: Record, moving: Any = None, fixed: Series | None = None) -> None:
        """The inputs are given, opened, if the result has just been made from them."""
        if moving and not record.inputs:
            record = replace(record, inputs=fingerprinted(record.files()))
        self.record, self._opened = with_reasons(record), {"moving": moving, "fixed": fixed}

    def __repr__(self) -> str:
        record, unit = self.record, "frames" if self.record.kind == "movie" else "sections"
        counts = Counter(section.status for section in record.sections).most_common()
        statuses = ", ".join(f"{count} {status}" for status, count in counts)
        size = "×".join(map(str, record.output.size))
        return f"<{type(self).__name__}: {len(record.sections)} {unit} ({statuses}) on {size}>"

    @property
    def sections(self) -> list[Section]:
        """Each moving image's source, status, confidence, reason, plane and geometry."""
        return self.record.sections

    @property
    def transforms(self) -> Sequence[sitk.Transform]:
        """For each moving image, from physical points of the aligned space to its own."""
        transforms = self.record.transforms
        return transforms if isinstance(transforms, Lazy) else list(transforms)

    @property
    def confidence(self) -> np.ndarray:
        """The probability that each is placed rightly."""
        return np.array([section.confidence for section in self.sections])

    @property
    def flagged(self) -> list[int]:
        """The indices of those that need a look."""
        return [index for index, section in enumerate(self.sections) if section.flagged]

    def resample(
        self, images: SeriesLike | None = None, *, labels: bool | None = None, inverse: bool = False
    ) -> sitk.Image:
        """The aligned image, from the registered images or from others that show the same fields.

        Those may have another pixel type and another resolution. Labels keep their exact values;
        they are recognised unless `labels` says otherwise. `inverse` takes an image of the aligned
        space back onto the inputs' pixels.
        """
        if images is not None:
            return Resampler.of_other(self.record, images, labels, inverse).image()
        if inverse:
            raise InputError("inverse needs an image of the aligned space")
        series = self._input()
        return Resampler(self.record, series, bool(labels)).image()

    def displacement(self, index: int = 0) -> sitk.Image:
        """A section's whole transform as a vector image on the aligned grid, in physical units."""
        return displacements(self.record.transforms[index], self.record.canvas)

    def save(
        self,
        folder: str | os.PathLike[str],
        *,
        format: Format = "nii.gz",
        fields: bool = False,
        inverses: bool | None = None,
        sections: bool = False,
        transform_files: bool = False,
        overwrite: bool = False,
        scheduler: Scheduler = None,
        progress: Progress = silent,
    ) -> None:
        """Write the aligned image, the transforms and the report, whole or not at all.

        `fields` adds each transform as a vector image, and `inverses` its inverse, which by default
        a deformable stack and a movie get. `sections` adds a file for each aligned section of a
        stack, under its own name. `scheduler` is as in `align_stack`. A movie also gets
        its labels, traces, motion and model. If it has over 2,000 frames and no fields, its
        transforms are only in the table of motion, unless `transform_files` asks for one file each.
        """
        if format not in self._formats:
            raise InputError(f"format is {format!r}; choose from {', '.join(self._formats)}")
        moving = self._input()
        if self.record.files("fixed"):
            self._input("fixed")
        record, suffix = self.record, FORMATS[format]
        check_writable(f"aligned{suffix}")
        inputs = filter(None, [*record.files(), *record.settings.get("labels", ())])
        with (
            workers_of(scheduler) as workers,
            staged_folder(folder, overwrite=overwrite, inputs=inputs) as staged,
        ):
            self._write(staged, suffix, moving, workers, progress)
            if sections and record.kind == "stack":
                write_sections(
                    staged / "sections", record, Resampler(record, moving), workers, progress
                )
            inverses = record.kind != "pair" if inverses is None else inverses
            files = transform_files or not self._tabled
            write_record(staged, record, Path(folder), progress, inverses, files, self._kept())
            if fields:
                _write_fields(staged / "fields", record, ".nii.gz" if "ome" in format else suffix)
            self._input()  # it may have changed meanwhile

    @property
    def _tabled(self) -> bool:
        """Whether one table serves in place of the transforms' files."""
        return False

    def _kept(self) -> dict[int, Path]:
        """The earlier folder from which each of some transforms can be copied."""
        return {}

    def _write(
        self, folder: Path, suffix: str, moving: Any, workers: Workers, progress: Progress
    ) -> None:
        """The aligned image and the page, and any files that only one kind of result has."""
        record, fixed = self.record, self._opened["fixed"]
        resampler = Resampler(record, moving)
        small, count = moving.overview(), resampler.count()
        previews = Previews(record, small, fixed and fixed.overview())

        def bands() -> Iterator[np.ndarray]:
            """Each section is drawn for the page while it is in memory for its plane."""
            waiting, each = deque(enumerate(record.sections)), count // (*record.output.size, 1)[2]
            with background() as start:
                for number, band in enumerate(resampler.bands(workers), 1):
                    yield band
                    while waiting and waiting[0][1].plane < number // each:
                        start(previews.add, small.pixels(waiting.popleft()[0])[0])
                for index, _ in waiting:
                    start(previews.add, small.pixels(index)[0])

        path, pixel = folder / f"aligned{suffix}", (moving.dtype, moving.components)
        written = counted(bands(), "Writing", count, progress)
        notes = {"channels": moving.channels, "time_step": moving.time_step}
        write_volume(path, written, record.output, *pixel, calibrated=record.calibrated, **notes)
        write_page(folder / "report.html", record, previews, self._rivals())

    def _rivals(self) -> Sequence[Sequence[np.ndarray]]:
        """The matrices of each section's runner-up poses."""
        return [[*map(np.array, self.record.rivals)]]

    def _input(self, role: str = "moving") -> Any:
        """The moving images, or a pair's fixed one, opened from where they lie unchanged.

        This may update the record's paths.
        """
        record, errors = self.record, []
        inputs = record.sought(role)
        if self._opened[role]:
            found(inputs)
            return self._opened[role]
        if role == "moving" and not all(section.source.path for section in record.sections):
            raise InputError(
                "this result was made from images in memory; pass them to resample or apply, "
                "or give a stack's files with --source"
            )
        hashed = all(each.sha256 for each in inputs.values())
        # With no hashes to go by, each set of places is tried against the saved output.
        for k in range(1 if hashed else max(len(each.places) for each in inputs.values())):
            rest = {p: i._replace(places=i.places[k:] or i.places) for p, i in inputs.items()}
            try:
                self.record = record.relocated(places := found(rest))
                opened = self._open(role)
                if not hashed and role == "moving" and (volume := record.saved_image()):
                    self._check_pixels(opened, volume)
                known = self.record.inputs | fingerprinted(places.values())
                self.record, self._opened[role] = replace(self.record, inputs=known), opened
                return opened
            except InputError as error:
                self.record = record
                errors.append(error)
        raise errors[0]

    def _open(self, role: str) -> Any:
        """The files that the record names, if they are of the sizes that it knows."""
        record, grids = self.record, [section.grid for section in self.sections]
        spacing = record.settings["spacing"]
        if record.kind == "stack":  # a manifest may have overruled the files
            spacing = (*grids[0].spacing, spacing and spacing[2])
        series = open_series(record.files(role), spacing=spacing)
        series = cut_alike(record, series) if record.split else series
        if record.dimension == 3:  # slices that were listed lie at equal distances
            series = (series if series.frame else series.take(range(len(series)))).as_volume()
        check_sizes(series.sources, series.grids, [record.canvas] if role == "fixed" else grids)
        own = replace(series, grids=grids, calibrated=record.calibrated)
        return series if role == "fixed" else own

    def _check_pixels(self, moving: Any, volume: Path) -> None:
        for index, *pair in self._beside(moving, volume):
            channels = min(each.shape[-1] for each in pair)
            now, saved = (np.nan_to_num(each[..., :channels].astype(np.float32)) for each in pair)
            slack = 1e-4 * np.ptp(saved) if pair[1].dtype.kind == "f" else 1
            # Rounding may differ between machines: by a level, or along an edge.
            if now.shape != saved.shape or (
                ndi.minimum_filter(abs(now - saved).max(-1) > slack, 2, axes=(-2, -1)).any()
            ):
                path = str(self.record.sections[index].source.path)
                raise has_changed(path, f"it no longer gives {volume}")

    def _beside(self, moving: Any, volume: Path) -> Iterator[tuple[int, np.ndarray, np.ndarray]]:
        """A section's index, and a part of the output as it comes out now and as it was saved."""
        record, saved = self.record, open_series(volume)
        plan = sources_of(record) * (1 if record.kind == "stack" else len(saved))
        (width, height), row = record.output.size[:2], 0
        if (*saved.grids[0].size, len(saved)) != (*record.output.size, 1)[:3]:
            return  # the user has put something else there
        for band in Resampler(record, moving).bands():
            (plane, top), row = divmod(row, height), row + len(band)
            if len(plan[plane]) == 1:
                part, _ = saved.pixels(plane, (0, top, width, top + len(band)))
                yield plan[plane][0][0], band, part


def check_sizes(sources: Sequence[Source], grids: Sequence[Grid], wanted: list[Grid]) -> None:
    if len(grids) != len(wanted):
        raise has_changed(str(sources[0].path), f"{len(grids)} images, and were {len(wanted)}")
    for source, *pair in zip(sources, grids, wanted, strict=True):
        now, before = ("×".join(map(str, grid.size)) for grid in pair)
        if now != before:
            raise has_changed(str(source.path), f"it is {now}, and was {before}")


def _write_fields(folder: Path, record: Record, suffix: str) -> None:
    folder.mkdir()
    canvas, dimension = record.canvas, record.dimension
    width, height, *depth = canvas.size
    rows = height if depth else band_height(canvas)
    parts = [
        canvas.window((0, top, 0)[:dimension], (width, min(rows, height - top), *depth))
        for top in range(0, height, rows)
    ]
    for index, transform in enumerate(record.transforms):
        vectors = (sitk.GetArrayFromImage(displacements(transform, part)) for part in parts)
        bands = (b for v in vectors for b in v.astype(np.float32).reshape(-1, *v.shape[-3:]))
        path = folder / f"{numbered(record, index)}{suffix}"
        write_volume(path, bands, canvas, np.float32, dimension, calibrated=record.calibrated)
