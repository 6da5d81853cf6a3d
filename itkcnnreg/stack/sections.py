"""A series ready for matching. Each section is encoded once, and each pair is matched once."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace

import numpy as np
from scipy import ndimage as ndi

from ..geometry import Grid, View, angle_of, rigid
from ..io.matches import Key, MatchBook, Refined, Side
from ..io.series import Series
from ..pairwise.method import Matches, Method, Proposals, Viewed, centred_starts
from ..preprocess.survey import Survey
from ..preprocess.window import Window, view_around
from ..progress import Progress, counted

_BATCH = 24
_HELD = 1e-3  # the weight of a match with a section that the user has placed


@dataclass
class Sections:
    """Some sections of a series, which are matched by their place in `chosen`."""

    series: Series
    surveys: list[Survey]
    method: Method
    search: bool
    progress: Progress
    book: MatchBook = field(default_factory=MatchBook)
    chosen: list[Side] = field(default_factory=list)
    settled: bool = False  # whether to make do with the pairs in the book where they are enough
    held: frozenset[int] = frozenset()  # sections that must not pull on the others
    _widths: dict[int, float] = field(default_factory=dict)
    _prepared: dict[Side, Viewed] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if not self._widths:
            filled = [index for index, found in enumerate(self.surveys) if found.area]
            widths = _half_widths([self.surveys[k] for k in filled]) if filled else []
            self._widths = dict(zip(filled, widths, strict=True))
            self.chosen = [(index, self.book.sides.get(index, 0)) for index in filled]

    def __len__(self) -> int:
        return len(self.chosen)

    @property
    def indices(self) -> np.ndarray:
        return np.array([index for index, _ in self.chosen], int)

    @property
    def planes(self) -> np.ndarray:
        return np.array(self.series.planes)[self.indices]

    @property
    def views(self) -> list[View]:
        return [view_around(self.survey(side), self._widths[side[0]]) for side in self.chosen]

    def survey(self, side: Side) -> Survey:
        found = self.surveys[side[0]]
        return found.moved(mirror(found.grid, side[1])) if side[1] else found

    def showing(self, chosen: Iterable[Side]) -> "Sections":
        return replace(self, chosen=list(chosen))

    def only(self, kept: np.ndarray) -> "Sections":
        return self.showing(self.chosen[k] for k in np.flatnonzero(kept))

    def worth_matching(self, pairs: Iterable[tuple[int, int]]) -> np.ndarray:
        known = self.book.proposals
        kept = [p for p in pairs if not self.settled or p[1] - p[0] == 1 or self._key(p) in known]
        return np.array(kept, int).reshape(-1, 2)

    def propose(self, pairs: np.ndarray, starts: np.ndarray | None = None) -> Proposals:
        keys, book = [self._key(pair) for pair in pairs], self.book.proposals
        if starts is not None:
            return self._propose(keys, starts)
        if new := [key for key in keys if key not in book]:
            found = self._propose(new, None if self.search else self._as_laid(new))
            book |= zip(new, zip(*found, strict=True), strict=True)
        return Proposals(*map(np.stack, zip(*(book[key] for key in keys), strict=True)))

    def refine(self, pairs: np.ndarray, starts: np.ndarray) -> Matches:
        keys, book = [self._key(pair) for pair in pairs], self.book.refined
        new = [
            k
            for k, key in enumerate(keys)
            if key not in book or (book[key].start != starts[k]).any()
        ]
        self.prepare(side for k in new for side in keys[k])
        for batch in self._batches(len(new), "Refining"):
            found = self.method.refine(
                self._items([keys[k] for k in new[batch]]), starts[new[batch]]
            )
            for k, *parts in zip(new[batch], *found, strict=True):
                book[keys[k]] = Refined(starts[k], *parts)
        _, matrices, scores, information = map(np.stack, zip(*(book[k] for k in keys), strict=True))
        weights = [_HELD if self.held & {a[0], b[0]} else 1 for a, b in keys]
        return Matches(matrices, scores, information * np.reshape(weights, (-1, 1, 1)))

    def prepare(self, sides: Iterable[Side]) -> None:
        """Encode those that are new, holding only a few at full size at once."""
        new, windows = sorted(set(sides) - self._prepared.keys()), dict[Side, Window]()
        for side in counted(new, "Encoding", len(new), self.progress) if new else ():
            found = self.survey(side)
            image = found.grid.place(self.series[side[0]])
            windows[side] = Window.around_tissue(image, found, self._widths[side[0]])
            held = sum(window.image.GetNumberOfPixels() for window in windows.values())
            if len(windows) == 8 or held > 4_000_000 or side == new[-1]:
                self._prepared |= zip(
                    windows, self.method.prepare([*windows.values()]), strict=True
                )
                windows = {}

    def _propose(self, keys: list[Key], starts: np.ndarray | None) -> Proposals:
        self.prepare(side for key in keys for side in key)
        found = [
            self.method.propose(self._items(keys[batch]), None if starts is None else starts[batch])
            for batch in self._batches(len(keys), "Matching")
        ]
        return Proposals(*map(np.concatenate, zip(*found, strict=True)))

    def _as_laid(self, keys: list[Key]) -> np.ndarray:
        """Tissue on tissue, and frame on frame."""
        self.prepare(side for key in keys for side in key)
        first, second = (frames_of([self.series.grids[key[k][0]] for key in keys]) for k in (0, 1))
        centred = centred_starts(self._items(keys), 1)[:, 0]
        return np.stack([centred, second @ np.linalg.inv(first)], 1)

    def _key(self, pair: tuple[int, int] | np.ndarray) -> Key:
        return self.chosen[pair[0]], self.chosen[pair[1]]

    def _items(self, keys: list[Key]) -> list[tuple[Viewed, Viewed]]:
        return [(self._prepared[first], self._prepared[second]) for first, second in keys]

    def _batches(self, count: int, stage: str) -> Iterator[slice]:
        for start in range(0, count, _BATCH):
            self.progress(stage, start, count)
            yield slice(start, start + _BATCH)
            self.progress(stage, min(start + _BATCH, count), count)


def mirror(grid: Grid, side: int) -> np.ndarray:
    """The matrix that turns a frame over, about its centre."""
    signs = np.diag([-1 if side == 1 else 1, -1 if side == 2 else 1, 1])
    return grid.frame @ signs @ np.linalg.inv(grid.frame) if side else np.eye(3)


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
