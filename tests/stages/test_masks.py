"""Masks choose which part of the images counts, for every method and for fields."""

import numpy as np
import pytest
import SimpleITK as sitk
from skimage.data import camera
from support import METHODS, Scene, image_on, pixels, refused, stored_as

from itkcnnreg import register
from itkcnnreg.core.geometry import move


class Torn:
    """The smaller part of the tissue moves one way, and the larger the other."""

    def __init__(self, dimension):
        self.scene = scene = Scene(
            dimension, {2: (90, 70), 3: (44, 26, 18)}[dimension], filled=True
        )
        self.grid, across = scene.grid, scene.grid.matrix[:-1, 1]
        self.wanted, self.other = (
            sitk.TranslationTransform(dimension, k * across) for k in (2, -2)
        )
        self.inside = self.holds(self.grid)
        parts = (pixels(scene.image(each.GetInverse())) for each in (self.wanted, self.other))
        self.fixed, self.moving = scene.moving, image_on(self.grid, np.where(self.inside, *parts))
        shares = np.random.default_rng(0).uniform(-0.3, 0.3, (40, dimension))
        self.points = move(self.grid.frame, shares - 0.6 * np.eye(dimension)[0])

    def holds(self, grid):
        return self.grid.to_index(grid.points)[..., 0] < 0.38 * self.grid.size[0]

    def error(self, fixed=None, moving=None, **options):
        options = options if "stages" in options else {"transform": "translation"} | options
        found = register(fixed or self.fixed, moving or self.moving, **options)
        return self.scene.error(found.transform, self.wanted, self.points)


def own_method(torn):
    method = sitk.ImageRegistrationMethod()
    method.SetMetricAsMeanSquares()
    method.SetOptimizerAsRegularStepGradientDescent(0.5, 0.02, 40, gradientMagnitudeTolerance=1e-12)
    method.SetInitialTransform(sitk.TranslationTransform(torn.scene.dimension))
    return method


@pytest.fixture(scope="module")
def torn(dimension):
    return Torn(dimension)


def test_without_a_mask_the_larger_part_wins(torn):
    assert torn.error() > 3


@pytest.mark.parametrize("role", ["fixed_mask", "moving_mask"])
@pytest.mark.parametrize("method", METHODS)
def test_a_mask_chooses_the_part_to_follow(torn, method, role):
    options = {"method": method, "transform": "rigid"}
    assert torn.error(**options, **{role: torn.inside}) < 0.3


@pytest.mark.parametrize("role", ["fixed", "moving"])
def test_pixels_that_are_nan_count_as_masked(torn, role):
    image = image_on(torn.grid, np.where(torn.inside, pixels(getattr(torn, role)), np.nan))
    assert torn.error(**{role: image}) < 0.1


@pytest.mark.parametrize("role", ["fixed_mask", "moving_mask"])
def test_a_simpleitk_method_is_given_the_masks_for_one_run(torn, role):
    method = own_method(torn)
    assert torn.error(stages=[method], **{role: torn.inside}) < 0.3
    assert torn.error(stages=[method]) > 1


@pytest.mark.parametrize("role", ["fixed", "moving"])
@pytest.mark.parametrize("nan", [False, True], ids=["mask", "NaN"])
def test_a_field_does_not_follow_what_is_masked(scene, role, nan):
    """A lesion in one image looks like tissue that has moved three pixels."""
    lesion = np.linalg.norm(scene.grid.points - scene.centre, axis=-1) < 0.3 * min(
        scene.grid.extent
    )
    shifted = pixels(scene.image(scene.linear("translation", shift=1.5)))
    ill = image_on(scene.grid, np.where(lesion, shifted, pixels(scene.moving)))
    images = {"fixed": scene.moving, "moving": scene.moving, role: ill}
    hidden = {role: image_on(scene.grid, np.where(lesion, np.nan, pixels(ill)))}
    plain, masked = (
        np.linalg.norm(pixels(register(**each, stages="deformable").displacement()), axis=-1)[
            lesion
        ].mean()
        for each in (images, images | (hidden if nan else {f"{role}_mask": ~lesion}))
    )
    assert masked < 0.4 * scene.pixel < 0.4 * plain


