"""Opening other images for a result: pairing them with its sections, and checking that they fit."""

import re
from collections.abc import Iterator
from dataclasses import replace
from fractions import Fraction
from pathlib import Path

import numpy as np
import SimpleITK as sitk

from ..core.grey import to_grey
from ..errors import InputError
from ..io.opening import SeriesLike, open_series
from ..io.ordering import section_numbers
from ..io.planes import Plane
from ..io.record import Record
from ..io.series import OVERVIEW, Series, Source
from .reference import cut_along_sections, in_reference_space

ABSENT = Source(None, None)  # of a section for which no image was given


def open_counterparts(
    record: Record, source: SeriesLike, labels: bool, inverse: bool
) -> tuple[Series, Series]:
    """An image for each section, and all that were given. `inverse` ones show the aligned space."""
    series = open_series(source, labels=labels, sized=record.sized)
    name = series.sources[0].path or "the input"
    if record.dimension == 3 and len(series) == 1:
        raise InputError(f"{name}: is 2D, but the result is 3D")
    if record.kind == "pair":
        series = series.as_volume() if record.dimension == 3 else in_order_of(record, series)
        return series, series
    if not inverse:
        return _of_inputs(record, series), series
    named = _names_sections(record, series)
    if in_reference_space(record, series, named):
        return cut_along_sections(record, series, labels), series
    ours = [section.source for section in record.sections]
    if named:  # as `save` or `apply` wrote them, a file each
        return _paired(ours, [record.canvas.size] * len(ours), series, record), series

    output, depth = record.output, record.output.size[2]
    if (frame := series.frame) and not np.allclose(frame.axes, output.axes, atol=1e-3):
        # As an atlas tool may save it: the same volume, with its axes swapped or reversed.
        code = sitk.DICOMOrientImageFilter.GetOrientationFromDirectionCosines(output.direction)
        if np.linalg.norm(frame.centre - output.centre) < max(*frame.spacing, *output.spacing):
            series = open_series(sitk.DICOMOrient(series.as_volume()[0], code))
    if len(series) != depth:
        raise InputError(f"{name}: has {len(series)} plane(s), but the volume has {depth}")
    return series.take([min(max(each.plane, 0), depth - 1) for each in record.sections]), series


def _of_inputs(record: Record, series: Series) -> Series:
    """From images like the inputs, perhaps of only some, or from what `inverse` has written."""
    sizes, count = np.array([each.grid.size for each in record.sections]), len(record.sections)
    factors = series.grids[0].size / sizes.max(0)
    padded = series.frame and len(series) == count and np.ptp(sizes, axis=0).any()
    if padded and np.allclose(factors, factors[0], 0, 1.5 / sizes.max(0).min()):
        ends = np.rint(sizes * factors).astype(int).tolist()
        return series.cut([(k, None, (0, 0, x, y)) for k, (x, y) in enumerate(ends)])
    if record.split and not _names_sections(record, series):
        slides = [*dict.fromkeys(replace(s.source, part=None, box=None) for s in record.sections)]
        return cut_alike(record, _paired(slides, record.settings["slides"], series, record))
    return _paired([each.source for each in record.sections], sizes.tolist(), series, record)


def cut_alike(record: Record, slides: Series) -> Series:
    """The same parts of other slides, which may have another resolution."""
    sizes, parts, index = record.settings["slides"], [], -1
    if len(slides) != len(sizes):
        name = slides.sources[0].path or "the input"
        raise InputError(f"{name}: is part of {len(slides)} slide(s), but {len(sizes)} were split")
    for source in (section.source for section in record.sections):
        index += source.part == 1
        factors = np.divide(slides.grids[index].size, sizes[index])
        box = np.rint(np.tile(factors, 2) * source.box).astype(int)
        parts.append((index, source.part, tuple(box.tolist())))
    series = slides.cut(parts)
    for k, (index, *_) in enumerate(parts):
        if slides.sources[index] is ABSENT:
            series.sources[k] = ABSENT
    return series


def own_stems(sources: list[Source]) -> list[str]:
    """What each section's own file is called, without its suffix."""
    stems, digits = [], max(4, len(str(len(sources) - 1)))
    for source in sources:
        stem = _stem(Path(source.path)) if source.path else "section"
        stem += "" if source.page is None else f"_{source.page:0{digits}}"
        stems.append(stem + ("" if source.part is None else f"_{source.part}"))
    if len({stem.casefold() for stem in stems}) < len(stems):  # from several folders
        return [f"{index:0{digits}}_{stem}" for index, stem in enumerate(stems)]
    return stems


