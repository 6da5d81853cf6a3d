"""Images of nibabel and MONAI lie where `read_image` says that their files do."""

import nibabel as nib
import numpy as np
import pytest
import SimpleITK as sitk
from monai.data import MetaTensor
from monai.transforms import Compose, EnsureChannelFirst, LoadImage, Orientation
from support import Scene, assert_grid, assert_pixels, pixels, refused, stored_as

from itkcnnreg import read_image, register
from itkcnnreg.core.geometry import Grid

LOADERS = {
    "nibabel": nib.load,
    "MONAI": LoadImage(),
    "MONAI with a channel": Compose([LoadImage(), EnsureChannelFirst()]),
}


def as_given(image):
    """What a stage is handed."""
    seen = []
    register(image, image, stages=[lambda fixed, _, initial: seen.append(fixed) or initial])
    return seen[0]


@pytest.mark.parametrize(("loader", "unit"), [*((n, "mm") for n in LOADERS), ("nibabel", "micron")])
def test_an_oblique_left_handed_file_has_one_geometry(scene, loader, unit, tmp_path):
    axes, path = range(scene.dimension), tmp_path / "image.nii"
    sitk.WriteImage(stored_as(scene.moving, list(axes), [k == 0 for k in axes]), tmp_path / "a.nii")
    image = nib.load(tmp_path / "a.nii")
    image.header.set_xyzt_units(unit)
    nib.save(image, path)
    found, wanted = as_given(LOADERS[loader](path)), read_image(path)
    assert wanted.GetSpacing()[0] == pytest.approx(
        scene.grid.spacing[0] * {"mm": 1}.get(unit, 1e-3)
    )
    assert_grid(Grid.of(found), Grid.of(wanted))
    assert_pixels(found, pixels(wanted))


def test_images_and_masks_of_different_libraries_pair_up(scene, tmp_path):
    truth = scene.linear()
    for name, image in {"a": scene.image(truth), "b": scene.moving, "m": scene.moving > -1}.items():
        sitk.WriteImage(image, tmp_path / f"{name}.nii")
    turned = Orientation("AR" if scene.dimension == 2 else "SAL", labels=None)
    moving = turned(LOADERS["MONAI with a channel"](tmp_path / "b.nii"))
    fixed, mask = (nib.load(tmp_path / f"{name}.nii") for name in "am")
    found = register(fixed, moving, fixed_mask=mask, search=False)
    assert scene.error(found.transform, truth) < 0.1


def test_a_colour_picture_loaded_by_monai_is_as_its_file(tmp_path):
    colours = (pixels(Scene(2).moving)[..., None] * [250, 90, 170]).astype(np.uint8)
    sitk.WriteImage(sitk.GetImageFromArray(colours, isVector=True), tmp_path / "a.png")
    for loader in ("MONAI", "MONAI with a channel"):
        found = as_given(LOADERS[loader](tmp_path / "a.png"))
        assert_grid(Grid.of(found), Grid.of(read_image(tmp_path / "a.png")))
        np.testing.assert_array_equal(pixels(found), colours)


def test_a_batch_and_sheared_axes_are_refused():
    with refused("not a batch"):
        as_given(MetaTensor(np.zeros((2, 1, 9, 9, 9, 9))))
    sheared = np.eye(4) + 0.3 * np.eye(4, k=1)
    with refused("axes are sheared"):
        as_given(nib.Nifti1Image(np.ones((9, 9, 9)), sheared))


def test_monai_keeps_micrometres(scene, tmp_path):
    sitk.WriteImage(scene.moving, tmp_path / "a.nii")
    image = nib.load(tmp_path / "a.nii")
    image.header.set_xyzt_units("micron")
    nib.save(image, tmp_path / "b.nii")
    found = as_given(LoadImage()(tmp_path / "b.nii"))
    np.testing.assert_allclose(found.GetSpacing(), np.divide(scene.grid.spacing, 1000), 1e-5)


def test_a_batch_of_one_is_called_a_batch(scene, tmp_path):
    sitk.WriteImage(scene.moving, tmp_path / "a.nii")
    with refused("batch"):
        as_given(LoadImage(ensure_channel_first=True)(tmp_path / "a.nii")[None])
