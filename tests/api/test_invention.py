"""A field must follow motion, and make none of what else sets two images apart."""

import numpy as np
import pytest
import SimpleITK as sitk
from scipy import ndimage as ndi
from support import (
    bent_pair,
    carried,
    errors_on_tissue,
    image_on,
    kinds_of,
    mean_pixel,
    oblique_volume,
    pixels,
    tilted_grid,
)

import itkcnnreg
from itkcnnreg.core.geometry import Grid
from itkcnnreg.core.models import to_linear
from itkcnnreg.stages import Deformable

GRIDS = pytest.mark.parametrize("grid", [tilted_grid((120, 140)), oblique_volume((60, 52, 36))])


def scene(grid, bend=0.0):
    still = sitk.TranslationTransform(len(grid.size))
    fixed, moving, truth = bent_pair(grid, still, bend or 1)
    return (fixed, moving, truth) if bend else (moving, moving, still)


def error_within(region, fixed, moving, truth):
    found = itkcnnreg.register(fixed, moving, stages=[Deformable()]).transform
    grid = Grid.of(fixed)
    points = grid.to_physical(np.argwhere(region)[:: region.sum() // 200 + 1, ::-1])
    gaps = carried(found, points) - carried(truth, points)
    return np.linalg.norm(gaps, axis=1).mean() / mean_pixel(grid)


@GRIDS
@pytest.mark.parametrize("bend", [0, 1.5])
def test_a_cavity_is_not_closed(grid, bend):
    fixed, moving, truth = scene(grid, bend)
    values = pixels(fixed)
    ball = np.linalg.norm(np.indices(values.shape).T - ndi.center_of_mass(values), axis=-1).T < 7
    assert error_within(ball, image_on(grid, values * ~ball), moving, truth) < 1


@GRIDS
def test_a_stripped_specimen_is_drawn_under_halfway_to_the_whole_one(grid):
    """Its outer layer looks like the rest, which is the hard case: a scalp does not."""
    whole, _, still = scene(grid)
    inner = ndi.distance_transform_edt(ndi.binary_fill_holes(pixels(whole) > 0.05)) > 4
    rim = inner & ~ndi.binary_erosion(inner, iterations=2)
    assert error_within(rim, whole, image_on(grid, pixels(whole) * inner), still) < 2


@GRIDS
def test_another_contrast_moves_no_more_than_its_edges_seem_to(grid):
    """This curve makes the blurred outline look about a pixel wider."""
    image, _, still = scene(grid)
    other = np.interp(pixels(image), [0, 0.2, 0.5, 1], [0, 0.9, 0.3, 0.6]).astype(np.float32)
    assert error_within(pixels(image) > 0.1, image, image_on(grid, other), still) < 1.2


@GRIDS
def test_the_true_field_is_left_nearly_as_it_is(grid):
    fixed, moving, truth = scene(grid, 2.5)
    found = itkcnnreg.register(fixed, moving, initial=truth, stages=[Deformable()]).transform
    assert errors_on_tissue(found, truth, fixed).mean() < 0.15


def test_a_ring_that_contracts_by_a_third_is_followed():
    rng = np.random.default_rng(0)
    reach = np.hypot(*(np.indices((110, 130)).T - [50, 70]).T)
    behind = 60 + 50 * (ndi.gaussian_filter(rng.normal(size=reach.shape), 4) > 0)
    labels = [np.digitize(reach, radii) for radii in ([18, 25], [12, 21])]
    images = [ndi.gaussian_filter(np.choose(each, [200.0, 30, behind]), 0.8) for each in labels]
    images = [image + rng.normal(0, 4, reach.shape) for image in images]
    found = itkcnnreg.register(*images, stages=[Deformable()]).transform
    names = sitk.GetImageFromArray(labels[1].astype(np.uint8))
    laid = pixels(sitk.Resample(names, found, sitk.sitkLabelLinear, 2))
    for name in (0, 1):
        wanted, got = labels[0] == name, laid == name
        assert 2 * (wanted & got).sum() / (wanted.sum() + got.sum()) > 0.9


@pytest.mark.parametrize("scale", [0.7, 1.25])
def test_an_affine_comes_first_where_it_is_needed_and_goes_into_the_field(scale):
    fixed, _, _ = scene(tilted_grid((120, 140)))
    moving = sitk.Image(fixed)
    moving.SetSpacing(np.multiply(fixed.GetSpacing(), [scale, 1.1 * scale]).tolist())
    truth = to_linear(Grid.of(moving).matrix @ np.linalg.inv(Grid.of(fixed).matrix), np.zeros(2))
    result = itkcnnreg.register(fixed, moving, deformable=True)
    assert kinds_of(result.transform) == ["Euler2DTransform", "DisplacementFieldTransform"]
    assert (result.status, result.stages[0].name) == ("ok", "Learned(affine)")
    assert errors_on_tissue(result.transform, truth, fixed).mean() < 0.2
