"""Writing each section of a stack as a file of its own, under its own name."""

import re
from pathlib import Path

from ..io.record import Record
from ..io.series import Series, Source
from ..io.volume import write_volume
from ..progress import Progress, counted
from ..workers import Workers
from .counterparts import own_stems
from .resampler import Resampler


def write_sections(
    folder: Path, record: Record, resampler: Resampler, workers: Workers, progress: Progress
) -> None:
    """`record` is the stack's own, whichever way the `resampler` goes."""
    folder.mkdir(exist_ok=True)
    sources, series = [section.source for section in record.sections], resampler.series
    stems, each = own_stems(sources), [*resampler.one_by_one()]
    for index, one in counted(each, "Writing sections", len(each), progress):
        write_volume(
            folder / f"{stems[index]}{_suffix(sources[index], series)}",
            *(one.bands(workers), one.output, series.dtype, series.components),
            calibrated=record.calibrated or series.calibrated,
            labels=one.labels,
            channels=series.channels,
        )


def _suffix(source: Source, series: Series) -> str:
    """The source's own, unless that format would change the pixels or cannot be written."""
    name = Path(source.path or "").name
    if own := re.search(r"(\.ome)?\.tiff?$|\.nii(\.gz)?$|\.mha$|\.nrrd$", name, re.IGNORECASE):
        return own[0].lower()
    picture = re.search(r"\.(png|jpe?g|bmp)$", name, re.IGNORECASE)
    return (
        ".png"
        if picture and series.dtype in ("u1", "u2") and series.components in (1, 3)
        else ".tif"
    )
