"""Points between the pixels of the sections and the coordinates of the volume."""

import re
from contextlib import suppress
from pathlib import Path, PureWindowsPath

import numpy as np
from numpy.typing import ArrayLike

from ..core.displacement import carry_back
from ..errors import InputError
from ..io.columns import napari_axes
from ..io.images import is_image_file
from ..io.record import Record
from ..io.table import Table

_SOURCE_COLUMNS = ("source", "file", "filename", "image")
_SAME = 0.01  # pixels: columns that agree with ours this closely are ours, from an earlier run


def to_aligned(record: Record, sections: ArrayLike, pixels: ArrayLike) -> np.ndarray:
    """Physical points of the output from `pixels` (n, dimension), x first, of these sections."""
    pixels, count = _rows(pixels, record.dimension), len(record.sections)
    if np.size(sections) not in (1, len(pixels)) or not np.isin(sections, range(count)).all():
        raise InputError(f"sections: give one from 0 to {count - 1}, or one for each point")
    sections = np.broadcast_to(sections, len(pixels)).astype(int)
    voxels = np.empty((len(pixels), len(record.output.size)))
    for index in np.unique(sections):
        section, chosen = record.sections[index], sections == index
        own = pixels[chosen] - (section.source.corner if record.split else 0)
        try:
            points = carry_back(record.transforms[index], section.grid.to_physical(own))
        except RuntimeError as error:
            raise InputError(f"{section.source.name}: its transform has no inverse") from error
        voxels[chosen, : record.dimension] = record.canvas.to_index(points)
        voxels[chosen, record.dimension :] = section.plane + section.offset
    return record.output.to_physical(voxels)


def to_source(record: Record, points: ArrayLike) -> tuple[np.ndarray, np.ndarray]:
    """The section of each physical point and its pixel there; -1 and NaN where no section lies."""
    voxels = record.output.to_index(_rows(points, len(record.output.size)))
    planes = np.rint(voxels[:, 2]) if record.kind == "stack" else np.zeros(len(voxels))
    sections, pixels = np.full(len(voxels), -1), np.full((len(voxels), record.dimension), np.nan)
    for index, section in enumerate(record.sections):
        chosen = planes == section.plane
        if section.offset:  # its plane may be a step from its z, where two lie very close
            chosen = (chosen & (sections < 0)) | (
                abs(voxels[:, 2] - section.plane - section.offset) < 0.02
            )
        elif record.settings.get("own_z"):
            chosen &= sections < 0
        if record.shows(section) and chosen.any():
            transform, sections[chosen] = record.transforms[index], index
            starts = record.canvas.to_physical(voxels[chosen, : record.dimension]).tolist()
            pixels[chosen] = section.grid.to_index([transform.TransformPoint(p) for p in starts])
            pixels[chosen] += section.source.corner if record.split else 0
    return sections, pixels


def on_slides(record: Record, sections: np.ndarray, pixels: np.ndarray) -> np.ndarray:
    """Of split slides: each point's section, or else the nearest one on the same slide."""
    slides = np.cumsum([each.source.part == 1 for each in record.sections])
    boxes, found = np.array([each.source.box for each in record.sections]), sections.copy()
    for slide in np.unique(slides[sections]):
        parts, rows = np.flatnonzero(slides == slide), slides[sections] == slide
        points = pixels[rows, None] + 0.5
        gaps = np.maximum(boxes[parts, :2] - points, points - boxes[parts, 2:]).max(-1)
        gaps[(gaps < 0) & (parts == sections[rows, None]) & (parts > parts[0])] = -np.inf
        found[rows] = parts[gaps.argmin(1)]
    return found


