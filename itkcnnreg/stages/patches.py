"""Taking a linear match on to full resolution, on a few small patches of two large images."""

from typing import NamedTuple, Self

import cv2
import numpy as np
import SimpleITK as sitk
import torch
from scipy import ndimage as ndi
from scipy.linalg import expm

from ..core.foreground import Foreground
from ..core.geometry import Grid, move, rigid
from ..core.grey import resize, to_grey
from ..core.models import RIGID, TransformModel
from ..io.series import Series
from .intensities import ALIKE, refine_laid

LARGE = 400  # pixels across the tissue, from which this improves on the networks' views
_SIDE, _CELLS = 64, 4  # of a patch, and patches along each axis
_STEP = 3  # how much finer each round is
_FEWEST = 5  # patches that must be alike
_SCATTER = 0.7  # pixels: patches that disagree more than this with one pose show no rigid motion


class Sheet(NamedTuple):
    """One section."""

    full: Series
    small: Series  # its overview
    foreground: Foreground


@torch.inference_mode()
def refine_on_patches(
    fixed: Sheet, moving: Sheet, matrix: np.ndarray, model: TransformModel = RIGID
) -> tuple[np.ndarray, float]:
    """Improve `matrix` for as long as the images agree. Also the finest pixel at which they did."""
    finest = max(min(each.full.grids[0].spacing) for each in (fixed, moving))
    channel = fixed.foreground.channel
    coarsest = 2 * fixed.foreground.half_width / _SIDE / _CELLS
    rounds = max(int(np.ceil(np.log(coarsest / finest) / np.log(_STEP) - 0.2)), 0) + 1
    small = _Grey.of(fixed.small[0], channel)
    centres = _places(small, fixed.foreground, moving.foreground, matrix)
    if len(centres) < _FEWEST:
        return matrix, np.inf
    # All of the first image is cut before the second is read, so that only one is ever held.
    sizes = np.geomspace(finest, coarsest, rounds)[::-1].tolist()
    firsts = [_patches(fixed.full, small, channel, centres, size, np.eye(3)) for size in sizes]
    small, reached = _Grey.of(moving.small[0], moving.foreground.channel), np.inf
    for size, first in zip(sizes, firsts, strict=True):
        second = _patches(moving.full, small, moving.foreground.channel, centres, size, matrix)
        found = refine_laid(first, second, 5)
        shifts = found.matrices[:, :2, 2].double().numpy() * _SIDE / 2
        good = (found.similarity.numpy() > ALIKE) & (np.abs(shifts) < 5).all(1)
        if good.sum() < max(_FEWEST, len(good) / 2):
            break
        information = found.information[good].numpy()
        step, scatter = _fit(centres[good] / size, shifts[good], information, model)
        if scatter > _SCATTER:
            break
        step[:2, 2] *= size
        matrix, reached = matrix @ step, size
    return matrix, reached


class _Grey(NamedTuple):
    pixels: np.ndarray
    grid: Grid

    @classmethod
    def of(cls, image: sitk.Image, channel: int | None) -> Self:
        return cls(to_grey(image, channel), Grid.of(image))

    def shrunk(self, pixel: float) -> "_Grey":
        """To the means of whole blocks, of about this size."""
        factors = np.clip(np.round(pixel / np.array(self.grid.spacing)), 1, self.grid.size)
        if factors.max() == 1:
            return self
        size = tuple((self.grid.size // factors).astype(int).tolist())
        width, height = (size * factors).astype(int).tolist()
        means = cv2.resize(self.pixels[:height, :width], size, interpolation=cv2.INTER_AREA)
        return _Grey(means, self.grid.window((0, 0), (width, height)).resized(size))


def _places(small: _Grey, found: Foreground, other: Foreground, matrix: np.ndarray) -> np.ndarray:
    """In each cell over the tissue, the physical point with the most detail that both show."""
    grid = small.grid.with_pixel(max(found.half_width / 100, *small.grid.spacing))
    grey = resize(small.pixels, grid.size)
    detail = np.abs(grey - ndi.uniform_filter(grey, 5))
    detail = ndi.uniform_filter(np.minimum(detail, np.quantile(detail, 0.97)), 9)[::3, ::3].ravel()
    points = grid.points[::3, ::3].reshape(-1, 2)
    for each, seen in ((found, points), (other, move(matrix, points))):
        seen = move(np.linalg.inv(each.grid.frame), seen)
        detail *= np.abs(seen).max(1) < 0.93
        if each.mask:
            mask = ndi.minimum_filter(each.mask.pixels((96, 96)), 7)
            detail *= mask[*((seen.T[::-1] + 1) * 48).astype(int).clip(0, 95)]
    low, high = found.outline.min(0), found.outline.max(0)
    cells = np.floor((points - low) / (high - low + 1e-30) * _CELLS)
    cells = np.where(((cells >= 0) & (cells < _CELLS)).all(1), cells @ [_CELLS, 1], -1)
    places, least = [], 0.3 * detail.max()
    for cell in range(_CELLS**2):
        within = detail * (cells == cell)
        places += [points[within.argmax()]] if within.max() > least else []
    return np.array(places)


def _patches(
    full: Series,
    small: _Grey,
    channel: int | None,
    centres: np.ndarray,
    pixel: float,
    matrix: np.ndarray,
) -> torch.Tensor:
    """(n, 2, side, side): the image where `matrix` takes each patch, and 1 where it reaches."""
    own, cuts, square = full.grids[0], [], Grid.plain((_SIDE, _SIDE), (pixel, pixel))
    reduced = small.shrunk(pixel) if pixel >= min(small.grid.spacing) else None
    for place in matrix @ rigid(0, centres - square.centre):
        source = reduced
        if source is None:
            box = own.box_around(move(place, square.padded(2).corners))
            source = _Grey.of(full.region(0, box or (0, 0, 1, 1)), channel).shrunk(pixel)
        indices = (source.grid.inverse @ place @ square.matrix)[:2]
        flags = cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP
        cuts.append(
            cv2.warpAffine(source.pixels, indices, square.size, None, flags, borderValue=np.nan)
        )
    values = torch.from_numpy(np.stack(cuts))[:, None]
    valid = values.isfinite().float()
    return torch.cat([(values - values.nanmean((2, 3), keepdim=True)).nan_to_num(), valid], 1)


def _fit(
    points: np.ndarray, shifts: np.ndarray, information: np.ndarray, model: TransformModel
) -> tuple[np.ndarray, float]:
    """The small motion behind the shifts, and their usual distance from it."""
    middle = points.mean(0)
    generators = model.generators(2)
    rows = np.einsum("pij,nj->nip", generators[:, :2], np.c_[points - middle, np.ones(len(points))])
    # A patch of parallel lines knows its shift only across them.
    sureness = np.linalg.inv(np.linalg.inv(information.astype(float))[:, 1:, 1:])
    sureness /= np.trace(sureness, axis1=1, axis2=2)[:, None, None]
    misses = np.zeros(len(points))
    for _ in range(5):
        outlying = 1 + (misses / (2 * np.median(misses) + 0.01)) ** 2
        weighted = rows.mT @ sureness / outlying[:, None, None]
        normal, pull = (weighted @ rows).sum(0), (weighted @ shifts[..., None]).sum(0)[:, 0]
        step = np.linalg.lstsq(normal, pull)[0]
        left = shifts - rows @ step
        misses = np.sqrt(2 * np.einsum("ni,nij,nj->n", left, sureness, left).clip(0))
    motion = rigid(0, middle) @ expm(np.tensordot(step, generators, 1)) @ rigid(0, -middle)
    return motion, float(np.median(misses))
