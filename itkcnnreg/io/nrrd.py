"""NRRD. ITK reads the header, but ignores its units and cannot read a volume in parts."""

import re
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

import numpy as np

from .itkfiles import ItkFile
from .raw import GZIP, write_compressed
from .stored import MILLIMETRES, SECONDS, Header, Stored, check_sizes, seconds
from .textheader import TextHeader, joined

_DOMAINS = {"domain", "space", "time"}
_NOT_FOR_ITK = re.compile(rb"^((space ?)?units|data ?file):.*\n", re.IGNORECASE | re.MULTILINE)


def open_nrrd(path: Path, labels: bool) -> list[Stored]:
    header = TextHeader(path)
    kinds, encoding = header["kinds"].lower().split(), header["encoding"].lower()
    streams = (
        encoding in ("raw", "gz", "gzip")
        and header.data
        and {header["byte ?skip"], header["line ?skip"]} <= {"", "0"}
        and set(kinds[1:]) <= _DOMAINS  # any channels are interleaved
    )
    content = None  # ITK refuses units that are not as the standard has them.
    if header["space ?units|units"] and (streams or not header.data_name):
        rest = b"\n" if streams else path.read_bytes()[len(header.text) :]
        content = _NOT_FOR_ITK.sub(b"", header.text) + rest
    stored = ItkFile(path, "NrrdImageIO", content, header.data_files()).stored()
    check_sizes(path, stored)
    if streams:
        swapped = header["endian"].lower() == "big"
        stored = header.streamed(stored, big_endian=swapped, compressed=encoding != "raw")
    if "rgba-color" in kinds:
        stored = replace(stored, alpha=(3,))
    return [_in_units(stored, header, kinds)]


def _in_units(stored: Stored, header: TextHeader, kinds: list[str]) -> Stored:
    """With a NRRD's units applied. Pixels and unknown units leave it uncalibrated."""
    grid, n = stored.grid, len(stored.grid.size)
    of_space, of_axes = (_unit_names(header[key]) for key in ("space ?units", "units"))
    if stored.components > 1 and len(of_axes) > n:  # One is that of the channels.
        del of_axes[next((k for k, kind in enumerate(kinds) if kind not in _DOMAINS), 0)]
    names = of_space if any(of_space) else of_axes
    if stored.frames > 1 and any(unit := (of_axes or names)[3:]):
        stored = replace(stored, time_step=seconds(stored.time_step or 1, unit[0]))
    names = (names * n if len(names) == 1 else names + [""] * n)[:n]
    along = np.abs(grid.axes).argmax(0)  # the axis of space that each of the image's follows
    x, y, z = [*(names[k] for k in (along if any(of_space) else range(n))), ""][:3]
    x, y = x or y, y or x
    is_time = n == 3 and stored.frames == 1 and (kinds[-1:] == ["time"] or z in SECONDS)
    if is_time:
        step = seconds(grid.spacing[2], z or ("" if grid.spacing[2] == 1 else "s"))
        stored = replace(stored, is_time=True, time_step=step)
    calibrated = x in MILLIMETRES and y in MILLIMETRES
    if calibrated:
        scales = [MILLIMETRES.get(unit, MILLIMETRES[x]) for unit in (x, y, z)][:n]
        thickness_known = z in MILLIMETRES
    elif x:
        scales = [1 / grid.spacing[0]] * n
        thickness_known = z == x and grid.spacing[2] != grid.spacing[0]
    else:
        scales = [1, 1, MILLIMETRES.get(z, 1)][:n]
        calibrated = stored.calibrated
        thickness_known = z in MILLIMETRES if z else stored.thickness_known
    spacing, origin = np.multiply(grid.spacing, scales), np.array(grid.origin)
    origin[along] *= scales
    if n == 3 and (is_time or not thickness_known):
        spacing[2], thickness_known = spacing[0], False
    grid = replace(grid, spacing=tuple(spacing.tolist()), origin=tuple(origin.tolist()))
    return replace(stored, grid=grid, calibrated=calibrated, thickness_known=thickness_known)


def _unit_names(text: str) -> list[str]:
    """Quoted or not, in UTF-8 or Latin-1."""
    words = re.findall(r'"[^"]*"|[^\s,"]+', text.replace("\udcb5", "µ").replace("\udcc5", "å"))
    return [re.sub(r"""["'\s.-]""", "", word).lower() for word in words]


def write_nrrd(path: Path, bands: Iterable[np.ndarray], header: Header) -> None:
    grid, dtype, n = header.grid, header.dtype, len(header.grid.size)
    steps = [f"({joined(step, ',')})" for step in grid.matrix[:n, :n].T]
    axes = [(size, "domain", step) for size, step in zip(grid.size, steps, strict=True)]
    if header.components > 1:
        axes.insert(0, (header.components, "RGB-color" if header.is_rgb else "vector", "none"))
    sizes, kinds, directions = map(joined, zip(*axes, strict=True))
    lines = [
        "NRRD0004",
        "type: " + {"float32": "float", "float64": "double"}.get(dtype.name, dtype.name),
        f"dimension: {len(axes)}",
        "space: left-posterior-superior" if n == 3 else "space dimension: 2",
        f"sizes: {sizes}",
        f"space directions: {directions}",
        f"kinds: {kinds}",
        "endian: little",
        "encoding: gzip",
        f"space origin: ({joined(grid.origin, ',')})",
        *(["space units:" + ' "mm"' * n] if header.calibrated else []),
    ]
    with path.open("wb") as file:
        file.write("\n".join([*lines, "", ""]).encode())
        write_compressed(file, (band.tobytes() for band in bands), GZIP)
