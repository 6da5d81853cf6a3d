"""Opening other images for a result: pairing them with its sections, and checking that they fit."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
import SimpleITK as sitk

from ..core.grey import to_grey
from ..errors import InputError
from ..io.opening import SeriesLike, open_series
from ..io.ordering import section_numbers
from ..io.record import Record
from ..io.series import OVERVIEW, Series, Source


def open_counterparts(
    record: Record, source: SeriesLike, labels: bool, inverse: bool
) -> tuple[Series, Series]:
    """An image for each section, and all that were given. `inverse` ones show the aligned space."""
    series = open_series(source, labels=labels)
    name = series.sources[0].path or "the input"
    if record.dimension == 3 and len(series) == 1:
        raise InputError(f"{name}: is 2D, but the result is 3D")
    if record.kind == "pair" or not inverse:
        series = series.as_volume() if record.dimension == 3 else in_order_of(record, series)
        return series, series

    output, depth = record.output, record.output.size[2]
    if (frame := series.frame) and not np.allclose(frame.axes, output.axes, atol=1e-3):
        # As an atlas tool may save it: the same volume, with its axes swapped or reversed.
        code = sitk.DICOMOrientImageFilter.GetOrientationFromDirectionCosines(output.direction)
        if np.linalg.norm(frame.centre - output.centre) < max(*frame.spacing, *output.spacing):
            series = open_series(sitk.DICOMOrient(series.as_volume()[0], code))
    if len(series) != depth:
        raise InputError(f"{name}: has {len(series)} plane(s), but the volume has {depth}")
    return series.take([min(max(each.plane, 0), depth - 1) for each in record.sections]), series


def in_order_of(record: Record, series: Series) -> Series:
    """Files pair up by name, else by number where both series use the same, else by position."""
    count, name = len(record.sections), series.sources[0].path or "the input"
    if len(series) != count:
        raise InputError(f"{name}: is part of {len(series)} section(s), but the result has {count}")
    theirs, ours = _files(series.sources), _files([s.source for s in record.sections])
    if series.frame or not (theirs and ours):  # DICOM slices have their order from their positions
        return series
    stems = [[path.stem for path in paths] for paths in (theirs, ours)]
    numbers = [section_numbers(paths) for paths in (theirs, ours)]
    for given, wanted in (stems, numbers):
        places = {key: k for k, key in enumerate(given)}
        if len(places) == count and places.keys() == set(wanted):
            return series.take([places[key] for key in wanted])

    given_set, wanted_set = map(set, numbers)
    from_0, from_1 = set(range(count)), set(range(1, count + 1))
    renumbered = (given_set, wanted_set) in ((from_0, from_1), (from_1, from_0))
    if len(given_set & wanted_set) > count / 2 and not renumbered:
        extra = next(p for p, n in zip(theirs, numbers[0], strict=True) if n not in wanted_set)
        absent = next(p for p, n in zip(ours, numbers[1], strict=True) if n not in given_set)
        raise InputError(
            f"{extra}: no section with its number was aligned, and {absent.name} has no counterpart"
        )
    if (
        series.missing
        and record.missing
        and series.planes != sorted(s.plane for s in record.sections)
    ):
        raise InputError(
            f"{name}: its series lacks sections {series.missing}, "
            f"but the aligned one lacked {record.missing}"
        )
    return series


def fineness(record: Record, series: Series) -> np.ndarray:
    """How many times finer the images are along each axis. Each must show the whole field."""
    sections = record.sections
    sizes = np.array([grid.size for grid in series.grids])
    known = np.array([section.grid.size for section in sections])
    factors = np.median(sizes / known, 0)
    # A reduced copy's size is rounded, so allow a pixel and a half of the coarser image.
    scale = sizes[:, :2].sum() / known[:, :2].sum()
    off = np.abs(sizes - scale * known) > 1.5 * max(scale, 1)
    off[:, 2:] &= sizes[:, 2:] != known[:, 2:]  # a volume may be finer within its slices alone
    wrong = off.any(1)
    if np.allclose(factors, 1) and (sizes != known).any():
        wrong = (sizes != known).any(1)
    if wrong.any():
        index = int(wrong.argmax())
        source = series.sources[index]
        size, wanted = ("×".join(map(str, each[index])) for each in (sizes, known))
        raise InputError(
            f"{source.path or source.name}: is {size}, so it does not show the same "
            f"field as {sections[index].source.name} ({wanted})"
        )
    return factors


def check_geometry(record: Record, series: Series) -> None:
    """Refuse images whose own headers say that their pixels are not those that were registered."""
    name, given, known = series.sources[0].path or "the input", series.grids[0], record.sections[0]
    widths = [grid.size[0] * grid.spacing[0] for grid in (given, known.grid)]
    pixel = max(given.spacing[0], known.grid.spacing[0])
    overridden = (record.settings["spacing"] or [None])[0]
    comparable = series.calibrated and record.calibrated and not overridden
    if comparable and abs(widths[0] - widths[1]) > max(2 * pixel, 0.02 * widths[1]):
        raise InputError(
            f"{name}: is {widths[0]:.4g} mm wide, so it does not show the same field as "
            f"{known.source.name} ({widths[1]:.4g} mm)"
        )
    laid = known.grid
    if series.frame and record.kind == "stack":
        corner = [*record.canvas.to_index(laid.origin), 0]
        given, laid = series.frame, record.output.window(corner, (*laid.size, len(series)))
    turned = not np.allclose(given.direction, laid.direction, atol=1e-3)
    if turned and np.linalg.norm(given.centre - laid.centre) < pixel:
        raise InputError(
            f"{name}: is stored in another orientation than {known.source.name}; "
            "save both with the same axes"
        )


def some_planes(series: Series) -> Iterator[sitk.Image]:
    """Up to 24 planes, evenly spread; of large ones, a few parts with edges in them."""
    volume = series[0] if len(series.grids[0].size) == 3 else None
    count = len(series) if volume is None else volume.GetDepth()
    large = volume is None and max(series.grids[0].size) > 2 * OVERVIEW
    for index in sorted({round(k) for k in np.linspace(0, count - 1, 4 if large else 24)}):
        if large:
            yield from _parts_with_edges(series.take([index]))
        else:
            yield series[index] if volume is None else volume[:, :, index]


def _parts_with_edges(section: Series) -> Iterator[sitk.Image]:
    grey, size = to_grey(section.overview(256)[0]), section.grids[0].size
    edges = np.abs(np.diff(grey, append=grey[:, -1:])).ravel()
    strongest = np.argsort(-edges)[: max(np.count_nonzero(edges) // 4, 1)]
    for place in strongest[:: len(edges) // 50 + 1][:8]:
        middle = np.array(np.unravel_index(place, grey.shape))[::-1] * size // grey.shape[::-1]
        (left, top), (right, bottom) = np.clip([middle - 256, middle + 256], 0, size).tolist()
        yield section.region(0, (left, top, right, bottom))


def _files(sources: list[Source]) -> list[Path]:
    """The file of each section, if each has one of its own."""
    paths = [Path(source.path) for source in sources if source.path and source.page is None]
    return paths if len(paths) == len(sources) > 1 else []
