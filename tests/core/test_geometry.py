import numpy as np
import pytest
import SimpleITK as sitk
from support import awkward_grid, image_on, noise

from itkcnnreg.core import geometry
from itkcnnreg.core.geometry import Grid, rigid
from itkcnnreg.core.models import RIGID, is_rigid, to_matrix


@pytest.mark.parametrize("size", [(7, 5), (7, 5, 3)])
def test_indices_meet_physical_space_as_in_itk(size):
    grid = awkward_grid(size)
    index = [1.5, 3.25, 0.75][: len(size)]
    point = image_on(grid, noise(size[::-1])).TransformContinuousIndexToPhysicalPoint(index)
    np.testing.assert_allclose(grid.to_physical(index), point)
    np.testing.assert_allclose(grid.to_index(point), index)


def test_resizing_keeps_the_edges():
    grid = awkward_grid((40, 30))
    other = grid.resized((403, 17))
    for corner in (np.zeros(2), np.ones(2)):
        ends = (each.to_physical(corner * each.size - 0.5) for each in (grid, other))
        np.testing.assert_allclose(*ends)


@pytest.mark.parametrize("seed", range(5))
def test_matrices_and_transforms_round_trip(seed):
    rng = np.random.default_rng(seed)
    matrix = rigid(rng.uniform(-np.pi, np.pi), rng.normal(0, 50, 2))
    euler = RIGID.to_itk(matrix, rng.normal(0, 50, 2))
    np.testing.assert_allclose(euler.TransformPoint((3, 4)), geometry.move(matrix, (3, 4)))
    np.testing.assert_allclose(to_matrix(euler), matrix, atol=1e-9)


def test_gap_is_the_distance_over_a_circle():
    first, second, centre = rigid(0.3, (1, 2)), rigid(-0.1, (4, 0)), np.array([5.0, -2])
    rotations = np.arange(360) * np.pi / 180
    circle = centre + 7 * np.c_[np.cos(rotations), np.sin(rotations)]
    squares = ((geometry.move(first, circle) - geometry.move(second, circle)) ** 2).sum(1)
    assert geometry.gap(first, second, centre, 7) == pytest.approx(np.sqrt(squares.mean()))


def test_mirrors_and_scalings_are_not_rigid():
    assert is_rigid(sitk.AffineTransform(rigid(2)[:2, :2].ravel(), (1, 2)))
    assert not is_rigid(sitk.ScaleTransform(2, (1, -1)))
    assert not is_rigid(sitk.Similarity2DTransform(1.001))


def test_a_3d_transform_moves_points_within_their_plane():
    volume = awkward_grid((9, 8, 4))
    plane = Grid.plain((9, 8), volume.spacing[:2])
    flat = sitk.Euler2DTransform((1, 0.002), 0.7, (0.3, -0.001))
    lifted = geometry.to_3d(to_matrix(flat), plane, volume)
    moved = geometry.move(lifted, volume.to_physical([2, 5, 3]))
    wanted = plane.to_index(flat.TransformPoint(plane.to_physical([2, 5])))
    np.testing.assert_allclose(volume.to_index(moved), [*wanted, 3], atol=1e-6)
