"""From matched sections to a pose, a status and a confidence for each."""

from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import connected_components

from ..core.geometry import TISSUE, gap, move_back, rigid
from ..core.models import TransformModel
from ..io.matches import MatchBook
from ..stages.verifier import Verdict
from .chaining import align_jointly, align_middle_out
from .faces import turn_face_up
from .joints import REASONS, judge_sections
from .neighbours import near_pairs
from .pieces import isolate_pieces
from .scaling import undo_rescans, undo_stretches
from .sections import Sections, frames_of
from .shape import restore_shape, settle
from .sorting import best_order, out_of_order

_FAINT = 0.25  # of the tissue on the sections before or after
_AMONG_FAINT, _WITH_OTHERS = 0.6, 0.8  # of the usual score; a speck fits somewhere on any tissue
_LONG_RUN = 8  # faint sections that match one another, and so are no dirt


class Placement(NamedTuple):
    poses: np.ndarray  # (n, 3, 3): from the aligned space to each section; a few may be mirrored
    placed: np.ndarray
    statuses: list[str]
    reasons: dict[int, str]  # of the doubtful and the misordered ones
    confidence: np.ndarray
    similarity: np.ndarray
    kept_motion: np.ndarray  # how far the anatomy that was kept moves each section's tissue
    order: list[int]  # of the sections that were matched, in which they fit best

    def figures(self, index: int) -> dict[str, Any]:
        """As a `Section` names them."""
        names = "confidence", "similarity", "kept_motion"
        words = {"status": self.statuses[index], "reason": self.reasons.get(index)}
        return words | {name: float(getattr(self, name)[index]) for name in names}

    def guided(self, poses: np.ndarray, planes: dict[int, Verdict], lead: float) -> "Placement":
        """With the poses that a reference volume gave, and the verdicts on its `planes`.

        `lead` is the chance that no other place in the volume suits the stack as well.
        """
        placed, confidence = self.placed.copy(), self.confidence.copy()
        statuses, reasons = list(self.statuses), dict(self.reasons)
        for k, verdict in planes.items():
            whole = reasons.get(k) not in (REASONS["double"], REASONS["torn"])
            if min(verdict.chances["unrelated"], verdict.chances["rival"]) < 0.5:
                if confidence[k] >= 0.5:
                    confidence[k], statuses[k] = verdict.confidence, "doubtful"
                    reasons[k] = REASONS["plane"]
            elif statuses[k] in ("unmatched", "doubtful") and whole:
                placed[k], confidence[k] = True, max(confidence[k], verdict.confidence)
                statuses[k] = "doubtful" if confidence[k] < 0.5 else "ok"
                reasons.setdefault(k, REASONS["plane"])
        for index in np.flatnonzero((confidence >= 0.5) & (confidence * lead < 0.5)).tolist():
            statuses[index], reasons[index] = "doubtful", REASONS["elsewhere"]
        figures = confidence * lead, self.similarity, 0 * confidence
        return Placement(poses, placed, statuses, reasons, *figures, self.order)

    def findings(self, book: MatchBook) -> dict[str, Any]:
        """As a record's settings name them."""
        better = self.order if "misordered" in self.statuses else None
        return {"better_order": better, "rescans": [[k, f] for k, f in book.rescans.items()]}


def with_tissue(
    sections: Sections, included: Collection[int] = (), excluded: Collection[int] = ()
) -> tuple[Sections, np.ndarray]:
    """Those that are worth matching, and which of the series look blank unless they then match."""
    masses = np.array([sections.foreground((k, 0)).mass for k in range(len(sections.series))])
    order = np.argsort(sections.series.planes)
    faint = _find_faint(masses[order])[np.argsort(order)]
    faint[list(included)] = False
    if len(sections) > 1:
        sections.prepare(() if sections.settled else sections.chosen)
        kept = _holds_tissue(sections, faint[sections.indices])
        sections = sections.only(kept & ~np.isin(sections.indices, list(excluded)))
    return sections, faint


def tidied(sections: Sections, settings: dict[str, Any]) -> Sections:
    """Each in one piece, at one scale, face up, in its best order and without its own stretch.

    All but the last look only at the joints that are suspect. The book keeps what they find.
    """
    if len(sections) < 2:
        return sections
    if settings["inspect"]:
        isolate_pieces(sections)
    if settings["rescale"]:
        undo_rescans(sections, settings["reference"])
    sections = turn_face_up(sections) if settings["flip"] else sections
    sections = best_order(sections) if settings["inspect"] else sections
    if settings["transform"] != "rigid":
        undo_stretches(sections, TransformModel[settings["transform"]])
    return sections


