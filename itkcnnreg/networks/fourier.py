"""The long waves of small square maps, by matrix products.

With the maps along the last axis, this needs no padding and none of the transpositions that
surround an FFT. It also leaves out the short waves, which hold under a tenth of the maps' power.
"""

from functools import lru_cache

import numpy as np
import torch
from torch import Tensor

from ..core.filters import along

PERIOD = 1.5  # the longest wave, in widths of a map


def transform(maps: Tensor, reach: int) -> Tensor:
    """From (n, side, side, k) to (n, waves, real and imaginary × k), up to wave number `reach`."""
    n, side, _, count = maps.shape
    down, across = _matrices(side, PERIOD * side, reach, maps.device)[:2]
    half = along(maps, 1, down).view(-1, 2 * side, count)
    return along(half, 1, across).view(n, -1, 2 * count)


def transform_back(spectra: Tensor, reach: int, span: int) -> Tensor:
    """From products of two spectra to (n, span, span, k): correlations over a whole period."""
    across, down = _matrices(span, span, reach, spectra.device)[2:]
    rows = spectra.view(len(spectra) * (reach + 1), across.shape[1], -1)
    half = along(rows, 1, across).view(len(spectra), down.shape[1], span, -1)
    return along(half, 1, down)


@lru_cache(8)
@torch.inference_mode(False)  # training may meet the cached matrices later
def _matrices(side: int, period: float, reach: int, device: torch.device) -> tuple[Tensor, ...]:
    """Along y, to half of the waves, and along x; then back along x and along y."""
    numbers = np.arange(-reach, reach + 1)
    waves = np.exp(-2j * np.pi * np.outer(numbers, np.arange(side)) / period)
    down = np.stack([waves[reach:].real, waves[reach:].imag], 1).reshape(-1, side)
    parts = np.c_[waves.real, -waves.imag], np.c_[waves.imag, waves.real]
    across = np.stack(parts, 1).reshape(-1, 2 * side)
    counts = np.where(numbers[reach:], 2, 1).repeat(2)  # with their mirror images
    matrices = down / period, across / period, across.T * period, down.T * counts * period
    return tuple(torch.tensor(m, dtype=torch.float32, device=device).contiguous() for m in matrices)
