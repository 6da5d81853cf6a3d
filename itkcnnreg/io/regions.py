"""The labels that a user gives for some frames of a movie, as masks or as points."""

import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from ..core.geometry import Grid
from ..errors import InputError
from .images import ImageLike, is_image_file, open_file, open_memory
from .movies import Hdf5Movie, Movie, is_hdf5, open_hdf5
from .ordering import section_numbers
from .paths import as_items, is_folder
from .series import section_grid
from .table import READ as TABLES
from .table import Coordinates, Table, read_table

LabelsLike: TypeAlias = ImageLike | Sequence[ImageLike] | Mapping[int, ImageLike]

MOST_LABELS = 2000
_NAME_COLUMNS = "label", "id", "neuron", "name"


class Region(NamedTuple):
    """One label in one frame, in voxels, x first."""

    centre: np.ndarray
    voxels: np.ndarray  # (n, dimension); none for a point


Regions: TypeAlias = dict[int, Region]


class Labelling(NamedTuple):
    frames: dict[int, Regions]
    names: dict[int, str]  # of points that were named, not numbered
    files: dict[str, str]  # each with the unit of its points, if it is a table


def read_labelling(
    source: LabelsLike | None,
    movie: Movie,
    atlas: int | None,
    flat: bool = False,
    units: str | None = None,
) -> Labelling:
    """Each file belongs to the frame that its name numbers; one that is given alone, to `atlas`.

    `flat` takes labels that were drawn on projections along z, too. `units` is that of tables.
    """
    items = _listed(movie.labels, movie, None) if source is None else _listed(source, movie, atlas)
    files = {str(item.absolute()): "" for _, item in items if isinstance(item, Path)}
    frames: dict[int, dict[Any, Region]] = {}
    found: Iterator[tuple[int | None, dict[Any, Region]]]  # with the frame, if the file says which
    for frame, item in items:
        name = str(item) if isinstance(item, Path) else "labels"
        if isinstance(item, Path) and item.suffix.lower() in TABLES:
            table = read_table(item)
            projected = flat and not table.has(table.axis("z"))
            grid = section_grid(movie.grid) if projected else movie.grid
            axes, known = "xyz"[: len(grid.size)], "xyz"[: 2 + movie.thickness_known]
            table = table.rows_with(axes)
            points = table.coordinates(axes, units, known * movie.calibrated, "px")
            files[str(item.absolute())] = points.unit
            found = _of_table(table, points, grid, len(items) > 1)
        elif isinstance(item, Path) and is_hdf5(item):
            found = _of_hdf5(open_hdf5(item), movie)
        else:
            found = _of_image(item, movie, flat)
        for index, regions in found:
            index = frame if index is None else index
            index = atlas if index is None and len(items) == 1 else index
            if index is None:
                raise InputError(f"{name}: say which frame these labels belong to with --atlas")
            if index not in range(len(movie)):
                raise InputError(f"{name}: frame {index} is not one of 0 to {len(movie) - 1}")
            if regions and index in frames:
                raise InputError(f"{name}: frame {index} has labels already; give each frame once")
            frames |= {int(index): regions} if regions else {}
    if source is not None and not frames:
        raise InputError(f"{next(iter(files), 'labels')}: holds no label")
    numbers, names = _numbered([key for regions in frames.values() for key in regions], [*files])
    numbered = {k: {numbers[key]: each for key, each in own.items()} for k, own in frames.items()}
    return Labelling(numbered, names, files)


def regions_of(labels: np.ndarray) -> Regions:
    voxels = np.argwhere(labels)
    values = labels[tuple(voxels.T)]
    order = np.argsort(values, kind="stable")
    names, starts = np.unique(values[order], return_index=True)
    parts = np.split(voxels[order, ::-1].astype(np.int32), starts[1:])
    return {int(n): Region(part.mean(0), part) for n, part in zip(names, parts, strict=False)}


def draw_regions(regions: Regions, grid: Grid, dtype: Any = np.int64) -> np.ndarray:
    """The reverse of `regions_of`."""
    labels = np.zeros(grid.size[::-1], dtype)
    for name, region in regions.items():
        labels[tuple(region.voxels.T[::-1])] = name
    return labels


