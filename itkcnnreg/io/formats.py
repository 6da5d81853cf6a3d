"""Which format a file has: by its first bytes or, if they match none, by its name."""

import os
import re
import zlib
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from .paths import is_zarr

# DICOM is first, since any other format's bytes may stand before its mark.
_FORMATS = {
    "DICOM": (rb".{128}DICM", ".dcm .dicom .ima"),
    "PNG": (rb"\x89PNG\r\n", ".png"),
    "JPEG": (rb"\xff\xd8\xff", ".jpg .jpeg"),
    "BMP": (rb"BM.{4}\0{4}.{4}[\x0c-\x7c]\0{3}", ".bmp"),
    "TIFF": (rb"II[*+]\0|MM\0[*+]", ".tif .tiff .btf .svs .ndpi .scn .qptiff"),
    "NIfTI": (rb".{344}n\+1\0|.{4}n\+2\0", ".nii .nii.gz"),
    "MetaImage": (rb"(\s*\w+ *=[^\n]*\n)*\s*NDims *=", ".mha .mhd"),
    "NRRD": (rb"NRRD000\d", ".nrrd .nhdr"),
    "OME-Zarr": (rb"(?!)", ".zarr"),
    "CZI": (rb"ZISRAWFILE", ".czi"),
    "ND2": (rb"\xda\xce\xbe\x0a", ".nd2"),
    "LIF": (rb"\x70\0\0\0.{4}\x2a.{4}<\0L\0M\0S\0", ".lif"),
}
NAMES = ", ".join(_FORMATS)
# What images are exported as, often beside the scanner's own file or a backup.
EXPORTED = (
    *(".png", ".jpg", ".jpeg", ".bmp", ".tif", ".tiff", ".btf", ".nii", ".nii.gz"),
    *(".mha", ".mhd", ".nrrd", ".nhdr", ".zarr"),
)
_HEAD = 1024  # bytes


def format_of(path: Path) -> str | None:
    if is_zarr(path):
        return "OME-Zarr"
    head, name = b"", path.name.lower()
    with suppress(OSError, ValueError, zlib.error):  # whoever reads the file will say why not
        head = head_of(path) if os.path.isfile(path) else b""  # noqa: PTH113
    marked = (kind for kind, (mark, _) in _FORMATS.items() if re.match(mark, head, re.DOTALL))
    named = (kind for kind, (_, ends) in _FORMATS.items() if name.endswith((*ends.split(),)))
    return next(marked, None) or next(named, None)


def head_of(path: Path) -> bytes:
    """The first bytes, which for a compressed NIfTI are those inside it."""
    with path.open("rb") as file:
        if not is_gzip(path):
            return file.read(_HEAD)
        inside = zlib.decompressobj(31).decompress(file.read(4 * _HEAD), _HEAD)
    return inside if re.match(_FORMATS["NIfTI"][0], inside, re.DOTALL) else b""


def is_gzip(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(3) == b"\x1f\x8b\x08"


def companions(images: Sequence[Path]) -> set[Path]:
    """The images of a folder that are no part of its series, such as originals beside exports.

    They are the fewer of those two kinds, unless they are named as further sections.
    """
    exported = {path for path in images if path.name.lower().endswith(EXPORTED)}
    fewer, more = sorted(({*images} - exported, exported), key=len)
    stems = {path: re.split(r"\.(?!\d)", path.name.casefold())[0] for path in images}
    patterns = {path: re.sub(r"\d+", "#", stem) for path, stem in stems.items()}
    taken, usual = {stems[path] for path in more}, {patterns[path] for path in more}
    return {path for path in fewer if stems[path] in taken or patterns[path] not in usual}
