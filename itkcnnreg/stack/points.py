"""Points between the pixels of the sections and the coordinates of the volume."""

from pathlib import PureWindowsPath

import numpy as np
from numpy.typing import ArrayLike

from ..displacement import carry_back
from ..errors import InputError
from ..io.record import Record
from ..io.table import Table

_SOURCE_COLUMNS = ("source", "file", "filename", "image")


def to_aligned(record: Record, sections: ArrayLike, pixels: ArrayLike) -> np.ndarray:
    """Physical points of the output from `pixels` (n, dimension), x first, of these sections."""
    pixels, count = _rows(pixels, record.dimension), len(record.sections)
    if np.size(sections) not in (1, len(pixels)) or not np.isin(sections, range(count)).all():
        raise InputError(f"sections: give one from 0 to {count - 1}, or one for each point")
    sections = np.broadcast_to(sections, len(pixels)).astype(int)
    voxels = np.empty((len(pixels), len(record.output.size)))
    for index in np.unique(sections):
        section, chosen = record.sections[index], sections == index
        try:
            points = carry_back(record.transforms[index], section.grid.to_physical(pixels[chosen]))
        except RuntimeError as error:
            raise InputError(f"{section.source.name}: its transform has no inverse") from error
        voxels[chosen, : record.dimension] = record.canvas.to_index(points)
        voxels[chosen, record.dimension :] = section.plane
    return record.output.to_physical(voxels)


def to_source(record: Record, points: ArrayLike) -> tuple[np.ndarray, np.ndarray]:
    """The section of each physical point and its pixel there; -1 and NaN where no section lies."""
    voxels = record.output.to_index(_rows(points, len(record.output.size)))
    planes = np.rint(voxels[:, 2]) if record.kind == "stack" else np.zeros(len(voxels))
    sections, pixels = np.full(len(voxels), -1), np.full((len(voxels), record.dimension), np.nan)
    for index, section in enumerate(record.sections):
        if record.shows(section) and (chosen := planes == section.plane).any():
            transform, sections[chosen] = record.transforms[index], index
            starts = record.canvas.to_physical(voxels[chosen, : record.dimension]).tolist()
            pixels[chosen] = section.grid.to_index([transform.TransformPoint(p) for p in starts])
    return sections, pixels


def table_to_aligned(record: Record, table: Table) -> Table:
    """x, y and z become the output's coordinates; the pixels move to source_x and source_y."""
    table = table.rows_with("xy") if record.kind == "movie" else table  # traces have empty rows
    placed = record.dimension == 3 or any(map(table.has, (*_SOURCE_COLUMNS, "section", "frame")))
    if table.has("voxel_x") or (table.has("z") and not placed):
        why = "voxel_x" if placed else "z but no source or section column"
        raise InputError(f"{table.path}: has {why}; pass --inverse if its points are in the volume")
    axes, sections = "xyz"[: record.dimension], _sections_of(record, table)
    pixels = np.transpose([table.numbers(axis) for axis in axes])
    sizes = np.array([section.grid.size for section in record.sections])[sections]
    for row in np.flatnonzero((np.abs(pixels / sizes - 0.5) > 0.6).any(1)):
        raise InputError(
            f"{table.path}, line {table.lines[row]}: lies outside its section; give points in "
            f"pixels of the image that was aligned ({'×'.join(map(str, sizes[row]))})"
        )
    points = to_aligned(record, sections, pixels)
    if table.has("z") and record.kind == "stack":
        table = table.with_columns({"source_z": table.text("z")})
    voxels = record.output.to_index(points)
    columns = _named("", points) | _named("voxel_", voxels.round(6)) | _named("source_", pixels)
    return table.without("volume_").with_columns(columns)


def table_to_source(record: Record, table: Table) -> Table:
    """x and y become pixels of the sections; the given point moves to volume_x and so on."""
    if table.has("volume_x"):
        raise InputError(f"{table.path}: has volume_x, so x and y are pixels; leave out --inverse")
    points = np.transpose([table.numbers(axis) for axis in "xyz"[: len(record.output.size)]])
    sections, pixels = to_source(record, points)
    found = {
        "source": [record.sections[k].source.name if k >= 0 else None for k in sections],
        "section": [k if k >= 0 else None for k in sections],
    }
    return table.without("voxel_").with_columns(
        found | _named("", pixels.round(6)) | _named("volume_", points)
    )


def _rows(points: ArrayLike, axes: int) -> np.ndarray:
    if np.size(points) and np.shape(points)[-1:] != (axes,):
        raise InputError(f"points of shape {np.shape(points)}: each needs {axes} coordinates")
    return np.asarray(points, float).reshape(-1, axes)


def _named(prefix: str, points: np.ndarray) -> dict[str, np.ndarray]:
    return {prefix + axis: values for axis, values in zip("xyz", points.T, strict=False)}


def _sections_of(record: Record, table: Table) -> np.ndarray:
    """Each row's section, by file name where that tells them apart, or else by index."""
    count = len(record.sections)
    column = next(filter(table.has, _SOURCE_COLUMNS), None)
    paged = record.sections[0].source.page is not None
    unit = "frame" if record.kind == "movie" else "section"
    if table.has(unit) and (column is None or paged):
        numbers = table.numbers(unit)
        for number, line in zip(numbers, table.lines, strict=True):
            if number not in range(count):
                raise InputError(
                    f"{table.path}, line {line}: {unit} {number:g} is not one of 0 to {count - 1}"
                )
        return numbers.astype(int)
    if column is None:
        if count > 1:
            raise InputError(f"{table.path}: needs a source column (file names) or a {unit} column")
        return np.zeros(len(table.rows), int)

    owners: dict[str, set[int]] = {}
    for index, section in enumerate(record.sections):
        name = section.source.name
        for key in (name, PureWindowsPath(name).stem, section.source.path or name):
            owners.setdefault(key.casefold(), set()).add(index)
    sections = []
    for text, line in zip(table.text(column), table.lines, strict=True):
        found = owners.get(text.casefold()) or owners.get(PureWindowsPath(text).name.casefold())
        if not found or len(found) > 1:
            cause = "names several sections; add a section column" if found else "was not aligned"
            raise InputError(f"{table.path}, line {line}: {text!r} {cause}")
        sections.append(min(found))
    return np.array(sections, int)