def _numbered(keys: list[Any], files: list[str]) -> tuple[dict[Any, int], dict[int, str]]:
    """Each key's label. The points of tables keep their numbers, if all have one above 0."""
    keys = list(dict.fromkeys(keys))
    if len(keys) > MOST_LABELS:
        raise InputError(f"there are {len(keys)} labels; the limit is {MOST_LABELS}")
    texts = [key for key in keys if isinstance(key, str)]
    if all(re.fullmatch(r"0*[1-9]\d{0,17}([.,]0*)?", text) for text in texts):
        return {key: int(re.split("[.,]", str(key))[0]) for key in keys}, {}
    if len(texts) < len(keys):
        raise InputError(
            f"{', '.join(Path(f).name for f in files[:3])}: points beside masks must be numbered "
            "as the masks are, from 1"
        )
    return {text: k for k, text in enumerate(texts, 1)}, dict(enumerate(texts, 1))


def _listed(source: Any, movie: Movie, atlas: int | None) -> list[tuple[int | None, Any]]:
    if isinstance(source, Mapping):
        return list(zip(source, as_items([*source.values()]), strict=True))
    given = as_items(source)
    items: list[Any] = []
    for item in given:
        items += _files_in(item, movie) if isinstance(item, Path) and is_folder(item) else [item]
    alone = len(items) == 1 and items[0] is given[0]
    if alone and (atlas is not None or not isinstance(items[0], Path)):
        return [(atlas, items[0])]
    if not all(isinstance(item, Path) for item in items):
        raise InputError("labels: give those of several frames as a dictionary by frame number")
    return list(zip(_frames_named(items, movie), items, strict=True))


def _files_in(folder: Path, movie: Movie) -> list[Path]:
    frames = {Path(source.path).resolve() for source in movie.sources if source.path}
    files = [p for p in sorted(folder.iterdir()) if p.name[0] != "." and p.resolve() not in frames]
    kinds = [p for p in files if is_image_file(p) or p.suffix.lower() in (".csv", ".tsv")]
    return kinds or [p for p in files if p.suffix.lower() in TABLES]


def _frames_named(files: list[Path], movie: Movie) -> list[int | None]:
    """Numbers in names mean what they do in the movie's own file names or keys."""
    paths = [Path(each.path) for each in movie.sources if each.path and each.page is None]
    known = section_numbers(paths) if paths else [each.page for each in movie.sources]
    index = {number: k for k, number in enumerate(known or range(len(movie)))}
    numbers: list[Any] = section_numbers(files) if len(files) > 1 else []
    frames = []
    for position, file in enumerate(files):
        last = [int(digits) for digits in re.findall(r"\d+", file.stem)[-1:]]
        number = numbers[position] if numbers else next(iter(last), None)
        if len(files) > 1 and number is not None and number not in index:
            raise InputError(f"{file}: the movie has no frame numbered {number}")
        frames.append(index.get(number))
    return frames


