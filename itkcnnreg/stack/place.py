"""From a series to a pose, a status and a confidence for every section."""

from typing import NamedTuple

import numpy as np

from ..geometry import gap, move_back, rigid
from ..io.series import Series
from ..options import Strategy
from ..pairwise.method import Method
from ..preprocess.survey import Survey
from ..progress import Progress
from .blanks import find_faint, holds_tissue
from .joint import align_jointly
from .middle_out import align_middle_out
from .sections import Sections, frames_of, prepare
from .shape import restore_shape, settle


class Placement(NamedTuple):
    poses: np.ndarray  # (n, 3, 3): from the aligned space to each section
    statuses: list[str]
    confidence: np.ndarray
    similarity: np.ndarray
    kept_motion: np.ndarray  # how far the anatomy that was kept moves each section's tissue


def place_sections(
    series: Series,
    surveys: list[Survey],
    method: Method,
    *,
    strategy: Strategy,
    keep_shape: bool,
    reference: int | None,
    search: bool,
    refine: bool,
    progress: Progress,
) -> Placement:
    count, frames = len(series), frames_of(series.grids)
    filled = np.flatnonzero([found.area for found in surveys])
    faint = find_faint(np.array([found.mass for found in surveys]))
    poses = settle(frames, frames)  # as they were laid, centre on centre
    confidence, similarity, kept_motion = np.zeros((3, count))
    placed = np.zeros(count, bool)
    if len(filled) > 1:
        chosen = {int(index): surveys[index] for index in filled}
        prepared = prepare(series, chosen, method, progress)
        planes = np.array(series.planes)[filled]
        sections = Sections(method, search, frames[filled], prepared, planes, progress)
        kept = holds_tissue(sections, faint[filled])
        sections, filled = sections.only(kept), filled[kept]
    if len(filled) > 1:
        chain = (align_jointly if strategy == "joint" else align_middle_out)(sections, refine)
        placed[filled], confidence[filled] = chain.placed, chain.confidence
        similarity[filled] = chain.similarity
        if placed.any():
            tissue = np.array([found.centre for found in surveys])[placed]
            width = float(np.median([view.half_width for view in sections.views]))
            poses[placed] = tight = settle(chain.poses[chain.placed], frames[placed])
            if keep_shape and chain.joints is not None:
                poses[placed] = restore_shape(tight, tissue, frames[placed], width, chain.joints)
                kept_motion[placed] = _motion(tight, poses[placed], tissue, 0.6 * width)
    if reference is not None:
        poses = poses @ np.linalg.inv(poses[reference])
        poses[reference] = np.eye(3)

    statuses = np.select(
        [~placed & faint, ~placed, confidence < 0.5], ["blank", "unmatched", "doubtful"], "ok"
    )
    return Placement(poses, statuses.tolist(), confidence, similarity, kept_motion)


def _motion(tight: np.ndarray, kept: np.ndarray, tissue: np.ndarray, reach: float) -> np.ndarray:
    """How far each section's tissue lies from where matching alone would put it."""
    centres = move_back(tight, tissue)
    motions = settle(np.linalg.inv(kept) @ tight, rigid(0, centres))
    return gap(motions, np.eye(3), centres, reach)