def test_a_mask_may_come_in_any_form_and_on_any_grid(torn, tmp_path):
    n, mask = torn.scene.dimension, image_on(torn.grid, torn.inside.astype(np.uint8))
    other = torn.grid.with_pixel(1.7 * torn.scene.pixel).padded(3)
    sitk.WriteImage(mask * 255, tmp_path / "mask.nii.gz")
    forms = {
        "labels": torn.inside * -7,
        "float": torn.inside * 0.25,
        "file": tmp_path / "mask.nii.gz",
        "reordered": stored_as(mask, list(range(n))[::-1], [True] * n),
        "cropped": mask[: torn.grid.size[0] // 2],
        "other grid": image_on(other, torn.holds(other).astype(np.uint8)),
        "coarser array": torn.inside[(slice(None, None, 2),) * n],
    }
    errors = {name: torn.error(fixed_mask=form) for name, form in forms.items()}
    assert max(errors.values()) < 0.1, errors


@pytest.mark.parametrize("role", ["fixed_mask", "moving_mask"])
def test_masks_that_do_not_fit_are_named(torn, role, tmp_path):
    n = torn.scene.dimension
    afar = torn.grid.window([500] * n, torn.grid.size)
    for pattern, mask in {
        "the mask is empty": np.zeros_like(torn.inside),
        "the mask is empty on its image": image_on(afar, torn.inside.astype(np.uint8)),
        "is .* does not show the field of its image": torn.inside[..., :20],
        f"is {5 - n}D, but its image is {n}D": np.ones((20,) * (5 - n), bool),
    }.items():
        with refused(f"{role}: {pattern}"):
            torn.error(**{role: mask})
    with refused("absent.png"):
        torn.error(**{role: tmp_path / "absent.png"})


def test_a_methods_own_mask_outlasts_a_nan(torn):
    method = own_method(torn)
    method.SetMetricFixedMask(image_on(torn.grid, torn.inside.astype(np.uint8)))
    fixed = sitk.Image(torn.fixed)
    fixed[(0,) * torn.scene.dimension] = np.nan
    assert torn.error(fixed=fixed, stages=[method]) < 0.1
    assert torn.error(stages=[method]) < 0.1


def test_a_mask_without_edges_is_not_ok(scene):
    mask = np.zeros(scene.grid.size[::-1], bool)
    mask[(10,) * scene.dimension] = True
    found = register(scene.moving, scene.moving, fixed_mask=mask, method="chamfer", search=False)
    assert found.status != "ok"


@pytest.mark.parametrize("form", ["halved", "flipped", "masked array"])
def test_a_mask_finds_its_pixels_on_a_plain_image(form):
    fixed = camera()[::4, ::4]
    moving, mask = np.roll(fixed, (3, 5), (0, 1)), np.ones(fixed.shape, np.uint8)
    moving[:, :80], mask[:, :80] = fixed[:, :80], 0
    options = {
        "halved": {"moving_mask": mask[::2, ::2], "spacing": (0.5, 0.5, None)},
        "flipped": {"moving_mask": sitk.Flip(sitk.GetImageFromArray(mask), [True, False])},
    }.get(form, {})
    found = register(fixed, moving if options else np.ma.array(moving, mask=mask == 0), **options)
    shift = np.divide(found.transform.GetTranslation(), 0.5 if form == "halved" else 1)
    assert shift == pytest.approx((5, 3), abs=0.2)


def test_chamfer_does_not_snap_to_the_pixels_of_its_reduced_copies():
    fixed, mask = camera(), np.zeros((512, 512), np.uint8)
    mask[20:-20, 20:300] = 1
    for shift in (10, 11):
        found = register(fixed, np.roll(fixed, shift, 0), method="chamfer", fixed_mask=mask)
        assert found.transform.TransformPoint((150, 250)) == pytest.approx(
            (150, 250 + shift), abs=0.1
        )
