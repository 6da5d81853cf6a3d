"""From a series to a pose, a status and a confidence for every section."""

from collections.abc import Collection
from typing import NamedTuple

import numpy as np

from ..core.geometry import TISSUE, gap, move_back, rigid
from ..options import Strategy
from .blanks import find_faint, holds_tissue
from .flips import turn_face_up
from .joint import align_jointly
from .middle_out import align_middle_out
from .sections import Sections, frames_of, mirror
from .shape import restore_shape, settle


class Placement(NamedTuple):
    poses: np.ndarray  # (n, 3, 3): from the aligned space to each section; a few may be mirrored
    placed: np.ndarray
    statuses: list[str]
    confidence: np.ndarray
    similarity: np.ndarray
    kept_motion: np.ndarray  # how far the anatomy that was kept moves each section's tissue


def place_sections(
    sections: Sections,
    *,
    strategy: Strategy,
    keep_shape: bool,
    reference: int | None,
    refine: bool,
    flip: bool,
    without: Collection[int] = (),
    included: Collection[int] = (),
) -> Placement:
    """Those `included` are matched even if they look blank."""
    grids, foregrounds = sections.series.grids, sections.foregrounds
    count, frames = len(grids), frames_of(grids)
    faint = find_faint(np.array([found.mass for found in foregrounds]))
    faint[list(included)] = False
    poses = settle(frames, frames)  # as they were laid, centre on centre
    confidence, similarity, kept_motion = np.zeros((3, count))
    placed = np.zeros(count, bool)
    if len(sections) > 1:
        sections.prepare(() if sections.settled else sections.chosen)
        kept = holds_tissue(sections, faint[sections.indices])
        sections = sections.only(kept & ~np.isin(sections.indices, list(without)))
    if len(sections) > 1:
        sections, filled = turn_face_up(sections) if flip else sections, sections.indices
        chain = (align_jointly if strategy == "joint" else align_middle_out)(sections, refine)
        placed[filled], confidence[filled] = chain.placed, chain.confidence
        similarity[filled] = chain.similarity
        if placed.any():
            sides = sections.only(chain.placed).chosen
            tissue = np.array([sections.foreground(side).centre for side in sides])
            width = float(np.median([view.half_width for view in sections.views]))
            poses[placed] = tight = settle(chain.poses[chain.placed], frames[placed])
            if keep_shape and chain.joints is not None:
                poses[placed] = restore_shape(tight, tissue, frames[placed], width, chain.joints)
                kept_motion[placed] = _motion(tight, poses[placed], tissue, TISSUE * width)
            poses[placed] = np.array([mirror(grids[k], side) for k, side in sides]) @ poses[placed]
    if reference is not None:
        poses = poses @ np.linalg.inv(poses[reference])
        poses[reference] = np.eye(3)

    causes = [~placed & faint, ~placed, confidence < 0.5, np.linalg.det(poses) < 0]
    statuses = np.select(causes, ["blank", "unmatched", "doubtful", "mirrored"], "ok")
    return Placement(poses, placed, statuses.tolist(), confidence, similarity, kept_motion)


def _motion(tight: np.ndarray, kept: np.ndarray, tissue: np.ndarray, reach: float) -> np.ndarray:
    """How far each section's tissue lies from where matching alone would put it."""
    centres = move_back(tight, tissue)
    motions = settle(np.linalg.inv(kept) @ tight, rigid(0, centres))
    return gap(motions, np.eye(3), centres, reach)
