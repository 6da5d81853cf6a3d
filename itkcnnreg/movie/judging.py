"""The status of each frame of a registered movie."""

from typing import NamedTuple

import numpy as np

from ..core.geometry import Grid
from ..errors import InputError
from ..io.record import Section
from .frames import Frames

EMPTY = 0.12  # of the usual strength
_SMEARED = 0.55  # of the usual sharpness
_JUMP, _LEAST_JUMP = 6.0, 0.05  # times the usual step, and of the width
_REASONS = {
    "unrelated": "fits the atlas poorly, or in more than one way",
    "rival": "fits the atlas as well in another place",
    "offset": "fits the atlas only in part",
}
_NEXT = ", so no label was carried to it; label this frame, or try another --atlas"


class Judged(NamedTuple):
    """What is known of a frame once it is registered."""

    confidence: float
    cause: str
    similarity: float
    background: tuple[float, ...]


def statuses_of(strength: np.ndarray, sharpness: np.ndarray) -> np.ndarray:
    """Whether each frame is empty, smeared or ok, beside the others."""
    empty = strength <= EMPTY * np.quantile(strength, 0.8, method="higher")
    usual = np.median(sharpness[~empty]) if not empty.all() else 0
    return np.select([empty, sharpness < _SMEARED * usual], ["empty", "smeared"], "ok")


def empty_atlas(frames: Frames, index: int) -> InputError:
    return InputError(f"{frames.movie.name}: frame {index} is empty; choose another --atlas")


def sections_of(
    frames: Frames,
    atlas: int,
    statuses: list[str],
    judged: list[Judged],
    matrices: np.ndarray,
    work: Grid,
) -> list[Section]:
    sure = np.array(
        [e.confidence >= 0.5 and s != "empty" for e, s in zip(judged, statuses, strict=True)]
    )
    jumped = _jumps(matrices, sure, work)
    return [
        section_of(
            frames, k, "jumped" if k in jumped and status == "ok" else status, each, k == atlas
        )
        for k, (status, each) in enumerate(zip(statuses, judged, strict=True))
    ]


def section_of(frames: Frames, index: int, status: str, judged: Judged, atlas: bool) -> Section:
    confidence = 1.0 if atlas else judged.confidence * (status != "empty")
    status = "doubtful" if status == "ok" and confidence < 0.5 else status
    why = _REASONS.get(judged.cause, _REASONS["unrelated"]) + _NEXT
    figures = status, confidence, judged.similarity, 0.0, judged.background
    reason = why if status == "doubtful" else None
    return Section(frames.movie.sources[index], frames.grid, 0, *figures, reason=reason)


def _jumps(matrices: np.ndarray, sure: np.ndarray, work: Grid) -> set[int]:
    """The frames that lie far from both neighbours, while those lie near one another."""
    if len(times := np.flatnonzero(sure)) < 8:
        return set()
    points = np.c_[(work.corners + work.centre) / 2, np.ones(len(work.corners))]
    places = matrices[times, :-1] @ points.T
    steps, spans = (np.linalg.norm(places[k:] - places[:-k], axis=1).mean(1) for k in (1, 2))
    least = max(_JUMP * float(np.quantile(steps, 0.6)), _LEAST_JUMP * 2 * work.half_width)
    away = np.minimum(steps[:-1], steps[1:])
    return set(times[1:-1][(away > least) & (spans < 0.4 * away)].tolist())
