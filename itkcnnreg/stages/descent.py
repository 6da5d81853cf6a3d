"""Optimising linear transforms, from many starts at once, for a measure that sums over points."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ..core.fields import pixel, sample
from ..core.filters import gradient
from ..core.geometry import Grid
from ..core.models import TransformModel
from ..core.optimiser import gauss_newton
from .matcher import to_physical, to_tensor

_FLATTER, _STEEPER = 0.5, 4.0  # limits of what one step may say of the curvature, beside the last


class Terms(NamedTuple):
    """For n matrices, how the measure depends on a value that is read at each of m points."""

    points: Tensor  # (n or 1, dimension, m), in the fixed image
    slopes: Tensor  # (n, dimension, m): of the value, as the point moves there
    pulls: Tensor  # (n, m): the gain for each unit of the value
    curvatures: Tensor  # (n, m): how quickly that falls, roughly


def descend(
    terms: Callable[[Tensor], Terms],
    starts: np.ndarray,
    grids: Sequence[Grid],
    model: TransformModel,
    steps: int,
    tolerance: float,
) -> np.ndarray:
    """Improve physical matrices from the fixed grid to the moving one, to `tolerance` pixels."""
    matrices, extent = to_tensor(starts, [grids], torch.zeros(())), grids[0].extent
    last = matrices.clone(), 0 * matrices[:, :-1].flatten(1), torch.ones(len(starts))
    options = model, (extent / min(grids[0].spacing)).tolist(), steps, tolerance
    found = gauss_newton(partial(_linearised, terms), matrices, last, *options)
    return to_physical(found.matrices, [grids], model)


def _linearised(
    terms: Callable[[Tensor], Terms],
    matrices: Tensor,
    before: Tensor,
    pulled: Tensor,
    scale: Tensor,
) -> tuple[Tensor, Tensor, Tensor]:
    """The last three hold the step before, whose change of the pull corrects the curvature."""
    points, slopes, pulls, curvatures = terms(matrices)
    jacobian = (slopes[:, :, None] * F.pad(points, (0, 0, 0, 1), value=1)[:, None]).flatten(1, 2)
    normal, pull = (jacobian * curvatures[:, None]) @ jacobian.mT, pulls[:, None] @ jacobian.mT
    step = torch.linalg.solve(before, matrices - before)[:, :-1].flatten(1)[..., None]
    ratio = (((pulled[:, None] - pull) @ step) / (step.mT @ normal @ step)).flatten()
    scale.copy_(ratio.clamp(_FLATTER * scale, _STEEPER * scale).where(ratio.isfinite(), scale))
    before.copy_(matrices)
    pulled.copy_(pull[:, 0])
    return normal * scale.view(-1, 1, 1), pull[:, 0], scale


def with_slopes(maps: Tensor) -> Tensor:
    """Values and their mask (1, 2, *shape), and then the values' gradient, for `read`."""
    maps = maps.float()
    return torch.cat([maps, gradient(maps[:, :1]) / pixel(maps)], 1)


def at(maps: Tensor, points: Tensor) -> Tensor:
    """(n, channels, m): the one image's maps at each set of points (n, dimension, m)."""
    n, dimension, _ = points.shape
    flat = points[:, :, *[None] * (dimension - 1)]
    return sample(maps.expand(n, *maps.shape[1:]), flat).flatten(2)


def read(maps: Tensor, points: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The values at the points, whether they count, and any further maps."""
    found = at(maps, points)
    return found[:, 0], (found[:, 1] > 0.99) & (points.abs().amax(1) < 1), found[:, 2:]
