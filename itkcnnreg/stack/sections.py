"""A series ready for matching. Each section is encoded once, and each pair is matched once."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, TypeAlias

import numpy as np
from torch import Tensor

from ..core.fields import resampled
from ..core.foreground import Foreground, Mask, find_foreground
from ..core.geometry import Grid, angle_of, move, rigid
from ..core.image import MaskedImage
from ..core.models import RIGID, TransformModel
from ..io.matches import Key, MatchBook, Refined, Side
from ..io.series import Series
from ..progress import Progress, counted
from ..stages.matcher import Matcher, Matches, Prepared, Proposals, centred_starts, to_tensor
from ..stages.patches import LARGE, Sheet, refine_on_patches
from ..workers import Workers, batches, here, readers
from .encoding import Encoded, Showing, encode, half_widths

Pair: TypeAlias = tuple[int, int] | np.ndarray

_BATCH = 24  # pairs that go to the matcher, or to a worker, at a time
_VIEWED = 1 / 64  # a pixel of the networks' views, over their half-width


@dataclass
class Sections:
    """Some sections of a series, which are matched by their place in `chosen`.

    Each is shown on one side and without the stretch that the book has for it, so that all
    matches are rigid.
    """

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
            self._widths = self._usual_widths()
            self.chosen = [(index, self.book.sides.get(index, 0)) for index in self._widths]

    def __len__(self) -> int:
        return len(self.chosen)

    @property
    def indices(self) -> np.ndarray:
        return np.array([index for index, _ in self.chosen], int)

    @property
    def planes(self) -> np.ndarray:
        """Theirs, shared out again in the order in which they are chosen."""
        return np.sort(np.take(self.series.planes, self.indices))

    @property
    def views(self) -> list[Grid]:
        for side in set(self.chosen) - self._views.keys():
            self._views[side] = self.foreground(side).view(self._widths[side[0]])
        return [self._views[side] for side in self.chosen]

    def foreground(self, side: Side) -> Foreground:
        """As the section is shown, but on a grid that keeps its right angles."""
        found = self.foregrounds[side[0]]
        if not (side[1] or side[0] in self.book.stretches):
            return found
        back, square = np.linalg.inv([self.to_scan(side), self._unsheared(side)])
        centre, outline = move(back, found.centre), move(back, found.outline)
        return replace(found.moved(square), centre=centre, outline=outline)

    def to_scan(self, side: Side) -> np.ndarray:
        """The matrix from a section as it is shown to its physical points."""
        return self.book.to_scan(side, self.series.grids[side[0]])

    def to_scans(self) -> np.ndarray:
        return np.array([*map(self.to_scan, self.chosen)])

    def restretch(self, stretches: Mapping[int, np.ndarray]) -> None:
        """From now on, show these sections without these stretches."""
        self.book.stretches |= stretches
        widths = self._usual_widths()
        self._widths |= {k: widths[k] for k in stretches if k in widths}
        self._forget(stretches)

    def adjust(self, stretches: Mapping[int, np.ndarray]) -> None:
        """The same for slight changes, which what was encoded can follow in half the time."""
        sides = [side for side in self.chosen if side[0] in stretches]
        before = {s: (self.to_scan(s), self._prepared[s], self._thumbnails[s]) for s in sides}
        self.restretch(stretches)
        for side, view in zip(sides, self.showing(sides).views, strict=True):
            to_scan, prepared, thumbnail = before[side]
            change = np.linalg.solve(to_scan, self.to_scan(side))
            if warped := self.matcher().warped(prepared, view, change):
                between = to_tensor(change[None], [(view, prepared.view)], thumbnail.float())
                self._prepared[side] = warped
                self._thumbnails[side] = resampled(thumbnail[None].float(), between)[0].half()

    def confine(self, index: int, mask: Mask) -> None:
        """From now on, show only this part of a section."""
        self.book.masks[index] = mask
        channel = self.foregrounds[index].channel
        self.foregrounds[index] = find_foreground(self.series[index], channel, mask)
        self._forget([index])

    def variants(self, rows: list[tuple[Side, np.ndarray | None, Mask | None]]) -> "Sections":
        """To try things on. Those with a further stretch or a mask get the first one's view."""
        book, found, indices = MatchBook(), [], [side[0] for side, *_ in rows]
        trial: dict[str, Any] = {n: {} for n in ("_views", "_prepared", "_thumbnails", "_widths")}
        for k, (side, stretch, mask) in enumerate(rows):
            own = self.foregrounds[side[0]]
            found.append(find_foreground(self.series[side[0]], own.channel, mask) if mask else own)
            before = self.book.stretches.get(side[0], np.eye(2))
            book.stretches[k] = before if stretch is None else before @ stretch
            same = stretch is None and not mask
            trial["_widths"][k] = self._widths[side[0] if same else indices[0]]
            if same and side in self._prepared:
                trial["_prepared"][k, side[1]] = self._prepared[side]
        trial["chosen"] = [(k, side[1]) for k, (side, *_) in enumerate(rows)]
        series = self.series.take(indices)
        return replace(self, series=series, foregrounds=found, book=book, full=None, **trial)

    def showing(self, chosen: Iterable[Side]) -> "Sections":
        return replace(self, chosen=list(chosen))

    def anew(self, series: Series) -> "Sections":
        """Other pixels for the same sections, on the same sides and not yet matched."""
        fresh: dict[str, Any] = {"_prepared": {}, "_thumbnails": {}}
        return replace(self, series=series, full=None, book=self.book.emptied(), **fresh)

    def only(self, kept: np.ndarray) -> "Sections":
        return self.showing(self.chosen[k] for k in np.flatnonzero(kept))

    def knows(self, pair: Pair) -> bool:
        return self._key(pair) in self.book.proposals

    def accept(self, pair: Pair, match: Matches, scores: np.ndarray) -> None:
        """Take the product of two joints for every candidate of the pair across them."""
        key, matrix = self._key(pair), match.matrices
        self.book.products.add(key)
        self.book.proposals[key] = np.tile(matrix, (len(scores), 1, 1)), scores
        self.book.refined[key] = Refined(matrix, matrix, float(match.scores), match.information)

    def worth_matching(self, pairs: Iterable[Pair]) -> np.ndarray:
        """Once `settled`, only the joints and the pairs that are in the book."""
        kept = [p for p in pairs if not self.settled or p[1] - p[0] == 1 or self.knows(p)]
        return np.array(kept, int).reshape(-1, 2)

    def propose(self, pairs: np.ndarray, starts: np.ndarray | None = None) -> Proposals:
        """Candidates for each pair. Those near given `starts` stay out of the book."""
        keys = [self._key(pair) for pair in pairs]
        book = self.book.proposals if starts is None else {}
        if new := [key for key in dict.fromkeys(keys) if key not in book]:
            starts = self._as_laid(new) if starts is None and not self.search else starts
            rows = self._rows("Matching", self.matcher().propose, new, starts)
            book |= zip(new, rows, strict=True)
        return Proposals(*map(np.stack, zip(*(book[key] for key in keys), strict=True)))

    def refine(self, pairs: np.ndarray, starts: np.ndarray) -> Matches:
        keys, book = [self._key(pair) for pair in pairs], self.book.refined
        beside = np.flatnonzero(np.abs(np.diff(pairs)) == 1)
        # A product that has become a joint went through a section that is now left out.
        for key in self.book.products.intersection(keys[k] for k in beside):
            self.book.products.remove(key)
            del book[key]
        earlier = [book[key].start if key in book else () for key in keys]
        if new := [k for k, start in enumerate(earlier) if not np.array_equal(start, starts[k])]:
            step = self.matcher().refine
            rows = self._rows("Refining", step, [keys[k] for k in new], starts[new])
            book |= {keys[k]: Refined(starts[k], *row) for k, row in zip(new, rows, strict=True)}
        self._sharpen([keys[k] for k in beside if not book[keys[k]].detail])
        columns = zip(*(book[key] for key in keys), strict=True)
        _, matrices, scores, information, _ = map(np.stack, columns)
        return Matches(matrices, scores, information)

    def fit(self, pairs: np.ndarray, starts: np.ndarray, model: TransformModel) -> Matches:
        """Matches of a wider model, which stay out of the book."""
        matcher: Any = self.matcher()
        keys, step = [*map(self._key, pairs)], replace(matcher, model=model).refine
        return Matches(*map(np.stack, zip(*self._rows("Sizing", step, keys, starts), strict=True)))

    def best(self, pairs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Each pair's best proposal, and its score."""
        matrices, scores = self.propose(pairs)
        return matrices[np.arange(len(pairs)), scores.argmax(1)], scores.max(1)

    def scores(self, pairs: np.ndarray, matrices: np.ndarray) -> np.ndarray:
        keys = [*map(self._key, pairs)]
        return np.concatenate([*self._batches(self.matcher().scores, keys, matrices)])

    def similarity(self, pairs: np.ndarray) -> np.ndarray:
        """Of each pair's finest detail, at its best proposal."""
        best, keys = self.best(pairs)[0], [*map(self._key, pairs)]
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
        if new:
            found = encode(
                map(self._showing, new), self.matcher() if matching else None, self.workers
            )
            self.keep(new, counted(found, "Encoding", len(new), self.progress))

    def keep(self, sides: Iterable[Side], encoded: Iterable[Encoded]) -> None:
        for side, (thumbnail, prepared) in zip(sides, encoded, strict=True):
            self._thumbnails[side] = thumbnail
            self._prepared |= {side: prepared} if prepared else {}

    def image(self, place: int) -> MaskedImage:
        """One section as it is shown, read again."""
        return self._showing(self.chosen[place]).image()

    def _showing(self, side: Side) -> Showing:
        one, width = self.series.handed([side[0]], self.workers), self._widths[side[0]]
        return Showing(one, self.foreground(side), self._shear(side), width)

    def _unsheared(self, side: Side) -> np.ndarray:
        growth = np.linalg.det(self.book.stretches.get(side[0], np.eye(2)))
        return self.book.to_scan(side, self.series.grids[side[0]], np.sqrt(growth) * np.eye(2))

    def _shear(self, side: Side) -> np.ndarray | None:
        """What the grid of its `foreground` cannot hold of a section's stretch."""
        if side[0] not in self.book.stretches:
            return None
        shear = np.linalg.solve(self._unsheared(side), self.to_scan(side))
        return None if np.allclose(shear[:2, :2], np.eye(2)) else shear

    def _usual_widths(self) -> dict[int, float]:
        filled = [index for index, found in enumerate(self.foregrounds) if found.area]
        widths = half_widths([self.foreground((k, 0)) for k in filled]) if filled else []
        return dict(zip(filled, widths, strict=True))

    def _forget(self, indices: Iterable[int]) -> None:
        self.book.forget(indices := set(indices))
        for kept in (self._views, self._prepared, self._thumbnails):
            for side in [side for side in kept if side[0] in indices]:
                del kept[side]

    def _batches(self, step: Callable, keys: list[Key], starts: np.ndarray | None) -> Iterable[Any]:
        """What one of the matcher's steps gives for each batch of these pairs."""
        items = self._items(keys)
        parts = batches(len(keys), _BATCH)
        calls = ((items[part], None if starts is None else starts[part]) for part in parts)
        return self.workers(step, calls)

    def _rows(self, doing: str, step: Callable, keys: list[Key], starts: np.ndarray | None) -> list:
        """The same, pair by pair."""
        found = self._batches(step, keys, starts)
        rows = (row for batch in found for row in zip(*batch, strict=True))
        return list(counted(rows, doing, len(keys), self.progress))

    def _sharpen(self, keys: list[Key]) -> None:
        """Go on to full resolution, where that is much finer than the views."""
        if (full := self.full) is None:
            return
        book, to_scan, widths = self.book.refined, self.to_scan, self._widths
        keys = [(a, b) for a, b in keys if 2 * widths[a[0]] > LARGE * min(full.grids[a[0]].spacing)]

        # Threads would ask for parts of sections out of order, so they get only whole ones.
        whole = full.grids == self.series.grids
        workers = self.workers if whole else readers(self.workers)

        def sheet(side: Side) -> Sheet:
            both = (
                s.handed(side[:1], workers) if whole else s.take(side[:1])
                for s in (full, self.series)
            )
            return Sheet(next(both), next(both), self.foregrounds[side[0]])

        starts = (to_scan(b) @ book[a, b].matrix @ np.linalg.inv(to_scan(a)) for a, b in keys)
        calls = ((sheet(a), sheet(b), start) for (a, b), start in zip(keys, starts, strict=True))
        found = workers(refine_on_patches, calls)
        for a, b in counted(keys, "Sharpening", len(keys), self.progress):
            matrix, pixel = next(found)
            book[a, b] = book[a, b]._replace(detail=1.0)
            if (detail := pixel / widths[a[0]]) < 1:
                matrix = np.linalg.solve(to_scan(b), matrix @ to_scan(a))
                book[a, b] = book[a, b]._replace(
                    matrix=rigid_at(matrix, self.foreground(a).centre),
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


def rigid_at(matrix: np.ndarray, point: np.ndarray) -> np.ndarray:
    """The nearest rigid matrix that moves `point` alike."""
    return RIGID.project(matrix @ rigid(0, point)) @ rigid(0, -point)


def frames_of(grids: list[Grid]) -> np.ndarray:
    """(n, 3, 3): the centre and heading of each section's frame."""
    return rigid([angle_of(grid.matrix) for grid in grids], [grid.centre for grid in grids])
