import re
import warnings

import nibabel
import numpy as np
import pytest
import SimpleITK as sitk
from support import image_on, pixels, texture

import itkcnnreg
from itkcnnreg.core.geometry import Grid


def named(warning):
    return set(map(int, re.findall(r"\d+", str(warning.message))))


@pytest.mark.parametrize("inverse", [False, True])
@pytest.mark.parametrize("shape", [(120, 120), (48, 60, 60)])
def test_exactly_the_lost_labels_are_named(shape, inverse):
    grid = Grid.plain(shape[::-1], (0.5,) * len(shape))
    fine, labels = image_on(grid, texture(shape)), np.zeros(shape, np.uint32)
    labels[(np.arange(15, 35),) * len(shape)] = wanted = 16777217 + np.arange(20)
    pair = sitk.BinShrink(fine, (3,) * len(shape)), fine
    result = itkcnnreg.register(*pair[:: -1 if inverse else 1], search=False, refine=False)
    with pytest.warns(UserWarning, match="lost from the output") as caught:
        moved = result.resample(image_on(grid, labels), inverse=inverse)
    assert named(caught[0]) == set(wanted) - set(np.unique(pixels(moved)))


def test_labels_that_are_cropped_or_excluded_are_named(specimen):
    stack, labels = itkcnnreg.align_stack(specimen[:4]), np.zeros((4, 128, 128), np.uint8)
    labels[:, 30:40, 30:40], labels[0, 110:120, 110:120], labels[2, 50:60, 50:60] = 1, 2, 3
    with warnings.catch_warnings(action="error"):
        stack.resample(labels)
    with pytest.warns(UserWarning, match="Labels lost") as caught:
        stack.finish(exclude=[2], crop=np.s_[:90, :90]).resample(labels)
    assert [named(each) for each in caught] == [{2, 3}, {1}]
    assert "some of the sections" in str(caught[1].message)


def test_a_movie_names_its_lost_labels_and_keeps_its_time_step(tracked, tmp_path):
    labels = np.zeros((8, *tracked.worm.grid.size[::-1]), np.uint16)
    labels[5] = 1 + np.arange(labels[5].size).reshape(labels[5].shape)
    image = nibabel.Nifti1Image(labels.T, np.eye(4))
    image.header.set_zooms((1, 1, 1, 0.25))
    image.header.set_xyzt_units("mm", "sec")
    nibabel.save(image, tmp_path / "in.nii")
    with pytest.warns(UserWarning, match="lost from the output") as caught:
        itkcnnreg.apply(tracked.out, tmp_path / "in.nii", tmp_path / "out.nii", labels=True)
    moved = nibabel.load(tmp_path / "out.nii")
    assert named(caught[0]) == set(np.unique(labels)) - set(np.unique(moved.dataobj))
    assert moved.header.get_zooms()[3] == 0.25
