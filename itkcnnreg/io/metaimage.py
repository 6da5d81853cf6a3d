"""MetaImage. ITK reads it, except for the planes of a compressed volume."""

from collections.abc import Iterable
from pathlib import Path

import numpy as np

from .itkfiles import ItkFile
from .raw import ZLIB, write_compressed
from .stored import Header, Stored, check_sizes
from .textheader import TextHeader, joined

_TYPES = {
    **{"u1": "UCHAR", "u2": "USHORT", "u4": "UINT", "u8": "ULONG_LONG", "f4": "FLOAT"},
    **{"i1": "CHAR", "i2": "SHORT", "i4": "INT", "i8": "LONG_LONG", "f8": "DOUBLE"},
}


def open_meta(path: Path, labels: bool) -> list[Stored]:
    header = TextHeader(path)
    compressed, swapped, binary = (
        header[name][:1] in [*"Tt1"] for name in ("CompressedData", r"\w+MSB", "BinaryData")
    )
    file = ItkFile(path, "MetaImageIO", data=header.data_files())
    stored = file.stored(streams=binary and not compressed and bool(header.data))
    check_sizes(path, stored)
    if compressed and header.data and not header["HeaderSize"]:
        stored = header.streamed(stored, big_endian=swapped, compressed=True)
    return [stored]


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
            "TransformMatrix": joined(grid.axes.T.flat),
            "Offset": joined(grid.origin),
            "ElementSpacing": joined(grid.spacing),
            "DimSize": joined(grid.size),
            "ElementNumberOfChannels": header.components,
            "ElementType": f"MET_{_TYPES[header.dtype.str[1:]]}",
            "ElementDataFile": "LOCAL",
        }
        return "".join(f"{key} = {value}\n" for key, value in fields.items()).encode()

    with path.open("wb") as file:
        start = file.write(text(0))
        write_compressed(file, (band.tobytes() for band in bands), ZLIB)
        length = file.tell() - start
        file.seek(0)
        file.write(text(length))
