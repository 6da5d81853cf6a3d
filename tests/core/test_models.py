import numpy as np
import pytest
from scipy.linalg import expm
from support import carried, itk_name

from itkcnnreg.core.geometry import move
from itkcnnreg.core.models import TransformModel, to_matrix

pytestmark = pytest.mark.parametrize("model", TransformModel, ids=lambda model: model.name)


def drawn(model, dimension, seed=0):
    generators = model.generators(dimension)
    return expm(
        np.tensordot(np.random.default_rng(seed).normal(0, 1, len(generators)), generators, 1)
    )


def test_its_generators_span_just_that_model(model, dimension):
    generators = model.generators(dimension)
    count = {2: [2, 3, 4, 6], 3: [3, 6, 7, 12]}[dimension][model]
    assert len(generators) == np.linalg.matrix_rank(generators.reshape(count, -1)) == count
    assert {TransformModel.of(drawn(model, dimension, seed)) for seed in range(5)} == {model}


def test_its_itk_transform_is_the_same_map_about_any_centre(model, dimension):
    for seed in range(10):
        matrix, points = drawn(model, dimension, seed), np.eye(dimension) * 40 - 7
        transform = model.to_itk(matrix, [31.0, -250, 4][:dimension])
        assert type(transform).__name__ == itk_name(model.name, dimension)
        transform.SetParameters(transform.GetParameters())  # as a file holds it
        np.testing.assert_allclose(carried(transform, points), move(matrix, points), atol=1e-6)
        np.testing.assert_allclose(to_matrix(transform), matrix, atol=1e-6)


def test_no_small_step_improves_on_a_fit(model, dimension):
    rng = np.random.default_rng(0)
    sources = rng.normal(20, 5, (12, dimension))
    targets = move(drawn(TransformModel.affine, dimension), sources) + rng.normal(
        size=sources.shape
    )
    matrix = model.fit(sources, targets)
    assert TransformModel.of(matrix) == model
    steps = [expm(size * each) for each in model.generators(dimension) for size in (-1e-4, 1e-4)]
    residuals = [np.linalg.norm(move(matrix @ step, sources) - targets) for step in steps]
    assert np.linalg.norm(move(matrix, sources) - targets) < min(residuals)


def test_a_projection_keeps_its_own_and_drops_a_mirror(model, dimension):
    matrix = drawn(model, dimension)
    np.testing.assert_allclose(model.project(matrix), matrix, atol=1e-12)
    matrix[:, 0] *= -1
    assert TransformModel.of(matrix) == TransformModel.affine
    assert TransformModel.of(model.project(matrix)) == model
