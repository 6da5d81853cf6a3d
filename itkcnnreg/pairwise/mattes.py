"""Multi-resolution Mattes mutual information, in SimpleITK."""

from typing import NamedTuple

import numpy as np
import SimpleITK as sitk

from ..core.geometry import TISSUE, Grid, View, to_image
from ..core.grey import resize
from ..stages.window import Window
from .classical import Classical

_COARSE_SIDES = (32, 64)
_SAMPLES = 12_000  # a level
_SEED = 1  # ITK takes 0 to mean the clock
_UNIT = 100.0  # the fixed view's half-width, as ITK sees it


class Pyramid(NamedTuple):
    view: View
    levels: list[np.ndarray]  # each (2, side, side): the image and its mask


class Mattes(Classical[Pyramid]):
    angles = 12

    def prepare_one(self, window: Window, side: int) -> Pyramid:
        full = window.cut(side)
        full[0] /= np.abs(full[0]).max() or 1
        sides = [*_COARSE_SIDES, *([side // 2] if side > 192 else []), side]
        levels = [np.stack([resize(plane, (n, n)) for plane in full]) for n in sides]
        return Pyramid(window.view, [level.astype(np.float16) for level in levels])

    def optimise(
        self, fixed: Pyramid, moving: Pyramid, pose: np.ndarray, *, fine: bool
    ) -> tuple[np.ndarray, float]:
        widths = _UNIT, _UNIT * moving.view.half_width / fixed.view.half_width
        transform = sitk.Euler2DTransform((0, 0), pose[0], (pose[1:] * widths[1]).tolist())

        def level(index: int) -> list[tuple[sitk.Image, sitk.Image]]:
            pyramids = zip((fixed, moving), widths, strict=True)
            return [_images(p.levels[min(index, len(p.levels) - 1)], w) for p, w in pyramids]

        try:
            for index in range(2, len(fixed.levels)) if fine else range(2):
                method, images = _method(level(index), transform, precise=fine)
                method.Execute(*images)
            method, images = _method(level(1), transform, precise=False)
            information = max(-method.MetricEvaluate(*images), 0)
        except RuntimeError:  # the images no longer overlap, or one is constant
            return pose, 0.0
        angle, *shift = transform.GetParameters()
        # The correlation that two normal variables with this much mutual information have, squared.
        return np.array([angle, *np.divide(shift, widths[1])]), 1 - np.exp(-2 * information)


def _images(level: np.ndarray, half_width: float) -> tuple[sitk.Image, sitk.Image]:
    side = level.shape[-1]
    pixel = 2 * half_width / side
    grid = Grid.plain((side, side), (pixel, pixel)).window([(1 - side) / 2] * 2, (side, side))
    image, mask = level[0].astype(np.float32), (level[1] > 0.99).astype(np.uint8)
    return to_image(image, grid), to_image(mask, grid)


def _method(
    level: list[tuple[sitk.Image, sitk.Image]],
    transform: sitk.Transform,
    *,
    precise: bool,
) -> tuple[sitk.ImageRegistrationMethod, tuple[sitk.Image, sitk.Image]]:
    """A registration that changes `transform` in place, and the images to run it on."""
    fixed, moving = level
    pixel, count = fixed[0].GetSpacing()[0], fixed[0].GetNumberOfPixels()
    method = mattes_descent(transform, 32 if precise else 16, pixel, 0.01 if precise else 0.1)
    method.SetMetricFixedMask(fixed[1])
    method.SetMetricMovingMask(moving[1])
    if count > _SAMPLES:
        sample_share(method, _SAMPLES / count)
    method.SetOptimizerScales([(TISSUE * _UNIT) ** 2, 1, 1])
    return method, (fixed[0], moving[0])


def mattes_descent(
    transform: sitk.Transform, bins: int, step: float, last: float
) -> sitk.ImageRegistrationMethod:
    """Changes `transform` in place, by steps that shrink from `step` to the share `last` of it."""
    method = sitk.ImageRegistrationMethod()
    method.SetMetricAsMattesMutualInformation(bins)
    method.SetOptimizerAsRegularStepGradientDescent(step, step * last, 100, 0.6, 1e-10)
    method.SetInterpolator(sitk.sitkLinear)
    method.SetInitialTransform(transform, inPlace=True)
    # Threads sum in a varying order, and on images this small they gain nothing.
    method.SetNumberOfWorkUnits(1)
    return method


def sample_share(method: sitk.ImageRegistrationMethod, share: float) -> None:
    method.SetMetricSamplingStrategy(method.REGULAR)
    method.SetMetricSamplingPercentage(share, _SEED)
