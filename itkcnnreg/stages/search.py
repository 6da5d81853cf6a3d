"""Matching by gradients and grey levels, with no network: any shift, and in 3D any rotation."""

import itertools
from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from typing import Self

import numpy as np
import torch
from scipy.fft import next_fast_len
from scipy.spatial.transform import Rotation
from torch import Tensor

from ..core.fields import resampled
from ..core.filters import band_pass, gradient, smoothed
from ..core.geometry import Grid, affine
from ..core.image import MaskedImage
from ..core.models import TransformModel
from ..core.optimiser import match_maps
from ..core.similarity import average, standardise
from .matcher import Multiresolution, Pairs, Prepared, distinct, to_array, to_physical, to_tensor

_COARSEST = {2: 48, 3: 16}  # pixels across the view; a search costs their number for each rotation
_STARTS = 12  # poses of a search that are optimised


class Gradients(Multiresolution):
    @classmethod
    def of(cls, model: TransformModel, dimension: int, most: int) -> Self:
        return cls(model, max(most, 1), _COARSEST[dimension])

    def prepare(self, images: Sequence[MaskedImage], widths: Sequence[float]) -> list[Prepared]:
        """Tissue is made bright, unless it fills a frame, where no background shows."""
        if not any(image.foreground.fills_frame for image in images):
            images = [image.negated() if image.foreground.dark else image for image in images]
        return super().prepare(images, widths)

    def features(self, level: MaskedImage) -> MaskedImage:
        """Band-passed grey levels, and edge strength, which ignores contrast."""
        values, mask = standardise(*level.maps.split(1, 1), bright=False), level.maps[:, 1:]
        smooth = smoothed(torch.cat([values, mask], 1), values.shape[2:], 0.5)[:, :1]
        edges = gradient(smooth).square().sum(1, keepdim=True).pow(0.25)
        maps = band_pass(torch.cat([values, edges, mask], 1), 0.6, 2)
        height = average(
            maps[:, :2].abs(), maps[:, :2].square() / maps[:, :2].square().mean().clamp_min(1e-20)
        )
        maps[:, :2] = (maps[:, :2] / (height + 1e-9)).tanh()
        return replace(level, maps=maps)

    def optimise(
        self,
        fixed: MaskedImage,
        moving: MaskedImage,
        starts: np.ndarray,
        model: TransformModel,
        precise: bool,
    ) -> np.ndarray:
        grids, extent = [(fixed.grid, moving.grid)], fixed.grid.extent / min(fixed.grid.spacing)
        options = {"model": model, "extent": extent.tolist(), "tolerance": 0.02 if precise else 0.1}
        matrices = to_tensor(starts, grids, fixed.maps)
        found = match_maps(
            fixed.maps, moving.maps, matrices, 8 if len(starts) > 1 else 20, **options
        )
        return to_physical(found.matrices, grids, model)

    def score(self, fixed: MaskedImage, moving: MaskedImage, matrices: np.ndarray) -> np.ndarray:
        """The correlation in the overlap, lowered as far as the smaller image lies outside."""
        between = to_tensor(matrices, [(fixed.grid, moving.grid)], fixed.maps)
        seen = resampled(moving.maps, between, fixed.maps.shape[2:])
        first, second = fixed.maps[:, :-1] * seen[:, -1:], seen[:, :-1] * fixed.maps[:, -1:]
        products = (first * second, first.square(), second.square())
        both, own, other = (to_array(each.flatten(1).sum(1)) + 1e-9 for each in products)
        scale = np.abs(np.linalg.det(matrices)) * np.prod(
            np.divide(fixed.grid.spacing, moving.grid.spacing)
        )
        totals = (float(each.maps[:, :-1].square().sum()) + 1e-9 for each in (fixed, moving))
        share = np.maximum(own / next(totals), other * scale / next(totals))
        return both / np.sqrt(own * other) * np.sqrt(share.clip(0, 1))

    def starts(self, pairs: Pairs) -> np.ndarray:
        """The best shift at each of 1,128 rotations, which leave none more than 17° away."""
        rows = []
        for fixed, moving in pairs:
            matrices, scores = _correlate(fixed.levels[0], moving.levels[0], *_rotations(), 0.3)
            rows.append(matrices[[0, *distinct(matrices, scores, fixed.view, _STARTS - 1)]])
        return np.array(rows)

    def shifts(self, fixed: Prepared, moving: Prepared, start: np.ndarray) -> np.ndarray:
        """(1, ...): `start` with its best shift."""
        rotations = np.eye(len(start) - 1)[None], start[None, :-1, :-1]
        return _correlate(fixed.levels[1], moving.levels[1], *rotations, 1.0)[0]


@cache
def _rotations() -> tuple[np.ndarray, np.ndarray]:
    """The 24 of a cube, and a body-centred lattice of those between. Each set begins with none.

    Their products cover all rotations, so 71 resamplings serve 1,128 of them.
    """
    corners = [*itertools.product((0, -30, 30), repeat=3)]
    centres = [p for p in itertools.product((-15, 15, 45), repeat=3) if p.count(45) < 2]
    cube = sorted(Rotation.create_group("O").as_matrix(), key=np.trace, reverse=True)
    return np.array(cube), Rotation.from_rotvec(corners + centres, degrees=True).as_matrix()


def _correlate(
    fixed: MaskedImage, moving: MaskedImage, first: np.ndarray, second: np.ndarray, room: float
) -> tuple[np.ndarray, np.ndarray]:
    """For each rotation of each image, the matrix of their best shift, and its correlation.

    The shifts wrap around, once the smaller image lies the share `room` outside the larger.
    """
    n, pixel = len(fixed.grid.size), min(fixed.grid.spacing)
    narrow, wide = sorted(image.grid.extent.max() / pixel for image in (fixed, moving))
    side = next_fast_len(int(np.ceil(wide + room * narrow)), real=True)
    box, axes = Grid.plain((side,) * n, (pixel,) * n), [*range(2, 2 + n)]

    def spectra(image: MaskedImage, rotations: np.ndarray) -> tuple[np.ndarray, Tensor]:
        placed = np.array([affine(r, image.grid.centre - r @ box.centre) for r in rotations])
        maps = image.maps[:, :-1] / (image.maps[:, :-1].norm() + 1e-9)
        maps = resampled(maps, to_tensor(placed, [(box, image.grid)], maps), box.size)
        return placed, torch.fft.rfftn(maps, dim=axes)

    (here, wanted), (there, offered) = spectra(fixed, first), spectra(moving, second)
    matrices, scores = [], []
    for placed, spectrum in zip(here, wanted.conj_physical(), strict=True):
        product = offered[:, 0] * spectrum[0] + offered[:, 1] * spectrum[1]
        heights, peaks = torch.fft.irfftn(product, box.size).flatten(1).max(1)
        shifts = np.tile(np.eye(n + 1), (len(there), 1, 1))
        indices = np.transpose(np.unravel_index(peaks.numpy(), box.size)[::-1])
        shifts[:, :-1, -1] = ((indices + side // 2) % side - side // 2) * pixel
        matrices.append(there @ shifts @ np.linalg.inv(placed))
        scores.append(to_array(heights))
    return np.concatenate(matrices), np.concatenate(scores)
