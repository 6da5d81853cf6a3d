"""Solving a stack again from its stored matches, after the user has overruled some sections."""

from collections.abc import Collection, Mapping
from dataclasses import replace

import numpy as np
import SimpleITK as sitk

from ...core.displacement import chain, field_of, last_field, linear_part, recast, to_transform
from ...core.geometry import angle_of, gap, rigid
from ...core.models import is_rigid, to_linear
from ...io.record import Record
from ..choose import margins
from ..flips import with_sides
from ..graph import Graph
from ..joint import FAR, SURE
from ..nearby import near_pairs
from ..place import Placement, place_sections
from ..sections import Sections, mirror

_REFUTED = 5 * SURE  # log-odds against a joint, beyond which no section follows across it


def revise(
    record: Record,
    sections: Sections,
    excluded: Collection[int],
    included: Collection[int],
    given: Mapping[int, sitk.Transform],
    flipped: Collection[int],
) -> Record:
    """The space stays where it was, so `given` transforms are kept exactly."""
    settings, count = record.settings, len(record.sections)
    old = np.array([linear_part(transform) for transform in record.transforms])
    earlier = {k for k, section in enumerate(record.sections) if section.status == "placed"}
    given = {k: record.transforms[k] for k in earlier - {*excluded, *flipped}} | dict(given)
    sections = with_sides(sections, np.isin(sections.indices, list(flipped)))
    included = sorted({*settings.get("included", ()), *included} - {*excluded})
    new = place_sections(
        sections,
        strategy=settings["strategy"],
        keep_shape=settings["drift"] == "keep",
        reference=None,
        refine=settings["refine"],
        flip=False,
        without=excluded,
        included=included,
    )
    steady = [k for k in range(count) if new.placed[k] and k not in {*given, *flipped}]
    # What precedes a doubtful section that was placed by hand is what it was placed against.
    loose = [k for k in given if new.placed[k] and new.confidence[k] < 0.5]
    steady = next(filter(None, ([k for k in steady if k < j] for j in sorted(loose))), steady)
    steady = [k for k in steady if record.sections[k].status in ("ok", "mirrored")] or steady
    steady = [settings["reference"]] if settings["reference"] in steady else steady
    poses = new.poses @ _common(np.linalg.inv(new.poses[steady]) @ old[steady], record.focus)
    poses, followed, doubts = _weighed(sections, new, poses, given, record.focus)

    rows, transforms = [], []
    for k, (section, transform) in enumerate(zip(record.sections, record.transforms, strict=True)):
        if k in excluded:
            section = replace(section, status="excluded", confidence=0.0, kept_motion=0.0)
        elif k in given:
            confidence = 0.5 ** (doubts.get(k, 0.0) / SURE)
            section = replace(section, status="placed", confidence=confidence, kept_motion=0.0)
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
    settings = settings | {"included": included, "followed": followed}
    return replace(record, settings=settings, sections=rows, transforms=transforms)


def _weighed(
    sections: Sections,
    solved: Placement,
    poses: np.ndarray,
    given: Mapping[int, sitk.Transform],
    focus: tuple[float, ...],
) -> tuple[np.ndarray, list[int], dict[int, float]]:
    """Weigh the given poses against the matches.

    Returns the poses, the placed sections that later ones have followed, and the log-odds
    against each placed section.
    """
    sections = replace(sections.only(solved.placed[sections.indices]), settled=True)
    order = sections.indices
    wanted = {n: _fitted(given[k], focus) for n, k in enumerate(order.tolist()) if k in given}
    if not wanted:
        return poses, [], {}
    pairs = sections.worth_matching(near_pairs(len(order), FAR))
    graph = Graph.of(pairs, sections.propose(pairs), sections.views).with_mounting_prior()
    mirrors = np.array([mirror(sections.series.grids[k], side) for k, side in sections.chosen])

    def support(poses: np.ndarray, chosen: np.ndarray) -> float:
        some, faced = graph.take(np.flatnonzero(chosen)), mirrors @ poses[order]
        maps = faced[some.second] @ np.linalg.inv(faced[some.first])
        return float(some.support(some.measure(maps)).max(-1) @ (np.linalg.det(maps) > 0))

    followed, (_, cuts) = [], margins(graph, mirrors @ poses[order])
    for n, pose in wanted.items():
        k, across = int(order[n]), (graph.first < n) & (graph.second >= n)
        change = np.linalg.inv(poses[k]) @ pose
        doubtful = n and solved.confidence[k] < 0.5 and cuts[n - 1] < 2 * SURE
        if doubtful and given[k].IsLinear() and is_rigid(to_linear(change, focus[:2])):
            moved = np.concatenate([poses[:k], poses[k:] @ change])
            if support(poses, across) - support(moved, across) < _REFUTED:
                poses = moved
                followed += [k] * (n + 1 < len(order))

    doubts, together = {}, poses.copy()
    together[order[list(wanted)]] = list(wanted.values())
    for n, pose in wanted.items():
        own, alone = (pairs == n).any(1), poses.copy()
        alone[order[n]] = pose
        # Its neighbours may have been placed too, along with it or wrongly.
        best = max(support(alone, own), support(together, own))
        doubts[int(order[n])] = max(support(poses, own) - best, 0.0)
    return poses, followed, doubts


def _fitted(transform: sitk.Transform, focus: tuple[float, ...]) -> np.ndarray:
    """The matrix that is most like it over the tissue."""
    points = np.mgrid[-2:3, -2:3].reshape(2, -1).T * focus[2] / 6 + focus[:2]
    moved = [(*transform.TransformPoint(point), 1) for point in points.tolist()]
    return np.linalg.lstsq(np.c_[points, np.ones(len(points))], moved)[0].T


def _common(changes: np.ndarray, focus: tuple[float, ...]) -> np.ndarray:
    """The usual one among changes of the aligned space."""
    if not len(changes):
        return np.eye(3)
    centre, reach = np.array(focus[:2]), focus[2]
    some = changes[:: len(changes) // 200 + 1]
    typical = some[np.median(gap(some[:, None], some, centre, reach), 1).argmin()]
    rest = np.linalg.inv(typical) @ changes
    rotation = rigid(np.median(angle_of(rest)))
    shift = np.median((rest @ [*centre, 1])[:, :2], 0) - rotation[:2, :2] @ centre
    return typical @ rigid(0, shift) @ rotation


def _still(transform: sitk.Transform) -> sitk.Transform:
    field, nodes = field_of(last_field(transform))
    return to_transform(0 * field, nodes)
