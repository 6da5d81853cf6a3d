"""Replaying a result on files."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import SimpleITK as sitk

from .core.geometry import Grid, to_image
from .core.labels import holds_labels
from .errors import InputError
from .io.geojson import SUFFIXES as JSON
from .io.movies import Movie, holds_frames, open_movie
from .io.opening import SeriesLike, open_series
from .io.paths import is_folder
from .io.record import Record, read_record
from .io.series import Series, Source, section_grid
from .io.staging import REPORT, staged_file, staged_folder
from .io.table import SUFFIXES as TABLES
from .io.volume import check_writable, write_image, write_movie, write_volume
from .progress import Progress, counted, silent
from .results.annotations import annotations_in, carry_annotations
from .results.counterparts import ABSENT
from .results.resampler import Resampler, resample_movie
from .results.separate import write_sections
from .workers import Scheduler, workers_of


class Applied(str):
    """What was carried: "points", "labels" or "intensities"."""

    unit = ""  # in which points were read
    absent: Sequence[int] = ()  # the sections for which no image was given


def apply(
    result: str | os.PathLike[str],
    source: SeriesLike,
    output: str | os.PathLike[str],
    *,
    labels: bool | None = None,
    inverse: bool = False,
    units: str | None = None,
    overwrite: bool = False,
    scheduler: Scheduler = None,
    progress: Progress = silent,
) -> Applied:
    """Carry images, points or outlines through a result folder, a section at a time.

    Args:
        result, source, output: The folder, what to carry through it, and the file to write. The
            source is images, a time series, a table, GeoJSON files or 3D Slicer's markups. For a
            stack, an output with no suffix is a folder that gets a file for each section.
        labels: Whether values must stay exact. By default labels are recognised. A warning names
            those that do not reach the output.
        inverse: Whether to go from the aligned space to the inputs.
        units: That of a table whose header states none: "px", or a length such as "um".

    Returns:
        What was carried: "points", "labels" or "intensities".

    Example:
        >>> import tempfile
        >>> from skimage.data import camera
        >>> from itkcnnreg import register
        >>> pair = register(camera()[20:200, 10:200], camera()[:200, :200], transform="translation")
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     pair.save(f"{folder}/out")
        ...     apply(f"{folder}/out", camera()[:200, :200], f"{folder}/moved.png")
        'intensities'
    """
    record, output = read_record(Path(result)), Path(output)
    protected = {Path(place) for each in record.sought().values() for place in each.places}
    protected.add(Path(result, REPORT))
    if inverse and record.kind == "movie":
        raise InputError(
            f"{result}: to carry labels or points of the atlas through a movie, give them to track"
        )
    if files := annotations_in(source):
        applied, inputs = Applied("points"), [*files, *protected]
        applied.unit, write = carry_annotations(record, files, output, inverse, units)
        with staged_file(output, overwrite=overwrite, inputs=inputs) as staged:
            write(staged)
        return applied

    if units:
        raise InputError("--units is for tables of points; images state their own spacing")
    if output.suffix.lower() in (*TABLES, *JSON):
        raise InputError(f"{output}: can only be made from a table of points, or annotations")
    if record.kind == "movie" or (record.kind == "pair" and holds_frames(source, record.dimension)):
        movie = open_movie(source, labels=bool(labels))
        if labels is None:
            frame = movie.read(min(record.settings.get("atlas", 0), len(movie) - 1))
            slices = frame.reshape(-1, *frame.shape[-3:])
            labels = holds_labels(to_image(each, section_grid(movie.grid)) for each in slices)
        grid, moved = _carry_frames(record, movie, labels, inverse)
        protected |= {Path(each.path) for each in movie.sources if each.path}
        frames = counted(moved, "Writing", len(movie), progress)
        calibrated = record.calibrated or (record.kind == "pair" and movie.calibrated)
        with staged_file(output, overwrite=overwrite, inputs=protected) as staged:
            notes = calibrated, movie.time_step, movie.channels, labels
            write_movie(staged, frames, len(movie), grid, movie.dtype, movie.components, *notes)
        return Applied("labels" if labels else "intensities")

    separate = record.kind == "stack" and (not output.suffix or is_folder(output))
    if not separate:
        check_writable(output, png=len(record.output.size) == 2)
    resampler = Resampler.of_other(record, source, labels, inverse)
    series, applied = resampler.series, Applied("labels" if resampler.labels else "intensities")
    applied.absent = [index for index, each in enumerate(series.sources) if each is ABSENT]
    protected |= {Path(each.path) for each in series.sources if each.path}
    if separate:
        folder = staged_folder(output, overwrite=overwrite, inputs=protected)
        with folder as staged, workers_of(scheduler) as workers:
            write_sections(staged, record, resampler, workers, progress)
        return applied
    with staged_file(output, overwrite=overwrite, inputs=protected) as staged:
        if output.suffix.lower() == ".png":
            write_image(staged, resampler.image())
        else:
            with workers_of(scheduler) as workers:
                bands = counted(resampler.bands(workers), "Writing", resampler.count(), progress)
                write_volume(
                    *(staged, bands, resampler.output, series.dtype, series.components),
                    calibrated=record.calibrated or (series.calibrated and not record.guided),
                    labels=resampler.labels,
                    channels=series.channels,
                    time_step=series.time_step,
                )
    return applied


def _carry_frames(
    record: Record, movie: Movie, labels: bool, inverse: bool
) -> tuple[Grid, Iterator[np.ndarray]]:
    """The output's grid and frames. Through a pair's result, every frame moves alike."""
    if record.kind == "movie":
        return record.canvas, resample_movie(record, movie, labels)

    def frame(index: int) -> Series:
        series = open_series(to_image(movie.read(index), movie.grid))
        sources = [Source(movie.sources[index].path, None)] * len(series)
        return replace(series, sources=sources, calibrated=movie.calibrated)

    first = Resampler.of_other(record, frame(0), labels, inverse)
    through = replace(first.record, transforms=[*first.record.transforms])  # inverted only once

    def moved(index: int) -> np.ndarray:
        series = frame(index).as_volume() if record.dimension == 3 else frame(index)
        return sitk.GetArrayFromImage(
            replace(first, record=through, series=series, given=series).image()
        )

    return first.output, map(moved, range(len(movie)))
