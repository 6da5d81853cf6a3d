"""Comparing and refining on the images' own detail, whose contrast need not be the same."""

from collections.abc import Sequence

import numpy as np
import SimpleITK as sitk
import torch
from torch import Tensor

from ..core.filters import band_pass
from ..core.geometry import TISSUE, gap
from ..core.image import MaskedImage
from ..core.models import RIGID, TransformModel
from ..core.optimiser import Optimum, match_maps
from ..core.similarity import match_intensities, ncc, standardise
from .matcher import to_physical
from .stage import Pair

FINEST = 1024  # pixels a side in 2D; larger images go on in patches
ALIKE = 0.7  # the similarity from which detail is a better guide than features are
_PIXELS = {2: (100**2, FINEST**2), 3: (40**3, 128**3)}  # of the coarsest level and the finest
_SCORED = {2: 192**2, 3: 40**3}  # pixels: enough to tell a good pose from a fair one, and quick


@torch.inference_mode()
def similarity_of(pair: Pair, transform: sitk.Transform | np.ndarray) -> float:
    """The correlation of the detail that overlaps. It is the one score that every stage gets."""
    fixed = pair.fixed.cropped()
    (fixed,) = fixed.pyramid([fixed.grid.pixel_for(_SCORED[pair.dimension])])
    first, second = _detail(fixed.maps, pair.laid(fixed.grid, transform).maps)
    return float(ncc(first[:, :1], second[:, :1], first[:, 1:]))


@torch.inference_mode()
def refine_on_pyramid(
    fixed: MaskedImage, moving: MaskedImage, matrix: np.ndarray, model: TransformModel
) -> np.ndarray | None:
    """On ever finer levels, for as long as the two images agree on them; None if they never do."""
    grid, found = fixed.cropped().grid, fixed.foreground
    coarsest, finest = (grid.pixel_for(count) for count in _PIXELS[len(grid.size)])
    pixels = finest * 2.0 ** np.arange(max(int(np.log2(coarsest / finest) + 0.3), 0), -1, -1)
    refined = None
    for level in fixed.pyramid(pixels.tolist()):
        pixel = min(level.grid.spacing)
        laid = Pair(fixed, moving).laid(level.grid, matrix)
        step = refine_laid(level.maps, laid.maps, 8, model, (level.grid.extent / pixel).tolist())
        tried = matrix @ to_physical(step.matrices, [(level.grid, level.grid)], model)[0]
        strayed = gap(tried, matrix, found.centre, TISSUE * found.half_width)
        if step.similarity < ALIKE or strayed > 3 * max(pixel, found.half_width / 64):
            break
        refined = matrix = tried
    return refined


def refine_laid(
    fixed: Tensor,
    moving: Tensor,
    steps: int,
    model: TransformModel = RIGID,
    extent: Sequence[float] | None = None,
) -> Optimum:
    """What remains between masked maps (n, 2, *shape) that lie on one grid."""
    unmoved = torch.eye(fixed.ndim - 1, device=fixed.device).expand(len(fixed), -1, -1)
    first, second = _detail(fixed, moving)
    return match_maps(first, second, unmoved, steps, model=model, extent=extent, tolerance=0.01)


def _detail(fixed: Tensor, moving: Tensor) -> list[Tensor]:
    """Both band-passed within their overlap, the second in the grey levels of the first."""
    overlap = fixed[:, 1:] * (moving[:, 1:] > 0.99)
    wanted, seen = (standardise(image[:, :1], overlap) for image in (fixed, moving))
    details = []
    for values in (wanted, match_intensities(seen, wanted, overlap)):
        detail = band_pass(torch.cat([values, overlap], 1), 0.8, 4)
        strength = detail[:, 0].flatten(1).norm(dim=1) + 1e-9
        detail[:, 0] /= strength.view(-1, *[1] * (fixed.ndim - 2))
        details.append(detail)
    return details
