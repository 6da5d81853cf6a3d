"""Applying a report page's corrections to a stack. Nothing moves but what the page showed."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cache

import numpy as np

from ..core.displacement import linear_part, recast
from ..core.foreground import Foreground
from ..core.geometry import angle_of, move, rigid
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
from ..stages.verifier import judge
from .framing import widened, with_tissue_box
from .revision import checked_placement, in_place_of, reordered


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
    rows, transforms, centre = list(record.sections), list(record.transforms), record.canvas.centre
    for k, ruling in rulings.items():
        if ruling.exclude:
            rows[k] = replace(rows[k], status="excluded", confidence=0.0, kept_motion=0.0)
        rows[k] = replace(rows[k], accepted=rows[k].accepted or ruling.accept)
    given = {
        k: r.transform for k, r in rulings.items() if r.transform is not None and not r.exclude
    }
    if not given and all(row.status == "excluded" for row in rows):
        raise InputError("the corrections leave no section")
    clean, foregrounds = located

    @cache
    def image(k: int) -> MaskedImage:
        return MaskedImage.of(clean[k], foregrounds[k])

    def pair(other: int, own: int) -> Pair:
        return Pair(image(other), image(own), [series.take([other]), series.take([own])])

    def neighbours(k: int, sides: Sequence[int]) -> list[int]:
        """The nearest on each side that is in its place; a flagged one only if all are."""
        lines = (
            order[: order.index(k)][::-1] if s < 0 else order[order.index(k) + 1 :] for s in sides
        )
        usable = (
            [j for j in line if rows[j].holds_tissue and foregrounds[j].area and j not in given][:3]
            for line in lines
        )
        found = [min(each, key=lambda j: rows[j].flagged) for each in usable if each]
        return found if foregrounds[k].area else []

    for k in [k for k in order if k in given]:
        ruling, old, pose = rulings[k], linear_part(record.transforms[k]), given.pop(k)
        checked_placement(to_linear(pose, centre), record, k, foregrounds[k])
        near = neighbours(k, (-1,) if ruling.follow else (-1, 1))
        backs = {j: np.linalg.inv(linear_part(transforms[j])) for j in near}
        if near and not ruling.locked:
            found = [_refined(pair(j, k), pose @ backs[j]) @ np.linalg.inv(backs[j]) for j in near]
            pose = _between(pose, found, move(np.linalg.inv(pose), foregrounds[k].centre))
        verdicts = [judge(pair(j, k), to_linear(pose @ backs[j], centre)) for j in near]
        confidence = max((verdict.confidence for verdict in verdicts), default=1.0)
        rows[k] = replace(
            rows[k], status="placed", confidence=confidence, kept_motion=0.0, accepted=ruling.accept
        )
        transforms[k] = in_place_of(record, k, to_linear(pose, centre))
        if np.linalg.det(pose) * np.linalg.det(old) < 0:
            book.sides[k] = int(not book.sides.get(k))
        for j in order[order.index(k) + 1 :] if ruling.follow else ():
            transforms[j] = recast(
                record.transforms[j], np.eye(3), np.linalg.solve(old, pose), centre
            )

    chosen = {str(k): r.follow for k, r in rulings.items() if r.transform is not None}
    settings = record.settings | {"follow": record.settings.get("follow", {}) | chosen}
    record = replace(record, settings=settings, sections=rows, transforms=transforms)
    return widened(with_tissue_box(record, foregrounds, [row.grid for row in rows]))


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


def _refined(pair: Pair, start: np.ndarray) -> np.ndarray:
    stages, _ = run_stages(pair, [Learned(search=False)], to_linear(start, pair.fixed.grid.centre))
    return linear_part(stages[-1].transform)


def _between(pose: np.ndarray, others: list[np.ndarray], middle: np.ndarray) -> np.ndarray:
    """`pose` after the mean of the rigid steps to `others`, about a point of the aligned space."""
    steps = RIGID.project(np.linalg.solve(pose, others) @ rigid(0, middle))
    return pose @ rigid(angle_of(steps).mean(), steps[:, :2, 2].mean(0)) @ rigid(0, -middle)
