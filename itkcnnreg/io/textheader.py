"""MetaImage and NRRD: a text header, then pixels in the same file or in one beside it."""

import re
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import cache
from pathlib import Path

import numpy as np
import SimpleITK as sitk

from ..core.geometry import Grid
from ..errors import InputError
from .raw import GZIP, ZLIB, RawPlanes, write_compressed
from .stored import (
    MILLIMETRES,
    SECONDS,
    Header,
    Stored,
    itk_dtype,
    itk_header,
    itk_name,
    quiet,
    seconds,
    stated_calibration,
)

_META_TYPES = {
    **{"u1": "UCHAR", "u2": "USHORT", "u4": "UINT", "u8": "ULONG_LONG", "f4": "FLOAT"},
    **{"i1": "CHAR", "i2": "SHORT", "i4": "INT", "i8": "LONG_LONG", "f8": "DOUBLE"},
}
_DOMAINS = {"domain", "space", "time"}
_NOT_FOR_ITK = re.compile(rb"^((space ?)?units|data ?file):.*\n", re.IGNORECASE | re.MULTILINE)


def open_meta(path: Path, labels: bool) -> list[Stored]:
    reader = itk_header(path, "MetaImageIO")
    fields, end = _fields(path, "=", lambda line: line.startswith("ElementDataFile"))
    true = {key for key, value in fields.items() if value.lower() in ("true", "1")}
    name = fields["elementdatafile"]
    data, start = (path, end) if name.upper() == "LOCAL" else (path.parent / name, 0)
    is_text = "binarydata" in fields and "binarydata" not in true
    plain = not is_text and "headersize" not in fields and name[:4] != "LIST" and "%" not in name
    big_endian = bool(true & {"binarydatabyteordermsb", "elementbyteordermsb"})
    layout = (data, start, big_endian, "compresseddata" in true)
    return [_describe(path, reader, layout if plain else None)]


def open_nrrd(path: Path, labels: bool) -> list[Stored]:
    fields, end = _fields(path, ":", lambda line: not line)
    name, encoding = fields.get("datafile"), fields.get("encoding", "").lower()
    data, start = (path.parent / name, 0) if name else (path, end)
    kinds = fields.get("kinds", "").lower().split()
    plain = (
        encoding in ("raw", "gz", "gzip")
        and data.is_file()
        and fields.get("byteskip", "0") == fields.get("lineskip", "0") == "0"
        and set(kinds[1:]) <= _DOMAINS  # any channels are interleaved
    )
    layout = (data, start, fields.get("endian", "").lower() == "big", encoding != "raw")
    # ITK ignores the units, yet refuses any that are not as the standard has them.
    content = None
    if (plain or not name) and fields.keys() & {"units", "spaceunits"}:
        with path.open("rb") as file:
            content = _NOT_FOR_ITK.sub(b"", file.read(end)) + (b"\n" if plain else file.read())
    reader = itk_header(path, "NrrdImageIO", content)
    stored = _describe(path, reader, layout if plain else None, content)
    if "rgba-color" in kinds:
        stored = replace(stored, alpha=(3,))
    return [_in_units(stored, fields, kinds)]


def _in_units(stored: Stored, fields: dict[str, str], kinds: list[str]) -> Stored:
    """With a NRRD's units applied. Pixels and unknown units leave it uncalibrated."""
    grid, n = stored.grid, len(stored.grid.size)
    of_space, of_axes = (_unit_names(fields.get(key, "")) for key in ("spaceunits", "units"))
    if len(of_axes) > n:  # One is that of the channels.
        del of_axes[next((k for k, kind in enumerate(kinds) if kind not in _DOMAINS), 0)]
    names = of_space if any(of_space) else of_axes
    names = (names * n if len(names) == 1 else names + [""] * n)[:n]
    along = np.abs(grid.axes).argmax(0)  # the axis of space that each of the image's follows
    x, y, z = [*(names[k] for k in (along if any(of_space) else range(n))), ""][:3]
    x, y = x or y, y or x
    is_time = n == 3 and (kinds[-1:] == ["time"] or z in SECONDS)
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


