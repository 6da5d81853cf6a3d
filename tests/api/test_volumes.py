"""Rigid registration in 3D."""

from dataclasses import replace

import numpy as np
import pytest
import SimpleITK as sitk
import tifffile
from support import (
    assert_pixels,
    bent_pair,
    errors_on_tissue,
    noise,
    oblique_volume,
    pixels,
    refused,
    texture,
    turn_about_slices,
)

import itkcnnreg
from itkcnnreg import register
from itkcnnreg.core.geometry import Grid
from itkcnnreg.core.models import RIGID
from itkcnnreg.core.resample import resample


def turned(degrees, tilt=0.0, grid=None):
    grid = grid or oblique_volume()
    return bent_pair(grid, turn_about_slices(grid, degrees, tilt), pixels=0)


@pytest.mark.parametrize(("degrees", "tilt"), [(0, 0), (37, 12), (-97.5, -8), (180, 5)])
def test_any_turn_in_the_plane_is_recovered(degrees, tilt):
    fixed, moving, truth = turned(degrees, tilt)
    found = register(fixed, moving)
    assert isinstance(found.transform, sitk.Euler3DTransform)
    assert errors_on_tissue(found.transform, truth, fixed).mean() < 0.1
    assert found.status == "ok"


@pytest.mark.parametrize("method", ["learned", "mattes", "chamfer"])
def test_each_method_takes_inverted_contrast_in_micrometres(method):
    fixed, moving, truth = turned(140, 5, oblique_volume(unit=0.00038))
    found = register(fixed, 200 - 150 * moving, method=method)
    assert errors_on_tissue(found.transform, truth, fixed).mean() < 0.15


def test_a_hot_pixel_changes_nothing():
    fixed, moving, truth = turned(75)
    moving[30, 20, 10] = 1e5
    assert errors_on_tissue(register(fixed, moving).transform, truth, fixed).mean() < 0.1


def test_a_turn_that_only_the_header_holds_is_found():
    fixed, _, _ = turned(0)
    grid = Grid.of(fixed)
    other = replace(grid, origin=(90.0, 0.0, -40.0), direction=(0, 0, 1, 1, 0, 0, 0, 1, 0))
    truth = RIGID.to_itk(other.matrix @ np.linalg.inv(grid.matrix), grid.centre)
    found = register(fixed, other.place(sitk.Image(fixed)))
    assert errors_on_tissue(found.transform, truth, fixed).mean() < 0.05


def test_a_start_leads_to_a_tilt_that_the_search_does_not_try():
    fixed, moving, truth = turned(20, 80, oblique_volume((50, 40, 30)))
    start = turn_about_slices(Grid.of(fixed), 25, 75, (1, 0, 0))
    found = register(fixed, moving, initial=start, method="mattes")
    assert errors_on_tissue(found.transform, truth, fixed).mean() < 0.15


def test_unrelated_volumes_are_doubtful():
    fixed, _, _ = turned(0)
    noise = Grid.of(fixed).place(
        sitk.GetImageFromArray(np.random.default_rng(0).random(pixels(fixed).shape))
    )
    assert register(fixed, noise).status == "doubtful"


def test_folders_of_slices_are_volumes_and_their_result_reopens(tmp_path):
    *images, _ = turned(60, grid=Grid.plain((40, 36, 20)))
    for name, image in zip("ab", images, strict=True):
        (tmp_path / name).mkdir()
        for index, plane in enumerate(pixels(image)):
            tifffile.imwrite(tmp_path / name / f"{index}.tif", plane)
    register(tmp_path / "a", tmp_path / "b", spacing=(0.002, 0.002, 0.002)).save(tmp_path / "out")
    again = itkcnnreg.load(tmp_path / "out").resample()
    assert np.abs(pixels(again) - pixels(images[0])).mean() < 0.02
    with refused("is 2D, but the result is 3D"):
        itkcnnreg.apply(tmp_path / "out", tmp_path / "b/0.tif", tmp_path / "x.mha")


@pytest.mark.parametrize("deformable", [False, True])
def test_a_part_of_a_volume_is_found_in_the_whole(deformable):
    whole = sitk.GetImageFromArray(texture((56, 60, 64)))
    part = whole[10:42, 22:52, 14:34]
    part.SetOrigin((0, 0, 0))
    found = register(whole, part, deformable=deformable)
    assert found.status == "ok"
    np.testing.assert_allclose(found.transform.TransformPoint((26, 37, 24)), (16, 15, 10), atol=0.2)


def test_a_list_of_slices_reopens_in_its_own_order(tmp_path):
    fixed, moving, _ = turned(20, grid=Grid.plain((40, 36, 20)))
    files = [tmp_path / f"{30 - index}.tif" for index in range(20)]
    for file, plane in zip(files, pixels(moving), strict=True):
        tifffile.imwrite(file, plane)
    found = register(fixed, files)
    found.save(tmp_path / "out")
    assert_pixels(itkcnnreg.load(tmp_path / "out").resample(), pixels(found.resample()))
    finer = pixels(moving).repeat(2, 1).repeat(2, 2)
    assert found.resample(finer).GetSize() == (80, 72, 20)


def test_a_volume_of_one_millimetre_pairs_with_a_finer_one(tmp_path):
    fixed, moving, truth = turned(30, grid=Grid.plain((40, 36, 24)))
    finer = Grid.of(moving).with_pixel(0.8)
    sitk.WriteImage(fixed, tmp_path / "atlas.mha")
    sitk.WriteImage(resample(moving, finer, sitk.Euler3DTransform()), tmp_path / "scan.mha")
    found = register(tmp_path / "atlas.mha", tmp_path / "scan.mha")
    assert errors_on_tissue(found.transform, truth, fixed).mean() < 0.1
    with refused("has no pixel size; give x and y with z"):
        register(fixed, moving, spacing=(None, None, 0.02))


def test_a_padded_volume_goes_on_as_its_padding():
    block = np.pad(noise((16, 18, 20)) // 2 + 100, 5)
    moved, shift = np.roll(block, 3, 1), sitk.TranslationTransform(3, (0, 3, 0))
    found = itkcnnreg.register(block, moved, stages=[lambda *_: shift])
    for image in (found.resample(), found.resample(moved, labels=False)):
        np.testing.assert_array_equal(pixels(image), block)
