"""Multi-resolution Mattes mutual information, in SimpleITK."""

from dataclasses import dataclass, replace

import numpy as np
import SimpleITK as sitk
import torch

from ..core.geometry import TISSUE, move, to_image
from ..core.image import MaskedImage
from ..core.models import TransformModel, to_matrix
from .linear import MOST_PIXELS, LinearStage
from .matcher import Matcher, Multiresolution

_COARSEST = {2: 32, 3: 16}  # pixels across the view: the fewest that fill a joint histogram
_SAMPLES = {2: 12_000, 3: 30_000}  # of the finest level; the others take a third
_SEED = 1  # ITK takes 0 to mean the clock


@dataclass
class Mattes(LinearStage):
    """Maximise Mattes mutual information, which suits any two contrasts.

    Args:
        transform: "translation", "rigid", "similarity" or "affine".
        search: Whether to try all rotations. By default, only if there is no transform so far.
        refine: Whether to go on from the coarse levels to the fine ones.

    >>> Mattes("affine").name
    'Mattes(affine)'
    """

    def matcher(self, dimension: int, exact: bool = True) -> Matcher:
        return _Information(self.kind, MOST_PIXELS[dimension][not exact], _COARSEST[dimension], 12)


class _Information(Multiresolution):
    def features(self, level: MaskedImage) -> MaskedImage:
        values, mask = level.maps.split(1, 1)  # in half precision, as a stack holds them all
        values = values / (values.abs().max() + 1e-30)
        return replace(level, maps=torch.cat([values, mask], 1).half())

    def optimise(
        self, fixed: MaskedImage, moving: MaskedImage, starts: np.ndarray, precise: bool
    ) -> np.ndarray:
        tries = (_Registration(fixed, moving, start, self.model, precise) for start in starts)
        return np.array([each.optimised() for each in tries])

    def score(self, fixed: MaskedImage, moving: MaskedImage, matrices: np.ndarray) -> np.ndarray:
        """The squared correlation of two normal variables with this much mutual information."""
        found = [_Registration(fixed, moving, m, self.model, False).information() for m in matrices]
        return 1 - np.exp(-2 * np.array(found))


class _Registration:
    """One level from one start.

    ITK measures a step across all parameters alike, whatever their scales. So the unit of length is
    the tissue's radius, in which a rotation and a shift of one size move the tissue equally far.
    """

    def __init__(
        self,
        fixed: MaskedImage,
        moving: MaskedImage,
        start: np.ndarray,
        model: TransformModel,
        precise: bool,
    ) -> None:
        n, self.start = len(fixed.grid.size), start
        pixel = 2 / (TISSUE * max(fixed.grid.size))
        self.units = np.diag([*[pixel / max(fixed.grid.spacing)] * n, 1])
        self.images, masks = [], []
        for image in (fixed, moving):
            (values, mask), grid = image.maps[0].float().numpy(), image.grid.moved(self.units)
            self.images.append(to_image(values, grid))
            masks.append(to_image((mask > 0.99).view(np.uint8), grid))
        centre = move(self.units, fixed.grid.centre)
        self.step = model.to_itk(np.eye(n + 1), centre)
        self.method = method = sitk.ImageRegistrationMethod()
        method.SetMetricAsMattesMutualInformation(32 if precise else 16)
        for mask, give in zip(
            masks, (method.SetMetricFixedMask, method.SetMetricMovingMask), strict=True
        ):
            if not sitk.GetArrayViewFromImage(mask).all():  # ITK is slow to ask one
                give(mask)
        # These would smooth both whole images anew for each start.
        method.SetMetricUseFixedImageGradientFilter(False)
        method.SetMetricUseMovingImageGradientFilter(False)
        samples = _SAMPLES[n] / (1 if precise else 3)
        if (share := samples / float(fixed.maps[0, 1].float().sum() + 1)) < 1:
            method.SetMetricSamplingStrategy(method.REGULAR)
            method.SetMetricSamplingPercentage(share, _SEED)
        method.SetInterpolator(sitk.sitkLinear)
        before = self.units @ start @ np.linalg.inv(self.units)
        method.SetMovingInitialTransform(TransformModel.affine.to_itk(before, centre))
        method.SetInitialTransform(self.step, inPlace=True)
        least = pixel * (0.02 if precise else 0.15)
        longest = pixel * (0.4 if precise else 1)  # a coarser level has come within half of its own
        method.SetOptimizerAsRegularStepGradientDescent(longest, least, 100, 0.5, 1e-10)
        method.SetNumberOfWorkUnits(1)  # threads sum in a varying order, and here gain nothing

    def optimised(self) -> np.ndarray:
        try:
            self.method.Execute(*self.images)
        except RuntimeError:  # the images no longer overlap, or one is constant or very thin
            return self.start
        return self.start @ np.linalg.solve(self.units, to_matrix(self.step) @ self.units)

    def information(self) -> float:
        try:
            return max(-self.method.MetricEvaluate(*self.images), 0)
        except RuntimeError:
            return 0.0
