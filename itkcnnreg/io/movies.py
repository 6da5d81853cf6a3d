"""A movie of 2D or 3D frames with channels, read a frame at a time."""

import math
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import SimpleITK as sitk

from ..core.geometry import Grid
from ..errors import InputError
from .formats import format_of
from .images import ImageLike, is_image_file, open_file, open_together, read_header
from .interop import as_image
from .listing import files_in, is_listing, list_items
from .opening import Spacing, channel_names, check_spacing, common_pixel
from .ordering import find_gaps, order_files
from .paths import as_items, is_folder
from .series import Source, section_grid
from .stored import Stored, check_count, check_whole, itk_dtype, reading, stated_calibration
from .video import is_video, open_video

MovieLike: TypeAlias = ImageLike | Sequence[ImageLike]

_LABEL_NAME = re.compile(r"(?<![a-z])(masks?|labels?|seg|segmentation)(?![a-z])", re.IGNORECASE)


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
    channels: tuple[str, ...] = ()  # their names, if any

    def __len__(self) -> int:
        return len(self.sources)

    @property
    def name(self) -> str:
        first, last = self.sources[0].path, self.sources[-1].path
        return "the movie" if not first else first if first == last else str(Path(first).parent)


class Hdf5Movie(NamedTuple):
    """As the Rahi lab's tools write it: a group for each frame, whose arrays are x first."""

    path: Path
    keys: list[str]  # of the frames, in order
    size: tuple[int, ...]
    dtype: np.dtype
    components: int
    masked: list[int]  # the indices of frames with a mask
    points: np.ndarray | None  # (frames, neurons + 1, 3), by key

    def frame(self, index: int) -> np.ndarray:
        """(z, y, x, channel)."""
        return self._read(index, "frame").astype(self.dtype, copy=False)

    def mask(self, index: int) -> np.ndarray:
        return self._read(index, "mask")

    def _read(self, index: int, name: str) -> np.ndarray:
        with reading(self.path), _h5py().File(self.path, locking=False) as file:
            return np.ascontiguousarray(file[f"{self.keys[index]}/{name}"][()].T)


def _h5py() -> Any:
    import h5py  # which is slow to load

    return h5py


def is_hdf5(path: Path) -> bool:
    return format_of(path) is None and (
        path.suffix.lower() in (".h5", ".hdf5") or _h5py().is_hdf5(path)
    )


def open_hdf5(path: Path) -> Hdf5Movie:
    with reading(path), _h5py().File(path, locking=False) as file:

        def holds(name: str) -> bool:
            return isinstance(file.get(name), _h5py().Dataset)

        keys = sorted((key for key in file if key.isdecimal() and holds(f"{key}/frame")), key=int)
        if not keys:
            raise InputError(f'{path}: has no frames named "0/frame", "1/frame" and so on')
        first = file[f"{keys[0]}/frame"]
        for key in keys:
            shape = file[f"{key}/frame"].shape
            if shape != first.shape or len(shape) != 4:
                raise InputError(
                    f"{path}: frame {key} has shape {shape}; all need the same (channel, x, y, z)"
                )
        dtype = itk_dtype(np.result_type(*{file[f"{key}/frame"].dtype for key in keys}), path)
        masked = [index for index, key in enumerate(keys) if holds(f"{key}/mask")]
        points = file["pointdat"][()] if holds("pointdat") else None
        return Hdf5Movie(path, keys, first.shape[1:], dtype, first.shape[0], masked, points)


def holds_frames(source: Any, dimension: int) -> bool:
    """Whether this is one file or image with a time series of images of that dimension."""
    only, *others = as_items(source) or [None]
    if not isinstance(only, Path):
        return isinstance(image := as_image(only), sitk.Image) and image.GetDimension() == 4
    if others or is_folder(only) or is_listing(only):
        return False
    first = read_header(only, False, movie=True)[0]
    return first.frames > 1 or (dimension == 2 and first.is_time)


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
    if len(given) != 1 or is_listing(only := given[0]):
        return _of_frames(given, labels)
    if not isinstance(only, Path):
        return _in_memory(as_image(only))
    if not is_folder(only):
        return _of_hdf5(only.absolute()) if is_hdf5(only) else _of_file(only, labels)
    files, _ = files_in(only)
    own = [] if labels else sorted(path for path in files if _names_labels(path, files))
    frames = order_files(set(files) - set(own))
    images = [path for path in frames if is_image_file(path) and path.name[0] != "."]
    if len(images) == 1:
        return replace(_of_file(images[0], labels), labels=own)
    return replace(_of_frames(frames if images else only, labels), labels=own)


def _names_labels(path: Path, files: list[Path]) -> bool:
    plain = any(not _LABEL_NAME.search(each.name) for each in files)
    usable = is_image_file(path) or path.suffix.lower() in (".csv", ".tsv")
    hidden = path.name.startswith(".")
    return plain and usable and not hidden and bool(_LABEL_NAME.search(path.name))


def _of_file(path: Path, labels: bool) -> Movie:
    parts = [open_video(path)] if is_video(path) else open_file(path, labels, movie=True)
    parts = parts if len(parts) > 1 else _frames_in(parts[0])
    return _joined([Source(str(path.absolute()), k) for k in range(len(parts))], parts, labels)


def _frames_in(stored: Stored) -> list[Stored]:
    """Its volumes or, if it is only one, its planes."""
    if stored.frames == 1:
        stored = replace(stored, grid=section_grid(stored.grid), frames=stored.depth)

    def read(frame: int, plane: int) -> np.ndarray:
        return stored.read(frame * stored.depth + plane)

    return [replace(stored, read=partial(read, frame)) for frame in range(stored.frames)]


def _of_frames(given: Any, labels: bool) -> Movie:
    items, skipped, _ = list_items(given)
    sources, parts = [], []
    for position, (stored, *others) in enumerate(open_together(items, labels)):
        is_file = isinstance(item := items[position], Path)
        if others or (stored.is_time and stored.depth > 1):
            raise InputError(f"{item}: holds several images where one frame is expected")
        sources.append(Source(str(item.absolute()), None) if is_file else Source(None, position))
        parts.append(stored)
    missing = find_gaps(items).missing if all(source.path for source in sources) else []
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
        return np.stack([parts[index].read(plane) for plane in range(first.depth)], dtype=dtype)

    known = first.thickness_known, first.time_step
    movie = Movie(sources, first.grid, dtype, components, first.calibrated, read, *known)
    return replace(movie, channels=channel_names(parts))


def _of_hdf5(path: Path) -> Movie:
    file = open_hdf5(path)
    sources = [Source(str(path), int(key)) for key in file.keys]
    movie = Movie(sources, Grid.plain(file.size), file.dtype, file.components, False, file.frame)
    own = [path] if file.masked or file.points is not None else []
    return replace(movie, missing=find_gaps([*map(Path, file.keys)]).missing, labels=own)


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
