"""Opening files or images as a series, from their headers alone."""

from collections.abc import Container, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import zip_longest
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np

from ..core.geometry import Grid
from ..errors import InputError
from .dicom import layout_of
from .images import ImageLike, is_image_file, open_together
from .listing import list_items
from .manifest import even_planes, is_table, read_manifest
from .ordering import Gaps, find_gaps, listed_gaps, order_files
from .paths import as_items, is_folder
from .planes import Recent, StoredPlane
from .series import Series, Source, section_grid
from .stored import Stored, check_count

Spacing: TypeAlias = tuple[float | None, float | None, float | None]
SeriesLike: TypeAlias = Series | ImageLike | Sequence[ImageLike]


def open_series(
    source: SeriesLike, *, spacing: Spacing | None = None, labels: bool = False, sized: bool = False
) -> Series:
    """Open a folder, a list of files or images, a list file, a manifest or one volume.

    `spacing` is (x, y, z) in mm and overrides the files'; z, or both x and y, may be None.
    If the caller has the pixel sizes from elsewhere, `sized` lets only some files state theirs.
    """
    x, y, z = check_spacing(spacing)
    sized = sized or x is not None
    if isinstance(source, Series):
        series = source
    elif len(items := as_items(source)) == 1 and is_table(items[0]):
        series = _open_manifest(items[0], labels, sized, z is not None)
    else:
        series = _open(items, labels, sized)
    if x and y:
        grids = [replace(grid, spacing=(float(x), float(y))) for grid in series.grids]
        series = replace(series, grids=grids, calibrated=True)
    if z:
        series = replace(series, thickness=float(z), thickness_known=True)
    if not series.thickness_known:
        series = replace(series, thickness=series.grids[0].spacing[0])
    if series.frame:
        frame = replace(series.frame, spacing=(*series.grids[0].spacing, series.thickness))
        series = replace(series, frame=frame)
    return series


def open_pair(
    fixed: ImageLike, moving: ImageLike, spacing: Spacing | None
) -> tuple[list[Series], dict[str, list[str]]]:
    """Two series of one image each, both 2D or both 3D, and the files of a volume of slices."""
    pair, names, slices = [open_series(image, spacing=spacing) for image in (fixed, moving)], [], {}
    for series, other, role in zip(pair, pair[::-1], ("fixed", "moving"), strict=True):
        names.append(name := series.sources[0].path or f"the {role} image")
        if len(series) > 1 and len(other) == 1:
            raise InputError(
                f"{name}: is a stack of {len(series)} images, but the other is one 2D image"
                + "; register_many takes several" * (role == "moving")
            )
        if len(series) > 1 and series.is_time:
            raise InputError(f"{name}: is a time series, not a volume; use align")
        if len(paths := [s.path for s in series.sources if s.path and s.page is None]) > 1:
            slices[role] = paths
    volumes = len(pair[0]) > 1
    pair = [series.as_volume() for series in pair] if volumes else pair

    # Spacing 1 means no calibration, but a volume of about the other's size really has 1 mm.
    bare, other = sorted(pair, key=lambda series: series.calibrated)
    path, ratio = bare.sources[0].path, bare.grids[0].half_width / other.grids[0].half_width
    if volumes and spacing and not bare.calibrated:
        raise InputError(f"{path or 'the volume'}: has no pixel size; give x and y with z")
    if path and other.calibrated and not bare.calibrated and not (volumes and 0.5 < ratio < 2):
        raise InputError(f"{path}: has no pixel size, but the other image has one; give --spacing")
    check_scales(names, [series.grids[0] for series in pair])
    return pair, slices


def open_stacks(data: Any, labels: bool = False, without: Container[Path] = ()) -> list[Series]:
    """Each item is a stack, or a folder whose volumes, subfolders and loose images each are one.

    Files whose resolved paths are in `without` are passed over.
    """
    return [stack for item in as_items(data) for stack in _stacks_in(item, labels, without)]


