import numpy as np
import pytest
import SimpleITK as sitk
from scipy import ndimage as ndi
from skimage.transform import EuclideanTransform
from support import image_on, known_pair, noise, pixel_error, pixels, refused, tilted_grid

import itkcnnreg
from itkcnnreg import register
from itkcnnreg.core.geometry import Grid, move
from itkcnnreg.core.models import to_matrix

REGRESSORS = ["vgg16", "vgg19", "resnet50", "fcn"]


def recoloured(image, change):
    return image_on(Grid.of(image), change(pixels(image)))


@pytest.mark.parametrize("degrees", [0, 37, 90, 179, 180, 181, -112])
def test_any_turn_is_recovered(section, degrees):
    fixed, moving, truth = known_pair(section, degrees)
    found = register(fixed, moving)
    assert type(found.transform) is sitk.Euler2DTransform
    assert pixel_error(found.transform, truth, fixed) < 0.1
    assert found.status == "ok"
    assert found.confidence > 0.9


@pytest.mark.parametrize("unit", [1, 0.00038])
@pytest.mark.parametrize(
    ("options", "bound"),
    [
        ({}, 0.1),
        ({"method": "mattes"}, 0.3),
        ({"method": "chamfer"}, 0.5),
        ({"model": "fcn"}, 0.2),
    ],
)
def test_awkward_geometry_in_any_unit(section, unit, options, bound):
    fixed, moving, truth = known_pair(section, 141, grid=tilted_grid(unit=unit))
    assert pixel_error(register(fixed, moving, **options).transform, truth, fixed) < bound


def test_images_may_differ_in_size_resolution_and_handedness(section):
    fixed, moving, truth = known_pair(section, -65)
    moving = sitk.BinShrink(moving[4:, 10:], (2, 1))[:, ::-1]
    assert Grid.of(moving).mirrored
    assert pixel_error(register(fixed, moving).transform, truth, fixed) < 0.2


@pytest.mark.parametrize(
    "change",
    [
        lambda v: (v.clip(0, 1) * 60000).astype(np.uint16),
        lambda v: (v * 200 - 100).clip(-128, 127).astype(np.int8),
        lambda v: (240 * np.exp(-v.clip(0)[..., None] * [1, 2, 0.5])).astype(np.uint8),
        lambda v: np.abs(np.sin(2.6 * v)),
        lambda v: np.where(noise(v.shape) < 2, np.nan, v),
    ],
    ids=["uint16", "int8", "bright-field colour", "another stain", "NaN"],
)
def test_appearance_may_differ(section, change):
    fixed, moving, truth = known_pair(section, 58)
    assert pixel_error(register(fixed, recoloured(moving, change)).transform, truth, fixed) < 0.4


def test_texture_that_fills_the_frame():
    texture = ndi.gaussian_filter(noise((300, 300), float), 2.5)
    fixed, moving, truth = known_pair(texture, 100, grid=Grid.plain((300, 300)))
    fixed, moving = fixed[70:230, 80:220], moving[70:230, 80:220]
    assert pixel_error(register(fixed, moving).transform, truth, fixed) < 0.1


def test_a_stretched_pair_gets_the_pose_that_suits_all_of_it(section):
    y, x = np.indices(section.shape, float)
    pulled = y + 4 * np.tanh((y - 90) / 6)  # the two ends lie 8 px further apart
    fixed = ndi.map_coordinates(section, [pulled, x])
    here, there = (np.stack([x, rows], -1)[fixed > 0.1] for rows in (y, pulled))
    best = EuclideanTransform.from_estimate(here, there).params
    found = to_matrix(register(fixed, section).transform)
    least, residual = (np.linalg.norm(move(matrix, here) - there) for matrix in (best, found))
    assert residual < 1.1 * least


@pytest.mark.parametrize("model", REGRESSORS)
def test_a_regressor_works_alone_and_better_with_refinement(section, model):
    fixed, moving, truth = known_pair(section, 22, (14, -9))
    errors = [
        pixel_error(
            register(fixed, moving, model=model, search=False, refine=refine).transform,
            truth,
            fixed,
        )
        for refine in (False, True)
    ]
    assert errors[1] < 0.03 and 0.1 < errors[0] < 2


@pytest.mark.parametrize("method", ["learned", "mattes", "chamfer"])
def test_a_rigid_start_is_improved_and_repeatably(section, method):
    fixed, moving, truth = known_pair(section, 120)
    start = sitk.CompositeTransform([truth, sitk.TranslationTransform(2, (3, -2))])
    first, second = (
        register(fixed, moving, method=method, initial=start, search=False).transform
        for _ in range(2)
    )
    assert type(first) is sitk.Euler2DTransform
    assert pixel_error(first, truth, fixed) < 0.5
    assert first.GetParameters() == second.GetParameters()


def test_a_wrong_start_does_not_mislead_the_default(section):
    fixed, moving, truth = known_pair(section, 170)
    found = register(fixed, moving, initial=sitk.TranslationTransform(2, (30, 0)))
    assert pixel_error(found.transform, truth, fixed) < 0.1


def test_a_start_that_is_not_rigid_is_kept_in_a_flat_composite(section, tmp_path):
    fixed, moving, truth = known_pair(section, 25)
    stretch = sitk.AffineTransform((1.15, 0.05, 0, 0.9), (0, 0), Grid.of(fixed).centre)
    moving = sitk.Resample(moving, stretch.GetInverse(), sitk.sitkBSpline)
    register(fixed, moving, initial=sitk.CompositeTransform([stretch])).save(tmp_path / "out")
    found = itkcnnreg.load(tmp_path / "out").transform
    assert found.GetNumberOfTransforms() == 2
    assert pixel_error(found, sitk.CompositeTransform([stretch, truth]), fixed) < 0.15


def test_the_saved_transform_reproduces_the_saved_image(section, tmp_path):
    fixed, moving, _ = known_pair(section, 70, grid=tilted_grid())
    register(fixed, moving).save(tmp_path / "out", format="mha")
    saved = sitk.ReadImage(tmp_path / "out/aligned.mha")
    again = sitk.Resample(moving, fixed, sitk.ReadTransform(tmp_path / "out/transforms/0000.tfm"))
    np.testing.assert_allclose(pixels(saved), pixels(again), atol=1e-3)
    np.testing.assert_allclose(saved.GetDirection(), fixed.GetDirection())


def test_blank_unrelated_and_round_images_are_flagged(section):
    blank = register(section, np.full((90, 120), 7, np.uint8))
    assert (blank.status, blank.confidence) == ("blank", 0)
    assert blank.transform.GetParameters() == (0, 0, 0)
    assert register(section, ndi.gaussian_filter(noise((160, 160), float), 3)).status == "doubtful"
    ring = np.exp(-((np.hypot(*np.mgrid[-50:51, -50:51]) - 30) ** 2) / 30)
    assert register(ring, ring).status == "doubtful"


def test_bad_arguments_are_named(section):
    with refused("moving image: is a stack of 5 images, but the other is one 2D image"):
        register(section, np.stack([section] * 5))
    with refused("each side needs at least 8"):
        register(section, section[:5])
    with refused("is a 3D transform"):
        register(section, section, initial=sitk.Euler3DTransform())
    with refused("choose from learned, mattes, chamfer"):
        register(section, section, method="sift")
    with refused("model is for the learned method"):
        register(section, section, method="mattes", model="fcn")
