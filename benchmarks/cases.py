"""The volumes that the benchmarks cut up, and the ways in which the sections are misplaced."""

from pathlib import Path

import numpy as np
from scipy import ndimage as ndi

from itkcnnreg.core.grey import resize, to_grey
from itkcnnreg.io.opening import open_series
from itkcnnreg.synthetic.specimen import larva

SIDE = 300
CASES = {
    "aligned": {"angle": 0, "shift": 0},
    "jitter": {"angle": 15, "shift": 15},
    "rough": {"angle": 180, "shift": 30, "damaged": True},
}


def load_volume(path: Path | None, sections: int) -> np.ndarray:
    """At most `sections` evenly spaced planes from 0 to 1, the tissue filling 65% of the frame.

    The file must be an aligned volume, since its own alignment is taken as the truth.
    """
    if path is None:
        return larva(sections, SIDE)
    volume = np.stack([to_grey(image) for image in open_series(path)])
    volume -= np.median(volume[:, [0, -1]])
    volume *= np.sign(volume.sum())
    volume = (volume / np.quantile(volume, 0.999)).clip(0, 1).astype(np.float32)
    tissue = ndi.binary_opening(volume > 0.15)
    areas = tissue.sum((1, 2))
    first, last = np.flatnonzero(areas > 0.15 * areas.max())[[0, -1]]
    chosen = np.arange(first, last + 1, -(-(last + 1 - first) // sections))
    rows, columns = np.nonzero(tissue[chosen].any(0))
    half = max(np.ptp(rows), np.ptp(columns)) / 0.65 / 2
    pad = int(half) + 1
    x, y = ((each.min() + each.max() + 1) / 2 + pad for each in (columns, rows))
    box = x - half, y - half, x + half, y + half
    return np.stack([resize(np.pad(volume[k], pad), (SIDE, SIDE), box) for k in chosen])
