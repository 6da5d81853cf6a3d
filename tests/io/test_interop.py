import subprocess
import sys

import numpy as np
import SimpleITK as sitk
from support import known_pair, pixel_error, pixels, refused, tilted_grid

import itkcnnreg


def as_itk(image):
    import itk

    copy = itk.image_from_array(pixels(image))
    copy.SetSpacing(image.GetSpacing())
    copy.SetOrigin(image.GetOrigin())
    copy.SetDirection(itk.matrix_from_array(np.reshape(image.GetDirection(), (2, 2))))
    return copy


def test_itk_images_and_transforms_go_in_and_itk_resamples_the_result(section):
    import itk

    fixed, moving, truth = known_pair(section, 130, grid=tilted_grid())
    start = itkcnnreg.to_itk(sitk.CompositeTransform([truth, sitk.TranslationTransform(2, (1, 1))]))
    found = itkcnnreg.register(as_itk(fixed), as_itk(moving), initial=start, search=False)
    assert pixel_error(found.transform, truth, fixed) < 0.1

    transform = itkcnnreg.to_itk(found.transform)
    assert transform.GetNameOfClass() == "Euler2DTransform"
    moved = itk.resample_image_filter(
        as_itk(moving), transform=transform, use_reference_image=True, reference_image=as_itk(fixed)
    )
    np.testing.assert_allclose(itk.array_from_image(moved), pixels(found.resample()), atol=1e-3)


def test_a_3d_transform_converts():
    euler = sitk.Euler3DTransform((1, 2, 3), 0.1, 0.2, 0.3, (4, 5, 6))
    moved = itkcnnreg.to_itk(euler).TransformPoint([7, 8, 9])
    np.testing.assert_allclose(list(moved), euler.TransformPoint([7, 8, 9]))


def test_registering_loads_none_of_itk():
    program = (
        "import sys, numpy, itkcnnreg; itkcnnreg.register(numpy.eye(20), numpy.eye(20));"
        "print([name for name in sys.modules if name.startswith('itk._ITK')])"
    )
    assert subprocess.check_output([sys.executable, "-c", program], text=True).strip() == "[]"


def test_a_matrix_is_not_a_transform(section):
    with refused("a ndarray is not a SimpleITK or itk transform"):
        itkcnnreg.register(section, section, initial=np.eye(3))
