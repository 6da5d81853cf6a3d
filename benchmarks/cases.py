"""The volumes that the benchmarks cut up."""

from pathlib import Path

import numpy as np

from itkcnnreg.benchmarking.stacks import SIDE, cut
from itkcnnreg.io.opening import open_series
from itkcnnreg.synthetic.specimen import larva


def load_volume(path: Path | None, sections: int) -> np.ndarray:
    """The planes of the stack trial, from an aligned volume or else of a generated larva."""
    return larva(sections, SIDE) if path is None else cut(open_series(path), sections)
