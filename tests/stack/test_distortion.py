import numpy as np
import pytest
import SimpleITK as sitk
import tifffile
from support import assert_grid, image_on, pixels, refused, tilted_grid

import itkcnnreg
from itkcnnreg.core.displacement import chain, displacements, jacobian, last_field
from itkcnnreg.core.geometry import Grid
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


@pytest.mark.parametrize("numbers", [range(16), range(4), [0, 1, 2, 3, 4, 7, 8, 9, 10]], ids=str)
def test_an_undistorted_stack_keeps_its_growing_outline(specimen, numbers, tmp_path):
    for number in numbers:
        tifffile.imwrite(tmp_path / f"s{number}.tif", specimen[number])
    stack = itkcnnreg.align_stack(tmp_path, deformable=True)
    assert max(largest_bend(transform) for transform in stack.transforms) < 0.5


def largest_bend(transform):
    return np.abs(last_field(transform).GetParameters()).max()


def test_a_blank_gets_no_field_and_the_reference_keeps_its_pixels(distorted):
    images = [image * (k != 5) for k, image in enumerate(distorted[0][:8])]
    stack = itkcnnreg.align_stack(images, deformable=True)
    assert [k for k, each in enumerate(stack.transforms) if not largest_bend(each)] == [5]
    stack = itkcnnreg.align_stack(images, deformable=True, reference=2)
    x, y = stack.record.canvas.to_index(images[2].GetOrigin()).round().astype(int)
    np.testing.assert_array_equal(
        pixels(stack.resample())[2, y:, x:][:140, :110], pixels(images[2])
    )
    with refused("needs 3 sections"):
        itkcnnreg.align_stack(images[:2], deformable=True)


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