def table_to_aligned(record: Record, table: Table, units: str | None) -> tuple[Table, str]:
    """x, y and z become the output's coordinates, and the pixels move to source_x and source_y.

    With the unit that was read, in words.
    """
    table = table.rows_with("xy") if record.kind == "movie" else table  # traces have empty rows
    axes, space, output = "xyz"[: record.dimension], "xyz"[: len(record.output.size)], record.output
    table = _from_another(record, table, units)
    earlier = _read(table, "voxel_", space)
    written = np.isfinite(earlier).any() and table.has("source_x") and not table.has("volume_x")
    if written or _agree(earlier, output.to_index(_read(table, "", space))):
        raise InputError(
            f"{table.path}: has voxel_x; pass --inverse if its points are in the volume"
        )
    unknown = "z" if record.kind == "movie" and not record.thickness_known else ""
    read = table.coordinates(axes, units, axes.rstrip(unknown) * record.calibrated, "px")
    sections = _sections_of(record, table)
    pixels = read.pixels(np.array([each.grid.spacing for each in record.sections])[sections])
    sizes = np.array([section.grid.size for section in record.sections])[sections]
    if record.split:
        slides = np.cumsum([each.source.part == 1 for each in record.sections]) - 1
        sizes = np.array(record.settings["slides"])[slides[sections]]
        sections = on_slides(record, sections, pixels)
    for row in outside(pixels, sizes):
        raise InputError(
            f"{table.path}, line {table.lines[row]}: lies outside its section, if read in "
            f"{read.unit}; the image that was aligned has {'×'.join(map(str, sizes[row]))} pixels"
        )
    points = to_aligned(record, sections, pixels)
    voxels = output.to_index(points)

    table = _with_napari(table, np.c_[voxels, sections] if record.kind == "movie" else voxels)
    own_z = record.kind == "stack" and table.has("z")
    returned = output.to_index(_read(table, "volume_", space))
    returned[:, record.dimension :] = returned[:, record.dimension :].round()
    if _agree(returned, voxels):
        own_z = own_z and not _agree(_read(table, "", "z"), _read(table, "volume_", "z"), 1e-9)
        table = table.without(_named("volume_", points))
    added = _named("voxel_", voxels.round(6)) | _named("source_", pixels)
    ours = _named("source_", pixels) if _agree(_read(table, "source_", axes), pixels) else {}
    table = table.set_aside([*read.converted, *added.keys() - ours.keys(), *["source_z"] * own_z])
    if own_z:
        table = table.with_columns({"source_z": table.text("z")})
    origin = ", from the first pixel" if read.physical.any() else ""
    return table.with_columns(_named("", points) | added), read.unit + origin


def table_to_source(record: Record, table: Table, units: str | None) -> tuple[Table, str]:
    """x and y become pixels of the sections, and the given point moves to volume_x and so on.

    With the unit that was read, in words.
    """
    axes, space, output = "xyz"[: record.dimension], "xyz"[: len(record.output.size)], record.output
    returned = all(map(table.has, ("source", "section", *(f"volume_{a}" for a in space), *space)))
    if returned and not table.has("voxel_x") and not any(_owners(record, table.text("source"))):
        # Another result has taken these points back to the voxels of this one's output.
        table = table.rows_with(space).set_aside(
            ["source", "section", "volume_x", "volume_y", "volume_z"]
        )
        units = units or "px"
    earlier = _read(table, "volume_", space)
    written = _source_column(record, table) and table.has("section") and not table.has("voxel_x")
    if np.isfinite(earlier).any() and (
        written or _agree(to_source(record, earlier)[1], _read(table, "", axes))
    ):
        raise InputError(f"{table.path}: has volume_x, so x and y are pixels; leave out --inverse")
    read = table.coordinates(space, units, space * record.calibrated, "mm")
    points, unit = read.values, f"{read.unit if record.calibrated else 'units'} of physical space"
    if table.viewer or not read.physical.all():
        points = output.to_physical(read.pixels(output.spacing))
        unit = f"{read.unit}, from the aligned image's first pixel"
    sections, pixels = to_source(record, points)

    images = np.searchsorted(record.firsts, sections, "right") - 1
    table = _with_napari(table, np.c_[pixels, images] if record.kind == "stack" else pixels)
    names = [record.sections[k].source.name if k >= 0 else "" for k in sections]
    found = {"source": names, "section": [str(k) if k >= 0 else "" for k in sections]}
    theirs = [name for name, cells in found.items() if not _holds(table, name, cells)]
    if _agree(_read(table, "voxel_", space), output.to_index(points)):
        table = table.without(_named("voxel_", points))
    table = table.set_aside([*read.converted, *theirs, *_named("volume_", points)])
    return table.with_columns(found | _named("", pixels.round(6)) | _named("volume_", points)), unit


def _from_another(record: Record, table: Table, units: str | None) -> Table:
    """Points that another result has put into a pair's moving image, as that image's pixels."""
    axes = "xyz"[: record.dimension]
    if record.kind != "pair" or units or not table.has("voxel_x"):
        return table
    voxels, points, sources = (_read(table, prefix, axes) for prefix in ("voxel_", "", "source_"))
    ours = np.isfinite(sources).all() and _agree(
        record.output.to_index(to_aligned(record, 0, sources)), voxels
    )
    if ours or not _agree(record.sections[0].grid.to_index(points), voxels):
        return table
    earlier = [prefix + axis for prefix in ("", "voxel_", "source_") for axis in "xyz"]
    table = table.set_aside([*earlier, "section", *_SOURCE_COLUMNS])
    return table.with_columns(_named("", voxels))


