"""From matched sections to a pose, a status and a confidence for each."""

from collections.abc import Collection
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import connected_components

from ..core.geometry import TISSUE, angle_of, gap, move_back, rigid
from .chaining import align_jointly, align_middle_out
from .joints import REASONS, judge_sections
from .sections import NEAR, Sections, frames_of, near_pairs, shares_of_usual
from .shape import restore_shape, settle

_FAINT = 0.25  # of the tissue on the sections before or after
_AMONG_FAINT, _WITH_OTHERS = 0.6, 0.8  # of the usual score; a speck fits somewhere on any tissue
_LONG_RUN = 8  # faint sections that match one another, and so are no dirt
_DIP = 0.9  # of the score that is usual nearby: a joint below it is tried mirrored
_NOISE = 0.03  # differences of similarity that a symmetric specimen shows by chance
_SWITCH, _EACH = 0.1, 0.005  # the cost of a change of face, and of each section turned


class Placement(NamedTuple):
    poses: np.ndarray  # (n, 3, 3): from the aligned space to each section; a few may be mirrored
    placed: np.ndarray
    statuses: list[str]
    reasons: dict[int, str]  # of the doubtful ones
    confidence: np.ndarray
    similarity: np.ndarray
    kept_motion: np.ndarray  # how far the anatomy that was kept moves each section's tissue

    def figures(self, index: int) -> dict[str, Any]:
        """As a `Section` names them."""
        names = "confidence", "similarity", "kept_motion"
        words = {"status": self.statuses[index], "reason": self.reasons.get(index)}
        return words | {name: float(getattr(self, name)[index]) for name in names}


def place_sections(
    sections: Sections, settings: dict[str, Any], excluded: Collection[int] = ()
) -> Placement:
    """Pass over blanks, turn sections face up, chain them, and put the specimen's shape back.

    `settings` are those of a stack's record. Sections that they list as "included" are matched
    even if they look blank.
    """
    count, frames = len(sections.series), frames_of(sections.series.grids)
    faint = _find_faint(np.array([found.mass for found in sections.foregrounds]))
    faint[settings.get("included", [])] = False
    poses = settle(frames, frames)  # as they were laid, centre on centre
    confidence, similarity, kept_motion = np.zeros((3, count))
    placed, reasons = np.zeros(count, bool), {}
    if len(sections) > 1:
        sections.prepare(() if sections.settled else sections.chosen)
        kept = _holds_tissue(sections, faint[sections.indices])
        sections = sections.only(kept & ~np.isin(sections.indices, list(excluded)))
    if len(sections) > 1:
        filled = sections.indices
        sections = _turn_face_up(sections) if settings["flip"] else sections
        align = align_jointly if settings["strategy"] == "joint" else align_middle_out
        chain = align(sections, settings["refine"])
        placed[filled], similarity[filled] = chain.placed, chain.similarity
        if placed.any():
            joined = sections.only(chain.placed)
            verdicts = judge_sections(joined, chain.poses[chain.placed], chain.leads[chain.placed])
            confidence[placed], sides = [each.confidence for each in verdicts], joined.chosen
            for (index, _), verdict in zip(sides, verdicts, strict=True):
                if not verdict.ok:
                    reasons[index] = REASONS.get(verdict.cause, REASONS["unrelated"])
            tissue = np.array([sections.foreground(side).centre for side in sides])
            width = float(np.median([view.half_width for view in sections.views]))
            poses[placed] = tight = settle(chain.poses[chain.placed], frames[placed])
            if settings["drift"] == "keep" and chain.joints is not None:
                poses[placed] = restore_shape(tight, tissue, frames[placed], width, chain.joints)
                kept_motion[placed] = _motion(tight, poses[placed], tissue, TISSUE * width)
            poses[placed] = np.array([sections.mirror(side) for side in sides]) @ poses[placed]
    if (reference := settings["reference"]) is not None:
        poses = poses @ np.linalg.inv(poses[reference])
        poses[reference] = np.eye(3)

    causes = [~placed & faint, ~placed, confidence < 0.5, np.linalg.det(poses) < 0]
    statuses = np.select(causes, ["blank", "unmatched", "doubtful", "mirrored"], "ok")
    return Placement(poses, placed, statuses.tolist(), reasons, confidence, similarity, kept_motion)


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


