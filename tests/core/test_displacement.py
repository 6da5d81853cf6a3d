import numpy as np
import pytest
from support import carried

from itkcnnreg.core.displacement import (
    carry_back,
    chain,
    extended,
    field_of,
    jacobian,
    to_transform,
)


def test_a_field_is_in_the_pixels_of_its_own_grid(scene):
    field = np.zeros((scene.dimension, *scene.grid.size[::-1]))
    field[1] = 2.5
    transform = to_transform(field, scene.grid)
    moves = scene.grid.to_index(carried(transform, scene.points)) - scene.grid.to_index(
        scene.points
    )
    np.testing.assert_allclose(moves - [0, 2.5, 0][: scene.dimension], 0, atol=1e-9)
    np.testing.assert_allclose(field_of(transform)[0], field, atol=1e-9)


def test_the_jacobian_is_the_change_of_size_on_an_oblique_grid(scene):
    found = jacobian(scene.linear("similarity", degrees=50), scene.grid)
    np.testing.assert_allclose(found, 1.07**scene.dimension, rtol=1e-4)


def test_points_are_carried_back_through_a_mirror_and_a_field(scene):
    transform = chain(scene.start("mirror"), scene.start("field"), scene.linear())
    back = carry_back(transform, carried(transform, scene.points))
    np.testing.assert_allclose(back, scene.points, atol=1e-3 * scene.pixel)


@pytest.mark.parametrize("kind", ["B-spline", "field"])
def test_an_extended_start_is_the_same_inside_and_does_not_jump_at_its_edge(scene, kind):
    start = scene.start(kind)
    assert scene.error(extended(start), start) < 1e-9
    across = scene.grid.to_physical([[x, *[9] * (scene.dimension - 1)] for x in (0, -2)])
    before, after = (
        np.linalg.norm(np.diff(carried(each, across) - across, axis=0)) / scene.pixel
        for each in (start, extended(start))
    )
    assert after < 0.3 * before