def place_sections(sections: Sections, faint: np.ndarray, settings: dict[str, Any]) -> Placement:
    """Chain the sections in the order in which they are chosen, and put the shape back.

    `settings` are those of a stack's record, and `faint` is as `with_tissue` gives it.
    """
    count, frames, book = len(sections.series), frames_of(sections.series.grids), sections.book
    # As they were laid, centre on centre.
    poses = np.array([sections.to_scan((k, 0)) for k in range(count)]) @ settle(frames, frames)
    confidence, similarity, kept_motion = np.zeros((3, count))
    placed, reasons, filled = np.zeros(count, bool), {}, sections.indices
    if len(sections) > 1:
        align = align_jointly if settings["strategy"] == "joint" else align_middle_out
        chain = align(sections, settings["refine"])
        placed[filled], similarity[filled] = chain.placed, chain.similarity
        if placed.any():
            joined = sections.only(chain.placed)
            verdicts = judge_sections(joined, chain.poses[chain.placed], chain.leads[chain.placed])
            order, sides = joined.indices, joined.chosen
            confidence[order] = [each.confidence for each in verdicts]
            for (index, _), verdict in zip(sides, verdicts, strict=True):
                if not verdict.ok:
                    reasons[index] = REASONS.get(verdict.cause, REASONS["unrelated"])
            tissue = np.array([sections.foreground(side).centre for side in sides])
            width = float(np.median([view.half_width for view in sections.views]))
            poses[order] = tight = settle(chain.poses[chain.placed], frames[order])
            if settings["drift"] == "keep" and chain.joints is not None:
                poses[order] = restore_shape(tight, tissue, frames[order], width, chain.joints)
                kept_motion[order] = _motion(tight, poses[order], tissue, TISSUE * width)
            poses[order] = joined.to_scans() @ poses[order]
    if (reference := settings["reference"]) is not None:
        poses = poses @ np.linalg.inv(poses[reference])
        poses[reference] = np.eye(3)

    for index, cause in book.pieces.items():
        confidence[index], reasons[index] = 0.0, REASONS[cause]
    strays = _strays(sections, filled.tolist())
    confidence[list(strays)] = 0.0
    causes = {
        "blank": ~placed & faint,
        "unmatched": ~placed,
        "misordered": np.isin(range(count), list(strays)),
        "doubtful": confidence < 0.5,
        "mirrored": np.linalg.det(poses) < 0,
        "rescaled": np.isin(range(count), list(book.rescans)),
    }
    statuses = np.select(list(causes.values()), list(causes), "ok").tolist()
    figures = confidence, similarity, kept_motion
    return Placement(poses, placed, statuses, reasons | strays, *figures, filled.tolist())


def _strays(sections: Sections, order: Sequence[int]) -> dict[int, str]:
    """Where each fits better, of those whose planes do not follow `order`."""
    planes, sources = [sections.series.planes[k] for k in order], sections.series.sources
    moved, reasons = out_of_order(planes), {}
    for place in (place for place, plane in enumerate(planes) if plane in moved):
        beside = [sources[order[k]].name for k in (place - 1, place + 1) if 0 <= k < len(order)]
        word = "between" if len(beside) > 1 else "after" if place else "before"
        reasons[order[place]] = (
            f"fits better {word} {' and '.join(beside)}, and was aligned for that place; "
            "finish --reorder moves it there"
        )
    return reasons


def _find_faint(masses: np.ndarray) -> np.ndarray:
    """Which sections hold far less than those around them. A specimen's tip tapers and is not."""
    ample = masses > _FAINT * np.quantile(masses, 0.85)
    reached = np.zeros(len(masses), bool)
    for order in (range(len(masses)), reversed(range(len(masses)))):
        recent: list[float] = []
        for index in order:
            if ample[index] or (recent and masses[index] > _FAINT * np.median(recent[-3:])):
                reached[index] = True
                recent.append(masses[index])
    return ~reached


def _holds_tissue(sections: Sections, faint: np.ndarray) -> np.ndarray:
    """A faint section does if good matches join it to one that is not, or to many others."""
    count, others = len(faint), np.flatnonzero(~faint)
    if not faint.any() or len(others) < 2:
        return ~faint
    neighbours = np.c_[others[:-1], others[1:]]
    distances = np.abs(neighbours[:, :1] - np.flatnonzero(faint)).min(1)
    usual = np.median(sections.propose(neighbours[np.argsort(distances)[:6]]).scores.max(1))

    pairs = near_pairs(count, 2)
    pairs = pairs[faint[pairs].any(1)]
    needed = np.where(faint[pairs].all(1), _AMONG_FAINT, _WITH_OTHERS) * usual
    good = pairs[sections.propose(pairs).scores.max(1) > needed]
    links = sparse.coo_array((np.ones(len(good)), tuple(good.T)), (count, count))
    _, groups = connected_components(links, directed=False)
    return np.isin(groups, groups[others]) | (np.bincount(groups)[groups] >= _LONG_RUN)


def _motion(tight: np.ndarray, kept: np.ndarray, tissue: np.ndarray, reach: float) -> np.ndarray:
    """How far each section's tissue lies from where matching alone would put it."""
    centres = move_back(tight, tissue)
    motions = settle(np.linalg.inv(kept) @ tight, rigid(0, centres))
    return gap(motions, np.eye(3), centres, reach)
