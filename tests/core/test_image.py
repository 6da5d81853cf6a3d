"""The masked image and its optimiser, in 2D and 3D."""

import numpy as np
import pytest
import torch
from support import axis_orders, image_on, pixels, stored_as

from itkcnnreg.core.foreground import Mask, find_foreground
from itkcnnreg.core.geometry import Grid
from itkcnnreg.core.image import MaskedImage
from itkcnnreg.core.models import TransformModel
from itkcnnreg.core.optimiser import match_maps


def test_every_axis_order_has_the_same_upright_grid_and_pixels(scene):
    upright = scene.grid.upright
    wanted = scene.grid.reordered(pixels(scene.moving)[None], upright)
    np.testing.assert_allclose(wanted[0], pixels(scene.image(grid=upright)), atol=1e-5)
    for order in axis_orders(scene.dimension):
        image = stored_as(scene.moving, *order)
        grid = Grid.of(image)
        assert not grid.upright.mirrored
        np.testing.assert_allclose(grid.upright.matrix, upright.matrix, atol=1e-9)
        np.testing.assert_array_equal(grid.reordered(pixels(image)[None], grid.upright), wanted)
        np.testing.assert_array_equal(upright.reordered(wanted, grid)[0], pixels(image))


def test_what_is_masked_or_not_finite_leaves_no_trace(filled):
    grid, values = filled.grid, pixels(filled.moving)
    counts = np.indices(values.shape)[-1] < 0.6 * grid.size[0]
    spoilt = [image_on(grid, np.where(counts, values, v)) for v in (np.nan, np.inf)]
    for each in (
        MaskedImage.read(filled.moving, mask=Mask.of(counts)),
        *map(MaskedImage.read, spoilt),
    ):
        signal, mask = each.grid.reordered(each.maps[0].numpy(), grid)
        assert not (signal[~counts].any() or mask[~counts].any())
        assert mask[counts].mean() > 0.8  # an edge like that of padding costs a rim
        assert np.corrcoef(signal[mask > 0], values[mask > 0])[0, 1] > 0.9


def test_the_foreground_lies_within_the_mask(scene):
    counts = np.indices(scene.grid.size[::-1])[-1] < scene.grid.size[0] / 2
    whole, half = (find_foreground(scene.moving, mask=mask) for mask in (None, Mask.of(counts)))
    assert np.linalg.norm(whole.centre - scene.centre) < 3 * scene.pixel
    assert half.area / whole.area == pytest.approx(0.55, abs=0.1)
    assert scene.grid.to_index(half.centre)[0] / scene.grid.size[0] == pytest.approx(0.35, abs=0.04)


def test_every_pyramid_level_shows_the_tissue_in_the_same_place(scene):
    def centroid(image):
        weights = image.maps[0, 0].numpy().clip(0)
        return np.tensordot(weights, image.grid.points, weights.ndim) / weights.sum()

    whole, sizes = MaskedImage.read(scene.moving), [k * scene.pixel for k in (3, 2, 1)]
    for level, size in zip(whole.pyramid(sizes), sizes, strict=True):
        np.testing.assert_allclose(level.grid.spacing, size, rtol=0.13)
        assert np.linalg.norm(centroid(level) - centroid(whole)) < 0.1 * scene.pixel


@pytest.mark.parametrize("model", TransformModel, ids=lambda model: model.name)
def test_gauss_newton_finds_each_model_in_pixels_that_are_not_square(filled, model):
    truth, grid = filled.linear(model.name), filled.grid
    fixed, moving = (
        torch.from_numpy(np.stack([values - 0.6, np.ones_like(values)]))[None]
        for values in (pixels(filled.image(truth)), pixels(filled.moving))
    )
    fixed[:, 0, ..., :8], fixed[:, 1, ..., :8] = 5, 0
    start, extent = torch.eye(filled.dimension + 1)[None], (grid.extent / filled.pixel).tolist()
    found = match_maps(fixed, moving, start, 20, model=model, extent=extent, tolerance=1e-3)
    matrix = grid.frame @ found.matrices[0].numpy() @ np.linalg.inv(grid.frame)
    np.testing.assert_allclose(model.project(matrix), matrix, atol=1e-4)
    assert filled.error(TransformModel.affine.to_itk(matrix, grid.centre), truth) < 0.05
    assert found.similarity > 0.97
