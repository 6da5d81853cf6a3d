"""GeoJSON outlines through a result."""

from bisect import bisect
from collections.abc import Callable, Sequence
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np

from ..errors import InputError
from ..io.geojson import Feature, Run, collection, features_in
from ..io.record import Record
from .points import on_slides, outside, section_named, to_aligned, to_source

_BOW = 0.05  # pixels by which a moved edge may stray from a straight one
_PROBES = 1024  # across the image, which is finer than any field


def carry_outlines(record: Record, documents: dict[Path, Any], output: Path, inverse: bool) -> Any:
    """GeoJSON in pixels of the inputs as one document in those of the aligned image, or back.

    Going back, an `output` that is named after a section gets only that section's outlines.
    """
    if record.dimension == 3:
        raise InputError(
            f"{next(iter(documents))}: flat outlines would leave their plane under a 3D transform; "
            "give a label image, or a table of points"
        )
    named = cache(partial(section_named, record))
    only = named(output.name) if inverse else None
    scans = [(each.source.path, each.source.page) for each in record.sections]
    paged, firsts, kept = record.sections[0].source.page is not None, record.firsts, []
    for path, document in documents.items():
        runs: dict[int, list[Run]] = {}
        for feature in features_in(document, path):
            index = only
            if feature.runs:
                index = _section_of(record, feature, path, inverse, named, firsts)
            if record.split and feature.runs and index is not None and not inverse:
                middle = np.mean([position[:2] for position in feature.runs[0].positions], 0)
                index = int(on_slides(record, np.array([index]), middle[None])[0])
            if only is not None and index is not None and scans[only] != scans[index]:
                continue
            kept.append(feature)
            if index is not None and feature.runs:
                runs.setdefault(index, []).extend(feature.runs)
                section = record.sections[index]
                if record.kind == "stack" and inverse:
                    image = (bisect(firsts, index) - 1) * (only is None)
                    feature.move_to(image, None if paged else section.source.name)
                elif record.kind == "stack":
                    feature.move_to(section.plane, None)
        for index, each in runs.items():
            _move(record, index, each, path, inverse)
    if len(documents) == 1 and only is None and (paged or not inverse or record.kind != "stack"):
        return document
    return collection(kept)


def _section_of(
    record: Record,
    feature: Feature,
    path: Path,
    inverse: bool,
    sections: Callable[[str], int | None],
    firsts: list[int],
) -> int:
    """Of a split slide's, the first."""
    count = len(record.sections if inverse else firsts)
    plane = feature.plane["t"] if record.settings.get("project") else feature.number
    if count == 1:
        return 0
    if inverse:
        for index, section in enumerate(record.sections):
            if section.plane == plane and record.shows(section):
                return index
        raise InputError(f"{path}: has an outline on plane {plane}, where no section lies")
    if record.kind == "movie" or record.sections[0].source.page is not None:
        if plane not in range(count):
            raise InputError(f"{path}: plane or frame {plane} is not one of 0 to {count - 1}")
        return firsts[plane]
    for name in (path.name, feature.source):
        if name and (named := sections(str(name))) is not None:
            return named
    example = Path(record.sections[0].source.name).stem
    raise InputError(f"{path}: name the file after its section, as in {example}.geojson")


def _move(record: Record, index: int, runs: Sequence[Run], path: Path, inverse: bool) -> None:
    """Change the positions in place. GeoJSON's first pixel has its centre at a half."""
    size = (record.canvas if inverse else record.sections[index].grid).size
    size = size if inverse or not record.split else np.max(record.settings["slides"], 0)
    points = np.array([position[:2] for run in runs for position in run.positions], float) - 0.5
    if len(far := outside(points, np.array(size))):
        raise InputError(
            f"{path}: the point {(points[far[0]] + 0.5).tolist()} lies outside its image of "
            f"{size[0]}×{size[1]}; coordinates are pixels of the image as it was aligned"
        )
    carry = partial(_back if inverse else _forth, record, index)
    moved = carry(points)
    bends = not record.transforms[index].IsLinear()
    edges = [run.joined and bends and k > 0 for run in runs for k in range(len(run.positions))]
    added = _bends(carry, points, moved, np.flatnonzero(edges), max(max(size) / _PROBES, 1))
    rows = enumerate((moved + 0.5).round(3).tolist())
    for run in runs:
        positions = []
        for position, (number, place) in zip(run.positions, rows, strict=False):
            positions += [[*new, *position[2:]] for new in added.get(number, ())]
            position[:2] = place
            positions.append(position)
        run.positions[:] = positions


def _forth(record: Record, index: int, pixels: np.ndarray) -> np.ndarray:
    return record.output.to_index(to_aligned(record, index, pixels))[:, :2]


def _back(record: Record, index: int, pixels: np.ndarray) -> np.ndarray:
    voxels = np.c_[pixels, np.full(len(pixels), record.sections[index].plane)]
    return to_source(record, record.output.to_physical(voxels[:, : len(record.output.size)]))[1]


def _bends(
    carry: Callable[[np.ndarray], np.ndarray],
    points: np.ndarray,
    moved: np.ndarray,
    ends: np.ndarray,
    step: float,
) -> dict[int, list[list[float]]]:
    """The positions to put before each of these `ends` of edges, so that they follow the field."""
    from skimage.measure import approximate_polygon

    counts = (np.linalg.norm(points[ends] - points[ends - 1], axis=1) / step).astype(int)
    ends, counts = ends[counts > 1], counts[counts > 1] - 1
    if not len(ends):
        return {}
    owners, firsts = np.repeat(ends, counts), np.r_[0, counts.cumsum()[:-1]]
    shares = (np.arange(len(owners)) - np.repeat(firsts, counts) + 1) / np.repeat(
        counts + 1, counts
    )

    def along(places: np.ndarray) -> np.ndarray:
        return places[owners - 1] + shares[:, None] * (places[owners] - places[owners - 1])

    probes = carry(along(points))
    bows = np.maximum.reduceat(np.linalg.norm(probes - along(moved), axis=1), firsts)
    added = {}
    for end, first, count in np.c_[ends, firsts, counts][bows > _BOW].tolist():
        curve = np.vstack([moved[end - 1], probes[first : first + count], moved[end]])
        added[end] = (approximate_polygon(curve, _BOW)[1:-1] + 0.5).round(3).tolist()
    return added
