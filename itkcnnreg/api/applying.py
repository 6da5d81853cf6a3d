"""Replaying a result on files."""

import os
from pathlib import Path
from typing import Literal

from ..errors import InputError
from ..io.record import read_record
from ..io.series import SeriesLike
from ..io.staging import REPORT, staged_file
from ..io.table import read_table, write_table
from ..io.volume import check_writable, write_image, write_volume
from ..progress import Progress, counted, silent
from ..stack.points import table_to_aligned, table_to_source
from ..stack.replay import Replay, ReplayBack

_TABLES = (".csv", ".tsv", ".txt")


def apply(
    result: str | os.PathLike[str],
    source: SeriesLike,
    output: str | os.PathLike[str],
    *,
    labels: bool | None = None,
    inverse: bool = False,
    overwrite: bool = False,
    progress: Progress = silent,
) -> Literal["points", "labels", "intensities"]:
    """Carry images or a table of points through a result folder, and say which they were.

    Images are written a section at a time. `inverse` goes from the aligned space to the inputs.
    """
    record, output = read_record(Path(result)), Path(output)
    protected = {
        Path(result, REPORT),
        *(Path(s.source.path) for s in record.sections if s.source.path),
    }
    if isinstance(source, str | os.PathLike) and Path(source).suffix.lower() in _TABLES:
        if output.suffix.lower() not in _TABLES:
            raise InputError(f"{output}: points are written as .csv or .tsv")
        table = (table_to_source if inverse else table_to_aligned)(record, read_table(source))
        with staged_file(output, overwrite=overwrite, inputs=[source, *protected]) as staged:
            write_table(staged, table)
        return "points"

    if output.suffix.lower() in _TABLES:
        raise InputError(f"{output}: a table can only be made from a .csv, .tsv or .txt of points")
    check_writable(output, png=len(record.output.size) == 2)
    replay = (ReplayBack if inverse else Replay).of_other(record, source, labels)
    series = replay.series
    protected |= {Path(each.path) for each in series.sources if each.path}
    with staged_file(output, overwrite=overwrite, inputs=protected) as staged:
        if len(record.output.size) == 2:
            write_image(staged, replay.image())
        else:
            planes = replay.planes(counted(replay.images(), "Writing", len(series), progress))
            write_volume(
                staged,
                planes,
                replay.output,
                series.dtype,
                series.components,
                calibrated=replay.calibrated,
            )
    return "labels" if replay.labels else "intensities"
