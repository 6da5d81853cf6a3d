"""A movie of 2D or 3D frames with channels, read a frame at a time."""

import math
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
import SimpleITK as sitk

from ..core.geometry import Grid
from ..errors import InputError
from . import hdf5
from .images import ImageLike, is_image_file, open_file, open_together
from .interop import as_image
from .limits import check_count, check_whole
from .listing import is_listing, read_listing
from .ordering import find_gaps, order_files
from .paths import as_items, is_folder
from .series import Source, Spacing, check_spacing, common_pixel, list_items, section_grid
from .stored import Stored, itk_dtype, stated_calibration

MovieLike: TypeAlias = ImageLike | Sequence[ImageLike]

LABEL_NAME = re.compile(r"(?<![a-z])(masks?|labels?|seg|segmentation)(?![a-z])", re.IGNORECASE)


@dataclass(frozen=True)
class Movie:
    sources: list[Source]
    grid: Grid  # of every frame
    dtype: np.dtype
    components: int
    calibrated: bool
    read: Callable[[int], np.ndarray]  # a frame as ([z,] y, x, channel); quickest in order
    thickness_known: bool = True
    time_step: float | None = None  # seconds from frame to frame
    missing: list[float] = field(default_factory=list)  # frame numbers that nothing has
    skipped: list[str] = field(default_factory=list)
    labels: list[Path] = field(default_factory=list)  # the movie's own: beside its frames, or in it

    def __len__(self) -> int:
        return len(self.sources)

    @property
    def name(self) -> str:
        first, last = self.sources[0].path, self.sources[-1].path
        return "the movie" if not first else first if first == last else str(Path(first).parent)


def open_movie(source: MovieLike, *, spacing: Spacing | None = None, labels: bool = False) -> Movie:
    """Open one file, a folder or list of frames, or an array, reading only headers.

    The planes of a single stack are taken as the frames of a 2D movie.
    """
    x, y, z = check_spacing(spacing)
    movie = _open(source, labels)
    grid = movie.grid
    if len(grid.size) == 3 and grid.size[2] == 1:
        grid = section_grid(grid)
    if len(grid.size) == 3 and not movie.calibrated and bool(x) != bool(z):
        raise InputError(f"{movie.name}: has no voxel size, so give --spacing x, y and z together")
    sizes = tuple(float(given or old) for given, old in zip((x, y, z), grid.spacing, strict=False))
    shape = (*grid.size[::-1], movie.components)
    check_count(movie.name, len(movie))
    check_whole(movie.name, math.prod(shape) * movie.dtype.itemsize)
    return replace(
        movie,
        grid=replace(grid, spacing=sizes),
        calibrated=movie.calibrated or bool(x),
        thickness_known=movie.thickness_known or bool(z),
        read=lambda index: movie.read(range(len(movie))[index]).reshape(shape),
    )


def _open(source: Any, labels: bool) -> Movie:
    given = as_items(source)
    if len(given) == 1 and not isinstance(given[0], Path):
        return _in_memory(as_image(given[0]))
    if len(given) == 1 and is_folder(given[0]):
        files = [path for path in given[0].iterdir() if not is_folder(path)]
        own = [] if labels else sorted(path for path in files if _names_labels(path, files))
        frames = order_files(set(files) - set(own))
        if images := [path for path in frames if is_image_file(path) and path.name[0] != "."]:
            movie = _of_frames(frames, labels) if len(images) > 1 else _of_file(images[0], labels)
            return replace(movie, labels=own)
    elif len(given) == 1 and given[0].suffix.lower() in hdf5.SUFFIXES:
        return _of_hdf5(hdf5.open_hdf5(given[0].absolute()))
    elif len(given) == 1 and is_listing(given[0]):
        given = [file for file in read_listing(given[0]) if file]
    elif len(given) == 1:
        return _of_file(given[0], labels)
    return _of_frames(given, labels)


def _names_labels(path: Path, files: list[Path]) -> bool:
    plain = any(not LABEL_NAME.search(each.name) for each in files)
    usable = is_image_file(path) or path.suffix.lower() in (".csv", ".tsv")
    return plain and usable and bool(LABEL_NAME.search(path.name)) and not path.name.startswith(".")


