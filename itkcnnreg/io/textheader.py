"""MetaImage and NRRD: a text header, then pixels in the same file or in one beside it."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import cache
from pathlib import Path

import numpy as np
import SimpleITK as sitk

from ..errors import InputError
from ..geometry import Grid
from .raw import GZIP, ZLIB, RawPlanes, write_compressed
from .stored import MILLIMETRES, Stored, itk_dtype, itk_header, quiet, stated_calibration

_META_TYPES = {
    **{"u1": "UCHAR", "u2": "USHORT", "u4": "UINT", "u8": "ULONG_LONG", "f4": "FLOAT"},
    **{"i1": "CHAR", "i2": "SHORT", "i4": "INT", "i8": "LONG_LONG", "f8": "DOUBLE"},
}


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
    reader = itk_header(path, "NrrdImageIO")
    fields, end = _fields(path, ":", lambda line: not line)
    name, encoding = fields.get("datafile"), fields["encoding"].lower()
    data, start = (path.parent / name, 0) if name else (path, end)
    kinds = fields.get("kinds", "").lower().split()
    plain = (
        encoding in ("raw", "gz", "gzip")
        and data.is_file()
        and fields.get("byteskip", "0") == fields.get("lineskip", "0") == "0"
        and set(kinds[1:]) <= {"domain", "space", "time"}  # any channels are interleaved
    )
    layout = (data, start, fields.get("endian") == "big", encoding != "raw")
    stored = _describe(path, reader, layout if plain else None)
    if "rgba-color" in kinds:
        with_alpha = stored.read
        stored = replace(stored, components=3, read=lambda index: with_alpha(index)[..., :3])

    # ITK ignores the units.
    grid, units = stored.grid, fields.get("spaceunits", fields.get("units", "")).lower()
    scales = [MILLIMETRES[unit] for unit in units.split('"') if unit in MILLIMETRES]
    if len(scales) == len(grid.size):
        spacing, origin = np.multiply([grid.spacing, grid.origin], scales).tolist()
        grid = replace(grid, spacing=tuple(spacing), origin=tuple(origin))
        stored = replace(stored, grid=grid, calibrated=True, thickness_known=len(scales) == 3)
    if kinds[-1:] == ["time"]:
        stored = replace(stored, is_time=True, thickness_known=False)
    return [stored]


def write_meta(
    path: Path,
    planes: Iterable[np.ndarray],
    grid: Grid,
    dtype: np.dtype,
    components: int,
    calibrated: bool,
) -> None:
    n = len(grid.size)

    def header(length: int) -> bytes:
        fields = {
            "ObjectType": "Image",
            "NDims": n,
            "BinaryData": True,
            "BinaryDataByteOrderMSB": False,
            "CompressedData": True,
            "CompressedDataSize": f"{length:<20}",
            "TransformMatrix": _join(np.reshape(grid.direction, (n, n)).T.flat),
            "Offset": _join(grid.origin),
            "ElementSpacing": _join(grid.spacing),
            "DimSize": _join(grid.size),
            "ElementNumberOfChannels": components,
            "ElementType": f"MET_{_META_TYPES[dtype.str[1:]]}",
            "ElementDataFile": "LOCAL",
        }
        return "".join(f"{key} = {value}\n" for key, value in fields.items()).encode()

    with path.open("wb") as file:
        start = file.write(header(0))
        write_compressed(file, (plane.tobytes() for plane in planes), ZLIB)
        length = file.tell() - start
        file.seek(0)
        file.write(header(length))


def write_nrrd(
    path: Path,
    planes: Iterable[np.ndarray],
    grid: Grid,
    dtype: np.dtype,
    components: int,
    calibrated: bool,
) -> None:
    n = len(grid.size)
    steps = [f"({_join(step, ',')})" for step in grid.matrix[:n, :n].T]
    axes = [(size, "domain", step) for size, step in zip(grid.size, steps, strict=True)]
    if components > 1:
        is_rgb = components == 3 and dtype == np.uint8
        axes.insert(0, (components, "RGB-color" if is_rgb else "vector", "none"))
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
        *(["space units:" + ' "mm"' * n] if calibrated else []),
    ]
    with path.open("wb") as file:
        file.write("\n".join([*lines, "", ""]).encode())
        write_compressed(file, (plane.tobytes() for plane in planes), GZIP)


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
            fields[key.replace(" ", "").lower()] = value.strip()
            if is_last(line):
                break
        return fields, file.tell()


def _describe(
    path: Path, reader: sitk.ImageFileReader, layout: tuple[Path, int, bool, bool] | None
) -> Stored:
    """`layout` is (data file, start, big-endian, compressed); without one ITK reads the whole."""
    grid, components = Grid.of(reader), reader.GetNumberOfComponents()
    if len(grid.size) not in (2, 3):
        raise InputError(f"{path}: has {len(grid.size)} dimensions; only 2 or 3 are supported")
    dtype = itk_dtype(sitk.GetArrayFromImage(sitk.Image([1, 1], reader.GetPixelID())).dtype, path)
    shape, depth = (grid.size[1], grid.size[0], components), (*grid.size, 1)[2]

    @cache
    def whole() -> np.ndarray:
        with quiet():
            return sitk.GetArrayFromImage(reader.Execute()).reshape(depth, *shape)

    if layout is None:
        return Stored(grid, dtype, components, lambda i: whole()[i], *stated_calibration(grid))
    data, start, big_endian, compressed = layout
    if not data.is_file():
        raise InputError(f"{path}: its data file {data.name} is missing")
    ordered = dtype.newbyteorder(">" if big_endian else "<")
    read = RawPlanes(data, ordered, shape, depth, compressed=compressed, start=start)
    return Stored(grid, dtype, components, read, *stated_calibration(grid))
