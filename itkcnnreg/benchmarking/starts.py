"""The help that another program gets with 2D images, as a careful user of it would give.

That is grey images with the background taken off, square pixels of one size and, if it only
optimises locally, a start from the tissue's centre and the best coarse turn.
"""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
import SimpleITK as sitk
from scipy import ndimage as ndi

from ..core.foreground import find_foreground
from ..core.geometry import Grid, rigid, to_image
from ..core.grey import resize, to_grey
from ..core.resample import resample
from .linear_peers import Match

TURNS = 36  # from which a start is chosen, where images may lie at any angle


def cleaned(image: sitk.Image) -> np.ndarray:
    """From 0 to 1, with the tissue bright on zero."""
    found, grey = find_foreground(image), to_grey(image)
    signal = grey - found.background_at(*map(np.arange, image.GetSize()))
    signal *= np.sign((signal**3).sum(dtype=float))
    if found.fills_frame:  # then there is no background, and what is darker counts too
        signal -= np.quantile(signal, 0.001)
    return (signal / (np.quantile(signal, 0.999) or 1)).clip(0, 1).astype(np.float32)


def matched(
    match: Match, fixed: np.ndarray, moving: np.ndarray, turns: int, own: Sequence[np.ndarray] = ()
) -> np.ndarray:
    """The matrix between the pixels of cleaned images. `turns` is 0 if `match` needs no start.

    `own` are more starts to choose from.
    """
    start = _start(fixed, moving, turns, own) if turns else np.eye(3)
    laid = _moved(moving, start, fixed.shape) if turns else moving
    return start @ match(*map(sitk.GetImageFromArray, (fixed, laid)))


def pair_matcher(
    match: Match, fixed: sitk.Image, moving: sitk.Image, turns: int
) -> Callable[[], np.ndarray]:
    """`matched` between physical spaces, for images as they come. They are cleaned at once."""
    pixel, arrays, matrices = min(fixed.GetSpacing()), [], []
    for image in (fixed, moving):
        grid = Grid.of(image)
        square = grid.upright.finer(np.divide(grid.upright.spacing, pixel))
        laid = resample(to_image(cleaned(image), grid), square, sitk.TranslationTransform(2))
        arrays.append(sitk.GetArrayFromImage(laid))
        matrices.append(square.matrix)
    found = partial(matched, match, arrays[0], arrays[1], turns, [np.linalg.solve(*matrices[::-1])])
    return lambda: matrices[1] @ found() @ np.linalg.inv(matrices[0])


def _moved(image: np.ndarray, matrix: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    return ndi.affine_transform(image, matrix[[1, 0, 2]][:, [1, 0, 2]], 0, shape, order=1)


def _start(
    fixed: np.ndarray, moving: np.ndarray, turns: int, own: Sequence[np.ndarray]
) -> np.ndarray:
    """Centre on centre, at the turn with the best correlation on copies of a quarter the size."""
    images = fixed, moving
    here, there = (np.flip(ndi.center_of_mass(image > 0.15)) for image in images)
    starts = [*rigid(np.arange(turns) * 2 * np.pi / turns, there) @ rigid(0, -here), *own]
    small = [resize(image, tuple(n // 4 for n in image.shape[::-1])) for image in images]
    first, second = (
        Grid.plain(image.shape[::-1]).resized(copy.shape[::-1]).matrix
        for image, copy in zip(images, small, strict=True)
    )
    laid = (_moved(small[1], np.linalg.inv(second) @ s @ first, small[0].shape) for s in starts)
    return starts[np.argmax([(small[0] * each).sum() for each in laid])]
