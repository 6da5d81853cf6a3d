"""The rigid stage in 3D."""

import numpy as np
import torch

from ..geometry import Grid, affine, move
from ..networks.inputs import standardise
from ..options import MethodName
from ..preprocess.grey import sides
from .copies import Copy
from .method import Match
from .volume_refinement import by_chamfer, by_mattes, descend, on_detail
from .volume_search import detail, search

_COARSE, _FINE = 20**3, 128**3  # pixels of the search, and the most for refinement
_TRIED = 3
_RIVAL = 0.25  # another answer moves the corners by at least this share of their reach
_UPRIGHT = 0.05  # of score: the given start, or the volumes as they lie, win a tie
_REFINERS = {"learned": on_detail, "mattes": by_mattes, "chamfer": by_chamfer}


@torch.inference_mode()
def match_volumes(
    fixed: Copy,
    moving: Copy,
    method: MethodName,
    start: np.ndarray | None,
    *,
    searching: bool,
    refine: bool,
) -> Match | None:
    """The best rigid pose, or None if either volume is flat."""
    if not all(copy.maps[:, 0].std() > 0 for copy in (fixed, moving)):
        return None
    grid = fixed.grid
    coarse = max(_pixel(grid, _COARSE), _pixel(moving.grid, 27 * _COARSE), min(grid.spacing))
    fixed, moving = _standardised(fixed, coarse), _standardised(moving, coarse)
    small = [detail(copy.reduced(coarse), 0.6, 4) for copy in (fixed, moving)]
    usual = np.eye(4) if start is None else start
    starts = [usual]
    if searching:
        matrices, scores = search(*small)
        scores += _UPRIGHT * _upright(matrices, usual)
        starts = [] if start is None else starts
        for index in np.argsort(-scores):
            near = any(not _apart(matrices[index], other, grid) for other in starts)
            if len(starts) < _TRIED and not near:
                starts.append(matrices[index])
    elif start is None:
        starts.append(affine(np.eye(3), moving.grid.centre - grid.centre))

    found = [descend(small[0], small[1], matrix, 6) for matrix in starts]
    matrices, scores = (np.array(part) for part in zip(*found, strict=True))
    ranks = scores + _UPRIGHT * _upright(matrices, usual)
    matrix, score = matrices[ranks.argmax()], scores[ranks.argmax()]
    rivals = [s for m, s in found if _apart(m, matrix, grid)]
    if refine:
        finest = max(_pixel(grid, _FINE), min(grid.spacing))
        for pixel in np.geomspace(coarse, finest, max(round(np.log2(coarse / finest)), 1) + 1)[1:]:
            matrix = _REFINERS[method](fixed.reduced(pixel), moving.reduced(pixel), matrix)
    return Match(matrix, float(score), float(score - max(rivals, default=0)))


def _pixel(grid: Grid, count: int) -> float:
    """The side of cubes of which `count` fill the grid, where a thin grid is one cube thick."""
    extent = np.sort(grid.extent)
    return float(max((extent.prod() / count) ** (1 / 3), (extent[1:].prod() / count) ** (1 / 2)))


def _standardised(copy: Copy, coarse: float) -> Copy:
    """From -2 to 2. Tissue on an even background is made bright, whatever its polarity."""
    values, valid = copy.maps.split(1, 1)
    small = copy.reduced(coarse).maps[0, 0].numpy()
    edge = small[sides(small.shape)]
    even = np.median(np.abs(edge - np.median(edge))) < 0.15 * small.std()
    # `standardise` makes the longer tail the bright one, which says nothing of a full frame.
    level = float(np.median(edge) if even else np.quantile(small, 0.01))
    values = standardise((values - level).flatten(3), valid.flatten(3)).view(valid.shape)
    return Copy(torch.cat([values, valid], 1), copy.grid)


def _upright(matrices: np.ndarray, usual: np.ndarray) -> np.ndarray:
    """Whether each pose is turned by under 30° from the usual one."""
    return (matrices[:, :3, :3] * usual[:3, :3]).sum((1, 2)) > 1 + 2 * np.cos(np.radians(30))


def _apart(first: np.ndarray, second: np.ndarray, grid: Grid) -> bool:
    gaps = np.linalg.norm(move(first, grid.corners) - move(second, grid.corners), axis=1)
    return bool(gaps.mean() > _RIVAL * np.linalg.norm(grid.extent) / 2)
