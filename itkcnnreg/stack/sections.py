"""A series ready for matching. Each section is encoded once, and each pair is matched once."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from itertools import chain
from typing import TypeAlias

import numpy as np
from scipy import ndimage as ndi

from ..core.foreground import Foreground
from ..core.geometry import Grid, angle_of, rigid
from ..core.image import MaskedImage
from ..io.matches import Key, MatchBook, Refined, Side
from ..io.series import Series
from ..progress import Progress, counted
from ..stages.matcher import Matcher, Matches, Prepared, Proposals, centred_starts
from ..stages.patches import LARGE, Sheet, refine_on_patches
from ..workers import Workers, here

Pair: TypeAlias = tuple[int, int] | np.ndarray

_BATCH = 24
_VIEWED = 1 / 64  # a pixel of the networks' views, over their half-width


@dataclass
class Sections:
    """Some sections of a series, which are matched by their place in `chosen`."""

    series: Series
    foregrounds: list[Foreground]
    matcher: Matcher
    search: bool
    progress: Progress
    book: MatchBook = field(default_factory=MatchBook)
    full: Series | None = None  # the sections at full resolution
    workers: Workers = here
    chosen: list[Side] = field(default_factory=list)
    settled: bool = False  # whether to make do with the pairs in the book where they are enough
    _widths: dict[int, float] = field(default_factory=dict)
    _views: dict[Side, Grid] = field(default_factory=dict)
    _prepared: dict[Side, Prepared] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if not self._widths:
            filled = [index for index, found in enumerate(self.foregrounds) if found.area]
            widths = _half_widths([self.foregrounds[k] for k in filled]) if filled else []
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
    def views(self) -> list[Grid]:
        for side in set(self.chosen) - self._views.keys():
            self._views[side] = self.foreground(side).view(self._widths[side[0]])
        return [self._views[side] for side in self.chosen]

    def foreground(self, side: Side) -> Foreground:
        found = self.foregrounds[side[0]]
        return found.moved(mirror(found.grid, side[1])) if side[1] else found

    def showing(self, chosen: Iterable[Side]) -> "Sections":
        return replace(self, chosen=list(chosen))

    def only(self, kept: np.ndarray) -> "Sections":
        return self.showing(self.chosen[k] for k in np.flatnonzero(kept))

    def knows(self, pair: Pair) -> bool:
        return self._key(pair) in self.book.proposals

    def accept(self, pair: Pair, matrix: np.ndarray, scores: np.ndarray) -> None:
        """Take `matrix` for every candidate of a pair, in place of a search."""
        self.book.proposals[self._key(pair)] = np.tile(matrix, (len(scores), 1, 1)), scores

    def worth_matching(self, pairs: Iterable[Pair]) -> np.ndarray:
        kept = [p for p in pairs if not self.settled or p[1] - p[0] == 1 or self.knows(p)]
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
        calls = (
            (self._items([keys[k] for k in new[b]]), starts[new[b]]) for b in _batches(len(new))
        )
        found = (
            row
            for each in self.workers(self.matcher.refine, calls)
            for row in zip(*each, strict=True)
        )
        for row, k in zip(counted(found, "Refining", len(new), self.progress), new, strict=True):
            book[keys[k]] = Refined(starts[k], *row)
        beside = np.flatnonzero(np.abs(np.diff(pairs)) == 1)
        self._sharpen([keys[k] for k in beside if not book[keys[k]].detail])
        _, matrices, scores, information, _ = map(
            np.stack, zip(*map(book.__getitem__, keys), strict=True)
        )
        return Matches(matrices, scores, information)

    def similarity(self, pairs: np.ndarray) -> np.ndarray:
        """Of each pair's finest detail, at its best proposal."""
        matrices, scores = self.propose(pairs)
        best, keys = matrices[np.arange(len(pairs)), scores.argmax(1)], [*map(self._key, pairs)]
        calls = ((self._items(keys[b]), best[b]) for b in _batches(len(keys)))
        return np.concatenate([*self.workers(self.matcher.similarity, calls)])

    def detail(self, pairs: np.ndarray) -> float:
        """The usual `Refined.detail` between neighbours."""
        book, near = self.book.refined, pairs[np.diff(pairs)[:, 0] == 1]
        details = [book[key].detail or 1 for key in map(self._key, near) if key in book]
        return float(np.median(details or [1.0]))

    def prepare(self, sides: Iterable[Side]) -> None:
        """Encode those that are new, a few at a time."""
        new = sorted(side for side in set(sides) if side not in self._prepared)
        if not new:
            return
        step = int(np.clip(4e6 / np.prod(self.series.grids[new[0][0]].size), 1, 8))
        calls = (
            (
                self.matcher,
                [(self.series.take([s[0]]), self.foreground(s), self._widths[s[0]]) for s in some],
            )
            for some in (new[start : start + step] for start in range(0, len(new), step))
        )
        found = chain.from_iterable(self.workers(_encode, calls))
        self._prepared |= zip(new, counted(found, "Encoding", len(new), self.progress), strict=True)

    def _propose(self, keys: list[Key], starts: np.ndarray | None) -> Proposals:
        self.prepare(side for key in keys for side in key)
        batches = _batches(len(keys))
        calls = ((self._items(keys[b]), None if starts is None else starts[b]) for b in batches)
        found = counted(
            self.workers(self.matcher.propose, calls), "Matching", len(batches), self.progress
        )
        return Proposals(*map(np.concatenate, zip(*found, strict=True)))

    def _sharpen(self, keys: list[Key]) -> None:
        """Go on to full resolution, where that is much finer than the views."""
        if (full := self.full) is None:
            return
        keys = [
            k for k in keys if 2 * self._widths[k[0][0]] > LARGE * min(full.grids[k[0][0]].spacing)
        ]
        book = self.book.refined
        mirrors = {
            side: mirror(self.series.grids[side[0]], side[1]) for key in keys for side in key
        }

        def sheet(side: Side) -> Sheet:
            return Sheet(
                full.take([side[0]]), self.series.take([side[0]]), self.foregrounds[side[0]]
            )

        calls = ((sheet(a), sheet(b), mirrors[b] @ book[a, b].matrix @ mirrors[a]) for a, b in keys)
        found = counted(
            self.workers(refine_on_patches, calls), "Sharpening", len(keys), self.progress
        )
        for (matrix, pixel), (a, b) in zip(found, keys, strict=True):
            book[a, b] = book[a, b]._replace(detail=1.0)
            if (detail := pixel / self._widths[a[0]]) < 1:
                book[a, b] = book[a, b]._replace(
                    matrix=mirrors[b] @ matrix @ mirrors[a],
                    information=book[a, b].information * max(_VIEWED / detail, 1) ** 2,
                    detail=detail,
                )

    def _as_laid(self, keys: list[Key]) -> np.ndarray:
        """Tissue on tissue, and frame on frame."""
        self.prepare(side for key in keys for side in key)
        first, second = (frames_of([self.series.grids[key[k][0]] for key in keys]) for k in (0, 1))
        centred = centred_starts(self._items(keys))[:, 0]
        return np.stack([centred, second @ np.linalg.inv(first)], 1)

    def _key(self, pair: Pair) -> Key:
        return self.chosen[pair[0]], self.chosen[pair[1]]

    def _items(self, keys: list[Key]) -> list[tuple[Prepared, Prepared]]:
        return [(self._prepared[first], self._prepared[second]) for first, second in keys]


