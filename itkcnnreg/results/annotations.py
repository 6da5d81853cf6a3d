"""Files of annotations through a result: tables of points, 3D Slicer's markups and GeoJSON."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ..core.geometry import Grid
from ..errors import InputError
from ..io import geojson
from ..io.images import is_image_file
from ..io.listing import is_listing
from ..io.manifest import is_manifest
from ..io.markups import Markups, of_fcsv, of_json, of_table
from ..io.opening import open_series
from ..io.paths import as_items, is_folder
from ..io.record import Record
from ..io.table import READ, SUFFIXES, Table, read_table, write_table
from .outlines import carry_outlines
from .points import table_to_aligned, table_to_source


class Carried(NamedTuple):
    unit: str  # in which the points were read, in words
    write: Callable[[Path], None]


def annotations_in(source: Any) -> list[Path]:
    """One table or file of markups, or GeoJSON files, perhaps as a folder without images."""
    items = as_items(source)
    if not all(isinstance(item, Path) for item in items):
        return []
    if len(items) == 1 and is_folder(items[0]):
        files = sorted(path for path in items[0].iterdir() if path.name[0] != ".")
        items = [] if any(map(is_image_file, files)) else [f for f in files if _is_json(f)]
    if len(items) == 1 and items[0].suffix.lower() in (*READ, ".fcsv"):
        return [] if is_listing(items[0]) or is_manifest(items[0]) else items
    return items if all(map(_is_json, items)) else []


def _is_json(path: Path) -> bool:
    return path.suffix.lower() in geojson.SUFFIXES


def carry_annotations(
    record: Record, files: list[Path], output: Path, inverse: bool, units: str | None
) -> Carried:
    path = files[0]
    points: Markups | None
    if units and path.suffix.lower() not in READ:
        raise InputError(f"--units is for tables of points; {path.name} has its own")
    if _is_json(path):
        documents = {each: geojson.read_json(each) for each in files}
        if (
            len(files) > 1
            or not isinstance(first := documents[path], dict)
            or "markups" not in first
        ):
            _check_suffix(output, geojson.SUFFIXES)
            moved = carry_outlines(record, documents, output, inverse)
            return Carried("pixels, from the corner", partial(geojson.write_json, document=moved))
        points = of_json(first, path)
    elif path.suffix.lower() == ".fcsv":
        points = of_fcsv(path)
    elif not (points := of_table(table := read_table(path))):
        _check_suffix(output, SUFFIXES)
        table, unit = (table_to_source if inverse else table_to_aligned)(record, table, units)
        return Carried(unit, partial(write_table, table=table))

    # A table of a stack's points gets their sections, which markups have no place for.
    by_section = inverse and record.kind == "stack" and output.suffix.lower() in SUFFIXES
    if output.suffix.lower() == path.suffix.lower() and not by_section:
        places = _markups_points(record, points, path, inverse)
        return Carried("Slicer's space", lambda target: points.write(target, places))
    _check_suffix(output, SUFFIXES)
    table = _markups_table(record, points, path, inverse)
    return Carried("Slicer's space", partial(write_table, table=table))


def _check_suffix(output: Path, suffixes: tuple[str, ...]) -> None:
    if output.suffix.lower() not in suffixes:
        raise InputError(f"{output}: these points are written as {' or '.join(suffixes[:2])}")


def _markups_table(record: Record, markups: Markups, path: Path, inverse: bool) -> Table:
    """The points, carried as a table's are."""
    lines = list(range(1, len(markups.labels) + 1))
    table = Table(["label"], [[label] for label in markups.labels], str(path), lines)
    if not np.isfinite(markups.points).all():
        raise InputError(f"{path}: a point is not finite")
    if inverse:
        table = table.with_columns(dict(zip("xyz", markups.points.T, strict=True)))
        return table_to_source(record, table, None)[0]
    grid = _input_grid(record, path)
    indices = grid.to_index(markups.points[:, : len(grid.size)]).T
    columns = dict(zip("xyz", indices, strict=False))
    if record.kind == "stack":
        columns["section"] = np.rint(columns.pop("z"))
    return table_to_aligned(record, table.with_columns(columns), None)[0]


def _markups_points(record: Record, markups: Markups, path: Path, inverse: bool) -> np.ndarray:
    """The points in the other physical space. Through a 2D pair they keep their z."""
    grid, table = _input_grid(record, path), _markups_table(record, markups, path, inverse)
    names = ["x", "y", "section" if inverse and record.kind == "stack" else "z"][: len(grid.size)]
    if "" in table.text("x"):
        raise InputError(f"{path}: a point lies where no section does; write a .csv instead")
    points = np.transpose([*map(table.numbers, names)])
    return np.c_[grid.to_physical(points) if inverse else points, markups.points[:, len(names) :]]


def _input_grid(record: Record, path: Path) -> Grid:
    """The moving image's space as a viewer shows it, whatever spacing it was registered with."""
    if record.kind == "pair" and not record.settings["spacing"]:
        return record.sections[0].grid
    if record.kind != "movie" and (files := record.files("moving")):
        series = open_series(files)
        if grid := series.grids[0] if len(series) == 1 else series.frame:
            return grid
    raise InputError(
        f"{path}: markups lie in one physical space, which the result's inputs do not have; "
        "use a table of pixels"
    )
