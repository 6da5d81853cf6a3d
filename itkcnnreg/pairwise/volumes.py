"""The rigid stage in 3D."""

import numpy as np
import torch

from ..core.geometry import Grid, affine, move
from ..core.grey import sides
from ..core.image import MaskedImage
from ..networks.inputs import standardise
from ..options import MethodName
from ..stages.matching import Match
from .volume_refinement import by_chamfer, by_mattes, descend, on_detail
from .volume_search import detail, search

_COARSE = 20**3  # pixels of the search
_FINE, _MIDDLING = 128**3, 32**3  # the most for refinement, and where a field is to follow
_TRIED = 3
_RIVAL = 0.25  # another answer moves the corners by at least this share of their reach
_UPRIGHT = 0.05  # of score: the given start, or the volumes as they lie, win a tie
_REFINERS = {"learned": on_detail, "mattes": by_mattes, "chamfer": by_chamfer}


@torch.inference_mode()
def match_volumes(
    fixed: MaskedImage,
    moving: MaskedImage,
    method: MethodName,
    start: np.ndarray | None,
    *,
    searching: bool,
    refine: bool,
    exact: bool,
) -> Match | None:
    """The best rigid pose, or None if either volume is flat."""
    if not all(copy.maps[:, 0].std() > 0 for copy in (fixed, moving)):
        return None
    fixed, moving = _specimen(fixed), _specimen(moving)
    swapped = fixed.grid.extent.prod() > 1.5 * moving.grid.extent.prod()
    if swapped:  # look for the smaller in the larger
        fixed, moving, start = moving, fixed, None if start is None else np.linalg.inv(start)

    grid = fixed.grid
    coarse = max(_pixel(grid, _COARSE), _pixel(moving.grid, 12 * _COARSE), min(grid.spacing))
    small = [detail(copy.reduced(coarse), 0.6, 2) for copy in (fixed, moving)]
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
        finest = max(_pixel(grid, _FINE if exact else _MIDDLING), min(grid.spacing))
        for pixel in np.geomspace(coarse, finest, max(round(np.log2(coarse / finest)), 1) + 1)[1:]:
            matrix = _REFINERS[method](fixed.reduced(pixel), moving.reduced(pixel), matrix)
    matrix = np.linalg.inv(matrix) if swapped else matrix
    return Match(matrix, float(score), float(score - max(rivals, default=0)))


def _pixel(grid: Grid, count: int) -> float:
    """The side of cubes of which `count` fill the grid, where a thin grid is one cube thick."""
    extent = np.sort(grid.extent)
    return float(max((extent.prod() / count) ** (1 / 3), (extent[1:].prod() / count) ** (1 / 2)))


def _specimen(copy: MaskedImage) -> MaskedImage:
    """Greys from -2 to 2. Tissue on an even background is made bright, and cut out."""
    values, valid = copy.maps.split(1, 1)
    small = copy.reduced(_pixel(copy.grid, _MIDDLING))
    greys = small.maps[0, 0].numpy()
    edge = greys[sides(greys.shape)]
    even = np.median(np.abs(edge - np.median(edge))) < 0.15 * greys.std()
    # `standardise` makes the longer tail the bright one, which says nothing of a full frame.
    level = float(np.median(edge) if even else np.quantile(greys, 0.01))
    values = standardise((values - level).flatten(3), valid.flatten(3)).view(valid.shape)
    maps, size = torch.cat([values, valid], 1), np.array(copy.grid.size)
    if not even:
        return MaskedImage(maps, copy.grid)
    signal = np.abs(greys - level)
    bright = np.argwhere(signal >= 0.15 * np.quantile(signal, 0.9995))[:, ::-1]
    ends = np.array([bright.min(0) - 2, bright.max(0) + 3]) * size / small.grid.size
    low, high = np.clip([np.floor(ends[0]), np.ceil(ends[1])], 0, size).astype(int)
    part = maps[:, :, *map(slice, low[::-1], high[::-1])].contiguous()
    return MaskedImage(part, copy.grid.window(low, tuple((high - low).tolist())))


def _upright(matrices: np.ndarray, usual: np.ndarray) -> np.ndarray:
    """Whether each pose is turned by under 30° from the usual one."""
    return (matrices[:, :3, :3] * usual[:3, :3]).sum((1, 2)) > 1 + 2 * np.cos(np.radians(30))


def _apart(first: np.ndarray, second: np.ndarray, grid: Grid) -> bool:
    gaps = np.linalg.norm(move(first, grid.corners) - move(second, grid.corners), axis=1)
    return bool(gaps.mean() > _RIVAL * np.linalg.norm(grid.extent) / 2)