def _stem(path: Path) -> str:
    return re.sub(r"(\.ome|\.nii)?\.\w+$", "", path.name, flags=re.IGNORECASE)


def _names_sections(record: Record, series: Series) -> bool:
    """Whether these files are named as the sections' own are."""
    stems = {*own_stems([section.source for section in record.sections])}
    return all(s.path and s.page is None and _stem(Path(s.path)) in stems for s in series.sources)


def _paired(ours: list[Source], sizes: list, series: Series, record: Record) -> Series:
    """An image for each of `ours`, which have these `sizes`. Those that lack one get zeros."""
    theirs = [Path(s.path) for s in series.sources if s.path and s.page is None]
    owners = _owners(ours, theirs) if len(theirs) == len(series) <= len(ours) else []
    if len(series) >= len(ours) and (len({*owners} - {None}) < len(ours) or series.frame):
        return in_order_of(record, series, ours)
    if not owners:
        name = series.sources[0].path or "the input"
        raise InputError(
            f"{name}: is part of {len(series)} section(s), but the result has {len(ours)}; for "
            "only some, give a file each that is named after its section"
        )
    places: dict[int, int] = {}
    for place, (path, owner) in enumerate(zip(theirs, owners, strict=True)):
        if owner is None or places.setdefault(owner, place) != place:
            cause = "no section" if owner is None else "the same section as another file"
            raise InputError(
                f"{path}: is part of {len(series)} section(s), but the result has {len(ours)}, and "
                f"its name fits {cause}; name it after its own, such as {own_stems(ours)[0]}"
            )
    whole = series.take([places.get(k, 0) for k in range(len(ours))])
    factors = np.median([np.divide(series.grids[j].size, sizes[k]) for k, j in places.items()], 0)
    for k in {*range(len(ours))} - places.keys():
        x, y = np.rint(factors * sizes[k]).astype(int).tolist()
        zeros = np.broadcast_to(series.dtype.type(0), (y, x, series.components))
        whole.sources[k], whole.grids[k] = ABSENT, replace(whole.grids[k], size=(x, y))
        whole._planes[k] = Plane(zeros.view)
    return whole


def _owners(ours: list[Source], theirs: list[Path]) -> list[int | None]:
    """Whose name begins each of theirs or, failing that for any, whose number each has."""
    stems = {stem.casefold(): k for k, stem in enumerate(own_stems(ours))}

    def named(name: str) -> int | None:
        ends = [found.start() for found in re.finditer(r"[\W_](?<!\.(?=\d))|$", name)][::-1]
        return next((stems[name[:end]] for end in ends if name[:end] in stems), None)

    if None not in (owners := [named(path.name.casefold()) for path in theirs]):
        return owners
    numbers = {number: k for k, number in enumerate(section_numbers(_files(ours)))}
    if len(theirs) > 1 or not numbers:
        return [numbers.get(each) for each in section_numbers(theirs)] or owners
    # One name cannot show which of its numbers counts, but a word that all share does not.
    shared = set.intersection(*({*re.findall(r"[^\W\d_]+\d+", stem)} for stem in stems))
    words = re.findall(r"([^\W\d_]*(\d+))", _stem(theirs[0]).casefold())
    found = {Fraction(digits) for word, digits in words if word not in shared}
    possible = sorted(number for number in found if min(numbers) <= number <= max(numbers))
    if len(possible) > 1:
        raise InputError(
            f"{theirs[0]}: its numbers {' and '.join(map(str, possible))} could each be its "
            f"section's; begin its name with its section's, such as {own_stems(ours)[0]}"
        )
    return [numbers.get(each) for each in possible] or owners


def in_order_of(record: Record, series: Series, sources: list[Source] | None = None) -> Series:
    """Files pair up by name, else by number where both series use the same, else by position."""
    sources = sources or [section.source for section in record.sections]
    count, name = len(sources), series.sources[0].path or "the input"
    if len(series) != count:
        raise InputError(f"{name}: is part of {len(series)} section(s), but the result has {count}")
    theirs, ours = _files(series.sources), _files(sources)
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
    comparable = series.calibrated and record.calibrated and not record.sized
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