def _batches(count: int) -> list[slice]:
    return [slice(start, start + _BATCH) for start in range(0, count, _BATCH)]


def _encode(matcher: Matcher, sections: list[tuple[Series, Foreground, float]]) -> list[Prepared]:
    images = [MaskedImage.of(found.grid.place(one[0]), found) for one, found, _ in sections]
    return matcher.prepare(images, [width for *_, width in sections])


def mirror(grid: Grid, side: int) -> np.ndarray:
    """The matrix that turns a frame over, about its centre."""
    signs = np.diag([-1 if side == 1 else 1, -1 if side == 2 else 1, 1])
    return grid.frame @ signs @ np.linalg.inv(grid.frame) if side else np.eye(3)


def frames_of(grids: list[Grid]) -> np.ndarray:
    """(n, 3, 3): the centre and heading of each section's frame."""
    return rigid([angle_of(grid.matrix) for grid in grids], [grid.centre for grid in grids])


def _half_widths(foregrounds: list[Foreground]) -> list[float]:
    """Views that follow the tissue's size smoothly, unmoved by a torn or dirty section."""
    wishes = np.log([found.half_width for found in foregrounds])
    if len(wishes) < 5:
        return [float(np.exp(wishes.max()))] * len(wishes)
    usual = ndi.maximum_filter1d(ndi.median_filter(wishes, 5, mode="mirror"), 3)
    return np.exp(ndi.gaussian_filter1d(usual, 2, mode="nearest")).tolist()
