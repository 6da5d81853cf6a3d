"""Smoothing, resizing and slopes of 2D and 3D maps (n, channels, *shape).

Each axis is filtered by matrix products, which at these sizes are several times quicker than a
convolution and take any ratio of sizes. Resizing keeps the field of view, edge to edge.
"""

import math
from collections.abc import Iterable, Sequence
from functools import lru_cache

import torch
import torch.nn.functional as F
from torch import Tensor

_BLOCK = 64  # input pixels for each product, where the matrix is a long, narrow band


def resize(maps: Tensor, shape: Sequence[int], sigma: float | Sequence[float] = 0.0) -> Tensor:
    """Through a Gaussian of `sigma` input pixels or, where that is 0, by linear interpolation."""
    sigmas = tuple(sigma) if isinstance(sigma, Iterable) else (sigma,) * len(shape)
    for axis, blocks in _passes(maps.shape[2:], tuple(shape), sigmas, maps.device):
        if len(blocks) == 1 and blocks[0][1].shape[1] == maps.shape[axis]:
            maps = along(maps, axis, blocks[0][1])
        else:
            parts = [along(maps.narrow(axis, at, w.shape[1]), axis, w) for at, w in blocks]
            maps = torch.cat(parts, axis)
    return maps


def blur(maps: Tensor, sigma: float) -> Tensor:
    return resize(maps, maps.shape[2:], sigma)


def smoothed(maps: Tensor, shape: Sequence[int], sigma: float | Sequence[float]) -> Tensor:
    """`resize` for maps whose last channel is a mask: what is masked has no say."""
    sums = resize(torch.cat([maps[:, :-1] * maps[:, -1:], maps[:, -1:]], 1), shape, sigma)
    return torch.cat([sums[:, :-1] / (sums[:, -1:] + 1e-6), sums[:, -1:]], 1)


def band_pass(maps: Tensor, finest: float, coarsest: float) -> Tensor:
    """Masked maps' structure between these widths, with nothing made of the mask's edge."""
    near, far = (smoothed(maps, maps.shape[2:], sigma)[:, :-1] for sigma in (finest, coarsest))
    return torch.cat([(near - far) * maps[:, -1:], maps[:, -1:]], 1)


def halved(shape: Sequence[int], times: int = 1) -> tuple[int, ...]:
    return tuple(math.ceil(side / 2**times) for side in shape)


def along(maps: Tensor, axis: int, matrix: Tensor) -> Tensor:
    """Multiply each line of `maps` along `axis` by a matrix."""
    if axis == maps.ndim - 1:
        return maps @ matrix.T
    shape = tuple(maps.shape)
    lines = maps.reshape(-1, shape[axis], math.prod(shape[axis + 1 :]))
    products = torch.bmm(matrix.expand(lines.shape[0], -1, -1), lines)
    return products.view(*shape[:axis], -1, *shape[axis + 1 :])


def gradient(maps: Tensor) -> Tensor:
    """Central differences per pixel: all channels along x, then along y, then along z."""
    dimension = maps.ndim - 2
    padded, differences = F.pad(maps, (1, 1) * dimension, "replicate"), []
    for axis in range(-1, -dimension - 1, -1):
        ahead, behind = [slice(1, -1)] * dimension, [slice(1, -1)] * dimension
        ahead[axis], behind[axis] = slice(2, None), slice(-2)
        differences.append(padded[:, :, *ahead] - padded[:, :, *behind])
    return torch.cat(differences, 1) / 2


@lru_cache(32)
def cosines(side: int, device: torch.device) -> Tensor:
    """The matrix of the orthonormal cosine transform, a wave to a row."""
    steps = torch.arange(side, device=device)
    return F.normalize(torch.cos(math.pi * steps[:, None] * (steps + 0.5) / side))


@lru_cache(512)
def _passes(
    old: tuple[int, ...], new: tuple[int, ...], sigmas: tuple[float, ...], device: torch.device
) -> list[tuple[int, list[tuple[int, Tensor]]]]:
    """Each axis that changes, with its blocks, in the order that is quicker."""
    rows = enumerate(zip(old, new, map(float, sigmas), strict=True), 2)
    passes = [
        (axis, _blocks(a, b, sigma, device)) for axis, (a, b, sigma) in rows if sigma or a != b
    ]
    return passes if math.prod(new) < math.prod(old) else passes[::-1]


@lru_cache(512)
@torch.inference_mode(False)  # training may meet the cached matrices later
def _blocks(old: int, new: int, sigma: float, device: torch.device) -> list[tuple[int, Tensor]]:
    """The matrix as runs of rows, each cut down to where it is not zero, with its first column."""
    count = min(old // _BLOCK, new) if old > 3 * _BLOCK and device.type == "cpu" else 1
    blocks = []
    for rows in _weights(old, new, sigma).chunk(count):
        first, last = rows.any(0).nonzero()[[0, -1], 0].tolist()
        blocks.append((first, rows[:, first : last + 1].contiguous().to(device)))
    return blocks


def _weights(old: int, new: int, sigma: float) -> Tensor:
    centres = (torch.arange(new) + 0.5) * (old / new) - 0.5
    distances = (centres[:, None] - torch.arange(old)).abs()
    if sigma:
        weights = F.threshold((-((distances / sigma) ** 2) / 2).softmax(1), 1e-7, 0)
    else:
        weights = (1 - distances).relu()
    return weights / weights.sum(1, keepdim=True)
