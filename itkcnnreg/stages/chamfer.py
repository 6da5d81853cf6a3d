"""Hierarchical Chamfer matching (Borgefors, 1988) of each image's edges to the other's."""

from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np
import SimpleITK as sitk
import torch
import torch.nn.functional as F
from scipy import ndimage as ndi
from torch import Tensor

from ..core.fields import lattice, moved, pixel, sample
from ..core.filters import gradient, smoothed
from ..core.geometry import Grid
from ..core.image import MaskedImage
from ..core.optimiser import gauss_newton
from .linear import MOST_PIXELS, LinearStage
from .matcher import Matcher, Multiresolution, to_array, to_physical, to_tensor

_COARSEST = {2: 48, 3: 24}  # pixels across the view: the fewest in which edges stay apart
_MOST_POINTS = 4000  # of an image's edges
_STRONG = 0.2  # of the steepest slopes; any more leaves only outlines, which differ by contrast
_OVER = 1.6  # times a Gauss-Newton step
_NUDGE = 1e-3  # of the fixed image's half-width: under a pixel, and well above rounding


@dataclass
class Chamfer(LinearStage):
    """Bring each image's edges onto the other's, which needs no likeness of their grey levels.

    Args:
        transform: "translation", "rigid", "similarity" or "affine".
        search: Whether to try all rotations. By default, only if there is no transform so far.
        refine: Whether to go on from the coarse levels to the fine ones.

    >>> Chamfer("similarity").name
    'Chamfer(similarity)'
    """

    def matcher(self, dimension: int, exact: bool = True) -> Matcher:
        return _Distances(self.kind, MOST_PIXELS[dimension][not exact], _COARSEST[dimension], 18)


class _Edges(NamedTuple):
    grid: Grid
    points: Tensor  # (1, dimension, n), from -1 to 1
    maps: Tensor  # (1, 2, *shape): the distance to the nearest in pixels, and where edges are known


