"""How a file orders and flips its axes changes nothing in physical space."""

import numpy as np
import pytest
import SimpleITK as sitk
from support import METHODS, Scene, axis_orders, stored_as

from itkcnnreg import register

STAGES = [*METHODS, "deformable"]


@pytest.fixture(scope="module")
def tiny(dimension):
    return Scene(dimension, {2: (41, 50), 3: (18, 15, 11)}[dimension])


@pytest.mark.parametrize("stage", STAGES)
def test_every_order_of_either_image_gives_the_same_transform(tiny, stage):
    truth = tiny.spline(3) if stage == "deformable" else tiny.linear(degrees=10, shift=0.5)
    fixed, unmoved = tiny.image(truth), sitk.TranslationTransform(tiny.dimension)
    options = {"stages": stage, "initial": unmoved, "search": False}
    options["refine"] = stage not in ("mattes", "chamfer")  # their fine levels only take longer
    usual = register(fixed, tiny.moving, **options).transform
    share = 0.6 if stage == "deformable" else 0.2
    assert tiny.error(usual, truth) < share * tiny.error(unmoved, truth)
    # The stages share out the 48 orders of a volume, which one module undoes for them all.
    orders, parts = axis_orders(tiny.dimension), 1 if tiny.dimension == 2 else len(STAGES)
    others = np.random.default_rng(0).permutation(len(orders))
    for order, other in [*zip(orders, others, strict=True)][STAGES.index(stage) % parts :: parts]:
        pair = stored_as(fixed, *order), stored_as(tiny.moving, *orders[other])
        assert tiny.error(register(*pair, **options).transform, usual) < 0.05, (order, other)


@pytest.mark.parametrize("method", METHODS)
def test_the_search_finds_a_large_rotation_from_left_handed_axes(scene, method):
    truth, axes = scene.linear(degrees=-125), range(scene.dimension)
    fixed = stored_as(scene.image(truth), list(axes), [axis == 0 for axis in axes])
    found = register(fixed, scene.moving, method=method)
    assert scene.error(found.transform, truth) < 0.15
    assert found.status == "ok"