def _of_file(path: Path, labels: bool) -> Movie:
    stored, *others = open_file(path, labels, movie=True)
    if others:
        return _joined(
            [Source(str(path.absolute()), k) for k in range(len(others) + 1)],
            [stored, *others],
            labels,
        )
    if stored.frames > 1:
        count, depth, grid = stored.frames, stored.depth, stored.grid
    else:
        count, depth, grid = stored.depth, 1, section_grid(stored.grid)

    def read(index: int) -> np.ndarray:
        return np.stack([stored.read(index * depth + plane) for plane in range(depth)])

    sources = [Source(str(path.absolute()), index) for index in range(count)]
    return Movie(
        sources,
        grid,
        stored.dtype,
        stored.components,
        stored.calibrated,
        read,
        stored.thickness_known,
        stored.time_step,
    )


def _of_frames(given: list[Any], labels: bool) -> Movie:
    items, skipped = list_items(given)
    sources, parts = [], []
    for position, (stored, *others) in enumerate(open_together(items, labels)):
        is_file = isinstance(item := items[position], Path)
        if others or (stored.is_time and stored.depth > 1):
            raise InputError(f"{item}: holds several images where one frame is expected")
        sources.append(Source(str(item.absolute()), None) if is_file else Source(None, position))
        parts.append(stored)
    missing = find_gaps(items)[1] if all(source.path for source in sources) else []
    return replace(_joined(sources, parts, labels), missing=missing, skipped=skipped)


def _joined(sources: list[Source], parts: list[Stored], labels: bool) -> Movie:
    first = parts[0]
    for source, part in zip(sources, parts, strict=True):
        same = part.grid.size == first.grid.size and part.components == first.components
        if not same or not np.allclose(part.grid.spacing, first.grid.spacing, 1e-3, 0):
            raise InputError(
                f"{source.path or source.name}: differs from {sources[0].name} in size, spacing or "
                "channels, so they are not frames of one movie"
            )
    dtype, components = common_pixel(dict(zip(sources, parts, strict=True)), labels)

    def read(index: int) -> np.ndarray:
        return np.stack([parts[index].read(plane) for plane in range(first.depth)]).astype(dtype)

    known = first.thickness_known, first.time_step
    return Movie(sources, first.grid, dtype, components, first.calibrated, read, *known)


def _of_hdf5(file: hdf5.Hdf5Movie) -> Movie:
    numbers = [int(key) for key in file.keys]
    return Movie(
        [Source(str(file.path), number) for number in numbers],
        Grid.plain(file.size),
        file.dtype,
        file.components,
        False,
        file.frame,
        missing=find_gaps([Path(key) for key in file.keys])[1],
        labels=[file.path] if file.masked or file.points is not None else [],
    )


def _in_memory(source: Any) -> Movie:
    """Time is an array's first axis and an image's last. A last array axis up to 4 is channels."""
    if isinstance(source, np.ndarray):
        pixels = source if source.ndim > 3 and source.shape[-1] <= 4 else source[..., None]
        grid = Grid.plain(pixels.shape[-2:0:-1])
    elif isinstance(source, sitk.Image):
        whole, n = Grid.of(source), source.GetDimension() - 1
        pixels = sitk.GetArrayViewFromImage(source).reshape(*whole.size[::-1], -1)
        direction = tuple(whole.axes[:n, :n].ravel().tolist())
        grid = Grid(whole.size[:n], whole.spacing[:n], whole.origin[:n], direction)
    else:
        raise InputError(f"expected a path, an array or an image, not {type(source).__name__}")
    if len(grid.size) not in (2, 3) or not pixels.size:
        raise InputError(f"a movie of shape {pixels.shape}: expected (t, [z,] y, x[, channel])")
    dtype = itk_dtype(pixels.dtype, "the movie")

    def read(index: int, _owner: Any = source) -> np.ndarray:  # The view needs its image alive.
        return np.asarray(pixels[index], dtype)

    sources = [Source(None, index) for index in range(len(pixels))]
    return Movie(sources, grid, dtype, pixels.shape[-1], stated_calibration(grid)[0], read)
