"""Finding the order in which sections fit best, starting from the joints that are weak."""

from bisect import bisect_left
from collections.abc import Callable, Collection, Iterator, Sequence
from functools import cached_property
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch

from ..core.fields import sample
from ..core.models import TransformModel
from .neighbours import DIP, dips, shares_of_usual
from .sections import Sections

_BETTER = 1.06  # than a weak joint, from which a match elsewhere is worth a look
_GOOD = 0.85  # of the usual score there, which a section must reach in its new place
_POOR = 0.55  # of the same, below which one match is as bad as another
_GAIN = 0.2  # in the sum of the joints' log scores
_ALIKE = 3  # sections that are tried for their looks
_WEAK, _WIDE = 0.8, 6  # at a joint below this share of the usual score, so are all this near
_DEEP, _SPREAD = 0.7, 24  # and below this on both sides, this many from all over the stack
_MOST_MOVES = 100
_TOGETHER = 4  # weak joints whose partners are sought in one batch


def best_order(sections: Sections, held: Collection[int] = ()) -> Sections:
    """The same sections, with runs of them moved or reversed wherever that is clearly better.

    Those of the series that are `held` stay where they are among the others.
    """
    if len(sections) < 5:
        return sections
    search = _Search(sections)
    order = search.without_damaged()
    fixed = set(np.flatnonzero(np.isin(sections.indices, list(held))).tolist())
    for _ in range(_MOST_MOVES * (len(order) > 3)):
        better = next((new for new in search.moves(order) if not fixed & out_of_order(new)), None)
        if better is None or not search.tells_order:
            break
        order = better
    for k in sorted({*range(len(sections))} - {*order}):  # each stays behind the one before it
        order.insert(order.index(k - 1) + 1 if k else 0, k)
    return sections.showing(sections.chosen[k] for k in order)


def out_of_order(order: Sequence[int]) -> set[int]:
    """The fewest that must move to sort it; both of two that changed places."""
    before, after = _rising(order), _rising([-k for k in order[::-1]])[::-1]
    on_longest = before + after - 1 == before.max(initial=0)
    only = np.bincount(before, on_longest)[before] == 1
    return {k for k, kept in zip(order, on_longest & only, strict=True) if not kept}


def _rising(values: Sequence[int]) -> np.ndarray:
    """The length of the longest rising subsequence that ends at each."""
    ends, lengths = list[int](), []
    for value in values:
        place = bisect_left(ends, value)
        ends[place : place + 1] = [value]
        lengths.append(place + 1)
    return np.array(lengths, int)


class _End(NamedTuple):
    """A section beside a weak joint."""

    place: int
    away: int  # the step that leads from that joint
    score: float  # of the joint
    share: float  # of the usual score
    alone: bool  # whether its other joint is weak too

    @property
    def across(self) -> int:
        """The place beyond its neighbour at that joint."""
        return self.place - 2 * self.away


