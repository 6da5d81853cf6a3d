"""Writing OME-TIFF."""

import json
import math
import uuid
from collections import deque
from collections.abc import Iterable, Iterator
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import tifffile

from ..core.geometry import Grid
from ..errors import InputError
from .stored import band_height
from .tiff import MARK

_TILE = 512


def write_tiff(
    path: Path,
    bands: Iterable[np.ndarray],
    grid: Grid,
    dtype: np.dtype,
    components: int,
    calibrated: bool,
    frames: int | None = None,
    time_step: float | None = None,
) -> None:
    """Planes that come in several bands are written in tiles, with their channels interleaved."""
    if dtype.kind != "f" and dtype.itemsize == 8:
        raise InputError(f"{path}: OME-TIFF cannot hold 64-bit integers; use .nii.gz or .mha")
    width, height, depth = (*grid.size, 1)[:3]
    geometry = json.dumps({k: getattr(grid, k) for k in ("spacing", "origin", "direction")})
    is_rgb, tiled = components == 3 and dtype == np.uint8, band_height(grid) < height
    together = is_rgb or (tiled and components > 1)
    metadata: dict[str, Any] = {
        "axes": "TZYXS" if together else "TZCYX",
        "Description": MARK + geometry,
        "UUID": str(uuid.uuid5(uuid.NAMESPACE_OID, f"{grid}{dtype}{components}")),
    }
    if calibrated:
        sizes = zip("XYZ", grid.spacing, strict=False)
        metadata |= {f"PhysicalSize{axis}": size * 1000 for axis, size in sizes}
    if time_step:
        metadata |= {"TimeIncrement": time_step, "TimeIncrementUnit": "s"}
    parts = iter(bands) if together else (b[..., c] for b in bands for c in range(components))
    plane = (height, width, components) if together else (components, height, width)
    tifffile.imwrite(
        path,
        _tiles(parts) if tiled else chain(parts),  # which tifffile cannot close
        shape=(frames or 1, depth, *plane),
        dtype=dtype,
        photometric="rgb" if is_rgb else "minisblack",
        planarconfig="contig" if together else None,
        tile=(_TILE, _TILE) if tiled else None,
        ome=True,
        metadata=metadata,
        bigtiff=(frames or 1) * math.prod(grid.size) * components * dtype.itemsize > 3.5e9,
        compression="zlib",
        compressionargs={"level": 1},
    )
    deque(parts, 0)  # tifffile stops at the last tile, but their maker may have more to do


def _tiles(bands: Iterable[np.ndarray]) -> Iterator[np.ndarray]:
    for band in bands:
        for top in range(0, len(band), _TILE):
            for left in range(0, band.shape[1], _TILE):
                yield band[top : top + _TILE, left : left + _TILE].copy()
