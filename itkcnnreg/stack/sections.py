"""A series ready for matching. Each section is encoded once, and each pair is matched once."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from itertools import chain
from math import isqrt
from typing import Any, TypeAlias

import numpy as np
from scipy import ndimage as ndi
from torch import Tensor

from ..core.foreground import Foreground
from ..core.geometry import Grid, angle_of, rigid
from ..core.image import MaskedImage
from ..io.matches import Key, MatchBook, Refined, Side
from ..io.series import Series
from ..progress import Progress, counted
from ..stages.agreement import PIXELS
from ..stages.matcher import Matcher, Matches, Prepared, Proposals, centred_starts
from ..stages.patches import LARGE, Sheet, refine_on_patches
from ..workers import Workers, here

Pair: TypeAlias = tuple[int, int] | np.ndarray

NEAR = 3  # the solver gets every pair of sections up to this far apart
_BATCH = 24  # pairs that go to the matcher, or to a worker, at a time
_VIEWED = 1 / 64  # a pixel of the networks' views, over their half-width


@dataclass
class Sections:
    """Some sections of a series, which are matched by their place in `chosen`."""

    series: Series
    foregrounds: list[Foreground]
    matcher: Callable[[], Matcher]  # asked for only if the book lacks a pair
    search: bool
    progress: Progress
    book: MatchBook
    full: Series | None = None  # the sections at full resolution
    workers: Workers = here
    chosen: list[Side] = field(default_factory=list)
    settled: bool = False  # whether to make do with the pairs in the book where they are enough
    _widths: dict[int, float] = field(default_factory=dict)
    _views: dict[Side, Grid] = field(default_factory=dict)
    _prepared: dict[Side, Prepared] = field(default_factory=dict)
    _thumbnails: dict[Side, Tensor] = field(default_factory=dict)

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
    def views(self) -> list[Grid]:
        for side in set(self.chosen) - self._views.keys():
            self._views[side] = self.foreground(side).view(self._widths[side[0]])
        return [self._views[side] for side in self.chosen]

    def foreground(self, side: Side) -> Foreground:
        found = self.foregrounds[side[0]]
        return found.moved(self.mirror(side)) if side[1] else found

    def mirror(self, side: Side) -> np.ndarray:
        """The matrix that turns a section over, about the centre of its frame."""
        frame, axis = self.series.grids[side[0]].frame, side[1]
        signs = np.diag([-1 if axis == 1 else 1, -1 if axis == 2 else 1, 1])
        return frame @ signs @ np.linalg.inv(frame) if axis else np.eye(3)

    def showing(self, chosen: Iterable[Side]) -> "Sections":
        return replace(self, chosen=list(chosen))

    def anew(self, series: Series) -> "Sections":
        """Other pixels for the same sections, on the same sides and not yet matched."""
        fresh: dict[str, Any] = {"_widths": {}, "_prepared": {}, "_thumbnails": {}}
        return replace(self, series=series, full=None, book=self.book.emptied(), **fresh)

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
        """Candidates for each pair. Those near given `starts` stay out of the book."""
        keys = [self._key(pair) for pair in pairs]
        book = self.book.proposals if starts is None else {}
        if new := [key for key in keys if key not in book]:
            starts = self._as_laid(new) if starts is None and not self.search else starts
            rows = self._rows("Matching", self.matcher().propose, new, starts)
            book |= zip(new, rows, strict=True)
        return Proposals(*map(np.stack, zip(*(book[key] for key in keys), strict=True)))

    def refine(self, pairs: np.ndarray, starts: np.ndarray) -> Matches:
        keys, book = [self._key(pair) for pair in pairs], self.book.refined
        earlier = [book[key].start if key in book else () for key in keys]
        if new := [k for k, start in enumerate(earlier) if not np.array_equal(start, starts[k])]:
            step = self.matcher().refine
            rows = self._rows("Refining", step, [keys[k] for k in new], starts[new])
            book |= {keys[k]: Refined(starts[k], *row) for k, row in zip(new, rows, strict=True)}
        beside = np.flatnonzero(np.abs(np.diff(pairs)) == 1)
        self._sharpen([keys[k] for k in beside if not book[keys[k]].detail])
        columns = zip(*(book[key] for key in keys), strict=True)
        _, matrices, scores, information, _ = map(np.stack, columns)
        return Matches(matrices, scores, information)

    def similarity(self, pairs: np.ndarray) -> np.ndarray:
        """Of each pair's finest detail, at its best proposal."""
        matrices, scores = self.propose(pairs)
        best, keys = matrices[np.arange(len(pairs)), scores.argmax(1)], [*map(self._key, pairs)]
        return np.concatenate([*self._batches(self.matcher().similarity, keys, best)])

    def detail(self, pairs: np.ndarray) -> float:
        """The usual `Refined.detail` between neighbours."""
        book, near = self.book.refined, pairs[np.diff(pairs)[:, 0] == 1]
        details = [book[key].detail or 1 for key in map(self._key, near) if key in book]
        return float(np.median(details or [1.0]))

    def thumbnails(self) -> list[Tensor]:
        """The masked maps of each view, for the verifier."""
        self.prepare(self.chosen, matching=False)
        return [self._thumbnails[side] for side in self.chosen]

    def prepare(self, sides: Iterable[Side], *, matching: bool = True) -> None:
        """Encode those that are new, a few at a time."""
        new = sorted(set(sides) - (self._prepared if matching else self._thumbnails).keys())
        if not new:
            return
        step = int(np.clip(4e6 / np.prod(self.series.grids[new[0][0]].size), 1, 16))
        rows = [(self.series.take([s[0]]), self.foreground(s), self._widths[s[0]]) for s in new]
        matcher = self.matcher() if matching else None
        calls = ((matcher, rows[start : start + step]) for start in range(0, len(new), step))
        found = chain.from_iterable(self.workers(_encode, calls))
        encoded = counted(found, "Encoding", len(new), self.progress)
        for side, (thumbnail, *prepared) in zip(new, encoded, strict=True):
            self._thumbnails[side] = thumbnail
            self._prepared |= zip([side], prepared, strict=False)

    def _batches(self, step: Callable, keys: list[Key], starts: np.ndarray | None) -> Iterable[Any]:
        """What one of the matcher's steps gives for each batch of these pairs."""
        items = self._items(keys)
        parts = (slice(start, start + _BATCH) for start in range(0, len(keys), _BATCH))
        calls = ((items[part], None if starts is None else starts[part]) for part in parts)
        return self.workers(step, calls)

    def _rows(self, doing: str, step: Callable, keys: list[Key], starts: np.ndarray | None) -> list:
        """The same, pair by pair."""
        batches = self._batches(step, keys, starts)
        rows = (row for batch in batches for row in zip(*batch, strict=True))
        return list(counted(rows, doing, len(keys), self.progress))

    def _sharpen(self, keys: list[Key]) -> None:
        """Go on to full resolution, where that is much finer than the views."""
        if (full := self.full) is None:
            return
        book, mirror, widths = self.book.refined, self.mirror, self._widths
        keys = [(a, b) for a, b in keys if 2 * widths[a[0]] > LARGE * min(full.grids[a[0]].spacing)]

        def sheet(side: Side) -> Sheet:
            index = side[0]
            return Sheet(full.take([index]), self.series.take([index]), self.foregrounds[index])

        calls = ((sheet(a), sheet(b), mirror(b) @ book[a, b].matrix @ mirror(a)) for a, b in keys)
        found = self.workers(refine_on_patches, calls)
        for a, b in counted(keys, "Sharpening", len(keys), self.progress):
            matrix, pixel = next(found)
            book[a, b] = book[a, b]._replace(detail=1.0)
            if (detail := pixel / widths[a[0]]) < 1:
                book[a, b] = book[a, b]._replace(
                    matrix=mirror(b) @ matrix @ mirror(a),
                    information=book[a, b].information * max(_VIEWED / detail, 1) ** 2,
                    detail=detail,
                )

    def _as_laid(self, keys: list[Key]) -> np.ndarray:
        """Tissue on tissue, and frame on frame."""
        first, second = (frames_of([self.series.grids[key[k][0]] for key in keys]) for k in (0, 1))
        centred = centred_starts(self._items(keys))[:, 0]
        return np.stack([centred, second @ np.linalg.inv(first)], 1)

    def _key(self, pair: Pair) -> Key:
        return self.chosen[pair[0]], self.chosen[pair[1]]

    def _items(self, keys: list[Key]) -> list[tuple[Prepared, Prepared]]:
        self.prepare(side for key in keys for side in key)
        return [(self._prepared[first], self._prepared[second]) for first, second in keys]


def _encode(matcher: Matcher | None, sections: list[tuple[Series, Foreground, float]]) -> list:
    """Each section's thumbnail, and what any matcher keeps of it."""
    images = [
        MaskedImage.of(found.grid.place(one[0]), found, flat=True) for one, found, _ in sections
    ]
    widths, size, thumbnails = [width for *_, width in sections], (isqrt(PIXELS[2]),) * 2, []
    for image, width in zip(images, widths, strict=True):
        maps = image.cut(image.foreground.view(width).resized(size))[0]
        maps[0] /= maps[0].abs().max().clamp_min(1e-30)
        thumbnails.append(maps.half())
    prepared = [matcher.prepare(images, widths)] if matcher else []
    return [*zip(thumbnails, *prepared, strict=True)]


def near_pairs(count: int, apart: int = NEAR) -> np.ndarray:
    pairs = [(j - step, j) for j in range(count) for step in range(1, min(j, apart) + 1)]
    return np.array(pairs, int).reshape(-1, 2)


def shares_of_usual(scores: np.ndarray) -> np.ndarray:
    """Each joint's score over that of the good joints around it."""
    return scores / ndi.percentile_filter(scores, 75, 9, mode="mirror").clip(0.01)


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
