"""Opening a result folder."""

import os
from dataclasses import replace
from pathlib import Path

from ..errors import InputError
from ..io.matches import MATCHES, MatchBook
from ..io.opening import open_series
from ..io.paths import is_folder
from ..io.record import MODEL, Record, read_record
from .counterparts import cut_alike, in_order_of
from .movie import Tracking
from .pair import Registration
from .stack import AlignedStack


def load(
    folder: str | os.PathLike[str], *, source: str | os.PathLike[str] | None = None
) -> AlignedStack | Registration | Tracking:
    """Open a result folder.

    Args:
        folder: One that `save` or a command wrote.
        source: The folder or file to which its input has gone.

    Returns:
        What `align_stack`, `register` or `track` had returned.
    """
    if source is not None and not Path(source).exists():
        raise InputError(f"{source}: no such file or folder")
    given = None if source is None else Path(source).absolute()
    record = read_record(Path(folder), source=given)
    record = _with_source(record, given) if given else record
    model = Path(folder, MODEL).absolute()
    if record.kind == "pair":
        return Registration(record)
    if record.kind == "movie":
        from ..networks.model import load_model  # torch is slow to load, and no other needs it

        return Tracking.stored(record, load_model(model), Path(folder))
    book = MatchBook.read(Path(folder, MATCHES))
    return AlignedStack(record, None, book, model.read_bytes() if model.exists() else None)


def _with_source(record: Record, source: Path) -> Record:
    """A stack that was made from images in memory takes the files that are there."""
    if record.kind == "stack" and not record.files():
        series = open_series(source)
        sources = (cut_alike if record.split else in_order_of)(record, series).sources
        rows = [replace(s, source=new) for s, new in zip(record.sections, sources, strict=True)]
        return replace(record, sections=rows)
    home = source if is_folder(source) else source.parent
    inputs, held = dict(record.inputs), False
    for path, each in inputs.items():
        if there := [p for p in each.places if Path(p).is_relative_to(home) and Path(p).exists()]:
            inputs[path], held = each._replace(places=tuple(there)), True
    if not held:
        name = record.sections[0].source.name
        raise InputError(f"{source}: holds none of the result's files, such as {name}")
    return replace(record, inputs=inputs)
