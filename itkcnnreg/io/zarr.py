"""Multiscale OME-Zarr. ome-zarr reads the metadata, and zarr the pixels."""

import asyncio
import logging
import math
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from itertools import count, cycle, takewhile
from pathlib import Path
from typing import Any

import numpy as np

from ..core.resample import block_means
from ..errors import InputError, extra
from ..workers import background
from .hyperstack import Choice, Metadata, choose, hyperstack
from .paths import ZARR_GEOMETRY
from .stored import MILLIMETRES, Box, Header, Level, Stored, seconds
from .tiffmeta import SLIDE_EXTRAS

_CHUNK = 1024
_COLOURS = "0000FF", "00FF00", "FF0000", "FF00FF", "00FFFF", "FFFF00"
_LEVELS = 10  # at most, since bands are only so many times even


def open_zarr(path: Path, labels: bool, image: Choice) -> list[Stored]:
    zarr, ome = zarr_for(path), _ome_for(path)
    images = _images(path, zarr.open_group(path, mode="r"))
    path /= [*images][choose(path, [*images.values()], image)]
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

    def level(array: Any) -> Level:
        def read(index: int, box: Box) -> np.ndarray:
            at = {"t": index // sides["z"], "z": index % sides["z"], "c": slice(None)}
            at |= {"x": slice(*box[::2]), "y": slice(*box[1::2])}
            kept = [name for name in names if name in "cyx"]
            pixels = array[tuple(at[name] for name in names)]
            return pixels.transpose([kept.index(name) for name in "yxc" if name in kept])

        x, y = names.index("x"), names.index("y")
        return Level((array.shape[x], array.shape[y]), read, (array.chunks[x], array.chunks[y]))

    others = [(k, sides[name]) for k, name in enumerate(names) if name in "tcz"]
    levels = tuple(level(a) for a in arrays if all(a.shape[k] == side for k, side in others))
    (whole_image, *_) = _notes(group)["multiscales"]
    scales, shifts = np.ones(len(names)), np.zeros(len(names))
    for owner in (whole_image["datasets"][0], whole_image):
        for step in owner.get("coordinateTransformations") or []:
            factors = np.array(step.get("scale", 1))
            scales, shifts = scales * factors, shifts * factors + step.get("translation", 0)
    scale, shift = (dict(zip(names, each.tolist(), strict=True)) for each in (scales, shifts))
    words = {name: axis.get("unit", "") for name, axis in zip(names, axes, strict=True)}
    units = {name: MILLIMETRES.get(words.get(name, "").lower(), 0) for name in "xyz"}
    metadata = Metadata(
        spacing=[scale.get(name, 0) * unit for name, unit in units.items()],
        time_step=seconds(scale.get("t", 0), words.get("t", "")),
        channels=[c.get("label", "") for c in _notes(group).get("omero", {}).get("channels", [])],
        origin=[shift.get(name, 0) * unit for name, unit in units.items()],
        geometry=group.attrs.get(ZARR_GEOMETRY),
    )

    def read(index: int) -> np.ndarray:
        return levels[0].read(index, (0, 0, *levels[0].size))

    sizes = {name.upper(): side for name, side in sides.items()}
    return [replace(hyperstack(path, sizes, arrays[0].dtype, read, metadata), levels=levels)]


def _notes(group: Any) -> Any:
    return group.attrs.get("ome", group.attrs)


def _images(path: Path, root: Any) -> dict[str, str]:
    """Each image's name by its folder. bioformats2raw numbers them, with the slide's label last."""
    if "bioformats2raw.layout" not in _notes(root) or {"multiscales", "plate"} & {*_notes(root)}:
        return {"": ""}
    keys = takewhile(lambda key: (path / key).is_dir(), map(str, count()))
    names = {key: _notes(root[key])["multiscales"][0].get("name") or "" for key in keys}
    return {k: n for k, n in names.items() if k == "0" or not n.lower().startswith(SLIDE_EXTRAS)}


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
    zarr, grid, labels = zarr_for(path), header.grid, header.labels
    width, height, depth = (*grid.size, 1)[:3]
    levels = min(max(math.ceil(math.log2(max(width, height) / 256)), 1), _LEVELS - 1) + 1
    times = [header.frames] if header.frames else []
    group = zarr.open_group(path, mode="w", zarr_format=2)
    arrays = [
        group.create_array(
            str(k),
            shape=(*times, header.components, depth, -(-height >> k), -(-width >> k)),
            dtype=header.dtype,
            chunks=(*[1] * len(times), 1, 1, *(min(-(-n >> k), _CHUNK) for n in (height, width))),
            chunk_key_encoding={"name": "v2", "separator": "/"},
            config={"write_empty_chunks": not labels},  # looking for them takes as long as writing
        )
        for k in range(levels)
    ]

    def write(plane: int, top: int, pixels: np.ndarray) -> None:
        at = (plane // depth, slice(None), plane % depth)[1 - len(times) :]
        for k, array in enumerate(arrays):
            if k:
                pixels = pixels[::2, ::2] if labels else block_means(pixels, 2)
            array[*at, top >> k : (top >> k) + len(pixels)] = np.moveaxis(pixels, 2, 0)

    with background() as start:
        row = 0
        for band in bands:
            start(write, *divmod(row, height), band)
            row += len(band)

    unit = 1000 if header.calibrated else 1
    spacing = np.array([*grid.spacing, 1][2::-1]) * unit
    origin = np.array([*grid.origin, 0][2::-1]) * unit
    datasets = []
    for k in range(levels):
        factors = np.array([1, 2**k, 2**k])
        shift = origin + (0 if labels else (factors - 1) / 2 * spacing)
        leading = [header.time_step or 1.0] * len(times) + [1.0]
        steps = {
            "scale": np.r_[leading, spacing * factors],
            "translation": np.r_[np.zeros(len(leading)), shift],
        }
        moves = [{"type": kind, kind: values.tolist()} for kind, values in steps.items()]
        datasets.append({"path": str(k), "coordinateTransformations": moves})
    lengths = {"unit": "micrometer"} if header.calibrated else {}
    space = [{"name": name, "type": "space"} | lengths for name in "zyx"]
    time = {"name": "t", "type": "time"} | ({"unit": "second"} if header.time_step else {})
    axes = [*[time] * len(times), {"name": "c", "type": "channel"}, *space]
    # Not through ome-zarr, which takes longer to load than a slide does to write.
    group.attrs["multiscales"] = [
        {"version": "0.4", "name": "image", "axes": axes, "datasets": datasets}
    ]
    if header.channels:
        group.attrs["omero"] = {"channels": _channels(header)}
    group.attrs[ZARR_GEOMETRY] = {n: getattr(grid, n) for n in ("spacing", "origin", "direction")}


def _channels(header: Header) -> list[dict[str, Any]]:
    """The format asks for a colour and a display range with each name."""
    top = 1 if header.dtype.kind == "f" else int(np.iinfo(header.dtype).max)
    window = {"min": 0, "max": top, "start": 0, "end": top}
    rows = zip(header.channels, cycle(_COLOURS))
    return [{"label": name, "color": colour, "window": window} for name, colour in rows]


def zarr_for(path: Path) -> Any:
    with extra(f"{path}: OME-Zarr", "zarr", "ome-zarr"):
        import zarr
    return zarr


def _ome_for(path: Path) -> Any:
    with extra(f"{path}: OME-Zarr", "zarr", "ome-zarr"):
        import ome_zarr.io
        import ome_zarr.reader
    logging.getLogger("ome_zarr").setLevel(logging.ERROR)  # it warns of every older version
    return ome_zarr
