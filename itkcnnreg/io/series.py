"""A series of 2D sections that are read only when asked for."""

import math
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, TypeAlias, overload

import numpy as np
import SimpleITK as sitk

from ..core.foreground import SMALLEST_SIDE
from ..core.geometry import Grid, to_image
from ..errors import InputError
from .images import ImageLike, is_image_file, open_together
from .ordering import (
    Gaps,
    find_gaps,
    list_items,
    listed_gaps,
    order_files,
)
from .paths import as_items, is_folder
from .planes import Plane, Recent, StoredPlane
from .stored import Box, Stored, check_count, check_whole

Spacing: TypeAlias = tuple[float | None, float | None, float | None]

OVERVIEW = 1536  # pixels a side: larger sections are matched on reduced copies


@dataclass(frozen=True)
class Source:
    """Where a section came from: a file, a page of one, or a position in memory."""

    path: str | None
    page: int | None

    @property
    def name(self) -> str:
        if self.path is None:
            return "volume" if self.page is None else f"section {self.page}"
        return Path(self.path).name + ("" if self.page is None else f"[{self.page}]")


@dataclass(eq=False, repr=False)
class Series(Sequence[sitk.Image]):
    """Sections of one pixel type. Reading them in order is quickest."""

    sources: list[Source]
    grids: list[Grid]
    planes: list[int]  # each section's z index in the volume
    missing: list[float]  # section numbers that no file has
    skipped: list[str]  # names of stray files that are not images
    assumptions: list[str]  # made in spacing the sections, as sentences
    thickness: float  # the x spacing, when not known
    thickness_known: bool
    calibrated: bool
    frame: Grid | None  # the 3D grid, when the input was one volume
    is_time: bool
    dtype: np.dtype
    components: int
    _planes: list[Plane]

    def __len__(self) -> int:
        return len(self.sources)

    def __iter__(self) -> Iterator[sitk.Image]:
        return (self[index] for index in range(len(self)))

    @overload
    def __getitem__(self, index: int) -> sitk.Image: ...
    @overload
    def __getitem__(self, index: slice) -> list[sitk.Image]: ...
    def __getitem__(self, index: int | slice) -> sitk.Image | list[sitk.Image]:
        if isinstance(index, slice):
            return [self[i] for i in range(len(self))[index]]
        return self._image(self._planes[index].whole(), self.grids[index])

    def region(self, index: int, box: Box) -> sitk.Image:
        """Part of a section. Of one that is stored in tiles, no more is read."""
        grid = self.grids[index].window(box[:2], (box[2] - box[0], box[3] - box[1]))
        return self._image(self._planes[index].window(box), grid)

    def overview(self, side: int = OVERVIEW) -> "Series":
        """Each section halved until it is no larger than `side`, in the same physical space."""
        factors = [2 ** max(math.ceil(math.log2(max(g.size) / side)), 0) for g in self.grids]
        most = max(factors)
        # One factor keeps what is drawn on the scans alike, where that leaves enough pixels.
        pairs = zip(self.grids, factors, strict=True)
        factors = [most if max(grid.size) >= 256 * most else own for grid, own in pairs]
        if most == 1 or len(self.grids[0].size) == 3:
            return self
        rows = list(zip(self._planes, self.grids, factors, strict=True))
        planes = [Plane(partial(plane.reduced, grid.size, f)) for plane, grid, f in rows]
        grids = [grid.finer([1 / f] * 2) for _, grid, f in rows]
        return replace(self, grids=grids, frame=None, _planes=planes)

    def take(self, indices: Sequence[int]) -> "Series":
        """These sections in this order, with nothing said of the gaps between them."""
        return replace(
            self,
            sources=[self.sources[k] for k in indices],
            grids=[self.grids[k] for k in indices],
            planes=list(range(len(indices))),
            missing=[],
            assumptions=[],
            frame=None,
            _planes=[self._planes[k] for k in indices],
        )

    def in_usual_steps(self) -> "Series":
        """With planes that count the usual step between sections, by which gaps are weighed."""
        steps = np.diff(self.planes)
        steps = np.rint(steps / np.median(steps)).clip(1).astype(int)
        return replace(self, planes=[0, *steps.cumsum().tolist()])

    def mapped(
        self, changes: Iterable[Callable[[sitk.Image], sitk.Image]], dtype: Any = None
    ) -> "Series":
        """Each section through its own change, which keeps its size and, by default, its type."""
        rows = zip(range(len(self)), changes, strict=False)
        planes = [Plane(partial(_changed, self.take([k]), change)) for k, change in rows]
        return replace(self, dtype=np.dtype(dtype or self.dtype), _planes=planes)

    def check(self, channel: int | None) -> None:
        """Refuse images that are too small to register, or lack this channel."""
        for source, grid in zip(self.sources, self.grids, strict=True):
            if min(grid.size[:2]) < SMALLEST_SIDE:
                name, size = source.path or source.name, "×".join(map(str, grid.size))
                raise InputError(
                    f"{name}: is {size} pixels; each side needs at least {SMALLEST_SIDE}"
                )
        if channel is not None and not 0 <= channel < self.components:
            name = self.sources[0].path or self.sources[0].name
            raise InputError(f"{name}: has no channel {channel}, only 0 to {self.components - 1}")

    def as_volume(self) -> "Series":
        """A series of one 3D image, which is read whole."""
        first, source = self.grids[0], self.sources[0]
        name = source.path or "the input"
        if len({grid.size for grid in self.grids}) > 1:
            raise InputError(f"{name}: its planes differ in size, so are no volume")
        if self.planes[-1] >= len(self):
            raise InputError(
                f"{name}: its planes have gaps, so are no volume; if they lie at equal distances, "
                "give a .txt that lists the files"
            )
        grid = self.frame or Grid.plain((*first.size, len(self)), (*first.spacing, self.thickness))
        check_whole(name, math.prod(grid.size) * self.components * self.dtype.itemsize)
        if len({each.path for each in self.sources}) > 1:
            source = Source(str(Path(name).parent), None)

        read = partial(_stacked, self._planes, (*grid.size[::-1], self.components), self.dtype)
        sources = [Source(source.path, None)]
        return replace(self, sources=sources, grids=[grid], planes=[0], _planes=[Plane(read)])

    def _image(self, pixels: np.ndarray, grid: Grid) -> sitk.Image:
        if pixels.shape[-1] != self.components:
            pixels = pixels.repeat(self.components, axis=-1)
        return to_image(pixels.astype(self.dtype, copy=False), grid)


