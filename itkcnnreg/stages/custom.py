"""The user's own stages: a configured SimpleITK registration, or any function."""

import copy
import inspect
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import SimpleITK as sitk

from ..core.displacement import as_field, chain, parts_of
from ..core.geometry import Grid, to_image
from ..core.grey import to_grey
from ..errors import InputError
from ..io.interop import checked_transform
from .stage import Chain, Estimate, Pair, Stage


@dataclass
class Function(Stage):
    """From the two images and the transform so far, it returns the whole transform."""

    function: Callable[[sitk.Image, sitk.Image, sitk.Transform], sitk.Transform]
    automatic = False

    @property
    def name(self) -> str:
        return getattr(self.function, "__name__", type(self.function).__name__)

    def check(self, dimension: int) -> None:
        try:
            inspect.signature(self.function).bind("fixed", "moving", "so far")
        except TypeError as error:
            raise InputError(f"must take (fixed, moving, transform so far): {error}") from error

    def estimate(self, pair: Pair, so_far: Chain, exact: bool) -> Estimate:
        fixed, moving = (series[0] for series in pair.originals)
        whole = self.function(fixed, moving, copy.deepcopy(so_far.transform))
        whole = checked_transform(whole, pair.dimension, "its answer")
        return Estimate(Chain(so_far.centre).then(whole))


@dataclass
class Method(Stage):
    """Finds what remains after the transform so far, from its own initial transform."""

    method: sitk.ImageRegistrationMethod
    automatic = False
    name = "ImageRegistrationMethod"

    def check(self, dimension: int) -> None:
        own = self.method.GetInitialTransform()
        if own.GetTransformEnum() == sitk.sitkIdentity:
            raise InputError("has no transform to optimise; call SetInitialTransform first")
        if (given := own.GetDimension()) != dimension:
            raise InputError(f"has a {given}D transform, but the images are {dimension}D")

    def estimate(self, pair: Pair, so_far: Chain, exact: bool) -> Estimate:
        """The method is left as it was given, so that it gives the same result again."""
        method, images, masked = self.method, [], []
        own = copy.deepcopy(method.GetInitialTransform())
        before = method.GetMovingInitialTransform()
        setters = method.SetMetricFixedMask, method.SetMetricMovingMask
        for series, working, set_mask in zip(
            pair.originals, (pair.fixed, pair.moving), setters, strict=True
        ):
            image, found = series[0], working.foreground
            images.append(to_image(to_grey(image, found.channel), Grid.of(image)))
            if found.mask:  # in place of any that the method has, which cannot be asked for
                set_mask(to_image(found.counts(image).view(np.uint8), Grid.of(image)))
                masked.append(set_mask)
        if before.GetTransformEnum() != sitk.sitkIdentity:
            so_far = so_far.then(before)
        # SimpleITK takes a B-spline here only as a field.
        parts = [p if p.IsLinear() else as_field(p) for p in parts_of(so_far.transform)]
        method.SetMovingInitialTransform(chain(*parts))
        try:
            so_far = so_far.then(copy.deepcopy(method.Execute(*images)))
            if (first := method.GetFixedInitialTransform()).GetTransformEnum() != sitk.sitkIdentity:
                so_far = so_far.then(first.GetInverse())
            return Estimate(so_far)
        except RuntimeError as error:
            raise InputError(f"failed: {str(error).strip().splitlines()[-1]}") from error
        finally:
            method.SetMovingInitialTransform(before)
            # A B-spline that was refined between levels cannot be put back with its schedule.
            count = method.GetInitialTransform().GetNumberOfParameters()
            if method.GetInitialTransformInPlace() and count == own.GetNumberOfParameters():
                method.SetInitialTransform(own, inPlace=True)
            for set_mask in masked:
                set_mask(sitk.Image())
