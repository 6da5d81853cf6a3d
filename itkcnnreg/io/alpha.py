"""Whether a sample that a file calls alpha is transparency. Writers often call data that."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

import numpy as np

from .stored import Stored

_PLANES, _SIDE, _WINDOW = 8, 512, 4096  # of an image, how much is looked at


def drop_masks(images: Sequence[Stored]) -> list[Stored]:
    """Images that belong together, without alpha unless it may be data in any one of them."""
    tagged = [image for image in images if image.alpha]
    plain = {image.components for image in images if not image.alpha}
    if not tagged or tagged[0].components in plain:
        return list(images)
    pictures = all(image.dtype == np.uint8 and image.format != "TIFF" for image in tagged)
    if pictures and 2 * len(tagged) <= len(images):  # Most have none.
        return [without_alpha(image) for image in images]
    masked = bool(plain)
    for image in tagged:
        for plane in _glimpses(image):
            colours = np.delete(plane, image.alpha, -1)
            for alpha in (plane[..., component] for component in image.alpha):
                if alpha.min() == alpha.max() != opaque(alpha.dtype):
                    continue  # a blank channel or an empty cut-out: the others tell which
                if not _is_mask(alpha, colours):
                    return list(images)
                masked = True
    return [without_alpha(image) if masked else image for image in images]


def opaque(dtype: np.dtype) -> int:
    return np.iinfo(dtype).max if dtype.kind in "ui" else 1


def without_alpha(image: Stored) -> Stored:
    def trimmed(read: Callable[..., np.ndarray]) -> Callable[..., np.ndarray]:
        return lambda *place: np.delete(read(*place), image.alpha, -1)

    if not image.alpha:
        return image
    levels = tuple(level._replace(read=trimmed(level.read)) for level in image.levels)
    components = image.components - len(image.alpha)
    names = tuple(name for c, name in enumerate(image.channels) if c not in image.alpha)
    rest = replace(image, components=components, channels=names, alpha=())
    return replace(rest, read=trimmed(image.read), levels=levels)


def _glimpses(image: Stored) -> Iterator[np.ndarray]:
    """A few planes, thinned out. Of a slide, the middle of its smallest level."""
    count = image.depth * image.frames
    for index in np.linspace(0, count - 1, min(count, _PLANES), dtype=int).tolist():
        if image.levels:
            (width, height), read, _ = image.levels[-1]
            left, top = (max(side - _WINDOW, 0) // 2 for side in (width, height))
            plane = read(index, (left, top, width - left, height - top))
        else:
            plane = image.read(index)
        step = -(-max(plane.shape[:2]) // _SIDE)
        yield plane[::step, ::step]


def _is_mask(alpha: np.ndarray, colours: np.ndarray) -> bool:
    """Opaque, or solid shapes whose edges only fade from opaque to clear."""
    level = alpha / np.float64(opaque(alpha.dtype))
    solid, clear = level >= 0.98, level == 0
    if not ((level >= 0) & (level <= 1)).all() or not solid.any() or (solid | clear).mean() < 1 / 3:
        return False
    if solid.all():
        return True
    from scipy import ndimage
    from skimage.morphology import reconstruction

    # Data has peaks and dips of its own. Those right beside an edge are left by resizing.
    outside = np.pad(clear[1:-1, 1:-1], 1, constant_values=True)[: len(level), : level.shape[1]]
    for height, seeds, slack in ((level, solid, 0), (1 - level, outside, 0.02)):
        gradient = ndimage.maximum_filter(reconstruction(height * seeds, height), 11)
        if (height > gradient + slack).sum() > 0.01 * solid.sum():
            return False
    # Small shapes are a saturated marker, unless the picture is empty around them.
    areas = np.bincount(ndimage.label(level > 0.5)[0].ravel())[1:]
    large = areas[areas >= 0.02 * level.size].sum() >= 0.8 * areas.sum()
    return bool(large or (clear.any() and not np.ptp(colours[clear], axis=0).any()))
