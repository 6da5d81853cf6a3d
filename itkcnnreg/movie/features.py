"""What frames are compared by: their structure at each level, whatever their brightness."""

import math

import numpy as np
import torch
from torch import Tensor

from ..core.filters import blur, halved, resize
from ..core.geometry import Grid

_MOST_PIXELS, _FEWEST_PIXELS = {2: 256**2, 3: 64**3}, {2: 48**2, 3: 24**3}  # of a level
_FINEST, COARSEST = 0.8, 3.0  # widths of the structure that a level shows, in its pixels


def as_tensor(frames: list[np.ndarray]) -> Tensor:
    """(n, 1, *shape), each about its own level, which also stands in for NaN."""
    maps = torch.from_numpy(np.array(frames, np.float32))[:, None]
    some = maps.flatten(1)[:, :: maps[0].numel() // 500 | 1]
    levels = some.nanmedian(1).values.nan_to_num(0, 0, 0).view(-1, *[1] * (maps.ndim - 1))
    return maps.sub_(levels).nan_to_num_(0, 0, 0)


def pyramid_of(grid: Grid) -> list[Grid]:
    """The levels, finest first. Their pixels are square where the frame's are fine enough."""
    dimension, levels = len(grid.size), list[Grid]()
    pixel = grid.pixel_for(_MOST_PIXELS[dimension], coarser=False)
    while not levels or math.prod(levels[-1].size) > _FEWEST_PIXELS[dimension]:
        size = np.minimum(np.maximum(grid.with_pixel(pixel).size, 4), grid.size)
        levels.append(grid.resized(tuple(size.tolist())))
        pixel *= 2
    return levels


def reduced(frames: Tensor, grid: Grid, width: float = 0.45) -> Tensor:
    """On a coarser grid, through a Gaussian of `width` of its smallest pixel side."""
    ratios = np.divide(frames.shape[2:], grid.size[::-1])
    widths = np.maximum(
        width * min(grid.spacing) / np.array(grid.spacing[::-1]), 0.45 * (ratios > 1)
    )
    return resize(frames, grid.size[::-1], (widths * ratios).tolist())


def described(
    frames: Tensor, level: Grid, coarsest: float, mask: Tensor | None
) -> tuple[Tensor, Tensor]:
    """Frames (n, 1, *shape) as their structure over its local strength; and that structure.

    A cell that lights up so counts for little more than the tissue around it. What lies off the
    level's `mask` has no say.
    """
    shape, half = level.size[::-1], halved(level.size[::-1])
    widths = [max(coarsest * min(level.spacing) / step, 0.5) for step in level.spacing[::-1]]

    def around(maps: Tensor) -> Tensor:
        if mask is None:
            return resize(maps, half, widths)
        return resize(maps * mask, half, widths) / (resize(mask, half, widths) + 1e-6)

    near = reduced(frames, level, _FINEST)
    band = near - resize(around(near), shape)
    power = around(band.square())
    some = power.flatten(1)
    some = some if mask is None else some[:, resize(mask, half).flatten() >= mask.max() / 2]
    some = some[:, :: some.shape[1] // 1000 | 1]
    floor = 3 * some.median(1).values + 1e-3 * some.mean(1) + 1e-30
    return band * resize((power + floor.view(-1, *[1] * (band.ndim - 1))).rsqrt(), shape), band


def unrest(seen: Tensor) -> Tensor:
    """The variance over frames of masked maps, around each pixel."""
    values, mask = seen.split(1, 1)
    counts = mask.sum(0, keepdim=True).clamp_min(1)
    squares = (values - values.sum(0) / counts * mask).square().sum(0)
    return blur(squares / counts, 2.0)
