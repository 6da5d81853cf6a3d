"""Telling a folder of files from an OME-Zarr, which is one image."""

import os
from pathlib import Path


def is_zarr(path: str | os.PathLike[str]) -> bool:
    """An image that is a folder: by its name or, within another Zarr, by its metadata."""
    path = Path(path)
    inner = any(p.suffix.lower() == ".zarr" for p in path.parents)
    return path.suffix.lower() == ".zarr" or (inner and is_zarr_group(path))


def is_zarr_group(path: Path) -> bool:
    return any((path / name).is_file() for name in (".zgroup", "zarr.json"))


def is_folder(path: Path) -> bool:
    return path.is_dir() and not is_zarr(path)