def _stacks_in(item: Any, labels: bool, without: Container[Path]) -> Iterator[Series]:
    if isinstance(item, Path) and item.resolve() in without:
        return
    if not (isinstance(item, Path) and is_folder(item)):
        yield open_series(item, labels=labels)
        return
    entries = sorted(path for path in item.iterdir() if not path.name.startswith("."))
    folders = [*filter(is_folder, entries)]
    paths = [p for p in entries if p.exists() and p not in folders and is_image_file(p)]
    files = {p: open_series(p, labels=labels) for p in paths if p.resolve() not in without}
    yield from (stack for stack in files.values() if len(stack) > 1)
    loose = [path for path, stack in files.items() if len(stack) == 1]
    if loose:
        with suppress(InputError):  # pictures in no order still pair with themselves
            loose = order_files(loose)
        yield open_series(loose, labels=labels)
    for folder in folders:
        yield from _stacks_in(folder, labels, without)


def check_spacing(spacing: Spacing | None) -> Spacing:
    if spacing is not None and np.shape(np.array(spacing, object)) != (3,):
        raise InputError(f"spacing {spacing!r}: give three lengths in mm, as (x, y, z)")
    x, y, z = (None, None, None) if spacing is None else spacing
    if (x is None) != (y is None) or not all(s is None or 0 < s < np.inf for s in (x, y, z)):
        raise InputError(f"spacing {spacing}: sizes must be positive, with x and y given together")
    return x, y, z


def check_scales(names: list[str], grids: list[Grid]) -> None:
    """Fields of very different widths mean that one image's spacing is missing or wrong."""
    widths = np.array([grid.half_width for grid in grids])
    wide, narrow = int(widths.argmax()), int(widths.argmin())
    pixels = grids[wide].spacing[0], grids[narrow].spacing[0]
    if widths[wide] > 10 * widths[narrow] and pixels[0] > 3 * pixels[1]:
        raise InputError(
            f"{names[wide]}: has spacing {pixels[0]:.3g} and {names[narrow]} has {pixels[1]:.3g}, "
            "so they cannot show the same tissue; give the spacing"
        )


def recorded(spacing: Spacing | None) -> list[float | None] | None:
    """As JSON holds it."""
    return None if spacing is None else [size and float(size) for size in spacing]


def _open_manifest(path: Path, labels: bool, spacing_given: bool, z_given: bool) -> Series:
    files, z, sizes, masks, unused = read_manifest(path)
    series = _open(files, labels, spacing_given or sizes is not None)
    if len(series) != len(files):
        raise InputError(f"{files[0]}: is a stack where one section is expected; give it alone")
    series = series.take([[s.path for s in series.sources].index(str(f.absolute())) for f in files])
    if sizes is not None:
        grids = [
            replace(g, spacing=(s, s)) for g, s in zip(series.grids, sizes.tolist(), strict=True)
        ]
        series = replace(series, grids=grids, calibrated=True, own_sizes=True)
    if unused:
        series.assumptions.append(f"The manifest's column(s) {', '.join(unused)} were not used.")
    if z is not None and z_given:
        raise InputError(f"{path}: gives each section's z, so leave z out of the spacing")
    if z is not None and not (series.calibrated or spacing_given):
        raise InputError(f"{path}: gives z, so it needs a pixel_size column too, or --spacing")
    if z is not None and len(z) > 1:
        step, planes, offsets = even_planes(z)
        check_count(path, planes[-1] + 1)
        series = replace(
            series, planes=planes, offsets=offsets, thickness=step, thickness_known=True
        )
    return replace(series, masks=tuple(masks), first_z=0.0 if z is None else float(z[0]))


