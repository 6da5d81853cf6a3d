"""Reading a series once to find its tissue, and once more to prepare it for matching."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import compress

import numpy as np
from scipy import ndimage as ndi

from ..geometry import Grid, View, angle_of, rigid
from ..io.series import Series
from ..pairwise.method import Matches, Method, Proposals, Viewed, centred_starts
from ..preprocess.survey import Survey
from ..preprocess.window import Window
from ..progress import Progress, counted

_BATCH = 24


@dataclass
class Sections:
    """The sections that hold something, ready to be matched by their place in this list."""

    method: Method
    search: bool
    frames: np.ndarray
    prepared: list[Viewed]
    planes: np.ndarray
    progress: Progress

    @cached_property
    def views(self) -> list[View]:
        return [item.view for item in self.prepared]

    def only(self, kept: np.ndarray) -> "Sections":
        prepared = list(compress(self.prepared, kept))
        return replace(self, frames=self.frames[kept], prepared=prepared, planes=self.planes[kept])

    def propose(self, pairs: np.ndarray, starts: np.ndarray | None = None) -> Proposals:
        if starts is None and not self.search:
            first, second = self.frames[pairs.T]
            centred = centred_starts(self._items(pairs), 1)[:, 0]
            starts = np.stack([centred, second @ np.linalg.inv(first)], 1)
        found = [
            self.method.propose(
                self._items(pairs[batch]), None if starts is None else starts[batch]
            )
            for batch in self._batches(len(pairs), "Matching")
        ]
        return Proposals(*map(np.concatenate, zip(*found, strict=True)))

    def refine(self, pairs: np.ndarray, starts: np.ndarray) -> Matches:
        found = [
            self.method.refine(self._items(pairs[batch]), starts[batch])
            for batch in self._batches(len(pairs), "Refining")
        ]
        return Matches(*map(np.concatenate, zip(*found, strict=True)))

    def _items(self, pairs: np.ndarray) -> list[tuple[Viewed, Viewed]]:
        return [(self.prepared[first], self.prepared[second]) for first, second in pairs]

    def _batches(self, count: int, stage: str) -> Iterator[slice]:
        for start in range(0, count, _BATCH):
            self.progress(stage, start, count)
            yield slice(start, start + _BATCH)
        self.progress(stage, count, count)


def prepare(
    series: Series, surveys: dict[int, Survey], method: Method, progress: Progress
) -> list[Viewed]:
    """Prepare the sections at the keys of `surveys`, holding only a few at full size at once."""
    widths = dict(zip(surveys, _half_widths(list(surveys.values())), strict=True))
    prepared: list[Viewed] = []
    windows: list[Window] = []
    for index in counted(surveys, "Encoding", len(surveys), progress):
        windows.append(Window.around_tissue(series[index], surveys[index], widths[index]))
        held = sum(window.image.GetNumberOfPixels() for window in windows)
        if len(windows) == 8 or held > 4_000_000 or len(prepared) + len(windows) == len(surveys):
            prepared += method.prepare(windows)
            windows = []
    return prepared


def frames_of(grids: list[Grid]) -> np.ndarray:
    """(n, 3, 3): the centre and heading of each section's frame."""
    return rigid([angle_of(grid.matrix) for grid in grids], [grid.centre for grid in grids])


def _half_widths(surveys: list[Survey]) -> list[float]:
    """Views that follow the tissue's size smoothly, unmoved by a torn or dirty section."""
    wishes = np.log([found.half_width for found in surveys])
    if len(wishes) < 5:
        return [float(np.exp(wishes.max()))] * len(wishes)
    usual = ndi.maximum_filter1d(ndi.median_filter(wishes, 5, mode="mirror"), 3)
    return np.exp(ndi.gaussian_filter1d(usual, 2, mode="nearest")).tolist()
