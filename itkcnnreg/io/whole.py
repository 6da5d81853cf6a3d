"""Reading one image whole."""

import os
from dataclasses import replace
from pathlib import Path

import numpy as np
import SimpleITK as sitk

from ..core.geometry import Grid, to_image
from ..errors import InputError
from .formats import format_of
from .hyperstack import Choice, choose
from .images import open_file
from .opening import open_series
from .paths import is_folder
from .stored import check_whole, reading, with_channels


def read_image(
    path: str | os.PathLike[str], *, labels: bool = False, image: Choice = None
) -> sitk.Image:
    """Read a 2D or 3D image.

    Args:
        path: An image file of any name, an OME-Zarr, or the folder of a DICOM series.
        labels: Whether a palette image gives its indices instead of its colours.
        image: Which of a file's separate images, scenes or positions, by name or index from 0.

    Returns:
        The image, with colours or channels as vector pixels and spacing in mm. If the channels
        have names, its metadata lists them as JSON under "channel_names".

    Example:
        >>> import tempfile
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     sitk.WriteImage(sitk.Image([4, 3], sitk.sitkUInt8), f"{folder}/a.png")
        ...     read_image(f"{folder}/a.png").GetSize()
        (4, 3)
    """
    if is_folder(folder := Path(path)) and any(format_of(p) == "DICOM" for p in folder.iterdir()):
        choose(folder, [""], image)
        return open_series(folder, labels=labels).as_volume()[0]
    parts = open_file(Path(path), labels, image=image)
    stored = parts[0]
    if len(parts) > 1:
        if len({(part.grid, part.dtype, part.components) for part in parts}) > 1:
            raise InputError(f"{path}: its pages differ in size or type, so it is not one image")
        grid = stored.grid
        grid = Grid.plain((*grid.size, len(parts)), (*grid.spacing, grid.spacing[0]))
        stored = replace(stored, grid=grid, read=lambda index: parts[index].read(0))
    check_whole(path, stored.plane_bytes * stored.depth)
    with reading(Path(path)):
        pixels = np.empty((stored.depth, *stored.grid.size[1::-1], stored.components), stored.dtype)
        for index in range(stored.depth):
            pixels[index] = stored.read(index)
        return with_channels(to_image(pixels, stored.grid), stored.channels)
