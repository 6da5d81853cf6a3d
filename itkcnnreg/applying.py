"""Replaying a result on files."""

import os
from pathlib import Path

from .core.geometry import to_image
from .core.labels import holds_labels
from .errors import InputError
from .io.movies import open_movie
from .io.opening import SeriesLike
from .io.ordering import is_listing
from .io.record import read_record
from .io.series import section_grid
from .io.staging import REPORT, staged_file
from .io.table import SUFFIXES as TABLES
from .io.table import read_table, write_table
from .io.volume import check_writable, write_image, write_movie, write_volume
from .progress import Progress, counted, silent
from .results.points import table_to_aligned, table_to_source
from .results.resampler import Resampler, resample_movie
from .workers import Scheduler, workers_of


class Applied(str):
    """What was carried: "points", "labels" or "intensities"."""

    unit = ""  # in which points were read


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
    """Carry images or a table of points through a result folder, a section at a time.

    Args:
        result, source, output: The folder, what to carry through it, and the file to write.
        labels: Whether values must stay exact. By default labels are recognised. A warning names
            those that do not reach the output.
        inverse: Whether to go from the aligned space to the inputs.
        units: That of a table whose header states none: "px", or a length such as "um".

    Returns:
        What was carried: "points", "labels" or "intensities".
    """
    record, output = read_record(Path(result)), Path(output)
    protected = {Path(place) for each in record.sought().values() for place in each.places}
    protected.add(Path(result, REPORT))
    if inverse and record.kind == "movie":
        raise InputError(
            f"{result}: to carry labels or points of the atlas through a movie, give them to track"
        )
    if isinstance(source, str | os.PathLike) and _is_table(Path(source)):
        if output.suffix.lower() not in TABLES:
            raise InputError(f"{output}: points are written as .csv or .tsv")
        applied, carry = Applied("points"), table_to_source if inverse else table_to_aligned
        table, applied.unit = carry(record, read_table(source), units)
        with staged_file(output, overwrite=overwrite, inputs=[source, *protected]) as staged:
            write_table(staged, table)
        return applied

    if units:
        raise InputError("--units is for tables of points; images state their own spacing")
    if output.suffix.lower() in TABLES:
        raise InputError(f"{output}: a table can only be made from a .csv, .tsv or .txt of points")
    if record.kind == "movie":
        movie, count = open_movie(source, labels=bool(labels)), len(record.sections)
        if labels is None:
            frame = movie.read(min(record.settings["atlas"], len(movie) - 1))
            slices = frame.reshape(-1, *frame.shape[-3:])
            labels = holds_labels(to_image(each, section_grid(movie.grid)) for each in slices)
        protected |= {Path(each.path) for each in movie.sources if each.path}
        frames = counted(resample_movie(record, movie, labels), "Writing", count, progress)
        with staged_file(output, overwrite=overwrite, inputs=protected) as staged:
            pixel = movie.dtype, movie.components, record.calibrated
            write_movie(staged, frames, count, record.canvas, *pixel, movie.time_step)
        return Applied("labels" if labels else "intensities")

    check_writable(output, png=len(record.output.size) == 2)
    resampler = Resampler.of_other(record, source, labels, inverse)
    series = resampler.series
    protected |= {Path(each.path) for each in series.sources if each.path}
    with staged_file(output, overwrite=overwrite, inputs=protected) as staged:
        if output.suffix.lower() == ".png":
            write_image(staged, resampler.image())
        else:
            with workers_of(scheduler) as workers:
                bands = counted(resampler.bands(workers), "Writing", resampler.count(), progress)
                layout = resampler.output, series.dtype, series.components
                calibrated = record.calibrated or series.calibrated
                write_volume(staged, bands, *layout, calibrated=calibrated, labels=resampler.labels)
    return Applied("labels" if resampler.labels else "intensities")


def _is_table(path: Path) -> bool:
    return path.suffix.lower() in TABLES and not is_listing(path)
