"""Writing OME-TIFF."""

import json
import math
import uuid
from collections import deque
from collections.abc import Iterable, Iterator
from itertools import chain, product
from pathlib import Path
from typing import Any

import numpy as np
import tifffile
from isal import isal_zlib

from ..errors import InputError
from ..workers import in_threads
from .raw import by_channel
from .stored import Header, band_height, paste
from .tiffmeta import GEOMETRY_MARK

_TILE = 512  # pixels a side, as slide viewers expect


def write_tiff(path: Path, bands: Iterable[np.ndarray], header: Header) -> None:
    """Planes that come in several bands are written in tiles. Named channels are never RGB."""
    grid, dtype, components, frames = *header[:3], header.frames or 1
    if dtype.kind != "f" and dtype.itemsize == 8:
        raise InputError(f"{path}: OME-TIFF cannot hold 64-bit integers; use .nii.gz or .mha")
    width, height, depth = (*grid.size, 1)[:3]
    if header.time_step and not header.frames:  # a time lapse that was aligned as a stack
        frames, depth = depth, 1
    geometry = json.dumps({k: getattr(grid, k) for k in ("spacing", "origin", "direction")})
    tiled = band_height(grid) < height
    together = header.is_rgb and not header.channels
    metadata: dict[str, Any] = {
        "axes": "TZYXS" if together else "TZCYX",
        "Description": GEOMETRY_MARK + geometry,
        "UUID": str(uuid.uuid5(uuid.NAMESPACE_OID, f"{grid}{dtype}{components}")),
    }
    scale: dict[str, Any] = {}
    if header.calibrated:
        sizes = zip("XYZ", grid.spacing, strict=False)
        metadata |= {f"PhysicalSize{axis}": size * 1000 for axis, size in sizes}
    if header.calibrated and min(grid.spacing[:2]) > 1e-8:  # for programs that do not know OME
        scale = {
            "resolution": [10 / size for size in grid.spacing[:2]],
            "resolutionunit": "CENTIMETER",
        }
    if header.channels:
        metadata["Channel"] = {"Name": list(header.channels)}
    if header.time_step:
        metadata |= {"TimeIncrement": header.time_step, "TimeIncrementUnit": "s"}
    parts = iter(bands) if together else (b[..., c] for b in bands for c in range(components))
    if tiled and not together:
        parts = by_channel(bands, height, path.parent)
    plane = (height, width, components) if together else (components, height, width)
    tifffile.imwrite(
        path,
        _tiles(parts) if tiled else chain(parts),  # which tifffile cannot close
        shape=(frames, depth, *plane),
        dtype=dtype,
        photometric="rgb" if together else "minisblack",
        planarconfig="contig" if together else None,
        tile=(_TILE, _TILE) if tiled else None,
        ome=True,
        metadata=metadata,
        bigtiff=frames * math.prod(grid.size) * components * dtype.itemsize > 3.5e9,
        compression="zlib",
        compressionargs={"level": 1},
        **scale,
    )
    deque(parts, 0)  # tifffile stops at the last tile, but their maker may have more to do


def _tiles(bands: Iterable[np.ndarray]) -> Iterator[bytes]:
    """Compressed by ISA-L, while the next band is made."""
    with in_threads(1) as thread:
        yield from chain.from_iterable(thread(_compressed, zip(bands)))


def _compressed(band: np.ndarray) -> list[bytes]:
    tiles = []
    for top, left in product(*(range(0, side, _TILE) for side in band.shape[:2])):
        paste(tile := np.zeros((_TILE, _TILE, *band.shape[2:]), band.dtype), band, -left, -top)
        tiles.append(isal_zlib.compress(tile.data, 2))
    return tiles
