"""Solving a stack again from its stored matches, after the user has overruled some sections."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import SimpleITK as sitk

from ..core.displacement import (
    chain,
    field_of,
    last_field,
    linear_part,
    parts_of,
    recast,
    to_transform,
)
from ..core.foreground import Foreground
from ..core.geometry import angle_of, gap, move, rigid
from ..core.models import TransformModel, is_rigid, to_linear
from ..errors import InputError
from ..io.interop import as_transform
from ..io.record import MODEL, Record
from ..networks.model import Model, load_model
from ..stages.matcher import Matcher
from ..stages.pipeline import make_stages
from .chaining import FAR, SURE
from .faces import with_sides
from .framing import widened, with_tissue_box
from .graph import Graph, margins
from .neighbours import near_pairs
from .placement import Placement, place_sections, with_tissue
from .sections import Sections
from .sorting import best_order, out_of_order

_REFUTED = 5 * SURE  # log-odds against a joint, beyond which no section follows across it


def matcher_of(settings: dict[str, Any], model: Model | bytes | None) -> Matcher:
    """The one that made a result."""
    try:
        if isinstance(model, bytes):
            with TemporaryDirectory() as folder:
                Path(folder, MODEL).write_bytes(model)
                model = load_model(Path(folder, MODEL))
        stages: list[Any] = make_stages(settings["method"], 2, models=model or settings["model"])
        return stages[0].matcher(2)
    except InputError as error:
        raise InputError(
            f"this needs new matches, by the model that made the result ({error}); "
            f"save that in the result's folder as {MODEL}"
        ) from error


def reordered(record: Record, order: Sequence[int]) -> Record:
    """These sections share out their planes again, in this order, and keep their indices.

    Those that this moves are held there, and never called misordered. `revise` must follow.
    """
    if len(set(order)) < len(order):
        raise InputError("order: names a section twice")
    rows, planes = list(record.sections), [record.sections[k].plane for k in order]
    for k, slot in zip(order, sorted(order, key=lambda k: rows[k].plane), strict=True):
        rows[k] = replace(
            rows[k], plane=record.sections[slot].plane, offset=record.sections[slot].offset
        )
    moved = out_of_order(planes)
    held = {k for k, plane in zip(order, planes, strict=True) if plane in moved}
    held = held.union(record.settings.get("held", ()))
    return replace(record, sections=rows, settings=record.settings | {"held": sorted(held)})


def revise(
    record: Record,
    sections: Sections,
    excluded: set[int],
    included: set[int],
    given: Mapping[int, Any],
    flipped: set[int],
    moved: set[int],
) -> Record:
    """Solve in the order of the sections' planes, or in a better one where that was in doubt.

    Earlier rulings stand. The space stays put, so `given` transforms are kept exactly. The
    sections that are `moved` have just been given another place in the order.
    """
    settings, count, foregrounds = record.settings, len(record.sections), sections.foregrounds
    statuses = [section.status for section in record.sections]
    given = {k: checked_placement(each, record, k, foregrounds[k]) for k, each in given.items()}
    still_out = {k for k in range(count) if statuses[k] == "excluded"} - {*included, *given}
    excluded = excluded | still_out
    if len(excluded) == count:
        raise InputError("exclude: leaves no section")
    earlier = {k for k in range(count) if statuses[k] == "placed"}
    earlier |= {k for k, each in enumerate(record.sections) if each.accepted and each.holds_tissue}
    given = {k: record.transforms[k] for k in earlier - excluded - flipped} | given
    kept = {*settings.get("included", ()), *included} - excluded
    settings = settings | {"included": sorted(kept)}

    old, book = np.array([linear_part(each) for each in record.transforms]), sections.book
    if not book.proposals:  # a result that kept no matches shows its sides in its transforms
        book.sides = dict.fromkeys(np.flatnonzero(np.linalg.det(old) < 0).tolist(), 1) | book.sides
    planes = np.array([section.plane for section in record.sections])
    indices = sorted(sections.indices.tolist(), key=planes.__getitem__)
    sections = sections.showing((k, book.sides.get(k, 0)) for k in indices)
    sections.settled = bool(book.proposals) and not flipped
    sections = with_sides(sections, np.isin(sections.indices, list(flipped)))
    sections, faint = with_tissue(sections, kept, excluded)
    if settings.get("better_order"):
        sections = best_order(sections, settings.get("held", ()))
    new = place_sections(sections, faint, settings | {"reference": None})
    settings |= new.findings(book)

    steady = [k for k in range(count) if new.placed[k] and k not in {*given, *flipped}]
    # What precedes a doubtful section that was placed by hand is what it was placed against.
    follow = {int(k): v and not record.guided for k, v in settings.get("follow", {}).items()}
    loose = [k for k in given if new.placed[k] and follow.get(k, new.confidence[k] < 0.5)]
    ahead = ([k for k in steady if planes[k] < plane] for plane in sorted(planes[loose]))
    steady = next(filter(None, ahead), steady)
    steady = [k for k in steady if statuses[k] in ("ok", "mirrored", "rescaled")] or steady
    steady = [k for k in steady if k not in moved] or steady
    steady = [settings["reference"]] if settings["reference"] in steady else steady
    changes = np.linalg.inv(new.poses[steady]) @ old[steady]
    poses = new.poses @ _common(changes, record.focus)
    # A reference volume has placed all but these, which follow the nearest section that is steady.
    fresh = {*flipped, *moved, *included, *earlier} if record.guided else set(range(count))
    for k in range(count) if record.guided else ():
        near = changes[np.abs(planes[steady] - planes[k]).argmin()] if steady else np.eye(3)
        poses[k] = new.poses[k] @ near if k in fresh else old[k]
    poses, followed, doubts = _weighed(sections, new, poses, given, follow, record.focus)

    rows, transforms = [], []
    for k, (section, transform) in enumerate(zip(record.sections, record.transforms, strict=True)):
        if k in excluded:
            section = replace(section, status="excluded", confidence=0.0, kept_motion=0.0)
        elif given.get(k) is transform and (section.accepted or k in follow):
            pass  # It was ruled on in the page, and judged there.
        elif k in given:
            confidence = 0.5 ** (doubts.get(k, 0.0) / SURE)
            section = replace(section, status="placed", confidence=confidence, kept_motion=0.0)
            if given[k] is not transform:
                transform = in_place_of(record, k, given[k])
                section = replace(section, accepted=False)
        else:
            section = replace(section, **new.figures(k)) if k in fresh else section
            if section.status in ("ok", "mirrored"):
                mirrored = np.linalg.det(poses[k]) < 0
                section = replace(section, status="mirrored" if mirrored else "ok")
            if record.deformable and k in {*flipped, *earlier}:
                transform = in_place_of(record, k, to_linear(poses[k], record.canvas.centre))
            elif k != settings["reference"] or steady != [k]:
                change = np.linalg.inv(old[k]) @ poses[k]
                transform = recast(transform, np.eye(3), change, record.canvas.centre)
        rows.append(section)
        transforms.append(transform)
    grids, settings = [section.grid for section in rows], settings | {"followed": followed}
    record = replace(record, settings=settings, sections=rows, transforms=transforms)
    return widened(with_tissue_box(record, foregrounds, grids))


def checked_placement(
    transform: Any, record: Record, index: int, found: Foreground
) -> sitk.Transform:
    transform = as_transform(transform).Downcast()
    if transform.GetDimension() != 2:
        raise InputError("place: give a 2D transform, like those in transforms/")
    for part in parts_of(transform):
        if not (part.IsLinear() or isinstance(part, sitk.DisplacementFieldTransform)):
            raise InputError(
                f"place: a {part.GetName()} is neither linear nor a displacement field"
            )
    if not 1e-6 < abs(np.linalg.det(linear_part(transform))) < np.inf:
        raise InputError("place: the transform has no inverse")
    middle, canvas = move(np.linalg.inv(linear_part(transform)), found.centre), record.canvas
    near = canvas.padded(np.array(canvas.size) // 2)
    if not near.holds(near.to_index(middle)):
        raise InputError(
            f"place: section {index} would lie far off the volume; give the transform from the "
            f"volume to the section, in {'millimetres' if record.calibrated else 'pixels'}"
        )
    return transform


def _weighed(
    sections: Sections,
    solved: Placement,
    poses: np.ndarray,
    given: Mapping[int, sitk.Transform],
    follow: Mapping[int, bool],
    focus: tuple[float, ...],
) -> tuple[np.ndarray, list[int], dict[int, float]]:
    """Weigh the given poses against the matches, unless the user said whether later ones `follow`.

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
    shown, planes = np.linalg.inv(sections.to_scans()), np.array(sections.series.planes)

    def support(poses: np.ndarray, chosen: np.ndarray) -> float:
        some, faced = graph.take(np.flatnonzero(chosen)), shown @ poses[order]
        maps = faced[some.second] @ np.linalg.inv(faced[some.first])
        return float(some.support(some.measure(maps)).max(-1) @ (np.linalg.det(maps) > 0))

    followed, (_, cuts) = [], margins(graph, shown @ poses[order])
    for n, pose in wanted.items():
        k, across = int(order[n]), (graph.first < n) & (graph.second >= n)
        change = np.linalg.inv(poses[k]) @ pose
        doubtful = n and solved.confidence[k] < 0.5 and cuts[n - 1] < 2 * SURE
        moved = np.where((planes >= planes[k])[:, None, None], poses @ change, poses)
        may = doubtful and given[k].IsLinear() and is_rigid(to_linear(change, focus[:2]))
        if follow.get(k, may and support(poses, across) - support(moved, across) < _REFUTED):
            poses = moved
            followed += [k] * (k not in follow and n + 1 < len(order))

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
    moved = [transform.TransformPoint(point) for point in points.tolist()]
    return TransformModel.affine.fit(points, np.array(moved))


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


def in_place_of(record: Record, index: int, transform: sitk.Transform) -> sitk.Transform:
    """A section's new transform, which in a deformable stack ends in a field that moves nothing."""
    if not record.deformable:
        return transform
    field, nodes = field_of(last_field(record.transforms[index]))
    return chain(transform, to_transform(0 * field, nodes))
