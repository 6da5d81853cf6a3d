"""PNG, JPEG and BMP."""

import struct
import warnings
import zlib
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

import imagecodecs
import numpy as np
from PIL import ExifTags, Image

from ..core.geometry import Grid
from ..errors import InputError
from .itkfiles import ItkFile
from .stored import Header, Stored, upright

_HEADER = 33  # bytes of a PNG's signature and first chunk


def open_picture(path: Path, labels: bool) -> list[Stored]:
    with _open(path) as picture, path.open("rb") as file:
        head = file.read(4096) if picture.format == "PNG" else b""
        if head and getattr(picture, "n_frames", 1) > 1:
            raise InputError(f"{path}: an animated PNG; save its frames as files or as a TIFF")
        # PNG's own getexif decodes the whole image.
        orientation = Image.Image.getexif(picture).get(ExifTags.Base.Orientation, 1)
        size, mode = picture.size, _mode(picture, labels)
    deep = head[24:25] == b"\x10"  # 16 bits a sample, which Pillow cuts to 8 in colour
    plain = head[24:26] in (b"\x08\0", b"\x08\2", b"\x08\6")  # grey, RGB or RGBA bytes
    components = {0: 1, 2: 3, 4: 2, 6: 4}[head[25]] if deep else Image.getmodebands(mode)
    dtype = np.dtype(np.uint16 if deep else np.uint8)
    # ITK writes and reads a PNG's sCAL chunk as millimetres.
    spacing = ItkFile(path, "PNGImageIO").grid.spacing if b"sCAL\x01" in head else (1.0, 1.0)

    def decoded() -> np.ndarray:
        if plain:  # in half the time of Pillow, which says better what is wrong with a file
            with suppress(imagecodecs.SpngError):
                return np.atleast_3d(imagecodecs.spng_decode(path.read_bytes()))[..., :components]
        with _open(path) as picture:
            picture.load()  # refuses a truncated file
            if deep:
                return np.atleast_3d(imagecodecs.png_decode(path.read_bytes()))[..., :components]
            picture.info.pop("transparency", None)
            return np.asarray(picture.convert(mode), dtype)

    def read(_: int) -> np.ndarray:
        return upright(np.minimum(decoded(), 1) if mode == "1" else decoded(), orientation)

    order = -1 if 5 <= orientation <= 8 else 1
    grid = Grid.plain(size[::order], spacing[::order])
    alpha = (components - 1,) if components in (2, 4) else ()
    return [Stored(grid, dtype, components, read, calibrated=spacing != (1, 1), alpha=alpha)]


def write_png(path: Path, bands: Iterable[np.ndarray], header: Header) -> None:
    """Not by ITK, which takes no notice when the file is cut short."""
    grid = header.grid
    if len(grid.size) != 2 or header.dtype not in ("u1", "u2") or header.components not in (1, 3):
        raise InputError(
            f"{path}: PNG holds one grey or RGB image of 8 or 16 unsigned bits; "
            "use .ome.tif, .nii.gz or .mha"
        )
    data = bytes(imagecodecs.png_encode(np.concatenate([*bands]), level=4))
    scale = b"sCAL\x01" + "\0".join(map(str, grid.spacing)).encode()
    chunk = struct.pack(">I", len(scale) - 4) + scale + struct.pack(">I", zlib.crc32(scale))
    path.write_bytes(data[:_HEADER] + chunk + data[_HEADER:])


def _open(path: Path) -> Image.Image:
    with warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning):
        return Image.open(path, formats=["PNG", "JPEG", "BMP"])


def _mode(picture: Image.Image, labels: bool) -> str:
    """The Pillow mode to read in, with a palette only for labels."""
    if picture.mode in ("LA", "RGBA") or (labels and picture.mode in ("1", "P")):
        return picture.mode
    if picture.mode == "P" and picture.palette:
        width = len(picture.palette.rawmode or "RGB")
        colours = np.frombuffer(bytes(picture.palette.palette), np.uint8).reshape(-1, width)
        return "RGB" if np.ptp(colours[:, :3], axis=1).any() else "L"
    return "L" if Image.getmodebase(picture.mode) == "L" else "RGB"
