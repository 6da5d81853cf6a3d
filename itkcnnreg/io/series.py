"""A series of 2D sections that are read only when asked for."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, overload

import numpy as np
import SimpleITK as sitk

from ..core.foreground import SMALLEST_SIDE
from ..core.geometry import Grid, to_image
from ..errors import InputError
from ..workers import Workers, here, readers
from .planes import Kept, Part, Plane
from .stored import Box, check_whole

OVERVIEW = 1536  # pixels a side: larger sections are matched on reduced copies


@dataclass(frozen=True)
class Source:
    """Where a section came from: a file, a page of one, or a position in memory."""

    path: str | None
    page: int | None
    part: int | None = None  # of a slide that was split, from 1
    box: Box | None = None  # of that part, in the slide's pixels

    @property
    def name(self) -> str:
        return self.scan + ("" if self.part is None else f"#{self.part}")

    @property
    def corner(self) -> tuple[int, ...]:
        """Its first pixel, in those of the scan."""
        return self.box[:2] if self.box else (0, 0)

    @property
    def scan(self) -> str:
        """The name of the whole image."""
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
    channels: tuple[str, ...] = ()  # their names, if any
    fewest: int | None = None  # channels in a section, if some have fewer and are filled with zeros
    time_step: float | None = None
    no_volume: str = ""  # why the sections' own positions do not make one
    offsets: tuple[float, ...] = ()  # from each one's plane to its true z, in planes, if uneven
    first_z: float = 0.0  # of the first plane, if a manifest gave it
    own_sizes: bool = False  # whether a manifest gave the pixel sizes
    masks: tuple[Path | None, ...] = ()  # that a manifest gave
    kept: Kept | None = None  # by one image or volume that is in many pairs

    def __len__(self) -> int:
        return len(self.sources)

    @property
    def depths(self) -> list[float]:
        """Each section's true z, in planes."""
        return np.add(self.planes, self.offsets or 0.0).tolist()

    def __iter__(self) -> Iterator[sitk.Image]:
        return (self[index] for index in range(len(self)))

    @overload
    def __getitem__(self, index: int) -> sitk.Image: ...
    @overload
    def __getitem__(self, index: slice) -> list[sitk.Image]: ...
    def __getitem__(self, index: int | slice) -> sitk.Image | list[sitk.Image]:
        if isinstance(index, slice):
            return [self[i] for i in range(len(self))[index]]
        return to_image(*self.pixels(index))

    def region(self, index: int, box: Box) -> sitk.Image:
        """Part of a section. Of one that is stored in tiles, no more is read."""
        return to_image(*self.pixels(index, box))

    def pixels(self, index: int, box: Box | None = None) -> tuple[np.ndarray, Grid]:
        """A section or its `box` as ([z,] y, x, component), not to be changed; and its grid."""
        plane, grid = self._planes[index], self.grids[index]
        pixels = plane.window(box) if box else plane.whole()
        if self.fewest:
            pixels = np.pad(pixels, [(0, 0), (0, 0), (0, self.components - pixels.shape[-1])])
        elif pixels.shape[-1] != self.components:
            pixels = pixels.repeat(self.components, axis=-1)
        grid = grid.window(box[:2], (box[2] - box[0], box[3] - box[1])) if box else grid
        return pixels.astype(self.dtype, copy=False), grid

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
            skipped=[],
            assumptions=[],
            offsets=(),
            masks=(),
            frame=None,
            _planes=[self._planes[k] for k in indices],
        )

    def cut(self, parts: Sequence[tuple[int, int | None, Box]]) -> "Series":
        """A section for each part: the index of its slide, its number there, and its box."""
        series = self.take([index for index, *_ in parts])
        for k, (_, number, box) in enumerate(parts):
            series.sources[k] = replace(series.sources[k], part=number, box=box)
            series.grids[k] = series.grids[k].window(box[:2], (box[2] - box[0], box[3] - box[1]))
            series._planes[k] = Part(series._planes[k], box)
        return series

    def in_usual_steps(self) -> "Series":
        """With planes that count the usual step between sections, by which gaps are weighed."""
        steps = np.diff(np.sort(self.planes))
        steps = np.rint(steps / np.median(steps)).clip(1).astype(int) if len(steps) else steps
        ranks = np.argsort(np.argsort(self.planes))
        return replace(self, planes=np.r_[0, steps.cumsum()][ranks].astype(int).tolist())

    def mapped(
        self, changes: Iterable[Callable[[sitk.Image], sitk.Image] | None], dtype: Any = None
    ) -> "Series":
        """Each section through any change of its own, which keeps its size."""
        planes = [
            Plane(partial(_changed, self.take([k]), change)) if change else plane
            for k, (plane, change) in enumerate(zip(self._planes, changes, strict=False))
        ]
        return replace(self, dtype=np.dtype(dtype or self.dtype), _planes=planes)

    def handed(self, indices: Sequence[int], workers: Workers) -> "Series":
        """These sections for a task: read now and in order, unless it runs in another process."""
        part = self.take(indices)
        if readers(workers) is not here:
            return part
        return replace(part, _planes=[Plane(plane.whole().view) for plane in part._planes])

    def check(self, channel: int | None) -> None:
        """Refuse images that are too small to register, or lack this channel."""
        for source, grid in zip(self.sources, self.grids, strict=True):
            if min(grid.size[:2]) < SMALLEST_SIDE:
                name, size = source.path or source.name, "×".join(map(str, grid.size))
                raise InputError(
                    f"{name}: is {size} pixels; each side needs at least {SMALLEST_SIDE}"
                )
        name = self.sources[0].path or self.sources[0].name
        if self.fewest and channel not in range(self.fewest):
            raise InputError(
                f"{name}: the sections have from {self.fewest} to {self.components} channels; "
                "give --channel with one that all have"
            )
        if channel is not None and not 0 <= channel < self.components:
            raise InputError(f"{name}: has no channel {channel}, only 0 to {self.components - 1}")

    def as_image(self) -> "Series":
        """A series of one image: its only plane, or else its volume."""
        return self.as_volume() if len(self) > 1 else self

    def as_volume(self) -> "Series":
        """A series of one 3D image, which is read whole."""
        first, source = self.grids[0], self.sources[0]
        name = source.path or "the input"
        if len({grid.size for grid in self.grids}) > 1:
            raise InputError(f"{name}: its planes differ in size, so are no volume")
        if self.no_volume:
            raise InputError(f"{Path(name).parent}: its slices {self.no_volume}, so are no volume")
        if self.fewest:
            raise InputError(f"{name}: its planes differ in their channels, so are no volume")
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
        read = partial(self.kept.get, "volume", read) if self.kept else read
        sources = [Source(source.path, None)]
        return replace(self, sources=sources, grids=[grid], planes=[0], _planes=[Plane(read)])


def _stacked(planes: list[Plane], shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    pixels = np.empty(shape, dtype)
    for slot, plane in zip(pixels, planes, strict=True):
        slot[:] = plane.whole()
    return pixels


def _changed(section: Series, change: Callable[[sitk.Image], sitk.Image]) -> np.ndarray:
    return sitk.GetArrayFromImage(change(section[0])).reshape(*section.grids[0].size[::-1], -1)


def section_grid(grid: Grid) -> Grid:
    if len(grid.size) == 2:
        return grid
    block = grid.axes[:2, :2]
    direction = block if np.allclose(block.T @ block, np.eye(2), rtol=0, atol=1e-6) else np.eye(2)
    return Grid(grid.size[:2], grid.spacing[:2], grid.origin[:2], tuple(direction.ravel().tolist()))
