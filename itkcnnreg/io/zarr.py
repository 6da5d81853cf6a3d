"""Multiscale OME-Zarr. ome-zarr reads and writes the metadata, and zarr the pixels."""

import asyncio
import logging
import math
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from ..core.geometry import Grid
from ..core.resample import block_means
from ..errors import InputError
from .paths import ZARR_GEOMETRY
from .stored import MILLIMETRES, Box, Header, Level, Stored, itk_dtype, seconds

_CHUNK = 512
_LEVELS = 10  # at most, since bands are only so many times even


def open_zarr(path: Path, labels: bool) -> list[Stored]:
    zarr, ome = libraries(path)
    location = ome.io.parse_url(path)
    node = next(iter(ome.reader.Reader(location)()), None) if location else None
    specs = [s for s in node.specs if isinstance(s, ome.reader.Multiscales)] if node else []
    if not (node and specs):
        raise InputError(f"{path}: is no OME-Zarr image; if it holds several, name one's folder")
    group = zarr.open_group(path, mode="r")
    arrays, axes = [group[name] for name in specs[0].datasets], node.metadata["axes"]
    names = [axis["name"].lower() for axis in axes]
    if not {"x", "y"} <= set(names) <= set("tczyx"):
        raise InputError(f"{path}: has axes {', '.join(names)}; expected y, x and any of t, c, z")
    sides = dict.fromkeys("tcz", 1) | dict(zip(names, arrays[0].shape, strict=True))
    is_time = sides["t"] > 1 and sides["z"] == 1

    def level(array: Any) -> Level:
        def read(index: int, box: Box) -> np.ndarray:
            at = {"t": index // sides["z"], "z": index % sides["z"], "c": slice(None)}
            at |= {"x": slice(*box[::2]), "y": slice(*box[1::2])}
            kept = [name for name in names if name in "cyx"]
            pixels = array[tuple(at[name] for name in names)]
            return pixels.transpose([kept.index(name) for name in "yxc" if name in kept])

        return Level((array.shape[names.index("x")], array.shape[names.index("y")]), read)

    others = [(k, sides[name]) for k, name in enumerate(names) if name in "tcz"]
    levels = tuple(level(a) for a in arrays if all(a.shape[k] == side for k, side in others))
    (whole_image, *_) = group.attrs.get("ome", group.attrs)["multiscales"]
    scales, shifts = np.ones(len(names)), np.zeros(len(names))
    for owner in (whole_image["datasets"][0], whole_image):
        for step in owner.get("coordinateTransformations") or []:
            factors = np.array(step.get("scale", 1))
            scales, shifts = scales * factors, shifts * factors + step.get("translation", 0)
    scale, shift = (dict(zip(names, each.tolist(), strict=True)) for each in (scales, shifts))
    words = {name: axis.get("unit", "") for name, axis in zip(names, axes, strict=True)}
    units = {name: MILLIMETRES.get(word.lower(), 0) for name, word in words.items()}
    known = {name: bool(units.get(name) and scale[name]) for name in "xyz"}
    calibrated, depth = known["x"] and known["y"], sides["t" if is_time else "z"]
    spacing = [scale[n] * units[n] if calibrated and known[n] else 1.0 for n in "xyz"]
    origin = [shift[n] * units[n] if calibrated and known[n] else 0.0 for n in "xyz"]
    thickness_known = calibrated and known["z"] and not is_time
    spacing[2] = spacing[2 if thickness_known else 0]
    geometry = {name: tuple(values) for name, values in group.attrs.get(ZARR_GEOMETRY, {}).items()}
    n = 3 if depth > 1 or len(geometry.get("origin", ())) == 3 else 2
    grid = Grid.plain((sides["x"], sides["y"], depth)[:n], tuple(spacing[:n]))
    grid = replace(grid, origin=tuple(origin[:n]))
    if geometry and (not calibrated or np.allclose(geometry["spacing"], grid.spacing, 1e-9, 0)):
        grid = replace(grid, **geometry)

    def read(index: int) -> np.ndarray:
        return levels[0].read(index, (0, 0, *levels[0].size))

    dtype, frames = itk_dtype(arrays[0].dtype, path), 1 if is_time else sides["t"]
    interval = seconds(scale["t"], words["t"]) if sides["t"] > 1 else None
    stated = calibrated, thickness_known and n == 3, is_time, frames
    return [Stored(grid, dtype, sides["c"], read, *stated, levels, interval)]


@contextmanager
def _settled() -> Iterator[None]:
    """When one write fails, zarr goes on with the others; end them before the folder is removed."""

    async def rest() -> None:
        while tasks := asyncio.all_tasks() - {asyncio.current_task()}:
            await asyncio.gather(*tasks, return_exceptions=True)

    try:
        yield
    except OSError:
        from zarr.core.sync import sync

        sync(rest())
        raise


@_settled()
def write_zarr(path: Path, bands: Iterable[np.ndarray], header: Header) -> None:
    """Version 0.4, which every viewer opens. Each level halves x and y."""
    zarr, ome = libraries(path)
    grid, labels = header.grid, header.labels
    width, height, depth = (*grid.size, 1)[:3]
    count = min(max(math.ceil(math.log2(max(width, height) / 256)), 1), _LEVELS - 1) + 1
    group = zarr.open_group(path, mode="w", zarr_format=2)
    arrays = [
        group.create_array(
            str(k),
            shape=(header.components, depth, -(-height >> k), -(-width >> k)),
            dtype=header.dtype,
            chunks=(1, 1, _CHUNK, _CHUNK),
            chunk_key_encoding={"name": "v2", "separator": "/"},
        )
        for k in range(count)
    ]
    row = 0
    for band in bands:
        (z, top), pixels = divmod(row, height), band
        row += len(band)
        for k, array in enumerate(arrays):
            if k:
                pixels = pixels[::2, ::2] if labels else block_means(pixels, 2)
            array[:, z, top >> k : (top >> k) + len(pixels)] = np.moveaxis(pixels, 2, 0)

    unit = 1000 if header.calibrated else 1
    spacing = np.array([*grid.spacing, 1][2::-1]) * unit
    origin = np.array([*grid.origin, 0][2::-1]) * unit
    datasets = []
    for k in range(count):
        factors = np.array([1, 2**k, 2**k])
        shift = origin + (0 if labels else (factors - 1) / 2 * spacing)
        steps = {"scale": np.r_[1.0, spacing * factors], "translation": np.r_[0.0, shift]}
        moves = [{"type": kind, kind: values.tolist()} for kind, values in steps.items()]
        datasets.append({"path": str(k), "coordinateTransformations": moves})
    lengths = {"unit": "micrometer"} if header.calibrated else {}
    space = [{"name": name, "type": "space"} | lengths for name in "zyx"]
    axes, version = [{"name": "c", "type": "channel"}, *space], ome.format.FormatV04()
    ome.writer.write_multiscales_metadata(group, datasets, version, axes, name="image")
    group.attrs[ZARR_GEOMETRY] = {n: getattr(grid, n) for n in ("spacing", "origin", "direction")}


def libraries(path: Path) -> tuple[Any, Any]:
    try:
        import ome_zarr.format
        import ome_zarr.io
        import ome_zarr.reader
        import ome_zarr.writer
        import zarr
    except ImportError as error:
        raise InputError(f"{path}: OME-Zarr needs pip install 'itkcnnreg[zarr]'") from error
    logging.getLogger("ome_zarr").setLevel(logging.ERROR)  # it warns of every older version
    return zarr, ome_zarr