class _Search:
    """Sections count by their place in `sections`. Pairs are matched only when they are needed."""

    def __init__(self, sections: Sections) -> None:
        self.sections = sections

    def scores(self, pairs: Sequence[Sequence[int]] | np.ndarray) -> np.ndarray:
        return self.sections.best(np.sort(pairs, 1))[1].clip(0.01)

    def without_damaged(self) -> list[int]:
        """All but those that fit nowhere, which would make any order that hides them look good."""
        order = list(range(len(self.sections)))
        scores, shares, usual = self._joints(order)
        ends = [
            _End(k, 1 if k else -1, scores[sides].max(), shares[sides].max(), True)
            for k in order
            if shares[sides := slice(max(k - 1, 0), k + 1)].max() < _DEEP
        ]
        partners = self._partners(order, ends, usual)
        damaged = {end.place for end, found in zip(ends, partners, strict=True) if not found}
        return [k for k in order if k not in damaged]

    def _joints(self, order: list[int]) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Each one's score, its share of those around it, and what a good one there would score."""
        scores = self.scores([*pairwise(order)])
        usual = scores / shares_of_usual(scores)
        return scores, dips(scores), np.maximum(usual, np.quantile(scores, 0.75) * _GOOD)

    def moves(self, order: list[int]) -> Iterator[list[int]]:
        """Better orders, those that mend the weakest joint first."""
        scores, shares, usual = self._joints(order)
        weak = np.flatnonzero(shares < DIP)
        weakest = weak[np.argsort(shares[weak])].tolist()
        for start in range(0, len(weakest), _TOGETHER):
            joints, ends = weakest[start : start + _TOGETHER], []
            for joint in joints:
                for end, away in (joint, -1), (joint + 1, 1):
                    alone = shares[max(end - 1, 0) : end + 1].max() < _DEEP
                    ends.append(_End(end, away, scores[joint], shares[joint], alone))
            tried: list[list[list[int]]] = [[] for _ in joints]
            for k, partners in enumerate(self._partners(order, ends, usual)):
                for partner in partners:
                    tried[k // 2] += _rearranged(order, *ends[k][:2], partner, weak)
            for joint, orders in zip(joints, tried, strict=True):
                yield from self._better(order, orders, usual, _POOR * usual[joint])

    def _better(
        self, order: list[int], tried: list[list[int]], usual: np.ndarray, floor: float
    ) -> Iterator[list[int]]:
        if joints := set().union(*map(_joints_of, tried)) - _joints_of(order):
            self.scores(sorted(joints))  # in one batch
            gains = [_gain(self.scores, order, new, floor) for new in tried]
            for k in np.argsort(gains)[::-1][:3]:
                if gains[k] > _GAIN / 2 and self._fits(order, tried[k], usual):
                    detail = _gain(self.sections.similarity, order, tried[k], floor / 2)
                    shape = _gain(self._unstretched, order, tried[k], floor)
                    if shape > _GAIN / 4 and (shape + detail) / 2 > _GAIN:
                        yield tried[k]

    @cached_property
    def tells_order(self) -> bool:
        """Whether neighbours match better than those two apart; not so if stains alternate."""
        firsts = np.unique(np.linspace(0, len(self.sections) - 3, 12).astype(int))
        near, far = (self.scores(np.c_[firsts, firsts + step]) for step in (1, 2))
        return bool(np.median(near / far) > 1.01)

    def _partners(self, order: list[int], ends: list[_End], usual: np.ndarray) -> list[list[int]]:
        """For each end, the places of up to two others that it matches well, and better."""
        found: list[dict[int, float]] = [{} for _ in ends]

        def match(wanted: list[set[int]]) -> bool:
            rows = [
                (n, k)
                for n, (end, places) in enumerate(zip(ends, wanted, strict=True))
                for k in sorted(places - found[n].keys())
                if 0 <= k < len(order) and abs(k - end.place) > 1
            ]
            pairs = [(order[ends[n].place], order[k]) for n, k in rows]
            for (n, k), score in zip(rows, self.scores(pairs) if rows else (), strict=True):
                found[n][k] = score
            return bool(rows)

        def better(end: _End, scores: dict[int, float], most: int) -> list[int]:
            ranked = sorted(scores, key=scores.__getitem__, reverse=True)
            return [k for k in ranked[:most] if scores[k] > _BETTER * end.score]

        rows = [*zip(ends, found, strict=True)]
        match([{end.across} for end in ends])
        match([self._likely(order, end, scores.get(end.across, 0)) for end, scores in rows])
        while match([{k + s for k in better(*row, 1) for s in (-1, 1)} for row in rows]):
            pass
        return [
            [k for k in better(end, scores, 2) if scores[k] > _GOOD * usual[max(k - 1, 0)]]
            for end, scores in rows
        ]

    def _likely(self, order: list[int], end: _End, across: float) -> set[int]:
        """Where to look for partners. If it scores well `across`, its neighbour is to blame."""
        looks = np.linalg.norm(self._looks[order] - self._looks[order[end.place]], axis=1)
        alike = np.argsort(looks)[: _ALIKE + 1].tolist()
        places = {k for k in alike if looks[k] < 0.8 * looks[end.place - end.away]}
        if end.share < _WEAK and across <= end.score / end.share * _WEAK:
            near = np.abs(np.subtract(order, order[end.place])) <= _WIDE
            places |= {*np.flatnonzero(near).tolist()}
        return places | ({*range(0, len(order), len(order) // _SPREAD + 1)} if end.alone else set())

    def _unstretched(self, pairs: np.ndarray) -> np.ndarray:
        """Scores that do not favour two sections for having shrunk alike."""
        return self.sections.fit(pairs, self.sections.best(pairs)[0], TransformModel.affine).scores

    def _fits(self, order: list[int], new: list[int], usual: np.ndarray) -> bool:
        """A damaged section is poor anywhere, so each that moves must be good beside another."""
        scores = np.pad(self.scores([*pairwise(new)]) / usual, 1)
        places = np.argsort(order)[np.searchsorted(sorted(order), new)].tolist()
        moved = np.isin(places, list(out_of_order(places)))
        return bool(np.maximum(scores[1:], scores[:-1])[moved].min() > _GOOD)

    @cached_property
    def _looks(self) -> np.ndarray:
        """What no rotation changes: the first few harmonics on rings about the tissue's centre."""
        sections, views = self.sections, self.sections.views
        rings = np.linspace(0.03, 1, 16)[:, None] * np.exp(2j * np.pi * np.arange(32) / 32)
        rings *= np.quantile([view.half_width for view in views], 0.9)
        looks = []
        for side, view, maps in zip(sections.chosen, views, sections.thumbnails(), strict=True):
            centre = complex(*view.axes.T @ (sections.foreground(side).centre - view.centre))
            points = (rings + centre) / view.half_width
            points = torch.tensor(np.array([[points.real, points.imag]]), dtype=torch.float32)
            looks.append(sample(maps[None, :1].float(), points)[0, 0].abs().numpy())
        values = np.array(looks)
        strengths = np.square(values).sum((1, 2)) / (values.sum((1, 2)) + 1e-9)
        harmonics = np.abs(np.fft.rfft(values / (strengths[:, None, None] + 1e-9)))
        return harmonics[..., :7].reshape(len(values), -1)


def _joints_of(order: list[int]) -> set[tuple[int, int]]:
    return {(a, b) if a < b else (b, a) for a, b in pairwise(order)}


def _gain(score: Callable, order: list[int], new: list[int], floor: float) -> float:
    before, after = _joints_of(order), _joints_of(new)
    if before == after:
        return 0.0
    logs = np.log(score(np.array([*after - before, *before - after])).clip(floor))
    return float(logs.reshape(2, -1).sum(1) @ [1, -1])


def _rearranged(
    order: list[int], end: int, away: int, partner: int, weak: np.ndarray
) -> list[list[int]]:
    """Orders in which a run that goes `away` from `end` is put with that end beside `partner`."""
    stops = [joint + (away < 0) for joint in weak.tolist()[::away]]
    stops = [stop for stop in stops if (stop - end) * away > 0][:2]
    orders = []
    for other in {partner - 1, partner + 1}.intersection(range(len(order))):  # or changes places
        orders.append([order[{end: other, other: end}.get(k, k)] for k in range(len(order))])
    for stop in {end, *stops, partner - away, (len(order) - 1) * (away > 0)}:
        run = range(end, stop + away, away)
        if run and partner not in run:
            moved, rest = [order[k] for k in run], [v for k, v in enumerate(order) if k not in run]
            at = rest.index(order[partner])
            orders += [rest[: at + 1] + moved + rest[at + 1 :], rest[:at] + moved[::-1] + rest[at:]]
    return orders
