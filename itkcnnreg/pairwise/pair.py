"""Registration of two images by any method, from any start."""

from typing import NamedTuple

import numpy as np
import SimpleITK as sitk

from ..geometry import Grid, gap, is_rigid, to_euler, to_matrix
from ..preprocess.survey import Survey, survey
from ..preprocess.window import Window
from ..resample import resample
from .intensities import polish
from .method import Method, Proposals, centred_starts

_TRIED = 3  # proposals that are refined
_RIVAL = 0.2  # another answer lies at least this many half-widths away
_START_BONUS = 0.03  # of score: a given start wins a tie


class Outcome(NamedTuple):
    transform: sitk.Transform
    status: str
    confidence: float
    similarity: float


def register_pair(
    images: tuple[sitk.Image, sitk.Image],
    surveys: tuple[Survey, Survey],
    method: Method,
    *,
    initial: sitk.Transform | None,
    search: bool,
    refine: bool,
    polished: bool,
) -> Outcome:
    """`search` tries all angles as well as the start; `polished` ends on the images' own detail."""
    (fixed, moving), centre = images, surveys[0].grid.centre
    start = None
    if initial is not None and is_rigid(initial):
        start, initial = to_matrix(initial), None
    elif initial is not None:  # find what remains once it has been applied
        grid = _with_margin(surveys[0].grid)
        moving = resample(moving, grid, initial, background=surveys[1].background)
        start, surveys = np.eye(3), (surveys[0], survey(moving, surveys[1].channel))

    matrix, status, confidence, score = np.eye(3) if start is None else start, "blank", 0.0, 0.0
    if surveys[0].area and surveys[1].area:
        width = max(found.half_width for found in surveys)
        windows = [
            Window.around_tissue(*each, width)
            for each in zip((fixed, moving), surveys, strict=True)
        ]
        matrix, score, confidence = _best_match(windows, method, start, search, refine)
        if refine and polished:
            matrix = polish(windows[0], windows[1], matrix)
        status = "ok" if confidence >= 0.5 else "doubtful"

    transform = to_euler(matrix, centre)
    if initial is not None:
        transform = sitk.CompositeTransform([initial, transform])
        transform.FlattenTransform()
    return Outcome(transform, status, confidence, score)


def _best_match(
    windows: list[Window], method: Method, start: np.ndarray | None, search: bool, refine: bool
) -> tuple[np.ndarray, float, float]:
    """The matrix, its score and the confidence in it."""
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
        return gap(matrices, matrix, view.centre, 0.6 * view.half_width) > _RIVAL * view.half_width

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
        best, matrix = tried[winner], matches.matrices[winner]
    lead = scores[best] - scores[far(matrices[best])].max(initial=0)
    return matrix, float(scores[best]), _confidence(scores[best], lead)


def _confidence(score: float, lead: float) -> float:
    """One half where the best answer barely leads its rival, or is itself a poor likeness."""
    return float(min(1 - 0.5 ** (max(lead, 0) / 0.04), 1 - 0.5 ** ((max(score, 0) / 0.25) ** 2)))


def _with_margin(grid: Grid) -> Grid:
    margin = np.array(grid.size) // 4
    return grid.window(-margin, tuple((grid.size + 2 * margin).tolist()))
