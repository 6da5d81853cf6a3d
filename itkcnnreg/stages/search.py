"""Matching by the direction of edges, which ignores contrast, at any rotation and shift."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import Self

import numpy as np
import torch
from scipy.fft import next_fast_len
from scipy.spatial.transform import Rotation
from torch import Tensor

from ..core.fields import inside, lattice, moved, sample
from ..core.geometry import Grid, affine, rigid
from ..core.image import MaskedImage
from ..core.models import TransformModel
from ..core.optimiser import match_maps
from ..networks.descriptors import in_gradients, orientations
from .matcher import Multiresolution, Pairs, Prepared, distinct, to_array, to_physical, to_tensor

_STARTS = 10  # poses of a search that are optimised


@dataclass
class Gradients(Multiresolution):
    describe: Callable[[Tensor], Tensor] = orientations

    @classmethod
    def of(cls, model: TransformModel, dimension: int, most: int = 1) -> Self:
        return cls(model, most, {2: 32, 3: 16}[dimension])  # each rotation costs a level's pixels

    def prepare(self, images: Sequence[MaskedImage], widths: Sequence[float]) -> list[Prepared]:
        """Tissue is made bright, unless it fills a frame, where no background shows."""
        if not any(image.foreground.fills_frame for image in images):
            images = [image.negated() if image.foreground.dark else image for image in images]
        return super().prepare(images, widths)

    def features(self, level: MaskedImage) -> MaskedImage:
        return replace(level, maps=in_gradients(level.maps))

    def optimise(
        self, fixed: MaskedImage, moving: MaskedImage, starts: np.ndarray, precise: bool
    ) -> np.ndarray:
        if _larger(fixed, moving):
            return np.linalg.inv(self.optimise(moving, fixed, np.linalg.inv(starts), precise))
        grids, extent = [(fixed.grid, moving.grid)], fixed.grid.extent / min(fixed.grid.spacing)
        matrices, wanted = to_tensor(starts, grids, fixed.maps), self.describe(fixed.maps)
        unmoved = torch.eye(len(extent) + 1).expand_as(matrices)
        options = {"extent": extent.tolist(), "tolerance": 0.03 if precise else 0.1}
        for _ in range(2):  # directions turn with the image, so it is described again on the way
            seen = self.describe(_laid(moving.maps, matrices, wanted.shape[2:]))
            step = match_maps(wanted, seen, unmoved, 4, model=self.model, **options).matrices
            matrices = matrices @ step
            if (step - unmoved).abs().max() * extent.max() < 0.6:
                break
        return to_physical(matrices, grids, self.model)

    def score(self, fixed: MaskedImage, moving: MaskedImage, matrices: np.ndarray) -> np.ndarray:
        """The correlation in the overlap, lowered as far as the smaller image lies outside."""
        if _larger(fixed, moving):
            return self.score(moving, fixed, np.linalg.inv(matrices))
        between = to_tensor(matrices, [(fixed.grid, moving.grid)], fixed.maps)
        wanted = self.describe(fixed.maps)
        seen = self.describe(_laid(moving.maps, between, wanted.shape[2:]))
        first, second = wanted[:, :-1] * seen[:, -1:], seen[:, :-1] * wanted[:, -1:]
        both, other = (to_array((each * second).flatten(1).sum(1)) for each in (first, second))
        return both / np.sqrt(other * float(wanted[:, :-1].square().sum()) + 1e-9)

    def rate(self, fixed: MaskedImage, moving: MaskedImage, matrices: np.ndarray) -> np.ndarray:
        """The scores on the finest level of some matrices, which are alike in scale."""
        n = len(fixed.grid.size)
        shrink = abs(np.linalg.det(matrices[0])) ** (-1 / n)
        images = [fixed.flattened(), moving.flattened().scaled(shrink)]
        first, second = (each.levels[-1] for each in self.prepare(images, [self.width(images)] * 2))
        return self.score(first, second, np.diag([*[shrink] * n, 1]) @ matrices)

    def starts(
        self, pairs: Pairs, rotations: tuple[np.ndarray, np.ndarray] | None = None
    ) -> np.ndarray:
        """The best shifts for products of two sets of rotations; first, that of the first two."""
        rows = []
        for fixed, moving in pairs:
            sets = rotations or all_rotations(len(fixed.view.size))
            matrices, scores = _correlate(fixed.levels[0], moving.levels[0], *sets, self.describe)
            count = min(_STARTS, len(scores) // 8 + 1)
            rows.append(matrices[[0, *distinct(matrices, scores, fixed.view, count)]])
        return np.array(rows)


@cache
def all_rotations(dimension: int) -> tuple[np.ndarray, np.ndarray]:
    """Those of a square or a cube, and a lattice of those between. Each set begins with none.

    Their products leave no rotation more than 3° away in 2D, or 17° in 3D, where 71 resamplings
    serve 1,128 of them.
    """
    if dimension == 2:
        turns = rigid(np.arange(64) * np.pi / 32)[:, :2, :2]
        return turns[::16], turns[:16]
    corners = [*itertools.product((0, -30, 30), repeat=3)]
    centres = [p for p in itertools.product((-15, 15, 45), repeat=3) if p.count(45) < 2]
    cube = sorted(Rotation.create_group("O").as_matrix(), key=np.trace, reverse=True)
    return np.array(cube), Rotation.from_rotvec(corners + centres, degrees=True).as_matrix()


def _larger(first: MaskedImage, second: MaskedImage) -> bool:
    return bool(first.grid.extent.prod() > 1.3 * second.grid.extent.prod())


def _laid(maps: Tensor, matrices: Tensor, shape: Sequence[int]) -> Tensor:
    """Edge values go on outward, so that the frame makes no gradient."""
    points = moved(lattice(shape, maps), matrices)
    seen = sample(maps.expand(len(points), *maps.shape[1:]), points)
    seen[:, -1:] *= inside(points, maps)
    return seen


def _correlate(
    fixed: MaskedImage,
    moving: MaskedImage,
    first: np.ndarray,
    second: np.ndarray,
    describe: Callable[[Tensor], Tensor],
) -> tuple[np.ndarray, np.ndarray]:
    """For each rotation of each image, the matrix of their best shift, and its correlation."""
    n, pixel = len(fixed.grid.size), min(fixed.grid.spacing)
    narrow, wide = sorted(image.grid.extent.max() / pixel for image in (fixed, moving))
    # Shifts that leave the two mostly apart may wrap around; they score little either way.
    side = next_fast_len(round(wide + narrow * (0.7 if n == 2 else 0.15)), real=True)
    box = Grid.plain((side,) * n, (pixel,) * n)

    def spectra(image: MaskedImage, rotations: np.ndarray) -> tuple[np.ndarray, Tensor]:
        placed = np.array([affine(r, image.grid.centre - r @ box.centre) for r in rotations])
        laid = _laid(image.maps, to_tensor(placed, [(box, image.grid)], image.maps), box.size)
        return placed, torch.fft.rfftn(describe(laid)[:, :-1], box.size)

    (here, wanted), (there, offered) = spectra(fixed, first), spectra(moving, second)
    matrices, scores = [], []
    for placed, spectrum in zip(here, wanted.conj_physical(), strict=True):
        product = offered[:, 0] * spectrum[0]
        for channel in range(1, len(spectrum)):
            product.addcmul_(offered[:, channel], spectrum[channel])
        heights, peaks = torch.fft.irfftn(product, box.size).flatten(1).max(1)
        shifts = np.tile(np.eye(n + 1), (len(there), 1, 1))
        indices = np.transpose(np.unravel_index(peaks.numpy(), box.size)[::-1])
        shifts[:, :-1, -1] = ((indices + side // 2) % side - side // 2) * pixel
        matrices.append(there @ shifts @ np.linalg.inv(placed))
        scores.append(to_array(heights))
    return np.concatenate(matrices), np.concatenate(scores)