class _Distances(Multiresolution):
    def features(self, level: MaskedImage) -> _Edges:
        shape = level.maps.shape[2:]
        smooth = smoothed(level.maps, shape, 1.0)[:, :1]
        known = ndi.binary_erosion(level.maps[0, 1].numpy() > 0.99, border_value=min(shape) < 6)
        slopes = gradient(smooth)
        strength = slopes.norm(dim=1)[0].numpy()[known]
        strong = _STRONG * float(np.quantile(strength, 0.995) if len(strength) else 0) + 1e-30
        image = sitk.GetImageFromArray(smooth[0, 0].numpy() / strong)
        edges = sitk.GetArrayFromImage(sitk.CannyEdgeDetection(image, 0.5, 1, [0.3] * len(shape)))
        edges = (edges > 0) & known
        drawn = sitk.GetImageFromArray(edges.view(np.uint8))
        distances = sitk.SignedMaurerDistanceMap(drawn, False, False)
        maps = np.stack([sitk.GetArrayFromImage(distances).clip(0, max(shape)), known])
        points = _ridges(slopes, torch.from_numpy(edges))
        # With one far outside, so that there always is one.
        points = F.pad(points[..., :: points.shape[2] // _MOST_POINTS + 1], (0, 1), value=1e3)
        return _Edges(level.grid, points, torch.from_numpy(maps)[None].half())

    def optimise(
        self, fixed: _Edges, moving: _Edges, starts: np.ndarray, precise: bool
    ) -> np.ndarray:
        grids, extent = [(fixed.grid, moving.grid)], fixed.grid.extent / min(fixed.grid.spacing)
        matrices = to_tensor(starts, grids, fixed.points)
        data = fixed.points, fixed.maps.float(), moving.points, moving.maps.float()
        options = self.model, extent.tolist(), *((40, 0.02) if precise else (10, 0.1))
        # Pixels beyond which an edge has little say. Once close, only true counterparts should.
        for reach in (1.5, 0.5) if precise else (3.0, 1.5):
            linearise = partial(_linearised, reach=reach)
            matrices = gauss_newton(linearise, matrices, data, *options).matrices
        return to_physical(matrices, grids, self.model)

    def score(self, fixed: _Edges, moving: _Edges, matrices: np.ndarray) -> np.ndarray:
        """The share of edges that meet an edge, beyond the share that would by chance."""
        between = to_tensor(matrices, [(fixed.grid, moving.grid)], fixed.points)
        maps = fixed.maps.float(), moving.maps.float()
        distances, seen = _both_ways(between, fixed.points, maps[0], moving.points, maps[1])[1:]
        near = torch.cat([each[0, 0][(each[0, 1] > 0) & (each[0, 0] < 8)] for each in maps])
        chance = (-near.square() / 2).exp().mean()
        met = ((-distances[:, 0].square() / 2).exp() * seen).sum(1) / seen.sum(1)
        return to_array(((met - chance) / (1.001 - chance) * seen.mean(1).sqrt()).nan_to_num())


def _ridges(slopes: Tensor, edges: Tensor) -> Tensor:
    """A point in each edge pixel, where the slope peaks. Centres would snap to whole pixels."""
    size, centres = pixel(slopes).view(1, -1, 1), lattice(edges.shape, slopes)[:, :, edges]
    scatter = torch.rand(centres.shape, generator=torch.Generator().manual_seed(0)) - 0.5
    across = F.normalize(slopes[:, :, edges])
    points = centres + size * (scatter - across * (scatter * across).sum(1, keepdim=True))
    strength, flat = (
        slopes.norm(dim=1, keepdim=True),
        (..., *[None] * (edges.ndim - 1), slice(None)),
    )
    tries = (points + k * size * across for k in (-1, 0, 1))
    back, here, on = (sample(strength, each[flat]).flatten() for each in tries)
    peak = (on - back) / (4 * here - 2 * (on + back)).clamp(1e-30)
    return points + size * across * peak.clamp(-0.5, 0.5)


def _linearised(matrices: Tensor, *data: Tensor, reach: float) -> tuple[Tensor, Tensor, Tensor]:
    points, distances, seen = _both_ways(matrices, *data)
    slopes = (distances[:, 1:] - distances[:, :1]) / _NUDGE
    jacobian = (slopes[:, :, None] * F.pad(points, (0, 0, 0, 1), value=1)[:, None]).flatten(1, 2)
    weighted = jacobian * (seen / (1 + (distances[:, 0] / reach) ** 2))[:, None]
    # Distances have a kink at zero, so plain steps fall short by a third or more.
    pull = -_OVER * (weighted @ distances[:, :1].mT)[..., 0]
    return weighted @ jacobian.mT, pull, seen.mean(1)


def _both_ways(
    matrices: Tensor, own: Tensor, own_maps: Tensor, other: Tensor, other_maps: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """The edges of both images in the fixed one (n, dimension, m); their distances from the other's
    (n, 1 + dimension, m), now and after a nudge along each axis; and which of them the other shows.
    """
    n, dimension = len(matrices), own.shape[1]
    nudges = F.pad(torch.eye(dimension), (1, 0))[..., None] * _NUDGE
    own, other = own.expand(n, -1, -1), moved(other, torch.linalg.inv(matrices))
    there = moved(own[:1, :, None] + nudges, matrices)
    looks = []
    for maps, points in ((other_maps, there), (own_maps, other[:, :, None] - nudges)):
        flat = points.movedim(1, 0).flatten(1)[None, :, *[None] * (dimension - 1)]
        distances, known = sample(maps, flat).view(2, n, 1 + dimension, points.shape[-1])
        looks.append((distances, (known[:, 0] > 0.99) & (points[:, :, 0].abs().amax(1) < 1)))
    distances, seen = (torch.cat(part, -1) for part in zip(*looks, strict=True))
    return torch.cat([own, other], 2), distances, seen.float()
