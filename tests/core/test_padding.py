import io

import numpy as np
import pytest
import SimpleITK as sitk
from PIL import Image

from itkcnnreg.core.foreground import find_foreground
from itkcnnreg.core.padding import find_scan
from itkcnnreg.stack.tissue import density, outline_mask


def padded(pixels, fill, degrees):
    image = Image.fromarray(np.pad(pixels, 30, constant_values=fill))
    return image.rotate(degrees, Image.Resampling.BILINEAR, expand=True, fillcolor=fill)


@pytest.mark.parametrize("kind", ["png", "jpeg"])
@pytest.mark.parametrize("degrees", [0, 17])
@pytest.mark.parametrize("noise", [0, 1.5])
@pytest.mark.parametrize(("glass", "fill"), [(235, 255), (246, 255), (252, 255), (10, 0)])
def test_glass_that_is_nearly_like_its_padding_is_no_tissue(
    section, glass, fill, noise, degrees, kind
):
    pixels = glass + section * (-60 if fill else 70)
    pixels += np.random.default_rng(0).normal(0, noise, section.shape)
    padded(pixels.clip(0, 255).round().astype(np.uint8), fill, degrees).save(
        file := io.BytesIO(), kind
    )
    image = sitk.GetImageFromArray(np.array(Image.open(file)))
    found = find_foreground(image)
    mask = outline_mask(density(image, found, found.dark), found)
    truth = np.array(padded((section > 0.05).astype(np.uint8) * 255, 0, degrees)) > 127
    assert 2 * (mask & truth).sum() / (mask.sum() + truth.sum()) > 0.9


def test_a_drawn_rectangle_and_a_specimen_on_white_are_no_scans(section):
    assert find_scan(np.pad(np.full((60, 80), 120.0), 20, constant_values=255)) is None
    assert find_scan(np.round(255 - 30 * section)) is None
