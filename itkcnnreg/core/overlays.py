"""Scale bars, lettering, printed frames and sensor defects: what stays put as the tissue moves."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cache

import cv2
import numpy as np
import SimpleITK as sitk
from scipy import ndimage as ndi

from .geometry import Grid, to_image
from .grey import in_order, median, to_grey, without_hot_pixels
from .ink import with_ink_dimmed

_STILL = 0.25  # the most that a fixture's pixel varies, beside its contrast; half for few images
_MIDDLE = 0.22  # of the frame, from each side: beyond this margin lies its middle

Corner = tuple[int, int]  # 0 for the first row or column, and 1 for the last


@dataclass
class Overlays:
    """Frames may differ in size, so each mask keeps to one of their corners."""

    masks: dict[Corner, np.ndarray]
    _patches: dict[tuple[int, ...], tuple[np.ndarray, np.ndarray]] = field(default_factory=dict)

    def removed(self, image: sitk.Image) -> sitk.Image:
        """For matching: with the nearest clean pixel over each fixture, and no hot pixels."""
        if self.masks:
            rows = sitk.GetArrayFromImage(image).reshape(image.GetNumberOfPixels(), -1)
            covered, nearest = self._patch(image.GetSize()[::-1])
            rows[covered] = rows[nearest]
            image = to_image(rows, Grid.of(image))
        return with_ink_dimmed(without_hot_pixels(image))

    def _patch(self, shape: tuple[int, ...]) -> tuple[np.ndarray, np.ndarray]:
        if not (patch := self._patches.get(shape)):
            mask = np.zeros(shape, bool)
            for corner, part in self.masks.items():
                shared = np.minimum(shape, part.shape)
                _at(mask, corner, shared)[:] |= _at(part, corner, shared)
            nearest = ndi.distance_transform_edt(mask, return_distances=False, return_indices=True)
            sources = np.ravel_multi_index(nearest, shape)[mask]
            patch = np.flatnonzero(mask), sources
            self._patches = {shape: patch}
        return patch


def find_overlays(images: Sequence[sitk.Image], channel: int | None) -> Overlays:
    """From a few images, spread over a series."""
    greys = [grey for image in images if np.ptp(grey := to_grey(image, channel))]
    if len(greys) < 2:
        return Overlays({})
    details = [
        grey
        - cv2.blur(grey, (max(7, max(grey.shape) // 80 | 1),) * 2, borderType=cv2.BORDER_REFLECT)
        for grey in greys
    ]
    shapes = np.array([grey.shape for grey in greys])
    masks, shared = {}, shapes.min(0)
    for corner in itertools.product(*(range(1 + bool(spread)) for spread in np.ptp(shapes, 0))):
        key = corner[0], corner[1]
        stacks = (np.stack([_at(each, key, shared) for each in kind]) for kind in (greys, details))
        if (mask := _marks(*stacks)).any():
            masks[key] = mask
    return Overlays(masks)


def _at(values: np.ndarray, corner: Corner, shape: np.ndarray) -> np.ndarray:
    top, left = (values.shape - shape) * corner
    return values[top : top + shape[0], left : left + shape[1]]


def _pixels(images: np.ndarray, where: np.ndarray) -> np.ndarray:
    """`images[:, where]`, but with each image's in one row, which is far quicker to work on."""
    return np.array([image[where] for image in images])


