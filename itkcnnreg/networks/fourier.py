"""Fourier transforms of small maps as matrix products.

With the maps along the last axis, this needs no padding and none of the transpositions that
surround an FFT.
"""

from functools import lru_cache

import numpy as np
import torch
from torch import Tensor


def transform(maps: Tensor, span: int) -> Tensor:
    """From (n, side, side, k), with zeros up to `span`, to (n, waves, real and imaginary × k)."""
    n, side, _, count = maps.shape
    down, across, _, _ = _matrices(side, span, maps.device)
    half = (down @ maps.reshape(n, side, -1)).view(-1, 2 * side, count)
    return torch.bmm(across.expand(len(half), -1, -1), half).view(n, -1, 2 * count)


def transform_back(spectra: Tensor, span: int) -> Tensor:
    """To (n, span, span, k)."""
    _, _, across, down = _matrices(span, span, spectra.device)
    rows = spectra.view(len(spectra) * (span // 2 + 1), 2 * span, -1)
    half = torch.bmm(across.expand(len(rows), -1, -1), rows)
    return (down @ half.view(len(spectra), down.shape[1], -1)).view(len(spectra), span, span, -1)


@lru_cache(8)
@torch.inference_mode(False)  # training may meet the cached matrices later
def _matrices(side: int, span: int, device: torch.device) -> tuple[Tensor, ...]:
    """Along y, to half of the waves, and along x; then back along x and along y."""
    waves = np.exp(-2j * np.pi * np.outer(np.arange(span), np.arange(side)) / span)
    half = waves[: span // 2 + 1]
    down = np.stack([half.real, half.imag], 1).reshape(-1, side)
    parts = np.c_[waves.real, -waves.imag], np.c_[waves.imag, waves.real]
    across = np.stack(parts, 1).reshape(-1, 2 * side)
    counts = np.where(np.arange(len(half)) % (span / 2), 2, 1).repeat(2)  # with their mirror images
    matrices = down, across, across.T / span, down.T * counts / span
    return tuple(torch.tensor(m, dtype=torch.float32, device=device).contiguous() for m in matrices)
