"""Sub-pixel refinement on the images' own detail, where they share enough of it."""

import numpy as np
import torch
from torch import Tensor

from ..core.filters import band_pass
from ..core.optimiser import Refined, refine
from ..networks.greys import match_intensities
from ..networks.inputs import standardise
from ..networks.poses import distance, warp
from ..stages.window import Window
from .tensors import cut, to_matrices, to_poses, zooms

POLISHED = 1024  # the largest view
_LEAST_LIKENESS = 0.7


@torch.inference_mode()
def polish_pose(fixed: Window, moving: Window, matrix: np.ndarray) -> np.ndarray:
    """Refine `matrix` on ever finer copies, for as long as the two images agree on them."""
    pair = [(fixed, moving)]
    poses, zoom = to_poses(matrix[None], pair), zooms(pair)
    finest = min(max(fixed.native_side, 32), POLISHED)
    for side in [finest >> k for k in (3, 2, 1) if finest >> k >= 100] + [finest]:
        views = [cut([window], side, cubic=True) for window in (fixed, moving)]
        fixed_view, moving_view = (torch.cat([standardise(*v), v[1]], 1) for v in views)
        found = refine_on_detail(fixed_view, moving_view, poses, zoom, 8)
        if found.similarity < _LEAST_LIKENESS or distance(found.poses, poses) > 6 / min(side, 128):
            break
        poses = found.poses
    return to_matrices(poses, pair)[0]


def refine_on_detail(
    fixed: Tensor, moving: Tensor, poses: Tensor, zoom: Tensor, steps: int
) -> Refined:
    """Gauss-Newton on band-passed views (n, 2, side, side), whose contrast need not be the same."""
    seen = warp(moving, poses, zoom)
    overlap = fixed[:, 1] * (seen[:, 1] > 0.99)
    matched = match_intensities(moving[:, 0], seen[:, 0], fixed[:, 0], overlap)[:, None]
    details = _detail(fixed[:, :1], fixed[:, 1:]), _detail(matched, moving[:, 1:])
    return refine(details[0], fixed[:, 1:], details[1], moving[:, 1:], poses, zoom, steps)


def _detail(image: Tensor, valid: Tensor) -> Tensor:
    return band_pass(image, valid, 0.8, 4) * valid
