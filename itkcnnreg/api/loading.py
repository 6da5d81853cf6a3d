"""Opening a result folder."""

import os
from pathlib import Path
from typing import TYPE_CHECKING

from ..io.matches import MATCHES, MatchBook
from ..io.record import read_record
from .aligned import AlignedStack
from .registered import Registration

if TYPE_CHECKING:
    from .tracked import Tracking


def load(folder: str | os.PathLike[str]) -> "AlignedStack | Registration | Tracking":
    """Open a result folder."""
    record = read_record(Path(folder))
    if record.kind == "stack":
        return AlignedStack(record, None, MatchBook.read(Path(folder, MATCHES)))
    if record.kind == "pair":
        return Registration(record)
    from .tracked import Tracking  # which loads torch, for its model

    return Tracking.stored(record, Path(folder))
