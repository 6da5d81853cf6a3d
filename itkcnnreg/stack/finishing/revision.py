"""Solving a stack again from its stored matches, after the user has overruled some sections."""

from collections.abc import Collection, Mapping
from dataclasses import replace

import numpy as np
import SimpleITK as sitk

from ...displacement import chain, field_of, last_field, linear_part, recast, to_transform
from ...geometry import angle_of, gap, is_rigid, rigid, to_linear, to_matrix
from ...io.matches import Refined
from ...io.record import Record
from ..flips import with_sides
from ..place import place_sections
from ..sections import Sections, mirror


def revise(
    record: Record,
    sections: Sections,
    excluded: Collection[int],
    given: Mapping[int, sitk.Transform],
    flipped: Collection[int],
) -> Record:
    """The space stays where it was, so `given` transforms are kept exactly."""
    settings, count = record.settings, len(record.sections)
    old = np.array([linear_part(transform) for transform in record.transforms])
    earlier = {k for k, section in enumerate(record.sections) if section.status == "placed"}
    given = {k: record.transforms[k] for k in earlier - {*excluded, *flipped}} | dict(given)
    sections = with_sides(sections, np.isin(sections.indices, list(flipped)))
    sections, guides = _guided(sections, record, old, given)
    new = place_sections(
        sections,
        strategy=settings["strategy"],
        keep_shape=settings["drift"] == "keep",
        reference=None,
        refine=settings["refine"],
        flip=False,
        without={*excluded, *given} - guides,
    )
    steady = [k for k in range(count) if new.placed[k] and k not in {*given, *flipped}]
    # What precedes a section that was placed by hand is what it was placed against.
    steady = [k for k in steady if k < min(guides, default=count)] or steady
    steady = [k for k in steady if record.sections[k].status in ("ok", "mirrored")] or steady
    steady = [settings["reference"]] if settings["reference"] in steady else steady
    poses = new.poses @ _common(np.linalg.inv(new.poses[steady]) @ old[steady], record.focus)

    rows, transforms = [], []
    for k, (section, transform) in enumerate(zip(record.sections, record.transforms, strict=True)):
        if k in excluded:
            section = replace(section, status="excluded", confidence=0.0, kept_motion=0.0)
        elif k in given:
            section = replace(section, status="placed", confidence=1.0, kept_motion=0.0)
            if given[k] is not transform:
                transform = chain(given[k], _still(transform)) if record.deformable else given[k]
        else:
            mirrored = np.linalg.det(poses[k]) < 0
            sure = new.statuses[k] in ("ok", "mirrored")
            section = replace(
                section,
                status=("mirrored" if mirrored else "ok") if sure else new.statuses[k],
                confidence=float(new.confidence[k]),
                similarity=float(new.similarity[k]),
                kept_motion=float(new.kept_motion[k]),
            )
            if record.deformable and k in {*flipped, *earlier}:
                transform = chain(to_linear(poses[k], record.canvas.centre), _still(transform))
            elif k != settings["reference"] or steady != [k]:
                change = np.linalg.inv(old[k]) @ poses[k]
                transform = recast(transform, np.eye(3), change, record.canvas.centre)
        rows.append(section)
        transforms.append(transform)
    return replace(record, sections=rows, transforms=transforms)


def _guided(
    sections: Sections, record: Record, old: np.ndarray, given: Mapping[int, sitk.Transform]
) -> tuple[Sections, set[int]]:
    """Tie each rigid given pose to the sections before it, so that those after it can follow."""
    book = replace(sections.book, proposals=dict(sections.book.proposals))
    book.refined, sides, guides = dict(book.refined), dict(sections.chosen), set()
    mirrors = {k: mirror(sections.series.grids[k], side) for k, side in sides.items()}
    wanted = {k: to_matrix(each) for k, each in given.items() if each.IsLinear() and k in sides}
    for first, second in list(book.proposals):
        (i, _), (k, _) = first, second
        if k in wanted and i < k and (sides.get(i), sides[k]) == (first[1], second[1]):
            matrix = mirrors[k] @ wanted[k] @ np.linalg.inv(wanted.get(i, old[i])) @ mirrors[i]
            if is_rigid(to_linear(matrix, record.canvas.centre)):
                matrices, scores = book.proposals[first, second]
                scores = (np.arange(len(scores)) == 0) * max(scores.max(), 0.5)
                book.proposals[first, second] = np.broadcast_to(matrix, matrices.shape), scores
                book.refined[first, second] = Refined(matrix, matrix, scores[0], np.eye(3), 1.0)
                guides.add(k)
    return replace(sections, book=book if guides else sections.book, held=frozenset(guides)), guides


def _common(changes: np.ndarray, focus: tuple[float, ...]) -> np.ndarray:
    """The usual one among changes of the aligned space."""
    if not len(changes):
        return np.eye(3)
    centre, reach = np.array(focus[:2]), focus[2]
    some = changes[:: len(changes) // 200 + 1]
    typical = some[np.median(gap(some[:, None], some, centre, reach), 1).argmin()]
    rest = np.linalg.inv(typical) @ changes
    turn = rigid(np.median(angle_of(rest)))
    shift = np.median((rest @ [*centre, 1])[:, :2], 0) - turn[:2, :2] @ centre
    return typical @ rigid(0, shift) @ turn


def _still(transform: sitk.Transform) -> sitk.Transform:
    field, nodes = field_of(last_field(transform))
    return to_transform(0 * field, nodes)