def outside(pixels: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """The rows that lie beyond their image by more than a tenth of it."""
    return np.flatnonzero((np.abs(pixels / sizes - 0.5) > 0.6).any(1))


def _with_napari(table: Table, indices: np.ndarray) -> Table:
    """A layer of napari gets the new indices, x first, on its axes, so that napari opens it."""
    if table.viewer != "napari":
        return table
    if not (table.has("voxel_x") or table.has("volume_x")):
        table = table.set_aside("xyz")
    unused = napari_axes(table.columns)[indices.shape[1] :]
    columns = [*map(table.numbers, unused[::-1]), *indices.round(6).T[::-1]]
    return table.with_columns({f"axis-{k}": values for k, values in enumerate(columns)})


def _read(table: Table, prefix: str, axes: str) -> np.ndarray:
    """These columns as points, or NaN unless the table has them all as numbers."""
    with suppress(InputError):
        return np.transpose([table.numbers(prefix + axis) for axis in axes])
    return np.full((len(table.rows), len(axes)), np.nan)


def _agree(first: np.ndarray, second: np.ndarray, tolerance: float = _SAME) -> bool:
    """In most rows, for the user may have moved a few points."""
    return bool((np.abs(first - second) <= tolerance).all(1).sum() > len(first) / 2)


def _holds(table: Table, name: str, cells: list[str]) -> bool:
    with suppress(InputError):
        pairs = zip(table.text(name), cells, strict=True)
        return all(a.removesuffix(".0") in ("", b) for a, b in pairs)
    return False


def _rows(points: ArrayLike, axes: int) -> np.ndarray:
    if np.size(points) and np.shape(points)[-1:] != (axes,):
        raise InputError(f"points of shape {np.shape(points)}: each needs {axes} coordinates")
    return np.asarray(points, float).reshape(-1, axes)


def _named(prefix: str, points: np.ndarray) -> dict[str, np.ndarray]:
    return {prefix + axis: values for axis, values in zip("xyz", points.T, strict=False)}


def _sections_of(record: Record, table: Table) -> np.ndarray:
    """Each row's section, by file name where that tells them apart, or else by index.

    A viewer counts the images that were given, and a split slide stands for its first section.
    """
    column, paged = _source_column(record, table), record.sections[0].source.page is not None
    unit = "frame" if record.kind == "movie" else "section"
    counter = unit if table.has(unit) else table.counter("zt"[unit == "frame"], record.dimension)
    counted = np.array(range(len(record.sections)) if counter == unit else record.firsts)
    count, what = len(counted), "slide" if record.split and counter != unit else unit
    named = None if column or table.has(unit) else section_named(record, Path(table.path).name)
    if named is not None and not (counter and table.indices(counter).any()):
        return np.full(len(table.rows), named)
    if count > 1 and counter and (column is None or paged):
        numbers = table.indices(counter).round(0 if table.viewer == "napari" else 9)
        for number, line in zip(numbers, table.lines, strict=True):
            if number not in range(count):
                raise InputError(
                    f"{table.path}, line {line}: {what} {number:g} is not one of 0 to {count - 1}"
                )
        return counted[numbers.astype(int)]
    if column is None:
        if count > 1 and table.rows:
            raise InputError(
                f"{table.path}: needs a source column that names aligned files, or a {unit} column"
                + "; pass --inverse if its points are in the volume" * (record.kind == "stack")
            )
        return np.zeros(len(table.rows), int)

    sections = _owners(record, table.text(column))
    for found, text, line in zip(sections, table.text(column), table.lines, strict=True):
        if len(found) != 1:
            cause = "names several sections; add a section column" if found else "was not aligned"
            raise InputError(f"{table.path}, line {line}: {text!r} {cause}")
    return np.array([*map(min, sections)], int)


def section_named(record: Record, name: str) -> int | None:
    """The section whose own file's name begins this one, as s12.svs does s12_cells.csv."""
    lengths = {}
    for index, section in enumerate(record.sections if record.kind != "pair" else ()):
        stem = re.sub(r"(\.[a-z]\w*)+$", "", section.source.scan.casefold())
        if (
            section.source.page is None
            and section.source.part in (None, 1)
            and re.match(rf"{re.escape(stem)}(?![^\W_]|\.\d)", name.casefold())
        ):
            lengths[index] = len(stem)
    longest = [index for index, length in lengths.items() if length == max(lengths.values())]
    return longest[0] if len(longest) == 1 else None


def _source_column(record: Record, table: Table) -> str | None:
    """The first that names files. A column of the user's own may be called source too."""
    for column in (*_SOURCE_COLUMNS, *["label"] * (table.viewer == "Fiji")):
        with suppress(InputError):
            texts = [*set(table.text(column))]
            files = column != "label" and any(is_image_file(Path(text)) for text in texts)
            if files or any(_owners(record, texts)):
                return column
    return None


def _owners(record: Record, texts: list[str]) -> list[set[int]]:
    """The sections that each text names. Fiji and QuPath add more to an image's name."""
    owners: dict[str, set[int]] = {}
    for index, section in enumerate(record.sections):
        name, first = section.source.scan, section.source.part in (None, 1)
        scan = (name, PureWindowsPath(name).stem, section.source.path or name)
        for key in (section.source.name, *scan * first):  # a slide stands for its first section
            owners.setdefault(key.casefold(), set()).add(index)
    keys = ((t, PureWindowsPath(t).name, *re.split(":| - ", t)) for t in map(str.casefold, texts))
    return [next(filter(None, map(owners.get, each)), set()) for each in keys]
