"""Resampling a movie through a result."""

from collections.abc import Iterator

import numpy as np
import SimpleITK as sitk

from ..core.geometry import to_image
from ..core.labels import Tally
from ..core.resample import resample
from ..errors import InputError
from ..io.movies import Movie
from ..io.record import Record
from .frames import Frames


def registered_frame(record: Record, index: int, pixels: np.ndarray) -> np.ndarray:
    """One of the movie's own frames, on the canvas."""
    return _moved(record, index, pixels, record.sections[index].background, False)


def registered_movie(record: Record, movie: Movie, labels: bool) -> Iterator[np.ndarray]:
    """The frames of another movie of the same size. A warning then names any lost labels."""
    projected = record.settings["project"] and len(movie.grid.size) == 3
    frames, wanted = Frames(movie, 0, projected), record.sections[0].grid.size
    if (len(movie), frames.grid.size) != (len(record.sections), wanted):
        found, needed = ("×".join(map(str, size)) for size in (frames.grid.size, wanted))
        raise InputError(
            f"{movie.name}: has {len(movie)} frames of {found}, "
            f"but the result has {len(record.sections)} of {needed}"
        )
    tally = Tally("frame")
    for index in range(len(movie)):
        pixels = movie.read(index)
        background = (0,) if labels else frames.background(pixels)
        moved = _moved(record, index, frames.shown(pixels, False), background, labels)
        if labels:
            tally.expect([pixels])
            tally.saw(moved)
        yield moved
    tally.warn()


def _moved(
    record: Record, index: int, pixels: np.ndarray, background: tuple[float, ...], labels: bool
) -> np.ndarray:
    image, transform = to_image(pixels, record.sections[index].grid), record.transforms[index]
    if index == record.settings["atlas"]:  # its field is zero; spare it interpolation
        transform = sitk.Transform(record.dimension, sitk.sitkIdentity)
    moved = resample(image, record.canvas, transform, background=background, labels=labels)
    return sitk.GetArrayFromImage(moved).reshape(*record.canvas.size[::-1], -1)
