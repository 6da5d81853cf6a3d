"""The rigid pose that suits a distorted pair as a whole.

Where no rigid pose fits everywhere, refinement locks on to one region and leaves the rest far off.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from ..core.fields import lattice, resampled
from ..core.filters import blur
from ..core.similarity import dot
from .poses import as_matrices, as_poses, distance

_REACH, _BLOCK, _SPREAD = 4, 4, 2.0  # the search and a block in map pixels; the pooling in blocks
_LEAST_GAIN = 0.8  # map pixels: local matches are too rough to justify a smaller change


def balance(fixed: Tensor, moving: Tensor, matrices: Tensor) -> Tensor:
    """Match each region of maps (n, channels, side, side) alone, and fit a pose to all of them."""
    side = fixed.shape[-1]
    width, blocks, found = 2 * _REACH + 1, side // _BLOCK, matrices
    here = torch.complex(*lattice((blocks, blocks), fixed)[0].flatten(1))
    for _ in range(2):
        seen = resampled(moving, found)
        shifted = F.pad(seen, (_REACH,) * 4).unfold(2, side, 1).unfold(3, side, 1)
        products = F.avg_pool2d(dot(fixed[:, :, None, None], shifted).flatten(1, 2), _BLOCK)
        local = blur(products, _SPREAD).flatten(2)
        fits, best = local.max(1)
        there = here + (best % width - _REACH + 1j * (best // width - _REACH)) * (2 / side)
        overlap = F.avg_pool2d((fixed * seen).ne(0).any(1).float(), _BLOCK).flatten(1)
        weights = F.normalize(fits.relu() * overlap, p=1)
        start, end = ((weights * points).sum(1, keepdim=True) for points in (here, there))
        turns = weights * (there - end) * (here - start).conj_physical()
        angle = turns.sum(1, keepdim=True).angle()
        shift = end - start * torch.exp(1j * angle)
        found = found @ as_matrices(torch.cat([angle, shift.real, shift.imag], 1))
    moved = distance(as_poses(found), as_poses(matrices)) * side / 2
    return torch.where((moved > _LEAST_GAIN)[:, None, None], found, matrices)
