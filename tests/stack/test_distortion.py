import numpy as np
import pytest
import SimpleITK as sitk
from support import assert_grid, image_on, pixels, tilted_grid

import itkcnnreg
from itkcnnreg.displacement import chain, displacements, jacobian
from itkcnnreg.geometry import Grid
from itkcnnreg.synthetic.sectioning import bend


@pytest.fixture(scope="module")
def distorted(specimen):
    """Sections on an awkward grid, each turned and distorted, with their maps to the truth."""
    grid, rng, images, truths = tilted_grid((110, 140)), np.random.default_rng(0), [], []
    square = Grid((128, 128), (0.48, 0.48), (0, 0), grid.direction)
    square = square.window(square.to_index(grid.centre - square.centre), square.size)
    frame = grid.place(sitk.Image(grid.size, sitk.sitkFloat32))
    for plane in specimen[:16]:
        turn = sitk.Euler2DTransform(grid.centre, rng.normal(0, 0.1), rng.normal(0, 1, 2))
        truths.append(chain(turn, bend(grid, 3, rng)))
        images.append(sitk.Resample(image_on(square, plane), frame, truths[-1], sitk.sitkBSpline))
    return images, truths


@pytest.fixture(scope="module")
def stack(distorted):
    return itkcnnreg.align_stack(distorted[0], deformable=True)


def joint_error(result, transforms, truths):
    canvas, tissue = result.record.canvas, pixels(result.resample())[:-1] > 0.15
    true = [
        pixels(displacements(chain(*both), canvas)) for both in zip(truths, transforms, strict=True)
    ]
    return np.linalg.norm(np.diff(true, axis=0), axis=-1)[tissue].mean() / 0.52


def test_each_sections_own_distortion_is_removed(distorted, stack):
    rigid = [transform.GetNthTransform(0) for transform in stack.transforms]
    errors = [joint_error(stack, each, distorted[1]) for each in (rigid, stack.transforms)]
    assert errors[1] < min(errors[0] / 2, 0.8)
    assert min(jacobian(each, stack.record.canvas).min() for each in stack.transforms) > 0.5


def test_an_undistorted_stack_keeps_its_growing_outline(specimen):
    stack = itkcnnreg.align_stack(list(specimen[:16]), deformable=True)
    assert max(np.abs(pixels(stack.displacement(k))).max() for k in range(16)) < 0.3


def test_the_reference_and_a_blank_get_no_field_of_their_own(distorted):
    images = [image * (k != 5) for k, image in enumerate(distorted[0][:8])]
    stack = itkcnnreg.align_stack(images, deformable=True, reference=2)
    assert stack.flagged == [5]
    assert np.abs(pixels(stack.displacement(2))).max() < 1e-6
    assert joint_error(stack, stack.transforms, distorted[1][:8]) < 3


def test_the_folder_holds_fields_inverses_and_3d_transforms(stack, tmp_path):
    stack.save(tmp_path / "out")
    forward, inverse, lifted = (
        sitk.ReadTransform(tmp_path / "out" / place / "0003.h5")
        for place in ("transforms", "inverses", "transforms3d")
    )
    canvas, volume = stack.record.canvas, stack.record.output
    assert np.abs(pixels(displacements(chain(inverse, forward), canvas))).max() < 0.1 * 0.45
    index = np.array(canvas.size) * 0.45
    wanted = canvas.to_index(forward.TransformPoint(canvas.to_physical(index)))
    for plane in (0, 3, 15):
        found = volume.to_index(lifted.TransformPoint(volume.to_physical([*index, plane])))
        np.testing.assert_allclose(found, [*wanted, plane], atol=1e-6)


def test_images_and_points_go_back_to_the_sections(distorted, stack):
    back = stack.resample(stack.resample(), inverse=True)
    assert_grid(Grid.of(back[:, :, 4]), Grid.of(distorted[0][4]))
    assert np.abs(pixels(back) - [pixels(image) for image in distorted[0]]).mean() < 0.015
    sections, found = stack.to_sections(stack.to_volume([2, 9], [[50.5, 60], [30, 80.25]]))
    np.testing.assert_allclose(np.c_[sections, found], [[2, 50.5, 60], [9, 30, 80.25]], atol=1e-3)
