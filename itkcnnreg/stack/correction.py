"""Applying a report page's corrections to a stack. Nothing moves but what the page showed."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import islice, product

import numpy as np
import SimpleITK as sitk

from ..core.displacement import linear_part, recast
from ..core.foreground import Foreground
from ..core.geometry import TISSUE, angle_of, gap, move, rigid
from ..core.image import MaskedImage
from ..core.models import RIGID, to_linear
from ..errors import InputError
from ..io.matches import MatchBook
from ..io.record import Record, Section
from ..io.rulings import Ruling
from ..io.series import Series
from ..stages import Learned
from ..stages.pipeline import run_stages
from ..stages.stage import Pair
from ..stages.verifier import Verdict, judge
from .framing import widened, with_tissue_box
from .revision import checked_placement, in_place_of, reordered

_APART = 0.1  # of the tissue's half-width: two neighbours that differ more are not averaged
_BROKEN = "no longer fits the section before it; place it, and let later sections follow"


def corrected(
    record: Record,
    book: MatchBook,
    rulings: Mapping[int, Ruling],
    order: Sequence[int],
    series: Series,
    located: tuple[Series, list[Foreground]],
) -> Record:
    """`located` has the clean sections and their foregrounds. `book` learns of any flips."""
    record = _in_order(record, order)
    given = {k: r for k, r in rulings.items() if r.transform is not None and not r.exclude}
    stack = _Stack(record, series, *located, [*record.sections], [*record.transforms], {*given})
    rows = stack.rows
    for k, ruling in rulings.items():
        if ruling.exclude:
            rows[k] = replace(rows[k], status="excluded", confidence=0.0, kept_motion=0.0)
        rows[k] = replace(rows[k], accepted=ruling.accept or (rows[k].accepted and k not in given))
    if not given and all(row.status == "excluded" for row in rows):
        raise InputError("the corrections leave no section")
    for k in sorted(given, key=order.index):
        stack.place(k, given[k])
    for k in order:
        if k in given or (rows[k].status == "excluded" and record.sections[k].flagged):
            stack.judge(k)
    for k, pair in enumerate(zip(record.transforms, stack.transforms, strict=True)):
        if np.linalg.det([*map(linear_part, pair)]).prod() < 0:
            book.sides[k] = int(not book.sides.get(k))

    follow = record.settings.get("follow", {})
    follow = follow | {str(k): r.follow or follow.get(str(k), False) for k, r in given.items()}
    settings = record.settings | {"follow": follow}
    record = replace(record, settings=settings, sections=rows, transforms=stack.transforms)
    return widened(with_tissue_box(record, stack.foregrounds, [row.grid for row in rows]))


@dataclass
class _Stack:
    """The sections as corrected so far."""

    record: Record
    series: Series
    clean: Series
    foregrounds: list[Foreground]
    rows: list[Section]
    transforms: list[sitk.Transform]
    waiting: set[int]  # to be placed

    def place(self, k: int, ruling: Ruling) -> None:
        record, pose, centre = self.record, np.asarray(ruling.transform), self.record.canvas.centre
        checked_placement(to_linear(pose, centre), record, k, self.foregrounds[k])
        before, after = self._neighbours(k)
        if not ruling.locked:
            pose = self._refined(k, pose, before if ruling.follow else before + after)
        self.rows[k] = replace(self.rows[k], status="placed", kept_motion=0.0)
        self.transforms[k] = in_place_of(record, k, to_linear(pose, centre))
        self.waiting.remove(k)
        change = np.linalg.solve(linear_part(record.transforms[k]), pose)
        for j in record.order[record.order.index(k) + 1 :] if ruling.follow else ():
            self.transforms[j] = recast(record.transforms[j], np.eye(3), change, centre)

    def judge(self, k: int) -> None:
        """A placed section, or the joint across an excluded one, whose later side takes a flag."""
        rows, (before, after) = self.rows, self._neighbours(k)
        if placed := rows[k].status == "placed":
            verdicts = [self._verdict(j, k, self._pose(k)) for j in before + after]
            best = max((each.confidence for each in verdicts), default=1.0)
            rows[k] = replace(rows[k], confidence=min(best, _fit(verdicts[0])) if before else best)
            before = [k] * (rows[k].confidence >= 0.5)
        for a, b in product(before, after):
            fit = _fit(verdicts[-1] if placed else self._verdict(a, b, self._pose(b)))
            if fit < 0.5 and not (
                rows[b].flagged or rows[b].accepted or rows[b].status == "placed"
            ):
                rows[b] = replace(rows[b], status="doubtful", confidence=fit, reason=_BROKEN)

    def _neighbours(self, k: int) -> list[list[int]]:
        """The nearest on either side that is in its place; a flagged one only if three are."""
        order, sides = self.record.order, []
        for line in order[: order.index(k)][::-1], order[order.index(k) + 1 :]:
            held = (j for j in line if self.rows[j].holds_tissue and self.foregrounds[j].area)
            near = [*islice((j for j in held if j not in self.waiting), 3)]
            sides.append(sorted(near, key=lambda j: self.record.sections[j].flagged)[:1])
        return sides if self.foregrounds[k].area else [[], []]

    def _refined(self, k: int, pose: np.ndarray, neighbours: list[int]) -> np.ndarray:
        """Halfway between the neighbours that it fits or, if they disagree, with the nearer."""
        middle, steps = move(np.linalg.inv(pose), self.foregrounds[k].centre), []
        for j in neighbours:
            stage, start = Learned(search=False), self._between(j, pose)
            found = run_stages(self._pair(j, k), [stage], start).stages[-1].transform
            if _fit(self._verdict(j, k, better := linear_part(found) @ self._pose(j))) >= 0.5:
                steps.append(RIGID.project(np.linalg.solve(pose, better) @ rigid(0, middle)))
        if not steps:
            return pose
        reach, moves = self.record.focus[2], np.array(steps)
        nearest = moves[gap(moves, rigid(0, middle), np.zeros(2), TISSUE * reach).argmin()]
        moves = moves[gap(moves, nearest, np.zeros(2), TISSUE * reach) < _APART * reach]
        return pose @ rigid(angle_of(moves).mean(), moves[:, :2, 2].mean(0)) @ rigid(0, -middle)

    def _verdict(self, other: int, own: int, pose: np.ndarray) -> Verdict:
        return judge(self._pair(other, own), self._between(other, pose))

    def _between(self, other: int, pose: np.ndarray) -> sitk.Transform:
        return to_linear(pose @ np.linalg.inv(self._pose(other)), self.record.canvas.centre)

    def _pose(self, k: int) -> np.ndarray:
        return linear_part(self.transforms[k])

    def _pair(self, *both: int) -> Pair:
        first, second = (MaskedImage.of(self.clean[k], self.foregrounds[k]) for k in both)
        return Pair(first, second, [self.series.take([k]) for k in both])


def _fit(verdict: Verdict) -> float:
    """The chance that two sections lie on one another, whether or not other poses would too."""
    return verdict.chances.get("unrelated", 0.0) * verdict.chances.get("offset", 0.0)


def _in_order(record: Record, order: Sequence[int]) -> Record:
    """If that is the order that the images asked for, no section is misordered any more."""
    if list(order) == record.order:
        return record
    record, better = reordered(record, order), record.settings.get("better_order") or []
    if [k for k in order if k in better] != better:
        return record
    rows: list[Section] = [
        replace(each, status="ok") if each.status == "misordered" else each
        for each in record.sections
    ]
    return replace(record, sections=rows, settings=record.settings | {"better_order": None})