def _open(source: Any, labels: bool, spacing_given: bool) -> Series:
    items, skipped, listed = list_items(source)
    check_count(items[0] if isinstance(items[0], Path) else "the input", len(items))
    sources, planes, recent = list[Source](), list[StoredPlane](), Recent()
    for position, (item, parts) in enumerate(zip(items, open_together(items, labels), strict=True)):
        path = str(item.absolute()) if isinstance(item, Path) else None
        pages = [
            StoredPlane(part, plane, recent, (path, labels, number) if path else None)
            for number, part in enumerate(parts)
            for plane in range(part.depth)
        ]
        if len(pages) > 1 and len(items) > 1:
            raise InputError(
                f"{item if path else f'section {position}'}: is a stack of {len(pages)} images "
                "where one section is expected; give it alone"
            )
        numbers = range(len(pages)) if len(pages) > 1 else [None if path else position]
        sources += [Source(path, number) for number in numbers]
        planes += pages

    parts, first = [plane.stored for plane in planes], planes[0].stored
    images = dict(zip(sources, parts, strict=True))
    calibrated = [source for source, part in images.items() if part.calibrated]
    bare = [source for source, part in images.items() if source.path and not part.calibrated]
    if calibrated and bare and not spacing_given:
        raise InputError(
            f"{bare[0].path}: has no pixel size, but {calibrated[0].name} has one; "
            "give --spacing for all sections"
        )
    grids = [section_grid(part.grid) for part in parts]
    gaps, no_volume = Gaps(list(range(len(planes))), [], []), ""
    frame = first.grid if first.grid.size[2:] == (len(planes),) else None
    thickness = first.grid.spacing[-1] * (first.thickness_known and first.depth == len(planes))
    if len(items) > 1 and all(part.format == "DICOM" for part in parts):
        places, thickness, frame, no_volume = layout_of([part.grid for part in parts])
        grids = [replace(grid, origin=grids[0].origin) for grid in grids]  # as in one volume
        gaps = Gaps(places, [], [f"The DICOM slices {no_volume}."] * bool(no_volume))
    elif len(items) > 1:
        if all(isinstance(item, Path) for item in items):
            gaps = listed_gaps(listed) if listed else find_gaps(items)
        thickness, gaps = _along_z(parts, gaps)
    dtype, components = common_pixel(images, labels)
    counts = {part.components for part in parts}
    # Grey pictures among colour ones become colour; imaging cycles are filled up with zeros.
    ragged = len(counts) > 1 and (counts != {1, 3} or any(part.channels for part in parts))
    if ragged:
        gaps.assumptions.append(f"Sections with under {components} channels got empty ones.")
    return Series(
        sources=sources,
        grids=grids,
        planes=gaps.planes,
        missing=gaps.missing,
        skipped=skipped,
        assumptions=gaps.assumptions,
        thickness=thickness,
        thickness_known=bool(thickness),
        calibrated=bool(calibrated),
        frame=frame,
        is_time=first.is_time,
        dtype=dtype,
        components=components,
        _planes=[*planes],
        channels=channel_names(parts),
        fewest=min(counts) if ragged else None,
        time_step=first.time_step if first.is_time else None,
        no_volume=no_volume,
    )


def _along_z(slices: list[Stored], gaps: Gaps) -> tuple[float, Gaps]:
    """The even step of single slices' positions, else the thickness that all state, else 0."""
    if any(len(each.grid.size) < 3 or each.is_time for each in slices):
        return 0.0, gaps
    rises = np.diff([each.grid.origin for each in slices], axis=0) @ slices[0].grid.axes[:, 2]
    for layout in (gaps, Gaps(list(range(len(slices))), [], [])):
        steps = rises / np.diff(layout.planes)
        if steps[0] and np.allclose(steps, steps.mean(), 0.01, 0):
            return abs(float(steps.mean())), layout
    if rises.any():
        gaps.assumptions.append("The files' z positions do not step evenly, and were ignored.")
    stated = [each.grid.spacing[2] * each.thickness_known for each in slices]
    return stated[0] if np.allclose(stated, stated[0], 0.01, 0) else 0.0, gaps


def channel_names(parts: list[Stored]) -> tuple[str, ...]:
    """A channel that has several names, as one of imaging cycles does, gets them all."""
    if not any(part.channels for part in parts):
        return ()
    columns = zip_longest(
        *dict.fromkeys(part.channels or ("",) * part.components for part in parts)
    )
    return tuple(" / ".join(dict.fromkeys(filter(None, names))) for names in columns)


def common_pixel(images: dict[Source, Stored], labels: bool) -> tuple[np.dtype, int]:
    """The type and component count that hold every section without changing its meaning."""
    widest = max(images, key=lambda source: images[source].components)
    model = images[widest]
    dtype = np.result_type(*{part.dtype for part in images.values()})
    for source, part in images.items():
        name = source.path or source.name
        if labels and part.components != model.components:
            raise InputError(
                f"{name}: has {part.components} channel(s), "
                f"but {widest.name} has {model.components}"
            )
        comparable = part.dtype.kind == model.dtype.kind == "f" or (labels and dtype.kind != "f")
        comparable |= part.format == model.format == "DICOM"  # which are rescaled to real units
        if part.dtype != model.dtype and not comparable:
            raise InputError(
                f"{name}: has {part.dtype} pixels, but {widest.name} has {model.dtype}, so their "
                "brightness scales are ambiguous; save all sections at one bit depth"
            )
    return dtype, model.components
