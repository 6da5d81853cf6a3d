"""The masks that say where a user's images count."""

from dataclasses import replace

import numpy as np
import SimpleITK as sitk

from ..core.foreground import Mask
from ..core.geometry import Grid
from ..core.resample import resample
from ..errors import InputError
from .opening import SeriesLike, open_series
from .series import Series


def read_mask(source: SeriesLike, image: Series, name: str) -> Mask:
    """For one image or volume. Where both have a geometry, that lays one on the other."""
    image = image.as_image()
    masks, grid = open_series(source, labels=True), image.grids[0]
    name = masks.sources[0].path or name
    if (len(masks) > 1) != (len(grid.size) == 3):
        raise InputError(f"{name}: is {2 + (len(masks) > 1)}D, but its image is {len(grid.size)}D")
    masks = masks.as_image()
    own, mask = masks.grids[0], masks.mapped([_binary], np.uint8).overview()[0]
    if has_own_place(own, grid):
        unmoved = sitk.TranslationTransform(len(own.size))
        mask = resample(mask, image.overview().grids[0], unmoved, labels=True)
    else:
        check_field(name, own, grid)
    pixels = sitk.GetArrayViewFromImage(mask).reshape(*mask.GetSize()[::-1], -1)[..., 0]
    if not pixels.any():
        raise InputError(
            f"{name}: the mask is empty on its image; it must not be zero where that counts"
        )
    return Mask.of(pixels)


def has_own_place(own: Grid, image: Grid) -> bool:
    """Whether the geometry of a mask or of labels is what lays them on their image."""
    placed = image != Grid.plain(image.size) or np.allclose(own.centre, image.centre)
    return placed and own != Grid.plain(own.size)


def check_field(name: str, own: Grid, image: Grid) -> None:
    """Without that, they must have its proportions."""
    scale = image.size[0] / own.size[0]
    if (abs(np.multiply(own.size, scale) - image.size) > 1.5 * scale).any():
        given, wanted = ("×".join(map(str, each.size)) for each in (own, image))
        raise InputError(
            f"{name}: is {given}, so it does not show the field of its image ({wanted})"
        )


def read_masks(source: SeriesLike | None, sections: Series) -> dict[int, Mask]:
    """One for each section, in order, or one for all. Each shows its section's whole field.

    By default they are those of a manifest.
    """
    if source is None:
        given = {k: file for k, file in enumerate(sections.masks) if file}
        return {k: read_masks(file, sections.take([k]))[0] for k, file in given.items()}
    if any(sections.masks):
        raise InputError("the manifest names masks, so give no others")
    masks = open_series(source, labels=True)
    if len(masks) not in (1, len(sections)):
        name = masks.sources[0].path or "mask"
        raise InputError(f"{name}: is part of {len(masks)} masks; give one, or {len(sections)}")
    plain = replace(masks, grids=[Grid.plain(grid.size) for grid in masks.grids])
    return {
        k: read_mask(plain.take([k % len(masks)]), sections.take([k]), f"the mask of section {k}")
        for k in range(len(sections))
    }


def _binary(image: sitk.Image) -> sitk.Image:
    pixels = sitk.GetArrayViewFromImage(image).reshape(*image.GetSize()[::-1], -1)
    return sitk.GetImageFromArray((np.abs(pixels) > 0).any(-1).view(np.uint8), False)
