import numpy as np
import pytest
import SimpleITK as sitk
from support import MODELS, carried, itk_name, kinds_of, refused

from itkcnnreg import register
from itkcnnreg.stages import Deformable, Landmarks


def fitted(scene, truth, count, model, **options):
    points = scene.points[:count]
    stage = Landmarks(points, carried(truth, points), model)
    return register(scene.image(truth), scene.moving, stages=[stage], **options).transform


@pytest.mark.parametrize("model", MODELS)
def test_the_fewest_landmarks_give_the_exact_transform(scene, model):
    truth = scene.linear(model, degrees=160)
    count = {"translation": 1, "affine": scene.dimension + 1}.get(model, scene.dimension)
    found = fitted(scene, truth, count, model)
    assert kinds_of(found) == [itk_name(model, scene.dimension)]
    assert scene.error(found, truth) < 1e-6
    fewer = Landmarks(scene.points[: count - 1], scene.points[: count - 1], model)
    with refused(rf"stage 1, Landmarks\({model}\): needs at least {count} landmark"):
        register(scene.moving, scene.moving, stages=[fewer])


def test_only_an_affine_mirrors(scene):
    truth = scene.start("mirror")
    assert scene.error(fitted(scene, truth, 9, "affine"), truth) < 1e-6
    matrix = fitted(scene, truth, 9, "rigid").GetMatrix()
    assert np.linalg.det(np.reshape(matrix, (scene.dimension, -1))) == pytest.approx(1)


@pytest.mark.parametrize("start", [None, "mirror", "field"])
def test_a_spline_passes_through_its_landmarks_and_bends_between_them(scene, start):
    truth = scene.start("composite")
    found = fitted(scene, truth, 40, "spline", initial=start and scene.start(start))
    assert scene.error(found, truth, scene.points[:40]) < 0.04
    left = scene.error(fitted(scene, truth, 40, "affine"), truth, scene.points[40:])
    assert scene.error(found, truth, scene.points[40:]) < 0.4 * left


def test_a_field_goes_on_from_landmarks(scene):
    truth = sitk.CompositeTransform([scene.linear("affine", degrees=100), scene.spline(6)])
    points = scene.points[:8]
    stages = [Landmarks(points, carried(truth, points), "affine"), Deformable()]
    first, second = register(scene.image(truth), scene.moving, stages=stages).stages
    assert scene.error(second.transform, truth) < 0.7 * scene.error(first.transform, truth)


def test_landmarks_that_leave_the_transform_open_are_refused(scene):
    points, n = scene.points[:6], scene.dimension
    flat = points[0] + (points - points[0]) @ np.diag([1, 1, 0][-n:])
    for pattern, arguments in {
        "has points of shapes": (points, points[:5]),
        f"{n}D images need": (np.ones((6, 5 - n)), np.ones((6, 5 - n))),
        "not finite": (points, np.where(points == points[2, 1], np.nan, points)),
        "lie (on one line|in one plane)": (flat, points, "affine"),
        "two landmarks at one": (points[[0, 0, 1, 2, 3, 4]], points, "spline"),
    }.items():
        with refused(rf"stage 2, Landmarks\(\w+\): .*{pattern}"):
            register(scene.moving, scene.moving, stages=["mattes", Landmarks(*arguments)])