def write_meta(path: Path, bands: Iterable[np.ndarray], header: Header) -> None:
    grid = header.grid

    def text(length: int) -> bytes:
        fields = {
            "ObjectType": "Image",
            "NDims": len(grid.size),
            "BinaryData": True,
            "BinaryDataByteOrderMSB": False,
            "CompressedData": True,
            "CompressedDataSize": f"{length:<20}",
            "TransformMatrix": _join(grid.axes.T.flat),
            "Offset": _join(grid.origin),
            "ElementSpacing": _join(grid.spacing),
            "DimSize": _join(grid.size),
            "ElementNumberOfChannels": header.components,
            "ElementType": f"MET_{_META_TYPES[header.dtype.str[1:]]}",
            "ElementDataFile": "LOCAL",
        }
        return "".join(f"{key} = {value}\n" for key, value in fields.items()).encode()

    with path.open("wb") as file:
        start = file.write(text(0))
        write_compressed(file, (band.tobytes() for band in bands), ZLIB)
        length = file.tell() - start
        file.seek(0)
        file.write(text(length))


def write_nrrd(path: Path, bands: Iterable[np.ndarray], header: Header) -> None:
    grid, dtype, n = header.grid, header.dtype, len(header.grid.size)
    steps = [f"({_join(step, ',')})" for step in grid.matrix[:n, :n].T]
    axes = [(size, "domain", step) for size, step in zip(grid.size, steps, strict=True)]
    if header.components > 1:
        axes.insert(0, (header.components, "RGB-color" if header.is_rgb else "vector", "none"))
    sizes, kinds, directions = map(_join, zip(*axes, strict=True))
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
        f"space origin: ({_join(grid.origin, ',')})",
        *(["space units:" + ' "mm"' * n] if header.calibrated else []),
    ]
    with path.open("wb") as file:
        file.write("\n".join([*lines, "", ""]).encode())
        write_compressed(file, (band.tobytes() for band in bands), GZIP)


def _join(values: Iterable[object], separator: str = " ") -> str:
    return separator.join(map(str, values))


def _fields(
    path: Path, separator: str, is_last: Callable[[str], bool]
) -> tuple[dict[str, str], int]:
    """The header's values by key, in lower case without spaces, and where the header ends."""
    fields = {}
    with path.open("rb") as file:
        for raw in file:
            line = raw.decode(errors="surrogateescape").strip()
            key, _, value = line.partition(separator)
            if not value.startswith("="):  # which would be a NRRD's free key and value
                fields[key.replace(" ", "").lower()] = value.strip()
            if is_last(line):
                break
        return fields, file.tell()


def _describe(
    path: Path,
    reader: sitk.ImageFileReader,
    layout: tuple[Path, int, bool, bool] | None,
    content: bytes | None = None,
) -> Stored:
    """`layout` is (data file, start, big-endian, compressed); without one ITK reads the whole."""
    grid, components = Grid.of(reader), reader.GetNumberOfComponents()
    if len(grid.size) not in (2, 3):
        raise InputError(f"{path}: has {len(grid.size)} dimensions; only 2 or 3 are supported")
    dtype = itk_dtype(sitk.GetArrayFromImage(sitk.Image([1, 1], reader.GetPixelID())).dtype, path)
    shape, depth = (grid.size[1], grid.size[0], components), (*grid.size, 1)[2]

    @cache
    def whole() -> np.ndarray:
        with itk_name(path, content) as name, quiet():
            reader.SetFileName(name)
            return sitk.GetArrayFromImage(reader.Execute()).reshape(depth, *shape)

    if layout is None:
        return Stored(grid, dtype, components, lambda i: whole()[i], *stated_calibration(grid))
    data, start, big_endian, compressed = layout
    if not data.is_file():
        raise InputError(f"{path}: its data file {data.name} is missing")
    ordered = dtype.newbyteorder(">" if big_endian else "<")
    read = RawPlanes(data, ordered, shape, depth, compressed=compressed, start=start)
    return Stored(grid, dtype, components, read, *stated_calibration(grid))