def _turn_face_up(sections: Sections) -> Sections:
    """Mirror the sections that clearly match their neighbours better that way."""
    count = len(sections)
    both = sections.showing(sections.chosen + [(index, 1) for index, _ in sections.chosen])
    pairs, joints = near_pairs(count), near_pairs(count, 1)
    scores = sections.propose(joints).scores.max(1)

    def advantages(pairs: np.ndarray) -> np.ndarray:
        """Of mirroring one of each pair. Only a mirror image that matches well counts."""
        crossed = pairs + np.array([0, count])
        gain = both.similarity(crossed) - both.similarity(pairs)
        gain = np.sign(gain) * (np.abs(gain) - _NOISE).clip(0)
        gain = np.minimum(gain, 0.9 * _SWITCH)  # two distortions can mirror each other by chance
        share = both.propose(crossed).scores.max(1) / np.quantile(scores, 0.75)
        return gain * np.where(gain > 0, (3 * share - 1.3).clip(0, 1), 1)

    # Mirror images double the work, so go from the weak joints to the pairs around them to all.
    shares = shares_of_usual(scores)
    suspects = np.sort(np.argsort(shares)[: max((shares < _DIP).sum(), 2)])
    suspects = suspects[advantages(joints[suspects]) >= _SWITCH / 5]
    around = pairs[((pairs[:, :1] <= suspects + 1) & (pairs[:, 1:] >= suspects)).any(1)]
    if not len(around) or not np.diff(_likeliest(around, 2 * advantages(around), count)).any():
        return sections
    down = _likeliest(pairs, advantages(pairs), count)
    return with_sides(sections, down if 2 * down.sum() <= count else ~down)


def with_sides(sections: Sections, turned: np.ndarray) -> Sections:
    """Turn these over, about whichever axis leaves each nearer to its neighbour's heading."""
    if not turned.any():
        return sections
    chosen, first = list(sections.chosen), int(np.argmin(turned))
    if turned.all():
        chosen[0] = chosen[0][0], int(not chosen[0][1])
        sections.book.sides[chosen[0][0]] = chosen[0][1]
    for k in [*range(first + 1, len(chosen)), *range(first - 1, -1, -1)]:
        if turned[k]:
            index, side = chosen[k]
            pair = sections.showing([chosen[k - 1 if k > first else k + 1], (index, int(not side))])
            matrices, scores = pair.propose(np.array([[0, 1]]))
            upside_down = abs(angle_of(matrices[0, scores.argmax()])) > np.pi / 2
            chosen[k] = index, 0 if side else 1 + int(upside_down)
            sections.book.sides[index] = chosen[k][1]
    return sections.showing(chosen)


def _likeliest(pairs: np.ndarray, advantages: np.ndarray, count: int) -> np.ndarray:
    """Which sections lie face down, by dynamic programming over the faces of the last few."""
    gains = np.zeros((count, NEAR))
    gains[pairs[:, 1], np.diff(pairs)[:, 0] - 1] = advantages
    gains[1:, 0] -= _SWITCH
    states = np.arange(2 ** (NEAR + 1))  # bit 0 is this section's face, and bit k that k before
    differs = (states[:, None] >> np.arange(1, NEAR + 1) & 1) != (states & 1)[:, None]
    totals, choices = np.zeros(2**NEAR), []
    for gain in gains:
        options = (totals[states >> 1] + differs @ gain - _EACH * (states & 1)).reshape(2, -1)
        totals = options.max(0)
        choices.append(options.argmax(0))
    state, down = int(totals.argmax()), []
    for choice in reversed(choices):
        down.append(bool(state & 1))
        state = (int(choice[state]) << NEAR | state) >> 1
    return np.array(down[::-1])


def _motion(tight: np.ndarray, kept: np.ndarray, tissue: np.ndarray, reach: float) -> np.ndarray:
    """How far each section's tissue lies from where matching alone would put it."""
    centres = move_back(tight, tissue)
    motions = settle(np.linalg.inv(kept) @ tight, rigid(0, centres))
    return gap(motions, np.eye(3), centres, reach)
