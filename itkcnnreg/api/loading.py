"""Opening a result folder."""

import os
from pathlib import Path

from ..io.matches import MATCHES, MatchBook
from ..io.record import read_record
from .aligned import AlignedStack
from .results import Registration
from .tracked import Tracking


def load(folder: str | os.PathLike[str]) -> AlignedStack | Registration | Tracking:
    """Open a result folder."""
    record = read_record(Path(folder))
    if record.kind == "stack":
        return AlignedStack(record, None, MatchBook.read(Path(folder, MATCHES)))
    return Registration(record) if record.kind == "pair" else Tracking.stored(record, Path(folder))