def _marks(greys: np.ndarray, details: np.ndarray) -> np.ndarray:
    """Tissue may stand still too, so a mark must also look like one, or lie where marks do."""
    some = np.abs(details.ravel()[:: details.size // 50_000 | 1])
    noise, strong = np.quantile(some, [0.25, 0.99]) * [3, 1]
    busy = np.abs(details) > max(4 * noise, 0.15 * strong, 1e-3 * some.max())
    frame = _printed_frame(greys, details, busy, noise)
    still, contrast = _still(greys, details, busy & ~frame)
    if not still.any():
        return frame
    # Alike all along a dead line, a border or the edge of padding.
    signs = np.sign(contrast) * still
    mask = still & ((abs(signs.mean(0)) > 0.7) | (abs(signs.mean(1)) > 0.7)[:, None])
    mask = ndi.binary_dilation(mask) if mask.any() else mask
    others, usual = np.zeros_like(mask), cache(lambda: median(greys))  # which is seldom needed
    reach = max(max(still.shape) // 100, 2)
    joined = cv2.dilate((still & ~mask).view(np.uint8), np.ones((3, 2 * reach + 3), np.uint8))
    _, groups = cv2.connectedComponents(joined, connectivity=4)
    margin, scene = np.multiply(still.shape, _MIDDLE), 0
    ends = cache(lambda: (usual().min(), usual().max()))
    for number, box in enumerate(ndi.find_objects(groups), 1):
        own = still[box] & (groups[box] == number)
        (height, width), area = own.shape, int(own.sum())
        spans = zip(box, margin, still.shape, strict=True)
        aside = any(s.stop < m or s.start > n - m for s, m, n in spans)
        thin = min(height, width) < min(still.shape) / 5
        drawn = area > 12 and thin and _is_ink(usual()[box], ends())
        if area <= 2 and len(greys) > 4:  # a dead pixel, or else chance
            mask[box] |= own & (abs(contrast[box]) > strong)
        elif drawn and (aside or width > 4 * height):
            room = min(height, width)  # at its ends, for a number that changes
            mask[box[0], max(box[1].start - room, 0) : box[1].stop + 2 * room] = True
        elif aside and area > 12 and len(greys) > 4:
            others[box] = True
        elif area > 12:
            scene += area
    # What is not drawn counts only if the middle moves, and holds more than it does.
    inside, outside = ((busy & part).sum() for part in (others, ~(others | mask)))
    return frame | mask | (others & (scene < 0.3 * (still & others).sum() and outside > inside))


def _printed_frame(
    greys: np.ndarray, details: np.ndarray, busy: np.ndarray, noise: float
) -> np.ndarray:
    """Thin dots or lines on plain glass, which lie all round the middle in every image alike."""
    none, side = np.zeros(greys.shape[1:], bool), min(greys.shape[1:])
    spare = (len(greys) - 1) // 3

    y, x = (np.linspace(-1, 1, n, endpoint=False, dtype=np.float32) for n in greys.shape[1:])
    middle = x**2 < (1 - 2 * _MIDDLE) ** 2 - y[:, None] ** 2

    def surrounds(flags: np.ndarray) -> bool:
        rows, columns = np.divmod(np.flatnonzero(flags & ~middle), len(x))
        counts, _ = np.histogram(np.arctan2(y[rows], x[columns]), 16, (-np.pi, np.pi))
        return bool((counts > side / 100).mean() > 0.7)

    def stillness(part: np.ndarray) -> float:
        values = _pixels(details, part)
        return float(np.square(values.mean(0)).sum() / (np.square(values).mean(0).sum() + 1e-30))

    if not surrounds(common := busy.sum(0, np.uint8) >= len(greys) - spare):
        return none
    outer = ~none
    outer[side // 8 : -side // 8, side // 8 : -side // 8] = False
    ink = greys - median(_pixels(greys, outer).T)[:, None, None]
    ink *= np.sign(_pixels(ink, common).sum())
    shared = in_order(ink)[spare]
    contrast = np.quantile(shared[common], 0.9)
    count, parts = cv2.connectedComponents(inked := (shared > contrast / 3).view(np.uint8))
    thick = cv2.erode(inked, np.ones((side // 14 + 2,) * 2, np.uint8)).view(bool)
    kept = np.arange(count) > 0
    kept[parts[middle | thick]] = False
    if not surrounds(marks := kept[parts]):
        return none
    distances = cv2.distanceTransform((~marks).view(np.uint8), cv2.DIST_L2, cv2.DIST_MASK_PRECISE)
    mask, glass = distances <= (rim := 2 + side / 300), (distances > rim) & (distances < 3 * rim)
    inside = middle & (distances > 3 * rim)
    if not (glass.any() and inside.any()) or (still := stillness(mask)) <= 0.9:
        return none
    # Tissue has an inside unlike its outside, and what is only a ring has nothing else to go by.
    plain = np.quantile(np.abs(shared[glass]), 0.7) < 0.15 * contrast
    holds = (
        np.ptp(ndi.uniform_filter(greys[len(greys) // 2], 5)[inside]) > 3 * noise + contrast / 50
    )
    return mask if plain and holds and still > stillness(inside) + 0.02 else none


def _still(
    greys: np.ndarray, details: np.ndarray, busy: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The pixels that show the same detail in most images, and that detail."""
    spare = (len(greys) - 1) // 2 if len(greys) > 4 else 0
    common = busy.sum(0, np.uint8) >= len(greys) - spare
    still, contrast = np.zeros_like(common), np.zeros(common.shape, np.float32)
    if not common.any():
        return still, contrast

    def spread(values: np.ndarray) -> np.ndarray:
        values = _pixels(values, common)
        return in_order(np.abs(values - median(values)))[-1 - spare]

    contrast[common] = median(_pixels(details, common))
    varying = np.minimum(spread(greys), spread(details))
    still[common] = varying < _STILL / (1 if spare else 2) * abs(contrast[common])
    # An edge of tissue that happens to agree is part of a longer one that does not.
    count, parts = cv2.connectedComponents(common.view(np.uint8))
    areas, agreeing = (np.bincount(parts[w], minlength=count) for w in (common, still))
    still[common] = (agreeing > (0.4 if spare else 0.75) * areas)[parts[common]]
    return still, contrast


def _is_ink(patch: np.ndarray, ends: tuple[float, float]) -> bool:
    """Whether it is as dark or as bright as anything in the image, and has hard edges."""
    span = ends[1] - ends[0]
    steps = max(np.abs(np.diff(patch, axis=axis)).max(initial=0) for axis in (0, 1))
    ink = max(ends, key=lambda end: abs(end - np.median(patch[[0, -1]])))
    hard = steps > 0.45 * np.ptp(patch) > 0.1 * span
    return bool(hard and (abs(patch - ink) < 0.1 * span).sum() > 5)
