"""The labels that a user gives for some frames of a movie, as masks or as points."""

import os
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from ..errors import InputError
from ..geometry import Grid
from . import hdf5
from .images import ImageLike, is_image_file, open_file, open_memory
from .movies import Movie
from .ordering import section_numbers
from .series import section_grid
from .table import SUFFIXES as TABLES
from .table import Table, read_table

LabelsLike: TypeAlias = ImageLike | Sequence[ImageLike] | Mapping[int, ImageLike]

MOST_LABELS = 2000
_NAME_COLUMNS = "label", "id", "neuron", "name"


class Region(NamedTuple):
    """One label in one frame, in voxels, x first."""

    centre: np.ndarray
    voxels: np.ndarray  # (n, dimension); none for a point


Marks: TypeAlias = dict[int, Region]


@dataclass
class Labelling:
    frames: dict[int, Marks] = field(default_factory=dict)
    names: dict[int, str] = field(default_factory=dict)  # of points that were named, not numbered
    files: list[str] = field(default_factory=list)


def read_labelling(source: LabelsLike | None, movie: Movie, atlas: int | None) -> Labelling:
    """Each file belongs to the frame that its name numbers; a single one, to `atlas` if given."""
    labelling = Labelling()
    for frame, item in _listed(movie.labels if source is None else source, movie, atlas):
        name = str(item) if isinstance(item, Path) else "labels"
        labelling.files += [str(item.absolute())] if isinstance(item, Path) else []
        for index, marks in _read(item, movie, labelling.names):
            index = frame if index is None else index
            if index is None:
                raise InputError(f"{name}: say which frame these labels belong to with --atlas")
            if index not in range(len(movie)):
                raise InputError(f"{name}: frame {index} is not one of 0 to {len(movie) - 1}")
            if index in labelling.frames:
                raise InputError(f"{name}: frame {index} has labels already; give each frame once")
            labelling.frames |= {int(index): marks} if marks else {}
    if source is not None and not labelling.frames:
        raise InputError(f"{labelling.files[0] if labelling.files else 'labels'}: holds no label")
    return labelling


def regions_of(labels: np.ndarray) -> Marks:
    voxels = np.argwhere(labels)
    values = labels[tuple(voxels.T)]
    order = np.argsort(values, kind="stable")
    names, starts = np.unique(values[order], return_index=True)
    parts = np.split(voxels[order, ::-1].astype(np.int32), starts[1:])
    return {int(n): Region(part.mean(0), part) for n, part in zip(names, parts, strict=False)}


def draw_marks(marks: Marks, grid: Grid, dtype: Any = np.int64) -> np.ndarray:
    """The reverse of `regions_of`."""
    labels = np.zeros(grid.size[::-1], dtype)
    for name, region in marks.items():
        labels[tuple(region.voxels.T[::-1])] = name
    return labels


def _listed(source: Any, movie: Movie, atlas: int | None) -> list[tuple[int | None, Any]]:
    def as_path(item: Any) -> Any:
        return Path(item) if isinstance(item, str | os.PathLike) else item

    if isinstance(source, Mapping):
        return [(frame, as_path(item)) for frame, item in source.items()]
    items: list[Any] = []
    for item in map(as_path, source if isinstance(source, list | tuple) else [source]):
        is_folder = isinstance(item, Path) and item.is_dir()
        items += _files_in(item, movie) if is_folder else [item]
    if len(items) == 1 and (atlas is not None or not isinstance(items[0], Path)):
        return [(atlas, items[0])]
    if not all(isinstance(item, Path) for item in items):
        raise InputError("labels: give those of several frames as a dictionary by frame number")
    return list(zip(_frames_named(items, movie), items, strict=True))


def _files_in(folder: Path, movie: Movie) -> list[Path]:
    frames = {Path(source.path).resolve() for source in movie.sources if source.path}
    files = [p for p in sorted(folder.iterdir()) if p.name[0] != "." and p.resolve() not in frames]
    return [p for p in files if is_image_file(p)] or [
        p for p in files if p.suffix.lower() in TABLES
    ]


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