def _of_image(item: Any, movie: Movie, flat: bool) -> Iterator[tuple[int | None, Regions]]:
    name, frame = str(item) if isinstance(item, Path) else "labels", movie.grid
    if isinstance(item, np.ndarray) and item.shape == frame.size[::-1]:
        yield None, _checked(item, name)  # whose last axis is no colour, however short
        return
    if isinstance(item, np.ndarray) and item.shape == (len(movie), *frame.size[::-1]):
        yield from ((index, _checked(labels, name)) for index, labels in enumerate(item))
        return
    parts = open_file(item, True, movie=True) if isinstance(item, Path) else [open_memory(item)]
    first, depth = parts[0], sum(part.depth for part in parts)
    frame = section_grid(frame) if flat and depth == 1 else frame
    size, wanted = (*first.grid.size[:2], depth), (*frame.size, 1)[:3]
    if first.components > 1:
        raise InputError(f"{name}: has {first.components} channels; save the labels as one")
    whole = first.frames * depth == len(movie) * wanted[2] and size[:2] == wanted[:2]
    if (size != wanted and not whole) or first.frames not in (1, len(movie)):
        given, needed = ("×".join(map(str, s[: 2 + (s[2] > 1)])) for s in (size, wanted))
        raise InputError(f"{name}: is {given}, but the frames of {movie.name} are {needed}")
    grid = first.grid if wanted[2] > 1 else section_grid(first.grid)
    if len(grid.size) == len(frame.size) and not np.allclose(grid.axes, frame.axes, atol=1e-3):
        # A movie in a TIFF has no orientation, and a viewer that saves NIfTI makes one up.
        oriented = [not np.allclose(g.axes, np.eye(len(g.size))) for g in (grid, frame)]
        if all(oriented) or np.linalg.norm(grid.centre - frame.centre) < min(frame.spacing):
            raise InputError(f"{name}: is stored in another orientation than {movie.name}")
    planes = (part.read(k) for part in parts for k in range(part.frames * part.depth))
    for index in range(len(movie)) if whole else [None]:
        labels = np.stack([next(planes) for _ in range(wanted[2])])
        yield index, _checked(labels.reshape(frame.size[::-1]), name)


def _checked(labels: np.ndarray, name: str) -> Regions:
    values = np.unique(labels[labels != 0])
    if not np.isfinite(values).all() or (values < 0).any() or (values != np.rint(values)).any():
        raise InputError(f"{name}: labels must be whole numbers, with 0 for the background")
    if len(values) > MOST_LABELS:
        raise InputError(f"{name}: has {len(values)} labels; the limit is {MOST_LABELS}")
    if len(values) and np.count_nonzero(labels) == labels.size:
        raise InputError(f"{name}: has no background; labels need 0 around them")
    return regions_of(labels)


def _of_hdf5(file: Hdf5Movie, movie: Movie) -> Iterator[tuple[int, Regions]]:
    grid, masked = movie.grid, False
    frames = {s.page: k for k, s in enumerate(movie.sources) if s.page is not None}
    frames = frames or {index: index for index in range(len(movie))}
    for index in file.masked:
        mask, key = file.mask(index), int(file.keys[index])
        if mask.squeeze().shape != grid.size[::-1] or key not in frames:
            raise InputError(f"{file.path}: mask {key} fits no frame of {movie.name}")
        regions = _checked(mask.reshape(grid.size[::-1]), str(file.path))
        masked |= bool(regions)
        yield frames[key], regions
    for key, rows in enumerate(() if masked or file.points is None else file.points):
        points = enumerate(rows[1:, : len(grid.size)], 1)
        if key in frames:  # an absent neuron is NaN, which lies on no pixel
            yield frames[key], {name: _point(p) for name, p in points if grid.holds(p)}


def _of_table(
    table: Table, read: Coordinates, grid: Grid, several: bool
) -> Iterator[tuple[int | None, dict[str, Region]]]:
    points = read.pixels(grid.spacing)
    counter = table.counter("t", len(grid.size))
    frames = table.indices(counter).tolist() if counter else [None] * len(points)
    column = next(filter(table.has, _NAME_COLUMNS), None)
    if column and table.viewer == "Fiji" and len(set(table.text(column))) == 1 < len(points):
        column = None  # Fiji's Label is the image's title
    if column is None and (several or len(set(frames)) > 1):
        raise InputError(f"{table.path}: with several frames labelled, it needs a label column")
    texts = table.text(column) if column else [str(k + 1) for k in range(len(points))]
    found: dict[Any, dict[str, Region]] = {}
    for line, frame, text, point in zip(table.lines, frames, texts, points, strict=True):
        if text in found.setdefault(frame, {}):
            raise InputError(f"{table.path}, line {line}: {text!r} is given twice for one frame")
        if (point < -1).any() or (point > grid.size).any():
            raise InputError(
                f"{table.path}, line {line}: lies outside the frame, if read in {read.unit} from 0"
            )
        found[frame][text] = _point(point)
    yield from found.items()


def _point(centre: np.ndarray) -> Region:
    return Region(centre.astype(float), np.zeros((0, len(centre)), np.int32))
