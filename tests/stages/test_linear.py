"""The stages that fit a linear transform to the images, in 2D and 3D."""

import numpy as np
import pytest
import SimpleITK as sitk
from scipy import ndimage as ndi
from scipy.linalg import expm
from support import MODELS, Scene, carried, itk_name, kinds_of

from itkcnnreg import register
from itkcnnreg.core.geometry import affine
from itkcnnreg.core.models import TransformModel
from itkcnnreg.stages import Chamfer, Landmarks, Learned, Mattes

BOUNDS = {Learned: 0.1, Mattes: 0.3, Chamfer: 0.3}  # pixels, from over 2


@pytest.mark.parametrize("model", MODELS)
@pytest.mark.parametrize("stage", BOUNDS)
def test_each_model_is_recovered_as_its_own_itk_type(scene, stage, model):
    truth = scene.linear(model)
    found = register(scene.image(truth), scene.moving, stages=[stage(model, search=False)])
    assert kinds_of(found.transform) == [itk_name(model, scene.dimension)]
    assert scene.error(found.transform, truth) < BOUNDS[stage]
    assert found.status == "ok"


@pytest.mark.parametrize("stage", BOUNDS)
def test_an_affine_is_found_at_any_rotation_in_micrometres(dimension, stage):
    scene = Scene(dimension, unit=0.0004)
    truth = scene.linear("affine", degrees=150)
    found = register(scene.image(truth), 900 - 700 * scene.moving, stages=[stage("affine")])
    assert scene.error(found.transform, truth) < 1.5 * BOUNDS[stage]


def test_the_short_form_is_the_same_as_the_stage(scene):
    pair = scene.image(scene.linear("similarity")), scene.moving
    short, named, built = (
        register(*pair, **options).transform.GetParameters()
        for options in (
            {"transform": "similarity", "search": False},
            {"stages": "learned:similarity", "search": False},
            {"stages": [Learned("similarity", search=False)]},
        )
    )
    assert short == named == built


@pytest.mark.parametrize("first", MODELS)
def test_linear_stages_merge_into_the_wider_of_their_types(scene, first):
    for second in MODELS:
        truth = scene.linear(second)
        steps = [(scene.linear(first, shift=-2), first), (truth, second)]
        wider = max(first, second, key=MODELS.index)
        stages = [Landmarks(scene.points, carried(t, scene.points), model) for t, model in steps]
        found = register(scene.moving, scene.moving, stages=stages).transform
        assert type(found).__name__ == itk_name(wider, scene.dimension)
        if wider == second:
            assert scene.error(found, truth) < 1e-6


def test_a_narrow_stage_keeps_what_a_wider_one_found(scene):
    truth = scene.linear("affine")
    stages = [Learned("affine", search=False), Chamfer("translation")]
    found = register(scene.image(truth), scene.moving, stages=stages)
    assert type(found.transform) is sitk.AffineTransform
    np.testing.assert_allclose(found.transform.GetMatrix(), found.stages[0].transform.GetMatrix())
    assert scene.error(found.transform, truth) < 0.15


def test_a_rigid_start_merges_with_a_translation(scene):
    truth, start = scene.linear("rigid"), scene.linear("rigid", shift=0)
    found = register(scene.image(truth), scene.moving, initial=start, transform="translation")
    assert kinds_of(found.transform) == [itk_name("rigid", scene.dimension)]
    np.testing.assert_allclose(found.transform.GetMatrix(), start.GetMatrix(), atol=1e-9)
    assert scene.error(found.transform, truth) < 0.1


@pytest.mark.parametrize("scale", [0.6, 1.7])
def test_another_scale_is_found_at_any_rotation(scene, scale):
    n, rng = scene.dimension, np.random.default_rng(3)
    rotation = expm((spin := rng.normal(0, 2, (n, n))) - spin.T)
    matrix = affine(scale * rotation, rng.normal(0, 9, n))
    moving = scene.grid.moved(matrix).place(sitk.Image(scene.moving))
    found = register(scene.moving, moving, transform="similarity")
    assert scene.error(found.transform, TransformModel.affine.to_itk(matrix, [0] * n)) < 0.1


@pytest.mark.parametrize("method", ["learned", "mattes", "chamfer"])
def test_a_part_a_quarter_as_wide_is_found_in_the_whole(method):
    whole = ndi.gaussian_filter(np.random.default_rng(1).normal(size=(260, 300)), 2.5)
    found = register(whole, np.rot90(whole[170:240, 20:95]), method=method)
    np.testing.assert_allclose(found.transform.TransformPoint((50, 200)), (30, 44), atol=0.3)
    assert found.status == "ok"
