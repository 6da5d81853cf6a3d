"""How well a stack is aligned, without ground truth."""

import os
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from .alignment import align_stack
from .core.geometry import gap, rigid
from .core.grey import to_grey
from .core.models import to_matrix
from .core.similarity import mse, ncc
from .io.opening import SeriesLike, open_series
from .io.record import read_record
from .io.series import Series
from .io.staging import REPORT
from .progress import Progress, counted, silent
from .results.stack import AlignedStack
from .stack.sections import frames_of
from .stack.shape import settle


class Similarity(NamedTuple):
    """One measure of each section against the next."""

    values: np.ndarray
    outliers: list[int]  # joints, by their first section, that are far worse than the rest

    @classmethod
    def of(cls, values: np.ndarray, *, higher_is_better: bool = False) -> "Similarity":
        """Outliers lie beyond Tukey's fence, on the bad side."""
        costs = -values if higher_is_better else values
        low, high = np.quantile(costs, [0.25, 0.75])
        return cls(values, np.flatnonzero(costs > high + 1.5 * (high - low)).tolist())

    @property
    def mean(self) -> float:
        return float(self.values.mean())

    @property
    def mean_without_outliers(self) -> float:
        return float(np.delete(self.values, self.outliers).mean())


class Jump(NamedTuple):
    before: int  # the sections on either side; those between could not be placed
    after: int
    pixels: float


@dataclass(frozen=True)
class Score:
    """What `score` measured.

    Attributes:
        error: In pixels, how far aligning the stack again would move its tissue, on average.
        jumps: Where the stack slips sideways or turns at once.
        unplaced: Sections that are blank or match no neighbour, and so are not judged.
        doubtful: Sections whose match is unsure, and so are the figures around them.
        mse, ncc: Between neighbours: the `values`, `mean`, `outliers` and `mean_without_outliers`.
    """

    error: float
    jumps: list[Jump]
    unplaced: list[int]
    doubtful: list[int]
    mse: Similarity
    ncc: Similarity


def score(stack: SeriesLike, *, channel: int | None = None, progress: Progress = silent) -> Score:
    """Measure a stack, or the volume of a result folder, as it lies.

    Neighbours' MSE and NCC improve with blur and barely notice one large jump. `error` is a
    distance, taken from matches that reach across damaged sections, so it does neither.

    Args:
        stack: Sections as `align_stack` takes them, or a result folder.
        channel, progress: As in `align_stack`.

    Returns:
        That distance, the jumps, and each joint's MSE and NCC.

    >>> from skimage.data import camera
    >>> round(score([camera()] * 3).error, 1)
    0.0
    """
    series = _open(stack)
    again = align_stack(series, channel=channel, flip=False, rescale=False, progress=progress)
    unplaced = [k for k, s in enumerate(again.sections) if not s.holds_tissue]
    error, jumps = _misalignment(again, np.delete(np.arange(len(series)), unplaced))
    squares, correlations = _neighbours(series, channel, progress)
    doubtful = [k for k, s in enumerate(again.sections) if s.status == "doubtful"]
    similarities = Similarity.of(squares), Similarity.of(correlations, higher_is_better=True)
    return Score(error, jumps, unplaced, doubtful, *similarities)


def _open(stack: SeriesLike) -> Series:
    if isinstance(stack, str | os.PathLike) and Path(stack, REPORT).is_file():
        record = read_record(Path(stack))
        planes = sorted(section.plane for section in record.sections if record.shows(section))
        if path := record.saved_image():
            return open_series(path).take(planes)
    return open_series(stack)


def _misalignment(again: AlignedStack, placed: np.ndarray) -> tuple[float, list[Jump]]:
    if not len(placed):
        return float("nan"), []
    *middle, reach = again.record.focus
    centre, pixel = np.array(middle), min(again.record.canvas.spacing)
    frames = frames_of([again.sections[k].grid for k in placed])
    poses = np.array([to_matrix(again.transforms[k]) for k in placed])
    moves = np.linalg.inv(settle(frames, frames)) @ poses
    moves = settle(moves, np.tile(rigid(0, centre), (len(moves), 1, 1)))
    steps = gap(moves[1:], moves[:-1], centre, reach / 2)
    sudden = steps > max(0.03 * reach, 5 * np.median(steps) * (len(steps) > 3))
    jumps = [
        Jump(int(placed[k]), int(placed[k + 1]), float(steps[k] / pixel))
        for k in np.flatnonzero(sudden)
    ]
    return float(gap(moves, np.eye(3), centre, reach / 2).mean() / pixel), jumps


def _neighbours(series: Series, channel: int | None, progress: Progress) -> np.ndarray:
    """MSE and NCC (2, joints) over the middle part that neighbouring frames share."""
    images = counted(series.overview(4096), "Comparing", len(series), progress)
    rows = []
    for pair in pairwise(to_grey(image, channel) for image in images):
        shared = np.minimum(pair[0].shape, pair[1].shape)
        first, second = (_middle(grey, shared) for grey in pair)
        rows.append((float(mse(first, second)), float(ncc(first, second))))
    return np.transpose(rows)


def _middle(grey: np.ndarray, shape: np.ndarray) -> torch.Tensor:
    top, left = (grey.shape - shape) // 2
    return torch.from_numpy(grey[None, top : top + shape[0], left : left + shape[1]]).double()
