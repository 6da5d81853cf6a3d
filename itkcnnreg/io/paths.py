"""Telling a folder of files from an OME-Zarr, which is one image."""

import os
from pathlib import Path

ZARR_GEOMETRY = "itk_geometry"  # our attribute, since the format has no field for a direction


def is_zarr(path: str | os.PathLike[str]) -> bool:
    """An image that is a folder: by its name or, within another Zarr, by its metadata."""
    path = Path(path)
    inner = any(p.suffix.lower() == ".zarr" for p in path.parents)
    return path.suffix.lower() == ".zarr" or (inner and _is_group(path))


def _is_group(path: Path) -> bool:
    return any((path / name).is_file() for name in (".zgroup", "zarr.json"))


def is_our_zarr(path: Path) -> bool:
    """Whether itkcnnreg wrote it, and nothing has been added to its levels."""
    notes = path / ".zattrs"
    levels = all(entry.name.isdecimal() or entry.name[0] == "." for entry in path.iterdir())
    return levels and notes.is_file() and ZARR_GEOMETRY.encode() in notes.read_bytes()


def is_folder(path: Path) -> bool:
    return path.is_dir() and not is_zarr(path)
