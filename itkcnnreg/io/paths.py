"""What a path names: a folder of files, or an OME-Zarr, which is one image."""

import os
from pathlib import Path
from typing import Any

ZARR_GEOMETRY = "itk_geometry"  # our attribute, since the format has no field for a direction


def as_items(source: Any) -> list[Any]:
    """One thing or a list of them as a list, in which names are paths."""
    given = source if isinstance(source, list | tuple) else [source]
    return [Path(item) if isinstance(item, str | os.PathLike) else item for item in given]


def is_zarr(path: str | os.PathLike[str]) -> bool:
    """An image that is a folder: by its name or by its metadata."""
    marks = (Path(path, name) for name in (".zgroup", "zarr.json"))
    return Path(path).suffix.lower() == ".zarr" or any(map(os.path.isfile, marks))


def is_our_zarr(path: Path) -> bool:
    """Whether itkcnnreg wrote it, and nothing has been added to its levels."""
    notes = path / ".zattrs"
    levels = all(entry.name.isdecimal() or entry.name[0] == "." for entry in path.iterdir())
    return levels and notes.is_file() and ZARR_GEOMETRY.encode() in notes.read_bytes()


def is_folder(path: Path) -> bool:
    return path.is_dir() and not is_zarr(path)
