"""The rigid stage for a lone 2D pair, by any method."""

import numpy as np
import SimpleITK as sitk

from ..core.foreground import find_foreground
from ..core.geometry import TISSUE, gap
from ..stages.matching import Match, Method, Proposals, centred_starts
from ..stages.window import Window
from .intensities import polish_pose

_TRIED = 3  # proposals that are refined
_RIVAL = 0.2  # another answer lies at least this many half-widths away
_START_BONUS = 0.03  # of score: a given start wins a tie


def match_planes(
    images: list[sitk.Image],
    method: Method,
    start: np.ndarray | None,
    *,
    search: bool,
    refine: bool,
    exact: bool,
) -> Match | None:
    """The best pose, or None if either image is flat. `exact` ends on the images' own detail."""
    foregrounds = [find_foreground(image) for image in images]
    if not all(found.area for found in foregrounds):
        return None
    width = max(found.half_width for found in foregrounds)
    windows = [Window.around_tissue(*each, width) for each in zip(images, foregrounds, strict=True)]
    match = _best_match(windows, method, start, search, refine)
    if refine and exact:
        return match._replace(matrix=polish_pose(windows[0], windows[1], match.matrix))
    return match


def _best_match(
    windows: list[Window], method: Method, start: np.ndarray | None, search: bool, refine: bool
) -> Match:
    fixed, moving = method.prepare(windows)
    pair, view = [(fixed, moving)], windows[0].view
    found = [method.propose(pair)] if search else []
    if start is not None:
        found.append(method.propose(pair, start[None, None]))
    elif not search:
        found.append(
            method.propose(pair, np.stack([centred_starts(pair, 1)[:, 0], [np.eye(3)]], 1))
        )
    matrices, scores = Proposals(*(np.concatenate(part, 1)[0] for part in zip(*found, strict=True)))

    def far(matrix: np.ndarray) -> np.ndarray:
        apart = gap(matrices, matrix, view.centre, TISSUE * view.half_width)
        return apart > _RIVAL * view.half_width

    ranks = scores + (0 if start is None else _START_BONUS * ~far(start))
    best = int(ranks.argmax())
    matrix = matrices[best]
    if refine:
        tried: list[int] = []
        for index in np.argsort(-ranks):
            if ranks[index] > ranks[best] - 0.05 and far(matrices[index])[tried].all():
                tried.append(int(index))
        tried = tried[:_TRIED]
        matches = method.refine(pair * len(tried), matrices[tried])
        winner = int((matches.scores + ranks[tried]).argmax())
        best, matrix = tried[winner], method.balance(pair, matches.matrices[winner, None])[0]
    lead = scores[best] - scores[far(matrices[best])].max(initial=0)
    return Match(matrix, float(scores[best]), float(lead))
