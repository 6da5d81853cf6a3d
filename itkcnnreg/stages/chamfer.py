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

from ..core.fields import moved, pixel
from ..core.filters import gradient, smoothed
from ..core.geometry import Grid
from ..core.image import MaskedImage
from .descent import Terms, at, descend, read, with_slopes
from .linear import MOST_PIXELS, LinearStage
from .matcher import Matcher, Multiresolution, to_array, to_tensor

_COARSEST = {2: 48, 3: 24}  # pixels across the view: the fewest in which edges stay apart
_MOST_POINTS = 4000  # of an image's edges
_STRONG = 0.2  # of the steepest slopes; any more leaves only outlines, which differ by contrast
_REACH = 0.7  # pixels beyond which an edge has little say; any more lets textures mislead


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
    normals: Tensor  # of the edges there
    maps: Tensor  # (1, 2, *shape): the distance to the nearest in pixels, and where edges are known


class _Distances(Multiresolution):
    def features(self, level: MaskedImage) -> _Edges:
        shape = level.maps.shape[2:]
        smooth = smoothed(level.maps, shape, 1.0)[:, :1]
        known = ndi.binary_erosion(level.maps[0, 1].numpy() > 0.99, border_value=min(shape) < 6)
        slopes = gradient(smooth)
        strength = slopes.square().sum(1, keepdim=True).sqrt()
        some = strength[0, 0].numpy()[known]
        strong = _STRONG * float(np.quantile(some, 0.995) if len(some) else 0) + 1e-30
        image = sitk.GetImageFromArray(smooth[0, 0].numpy() / strong)
        edges = sitk.GetArrayFromImage(sitk.CannyEdgeDetection(image, 0.5, 1, [0.3] * len(shape)))
        edges = (edges > 0) & known
        drawn = sitk.GetImageFromArray(edges.view(np.uint8))
        distances = sitk.SignedMaurerDistanceMap(drawn, False, False)
        maps = np.stack([sitk.GetArrayFromImage(distances).clip(0, max(shape)), known])
        points, normals = _ridges(slopes, strength, np.array(np.nonzero(edges)))
        # With one far outside, so that there always is one.
        points, normals = (F.pad(each, (0, 1), value=1e3) for each in (points, normals))
        return _Edges(level.grid, points, normals, torch.from_numpy(maps)[None].half())

    def optimise(
        self, fixed: _Edges, moving: _Edges, starts: np.ndarray, precise: bool
    ) -> np.ndarray:
        fixed, moving = (each._replace(maps=with_slopes(each.maps)) for each in (fixed, moving))
        terms, limits = partial(_terms, fixed, moving), (20, 0.02) if precise else (8, 0.2)
        return descend(terms, starts, (fixed.grid, moving.grid), self.model, *limits)

    def score(self, fixed: _Edges, moving: _Edges, matrices: np.ndarray) -> np.ndarray:
        """The share of edges that meet an edge, beyond the share that would by chance."""
        between = to_tensor(matrices, [(fixed.grid, moving.grid)], fixed.points)
        fixed, moving = (each._replace(maps=each.maps.float()) for each in (fixed, moving))
        _, distances, seen, _ = _both_ways(fixed, moving, between)
        maps = fixed.maps[0], moving.maps[0]
        near = torch.cat([each[0][(each[1] > 0) & (each[0] < 8)] for each in maps])
        chance = (-near.square() / 2).exp().mean()
        met = ((-distances.square() / 2).exp() * seen).sum(1) / seen.sum(1)
        return to_array(((met - chance) / (1.001 - chance) * seen.mean(1).sqrt()).nan_to_num())


def _ridges(slopes: Tensor, strength: Tensor, edges: np.ndarray) -> tuple[Tensor, Tensor]:
    """A point in each edge pixel, where the slope peaks, and its normal.

    Centres would snap to whole pixels.
    """
    indices = torch.from_numpy(edges[:, :: edges.shape[1] // _MOST_POINTS + 1])
    size, across = pixel(slopes).view(1, -1, 1), F.normalize(slopes[:, :, *indices])
    scatter = torch.rand(across.shape, generator=torch.Generator().manual_seed(0)) - 0.5
    along = scatter - across * (scatter * across).sum(1, keepdim=True)
    points = size * (indices.flip(0) + 0.5 + along) - 1
    tries = points + torch.arange(-1, 2).view(3, 1, 1) * size * across
    back, here, on = at(strength, tries)[:, 0]
    peak = (on - back) / (4 * here - 2 * (on + back)).clamp(1e-30)
    return points + size * across * peak.clamp(-0.5, 0.5), across / size


def _terms(fixed: _Edges, moving: _Edges, matrices: Tensor) -> Terms:
    points, distances, seen, (there, here) = _both_ways(fixed, moving, matrices)
    back = matrices[:, :-1, :-1].mT
    slopes = torch.cat([back @ there, -here], 2)
    normals = torch.cat([fixed.normals.expand_as(there), back @ moving.normals], 2)
    # An edge that crosses the nearest one is not its counterpart.
    lengths = slopes.square().sum(1) * normals.square().sum(1)
    parallel = ((slopes * normals).sum(1).square() + 1) / (lengths + 1)
    weights = seen * parallel.square() / (1 + (distances / _REACH).square())
    return Terms(points, slopes, -weights * distances, weights)


def _both_ways(
    fixed: _Edges, moving: _Edges, matrices: Tensor
) -> tuple[Tensor, Tensor, Tensor, tuple[Tensor, ...]]:
    """The edges of both images in the fixed one (n, dimension, m); their distances from the other's
    (n, m); which of them the other shows; and what further maps each set reads there.
    """
    there, here = moved(fixed.points, matrices), moved(moving.points, torch.linalg.inv(matrices))
    distances, seen, more = zip(read(moving.maps, there), read(fixed.maps, here), strict=True)
    points = torch.cat([fixed.points.expand_as(there), here], 2)
    return points, torch.cat(distances, 1), torch.cat(seen, 1).float(), more
