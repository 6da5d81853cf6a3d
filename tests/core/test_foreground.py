import numpy as np
import pytest
import SimpleITK as sitk
from scipy import ndimage as ndi
from skimage.transform import rotate
from support import image_on, noise, tilted_grid

from itkcnnreg.core.foreground import find_foreground
from itkcnnreg.core.image import MaskedImage
from itkcnnreg.core.labels import holds_labels

ROWS, COLUMNS = np.indices((190, 150))


def disc(x, y, radius, spacing=(1, 1)):
    return np.hypot((COLUMNS - x) * spacing[0], (ROWS - y) * spacing[1]) < radius


@pytest.mark.parametrize(("glass", "stain"), [(10, 200), (240, 90)])
def test_tissue_is_found_in_either_field_despite_dust_and_shading(glass, stain):
    grid = tilted_grid()
    tissue, dust = disc(50, 120, 15, grid.spacing), disc(130, 20, 2)
    pixels = np.where(tissue | dust, stain, glass) + 0.05 * COLUMNS
    found = find_foreground(image_on(grid, pixels.astype(np.uint8)))
    np.testing.assert_allclose(grid.to_index(found.centre), (50, 120), atol=1)
    assert found.radius == pytest.approx(15, abs=3)
    assert found.background[0] == pytest.approx(glass + 4, abs=3)


def test_a_constant_image_has_no_tissue():
    assert find_foreground(sitk.Image(40, 30, sitk.sitkUInt16) + 700).area == 0


def test_white_padding_is_neither_tissue_nor_background():
    pixels = np.where(disc(70, 80, 30), 120, 215) + noise((190, 150)) // 64
    pixels[150:], pixels[:, 125:] = 255, 255
    image = sitk.GetImageFromArray(pixels.astype(np.uint8))
    found = find_foreground(image)
    np.testing.assert_allclose(found.centre, (70, 80), atol=1)
    assert found.background[0] == pytest.approx(216, abs=2)
    signal, valid = (
        MaskedImage.of(image, found).flattened().cut(found.view(95).resized((64, 64)))[0].numpy()
    )
    assert signal.max() < 0.04 * -signal.min()
    assert 0.8 < valid.mean() / (150 * 125 / 190**2) < 1


def test_a_view_is_square_in_physical_space():
    grid = tilted_grid()
    image = image_on(grid, disc(80, 90, 15, grid.spacing).astype(np.float32))
    whole = MaskedImage.read(image)
    signal, _ = whole.cut(whole.foreground.view(30).resized((64, 64)))[0].numpy()
    np.testing.assert_allclose(ndi.center_of_mass(signal), 31.5, atol=0.2)
    assert signal[31].sum() == pytest.approx(32, abs=0.7)
    assert signal[:, 31].sum() == pytest.approx(32, abs=0.7)


def test_labels_are_told_from_pictures(section):
    regions = disc(50, 60, 20) * 7 + disc(90, 140, 4) * 16777217
    assert holds_labels([sitk.GetImageFromArray(regions.astype(np.uint32))])
    markers = np.where(noise((190, 150)) < 2, noise((190, 150), seed=1), 0)
    layers = np.digitize(section, [0.1, 0.3, 0.5, 0.7]) * 10
    assert all(holds_labels([sitk.GetImageFromArray(each)]) for each in (markers, layers))
    for picture in (section, section * 255, ndi.gaussian_filter(disc(50, 60, 20) * 255.0, 1)):
        picture = picture.astype(np.uint8) if picture.max() > 1 else picture
        assert not holds_labels([sitk.GetImageFromArray(picture)])


def test_grey_corners_left_by_a_turn_are_padding():
    turned = rotate(noise((150, 190)), 25, cval=200, preserve_range=True).astype(np.uint8)
    scan = find_foreground(sitk.GetImageFromArray(turned)).scan
    inside = scan.holds(np.arange(190), np.arange(150), margin=2)
    assert (turned[inside] == 200).mean() < 0.01
    assert inside.mean() > 0.95 * (turned != 200).mean()