def _read(item: Any, movie: Movie, names: dict[int, str]) -> Iterator[tuple[int | None, Marks]]:
    """Marks, each with its frame where the file itself says which."""
    suffix = item.suffix.lower() if isinstance(item, Path) else ""
    if suffix in hdf5.SUFFIXES:
        yield from _of_hdf5(hdf5.open_hdf5(item), movie)
    elif suffix in TABLES:
        yield from _of_table(read_table(item), movie.grid, names)
    else:
        yield from _of_image(item, movie)


def _of_image(item: Any, movie: Movie) -> Iterator[tuple[int | None, Marks]]:
    name, frame = str(item) if isinstance(item, Path) else "labels", movie.grid
    if isinstance(item, np.ndarray) and item.shape == frame.size[::-1]:
        yield None, _checked(item, name)  # whose last axis is no colour, however short
        return
    parts = open_file(item, True, movie=True) if isinstance(item, Path) else [open_memory(item)]
    first, depth = parts[0], sum(part.depth for part in parts)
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
        if all(oriented):
            raise InputError(f"{name}: is stored in another orientation than {movie.name}")
    planes = (part.read(k) for part in parts for k in range(part.frames * part.depth))
    for index in range(len(movie)) if whole else [None]:
        labels = np.stack([next(planes) for _ in range(wanted[2])])
        yield index, _checked(labels.reshape(frame.size[::-1]), name)


def _checked(labels: np.ndarray, name: str) -> Marks:
    values = np.unique(labels[labels != 0])
    if (values < 0).any() or (values != np.rint(values)).any():
        raise InputError(f"{name}: labels must be whole numbers, with 0 for the background")
    if len(values) > MOST_LABELS:
        raise InputError(f"{name}: has {len(values)} labels; the limit is {MOST_LABELS}")
    if len(values) and np.count_nonzero(labels) == labels.size:
        raise InputError(f"{name}: has no background; labels need 0 around them")
    return regions_of(labels)


def _of_hdf5(file: hdf5.Hdf5Movie, movie: Movie) -> Iterator[tuple[int, Marks]]:
    for index in file.masked:
        mask, shape = file.mask(index), movie.grid.size[::-1]
        if mask.squeeze().shape != shape:
            raise InputError(f"{file.path}: mask {file.keys[index]} has not its frame's shape")
        yield index, _checked(mask.reshape(shape), str(file.path))
    if file.points is not None and not file.masked:
        for index, key in enumerate(file.keys):
            rows = file.points[int(key) : int(key) + 1, 1:, : len(movie.grid.size)]
            points = {k: p for row in rows for k, p in enumerate(row, 1) if np.isfinite(p).all()}
            yield index, {name: _point(centre) for name, centre in points.items()}


def _of_table(
    table: Table, grid: Grid, names: dict[int, str]
) -> Iterator[tuple[int | None, Marks]]:
    axes = "xyz"[: len(grid.size)]
    table = table.rows_with(axes)
    points = np.transpose([table.numbers(axis) for axis in axes])
    frames = table.numbers("frame").tolist() if table.has("frame") else [None] * len(points)
    column = next(filter(table.has, _NAME_COLUMNS), None)
    if column is None and len(set(frames)) > 1:
        raise InputError(f"{table.path}: has several frames, so it needs a label column")
    texts = table.text(column) if column else [str(k + 1) for k in range(len(points))]
    numbered = not names and all(re.fullmatch(r"0*[1-9]\d{0,17}([.,]0*)?", t) for t in texts)
    found: dict[Any, Marks] = {}
    for line, frame, text, point in zip(table.lines, frames, texts, points, strict=True):
        if not numbered and text not in names.values():
            names[len(names) + 1] = text
        label = int(re.split("[.,]", text)[0]) if numbered else [*names.values()].index(text) + 1
        if label in found.setdefault(frame, {}):
            raise InputError(f"{table.path}, line {line}: {text!r} is given twice for one frame")
        if (point < -1).any() or (point > grid.size).any():
            raise InputError(
                f"{table.path}, line {line}: lies outside the frame; give points in voxels, from 0"
            )
        found[frame][label] = _point(point)
        if len(found[frame]) > MOST_LABELS:
            raise InputError(f"{table.path}: has over {MOST_LABELS} labels, which is the limit")
    yield from found.items()


def _point(centre: np.ndarray) -> Region:
    return Region(centre.astype(float), np.zeros((0, len(centre)), np.int32))
