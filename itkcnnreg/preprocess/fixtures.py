"""Scale bars, lettering and sensor defects: what stays put in the frame while the tissue moves."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
import SimpleITK as sitk
from scipy import ndimage as ndi

from ..geometry import Grid
from .grey import to_grey, without_hot_pixels

_MOST = 0.2  # of the frame; anything larger that stands still is the scene itself
_STILL, _DRAWN = 0.3, 0.01  # the most that a fixture's pixel varies, beside its contrast

Corner = tuple[int, int]  # 0 for the first row or column, and 1 for the last


@dataclass
class Fixtures:
    """Frames may differ in size, so each mask keeps to one of their corners."""

    masks: dict[Corner, np.ndarray]
    _patches: dict[tuple[int, ...], tuple[np.ndarray, np.ndarray]] = field(default_factory=dict)

    def removed(self, image: sitk.Image) -> sitk.Image:
        """For matching: with the nearest clean pixel over each fixture, and no hot pixels."""
        pixels = sitk.GetArrayViewFromImage(image)
        if not self.masks and pixels.itemsize == 1:
            return image
        shape = pixels.shape[:2]
        rows = np.array(pixels).reshape(shape[0] * shape[1], -1)
        if self.masks:
            covered, nearest = self._patch(shape)
            rows[covered] = rows[nearest]
        for channel in rows.T if pixels.itemsize > 1 else ():
            channel[:] = without_hot_pixels(channel)
        cleaned = sitk.GetImageFromArray(rows.reshape(pixels.shape), pixels.ndim == 3)
        return Grid.of(image).place(cleaned)

    def _patch(self, shape: tuple[int, ...]) -> tuple[np.ndarray, np.ndarray]:
        if shape not in self._patches:
            mask = np.zeros(shape, bool)
            for corner, part in self.masks.items():
                shared = np.minimum(shape, part.shape)
                _at(mask, corner, shared)[:] |= _at(part, corner, shared)
            nearest = ndi.distance_transform_edt(mask, return_distances=False, return_indices=True)
            self._patches = {
                shape: (np.flatnonzero(mask), np.ravel_multi_index(nearest, shape)[mask])
            }
        return self._patches[shape]


def find_fixtures(images: Sequence[sitk.Image], channel: int | None) -> Fixtures:
    """From a few images, spread over a series."""
    greys = [grey for image in images if np.ptp(grey := to_grey(image, channel))]
    if len(greys) < 2:
        return Fixtures({})
    details = [grey - ndi.uniform_filter(grey, max(7, max(grey.shape) // 80 | 1)) for grey in greys]
    shapes = np.array([grey.shape for grey in greys])
    masks, shared = {}, shapes.min(0)
    for corner in itertools.product(*(range(1 + bool(spread)) for spread in np.ptp(shapes, 0))):
        key = corner[0], corner[1]
        stacks = (np.stack([_at(each, key, shared) for each in kind]) for kind in (greys, details))
        if (mask := _still(*stacks)).any():
            masks[key] = mask
    return Fixtures(masks)


def _at(values: np.ndarray, corner: Corner, shape: np.ndarray) -> np.ndarray:
    top, left = (values.shape - shape) * corner
    return values[top : top + shape[0], left : left + shape[1]]


def _still(greys: np.ndarray, details: np.ndarray) -> np.ndarray:
    some = np.abs(details.ravel()[:: details.size // 50_000 | 1])
    noise, strong = np.quantile(some, [0.25, 0.99]) * [3, 1]
    least = max(4 * noise, 0.15 * strong, 1e-3 * some.max())
    # Only pixels with detail in nearly every image need a closer look.
    sizes, spare = np.abs(details), len(greys) // 6
    busy = (sizes > least).sum(0)
    common = busy >= len(greys) - spare
    if not common.any():
        return common

    def spread(values: np.ndarray) -> np.ndarray:
        values = values[:, common]
        return np.sort(np.abs(values - np.median(values, 0)), 0)[-1 - spare]

    # Among a few images tissue often agrees by chance, so only what is drawn counts.
    many, still = len(greys) > 4, np.zeros_like(common)
    contrast = np.abs(np.median(details[:, common], 0))
    varying = np.minimum(spread(greys), spread(details))
    still[common] = varying < (_STILL if many else _DRAWN) * contrast
    # An edge of tissue that happens to agree is part of a longer one that does not.
    parts, _ = ndi.label(common, np.ones((3, 3)))
    areas, agreeing = (np.bincount(parts.ravel(), w.ravel()) for w in (common, still))
    # A speck may also agree by chance, unless it is as stark as a dead pixel.
    stark = np.bincount(parts[common], contrast > strong, len(areas)) > 0
    mask = common & ((agreeing > 0.4 * areas) & ((agreeing > 12) | (stark & many)))[parts]
    if not mask.any():
        return mask
    mask = _with_lettering(ndi.binary_fill_holes(ndi.binary_dilation(mask, iterations=2)))
    if mask.mean() > _MOST:
        return np.zeros_like(mask)
    rest = ndi.uniform_filter(details, (1, 3, 3))[:, ~mask]
    steady = rest.mean(0)
    moving = np.square((np.abs(rest - steady) - noise).clip(0)).mean()
    return mask & (moving > 0.02 * np.square(steady).mean())


def _with_lettering(mask: np.ndarray) -> np.ndarray:
    """Each line of text as a box, with room at its ends for a number that changes."""
    lines = (mask.mean(0) > 0.6) | (mask.mean(1) > 0.6)[:, None]  # dead columns, edges of padding
    joined = ndi.binary_closing(np.pad(mask & ~lines, 8), np.ones((1, 7)))[8:-8, 8:-8]
    for rows, columns in ndi.find_objects(ndi.label(joined)[0]):
        height, width = rows.stop - rows.start, columns.stop - columns.start
        if 9 < height < len(mask) / 6 and 1.5 * height < width < 0.6 * mask.shape[1]:
            mask[rows, max(columns.start - height, 0) : columns.stop + 2 * height] = True
    return mask
