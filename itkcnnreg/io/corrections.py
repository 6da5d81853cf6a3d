"""What a user has put right in a tracked movie."""

import operator
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np

from ..core.geometry import Grid
from ..errors import InputError
from .movies import Movie
from .rulings import read_content
from .table import read_table

Label: TypeAlias = int | str


@dataclass(frozen=True)
class Corrections:
    """Where some labels are in some frames, and what they are called.

    Each point is obeyed in its frame and carried to the frames around it.

    Args:
        points: By frame and label, (x, y[, z]) in voxels, or None where the label is absent. A
            label is given by its number or its name; one that the movie lacks is added.
        names: By label.
        swaps: (frame, label, label), by number. Once all is tracked, the two exchange their tracks
            from that frame on.

    >>> Corrections({40: {3: (12.5, 30), 4: None}}, names={3: "AVA"}).points[40][4] is None
    True
    """

    points: Mapping[int, Mapping[Label, Sequence[float] | None]] = field(default_factory=dict)
    names: Mapping[Label, str] = field(default_factory=dict)
    swaps: Sequence[Sequence[int]] = ()


CorrectionsLike: TypeAlias = Corrections | str | os.PathLike[str]
Points: TypeAlias = dict[int, dict[int, np.ndarray | None]]


def read_corrections(
    source: CorrectionsLike | None, movie: Movie, grid: Grid, units: str | None, result: str
) -> Corrections:
    """A table has `frame`, `label` and coordinates, which are empty where the label is absent."""
    if source is None or isinstance(source, Corrections):
        return _checked(source or Corrections(), "corrections", len(movie), grid)
    if not Path(source).is_file():
        raise InputError(f"{source}: no such file")
    if Path(source).suffix.lower() == ".json":
        return _checked(_of_page(source, result), str(source), len(movie), grid)
    table, axes = read_table(source), "xyz"[: len(grid.size)]
    counter = table.counter("t", len(axes))
    column = next(filter(table.has, ("label", "id", "neuron", "name")), None)
    if not (counter and column):
        raise InputError(f"{source}: corrections need a frame column and a label column")
    placed, known = table.rows_with(axes), "xyz"[: 2 + movie.thickness_known] * movie.calibrated
    pixels: Any = (
        placed.coordinates(axes, units, known, "px").pixels(grid.spacing) if placed.rows else []
    )
    places = dict(zip(placed.lines, pixels, strict=True))
    points: dict[int, dict[Label, Sequence[float] | None]] = {}
    rows = zip(table.lines, table.indices(counter).tolist(), table.text(column), strict=True)
    for line, frame, label in rows:
        if not label or label in points.setdefault(frame, {}):
            fault = f"{label!r} is given twice for one frame" if label else "has no label"
            raise InputError(f"{source}, line {line}: {fault}")
        points[frame][label] = places.get(line)
    named = zip(table.text(column), table.text("name"), strict=True) if table.has("name") else []
    names: dict[Label, str] = {label: name for label, name in named if name and name != label}
    return _checked(Corrections(points, names), str(source), len(movie), grid)


def _of_page(path: str | os.PathLike[str], result: str) -> Corrections:
    _, (points, names, swaps) = read_content(path, "movie", result, "points", "names", "swaps")
    try:
        return Corrections(
            {
                int(frame): {int(n): at and [*map(float, at)] for n, at in own.items()}
                for frame, own in (points or {}).items()
            },
            {int(label): str.strip(name) for label, name in (names or {}).items()},
            [[*map(operator.index, each)] for each in swaps or ()],
        )
    except (AttributeError, OverflowError, TypeError, ValueError) as error:
        raise InputError(f"{path}: its points, names or swaps are malformed ({error})") from error


def for_page(corrections: Corrections, points: Points, names: dict[int, str]) -> dict[str, Any]:
    """The fields of corrections.json, from what `numbered` gave. A page adds to them."""
    frames = {
        str(frame): {str(n): None if at is None else at.tolist() for n, at in own.items()}
        for frame, own in points.items()
    }
    swaps = [[*map(int, each)] for each in corrections.swaps]
    return {"points": frames, "names": {str(n): v for n, v in names.items()}, "swaps": swaps}


def numbered(
    corrections: Corrections, labels: set[int], names: dict[int, str]
) -> tuple[Points, dict[int, str]]:
    """The points by label number, and all names. A name that is new gets the next number."""
    given = [*(key for own in corrections.points.values() for key in own), *corrections.names]
    numbers: dict[Label, int] = {name: label for label, name in names.items()}
    for key in given:
        if key not in numbers and str(key).isdecimal() and int(key):
            numbers[key] = int(key)
    numbers = {
        new: numbers[key] for key, new in corrections.names.items() if key in numbers
    } | numbers
    names = dict(names)
    for key in given:
        if key not in numbers:
            numbers[key] = max([0, *labels, *numbers.values()]) + 1
            names[numbers[key]] = str(key)
    points: Points = {
        frame: {
            numbers[key]: None if at is None else np.array(at, float) for key, at in own.items()
        }
        for frame, own in corrections.points.items()
    }
    known = labels | {n for own in points.values() for n, at in own.items() if at is not None}
    if unknown := [key for key in given if numbers[key] not in known]:
        raise InputError(f"corrections: there is no label {unknown[0]}")
    if unknown := [label for _, *both in corrections.swaps for label in both if label not in known]:
        raise InputError(f"corrections: there is no label {unknown[0]} to swap")
    return points, names | {numbers[key]: name for key, name in corrections.names.items()}


def _checked(corrections: Corrections, name: str, count: int, grid: Grid) -> Corrections:
    for swap in corrections.swaps:
        if len(swap) != 3 or swap[0] not in range(count):
            raise InputError(f"{name}: a swap is a frame from 0 to {count - 1}, and two labels")
    for frame, own in corrections.points.items():
        if frame not in range(count):
            raise InputError(f"{name}: frame {frame:g} is not one of 0 to {count - 1}")
        for label, point in own.items():
            if point is None:
                continue
            if np.shape(point) != (len(grid.size),):
                raise InputError(f"{name}: label {label} needs {len(grid.size)} coordinates")
            if not (np.greater_equal(point, -1) & np.less_equal(point, grid.size)).all():
                raise InputError(f"{name}: label {label} lies outside frame {frame:g}")
    return replace(corrections, points={int(k): own for k, own in corrections.points.items()})
