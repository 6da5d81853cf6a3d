"""What is known of an image: its landmarks and its labels, in its physical space."""

import os
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import SimpleITK as sitk

from ..core.geometry import Grid
from ..errors import InputError
from .geojson import read_json
from .markups import of_fcsv, of_json, of_table
from .masks import check_field, has_own_place
from .opening import SeriesLike, open_series
from .table import Table, read_table

_NAMES = "label", "name", "id", "landmark"  # columns that tell which point is which


class Points(NamedTuple):
    names: list[str]
    places: np.ndarray  # (n, dimension), physical


def read_landmarks(
    fixed: Any, moving: Any, grids: list[Grid | None], dimension: int, units: str | None
) -> tuple[np.ndarray, np.ndarray]:
    """Two lists of physical points in one order: by name if both have the same names, else by row.

    Each is an array, a table or Slicer's markups. `grids` are those of their images, if known.
    """
    # If only one image is given, its table may be in pixels, and so may the other.
    usual = "px" if any(grid and grid != Grid.plain(grid.size) for grid in grids) else "mm"
    first = _points(fixed, grids[0], dimension, units, usual, "fixed_points")
    second = _points(moving, grids[1], dimension, units, usual, "moving_points")
    if len(first.places) != len(second.places):
        raise InputError(
            f"{_name(moving, 'moving_points')}: has {len(second.places)} points, but "
            f"{_name(fixed, 'fixed_points')} has {len(first.places)}; each needs its counterpart"
        )
    here, there = ({n.casefold(): k for k, n in enumerate(p.names) if n} for p in (first, second))
    if len(here) == len(first.places) and here.keys() == there.keys():
        return first.places, second.places[[there[name] for name in here]]
    if moved := [first.names[k] for name, k in here.items() if there.get(name, k) != k]:
        raise InputError(
            f"{_name(moving, 'moving_points')}: has {moved[0]!r} in another row than "
            f"{_name(fixed, 'fixed_points')}, and not all of its names; make the names or the "
            "order the same"
        )
    return first.places, second.places


def _name(source: Any, role: str) -> str:
    return os.fspath(source) if isinstance(source, str | os.PathLike) else role


def _points(
    source: Any, grid: Grid | None, dimension: int, units: str | None, usual: str, role: str
) -> Points:
    name = _name(source, role)
    if not isinstance(source, str | os.PathLike):
        points = Points([], np.asarray(source, float))
    elif (path := Path(source)).suffix.lower() in (".json", ".fcsv"):
        marks = of_fcsv(path) if path.suffix.lower() == ".fcsv" else of_json(read_json(path), path)
        points = Points(marks.labels, marks.points[:, :dimension])
    elif listed := of_table(table := read_table(path)):
        points = Points(listed.labels, listed.points[:, :dimension])
    else:
        column = next(filter(table.has, _NAMES), None)
        places = _in_table(table, grid, dimension, units, usual) if table.rows else np.empty(0)
        points = Points(table.text(column) if column else [], places)
    if not points.places.size or points.places.shape[1:] != (dimension,):
        raise InputError(f"{name}: give one or more points of {dimension} coordinates each")
    if not np.isfinite(points.places).all():
        raise InputError(f"{name}: a point is not finite")
    return points


def _in_table(
    table: Table, grid: Grid | None, dimension: int, units: str | None, usual: str
) -> np.ndarray:
    """A header that states no unit may mean pixels or physical space, so the image has to tell.

    Without an image it means the `usual` unit.
    """
    axes, readings = "xyz"[:dimension], {}
    plain = grid is not None and grid == Grid.plain(grid.size)
    for bare in ("mm", "px") if grid else (usual,):
        read = table.coordinates(axes, units, "" if plain else axes, bare)
        if read.physical.all() and not table.viewer:
            readings[read.unit] = read.values
        elif grid:
            readings[read.unit] = grid.to_physical(read.pixels(grid.spacing))
        else:
            raise InputError(
                f"{table.path}: may count from its image's first pixel; give the images too, "
                "with both --fixed and --moving"
            )
    if grid is None:
        return readings.popitem()[1]
    inside = [p for p in readings.values() if (abs(grid.to_index(p) / grid.size - 0.5) < 0.6).all()]
    if not inside:
        raise InputError(
            f"{table.path}: has points outside its image, if read in {' or in '.join(readings)}"
        )
    # Landmarks are spread over a specimen, and do not huddle in a corner of its image.
    reach = [np.linalg.norm(each - grid.origin, axis=1).max() for each in inside]
    if min(reach) > max(reach) / 4 and not np.allclose(inside[0], inside[-1]):
        raise InputError(
            f"{table.path}: its points may be pixels or physical; give --units px or --units mm"
        )
    return inside[int(np.argmax(reach))]


def read_labels(
    source: SeriesLike, grid: Grid | None, dimension: int, role: str, respaced: bool = False
) -> sitk.Image:
    """By their own geometry or, without one, over the field of their image's `grid`.

    `respaced` says that the image was given another spacing than its file's.
    """
    series = open_series(source, labels=True)
    name = series.sources[0].path or role
    image = series.as_image()[0]
    if image.GetDimension() != dimension:
        raise InputError(f"{name}: is {image.GetDimension()}D, but the transform is {dimension}D")
    pixels, own = sitk.GetArrayViewFromImage(image), Grid.of(image)
    if pixels.dtype.kind == "f" and (pixels != np.rint(pixels)).any():
        raise InputError(f"{name}: has values that are not whole numbers, so holds no labels")
    if not pixels.any():
        raise InputError(f"{name}: holds no label, as it is zero everywhere")
    if grid is None:
        return image
    # A picture or a TIFF keeps its image's spacing, but neither its origin nor its direction.
    stripped = own == Grid.plain(grid.size, own.spacing) and np.allclose(
        own.extent, grid.extent, 1e-3
    )
    if has_own_place(own, grid) and not (respaced or stripped):
        if not (grid.holds(grid.to_index(own.centre)) or own.holds(own.to_index(grid.centre))):
            raise InputError(f"{name}: its origin and direction place it off its image")
        return image
    check_field(name, own, grid)
    return grid.resized(own.size).place(image)
