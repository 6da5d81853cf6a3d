"""Finding the order in which sections fit best, starting from the joints that are weak."""

from bisect import bisect_left
from collections.abc import Callable, Collection, Iterator, Sequence
from functools import cached_property
from itertools import pairwise

import numpy as np
import torch

from ..core.fields import sample
from ..core.models import TransformModel
from .sections import DIP, Sections, dips, shares_of_usual

_BETTER = 1.06  # than a weak joint, from which a match elsewhere is worth a look
_GOOD = 0.85  # of the usual score there, which a section must reach in its new place
_POOR = 0.55  # of the same, below which one match is as bad as another
_GAIN = 0.2  # in the sum of the joints' log scores
_ALIKE = 3  # sections that are tried for their looks
_WEAK, _WIDE = 0.8, 6  # at a joint below this share of the usual score, so are all this near
_DEEP, _SPREAD = 0.7, 24  # and below this on both sides, this many from all over the stack
_MOST_MOVES = 100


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
        damaged = set()
        for k in order:
            if shares[sides := slice(max(k - 1, 0), k + 1)].max() < _DEEP:
                others = self._partners(
                    order, k, 1 if k else -1, scores[sides].max(), shares[sides].max(), True
                )
                if not any(self.scores([(k, j)]) > _GOOD * usual[max(j - 1, 0)] for j in others):
                    damaged.add(k)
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
        for joint in weak[np.argsort(shares[weak])].tolist():
            tried = []
            for end, away in (joint, -1), (joint + 1, 1):
                alone = shares[max(end - 1, 0) : end + 1].max() < _DEEP
                weakness = scores[joint], shares[joint], alone
                for partner in self._partners(order, end, away, *weakness):
                    if (
                        self.scores([(order[end], order[partner])])
                        > _GOOD * usual[max(partner - 1, 0)]
                    ):
                        tried += _rearranged(order, end, away, partner, weak)
            floor = _POOR * usual[joint]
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

    def _partners(
        self, order: list[int], end: int, away: int, score: float, share: float, alone: bool
    ) -> list[int]:
        """The places of up to two others that the one at `end` matches better than at its joint."""
        looks = np.linalg.norm(self._looks[order] - self._looks[order[end]], axis=1)
        alike = np.argsort(looks)[: _ALIKE + 1].tolist()
        places = {end - 2 * away, *(k for k in alike if looks[k] < 0.8 * looks[end - away])}
        skips = [(order[end], order[k]) for k in [end - 2 * away] if 0 <= k < len(order)]
        # If it matches across its neighbour, that one is to blame.
        if share < _WEAK and not (skips and self.scores(skips) > score / share * _WEAK):
            places |= {*np.flatnonzero(np.abs(np.subtract(order, order[end])) <= _WIDE)}
        places |= {*range(0, len(order), len(order) // _SPREAD + 1)} if alone else set()
        found: dict[int, float] = {}
        beside = {end - 1, end, end + 1}
        while new := sorted(places.intersection(range(len(order))) - beside - found.keys()):
            found |= zip(new, self.scores([(order[end], order[k]) for k in new]), strict=True)
            best = max(found, key=found.__getitem__)
            places = {best - 1, best + 1} if found[best] > _BETTER * score else set()
        ranked = sorted(found, key=found.__getitem__, reverse=True)
        return [k for k in ranked[:2] if found[k] > _BETTER * score]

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


def _gain(score: Callable, order: list[int], new: list[int], floor: float) -> float:
    before, after = ({(min(p), max(p)) for p in pairwise(each)} for each in (order, new))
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