def _stacked(planes: list[Plane], shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    pixels = np.empty(shape, dtype)
    for slot, plane in zip(pixels, planes, strict=True):
        slot[:] = plane.whole()
    return pixels


def _changed(section: Series, change: Callable[[sitk.Image], sitk.Image]) -> np.ndarray:
    return sitk.GetArrayFromImage(change(section[0])).reshape(*section.grids[0].size[::-1], -1)


SeriesLike: TypeAlias = Series | ImageLike | Sequence[ImageLike]


def open_series(
    source: SeriesLike, *, spacing: Spacing | None = None, labels: bool = False
) -> Series:
    """Open a folder, a list of files or images, a list file or one volume, reading only headers.

    `spacing` is (x, y, z) in mm and overrides the files'; z, or both x and y, may be None.
    """
    x, y, z = check_spacing(spacing)
    series = source if isinstance(source, Series) else _open(source, labels, x is not None)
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
    gaps = Gaps(list(range(len(planes))), [], [])
    if len(items) > 1 and all(isinstance(item, Path) for item in items):
        gaps = listed_gaps(listed) if listed else find_gaps(items)
    thickness = first.grid.spacing[-1] * (first.thickness_known and first.depth == len(planes))
    if len(items) > 1:
        thickness, gaps = _along_z(parts, gaps)
    dtype, components = common_pixel(images, labels)
    return Series(
        sources=sources,
        grids=[section_grid(part.grid) for part in parts],
        planes=gaps.planes,
        missing=gaps.missing,
        skipped=skipped,
        assumptions=gaps.assumptions,
        thickness=thickness,
        thickness_known=bool(thickness),
        calibrated=bool(calibrated),
        frame=first.grid if first.grid.size[2:] == (len(planes),) else None,
        is_time=first.is_time,
        dtype=dtype,
        components=components,
        _planes=[*planes],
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


def common_pixel(images: dict[Source, Stored], labels: bool) -> tuple[np.dtype, int]:
    """The type and component count that hold every section without changing its meaning."""
    widest = max(images, key=lambda source: images[source].components)
    model = images[widest]
    dtype = np.result_type(*{part.dtype for part in images.values()})
    for source, part in images.items():
        name = source.path or source.name
        grey_among_colour = (part.components, model.components) == (1, 3) and not labels
        if part.components != model.components and not grey_among_colour:
            raise InputError(
                f"{name}: has {part.components} channel(s), "
                f"but {widest.name} has {model.components}"
            )
        comparable = part.dtype.kind == model.dtype.kind == "f" or (labels and dtype.kind != "f")
        if part.dtype != model.dtype and not comparable:
            raise InputError(
                f"{name}: has {part.dtype} pixels, but {widest.name} has {model.dtype}, so their "
                "brightness scales are ambiguous; save all sections at one bit depth"
            )
    return dtype, model.components


def section_grid(grid: Grid) -> Grid:
    if len(grid.size) == 2:
        return grid
    block = grid.axes[:2, :2]
    direction = block if np.allclose(block.T @ block, np.eye(2), rtol=0, atol=1e-6) else np.eye(2)
    return Grid(grid.size[:2], grid.spacing[:2], grid.origin[:2], tuple(direction.ravel().tolist()))
