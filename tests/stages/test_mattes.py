"""Our Mattes mutual information is ITK's."""

import numpy as np
import pytest
import SimpleITK as sitk
from scipy import ndimage as ndi

from itkcnnreg.core.geometry import affine
from itkcnnreg.core.image import MaskedImage
from itkcnnreg.stages import Mattes


@pytest.mark.parametrize("shift", [0.5, 2.5, 6.5])
def test_the_measure_is_simpleitks(dimension, shift):
    shape = {2: (90, 110), 3: (30, 36, 40)}[dimension]
    values = ndi.gaussian_filter(np.random.default_rng(0).normal(size=shape), 3, mode="wrap")
    values /= np.abs(values).max()
    images = [sitk.GetImageFromArray(each.astype("f4")) for each in (values, np.cos(3 * values))]
    shifts = np.eye(dimension)[0] * shift
    method = sitk.ImageRegistrationMethod()
    method.SetMetricAsMattesMutualInformation(16)
    method.SetInitialTransform(sitk.TranslationTransform(dimension, shifts.tolist()))

    matcher = Mattes().matcher(dimension)
    levels = (matcher.features(MaskedImage.read(each)) for each in images)
    (score,) = matcher.score(*levels, affine(np.eye(dimension), shifts)[None])
    assert -np.log(1 - score) / 2 == pytest.approx(-method.MetricEvaluate(*images), abs=0.03)
