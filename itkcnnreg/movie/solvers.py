"""Fitting frames to a template: a search for the shift, an affine, and a field.

Matrices and fields are in the networks' coordinates, from the template to a frame. A field is a sum
of cosines, whose amounts are (frames, dimension, waves).
"""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ..core.fields import lattice, moved, pixel, targets
from ..core.filters import along, blur, gradient, halved, resize
from ..core.geometry import Grid
from ..core.models import TransformModel
from ..core.optimiser import gauss_newton
from .features import COARSEST

_SLIGHT = 0.1  # pixels of a level: a field that moves less is not worth having
_CELL = 5  # pixels a side whose pull is summed, and that are held out together
_WAVES, _CELLS_A_WAVE = 500, 2
_STIFFNESSES = 10.0 ** np.arange(2, -2.1, -0.5)
_NEAR = 0.07  # of the width
_EVEN = 0.2  # of the usual variance, which no pixel is taken to be below
_LIT = 10.0  # times the usual change of brightness around a pixel
_OUTLIER = 12.0  # times the usual squared residual, at which a pixel has half its say


def laid(maps: Tensor, matrices: Tensor, amounts: Tensor | None, grid: Grid) -> Tensor:
    """Masked maps of frames on the template, where both are zero beyond a frame."""
    shape = maps.shape[2:]
    points = lattice(shape, maps) if amounts is None else targets(field_of(amounts, grid), shape)
    return F.grid_sample(maps, moved(points, matrices).movedim(1, -1), align_corners=False)


def field_of(amounts: Tensor, grid: Grid) -> Tensor:
    """On nodes that are half a cell of `grid`, the finest level, apart."""
    nodes = tuple(2 * side for side in _cells(grid))
    waves = _waves(nodes, tuple(grid.extent[::-1]))[0][: amounts.shape[2]]
    return (amounts @ waves).view(*amounts.shape[:2], *nodes)


def search(
    template: Tensor, features: Tensor, expected: Tensor, reach: float | None = None
) -> tuple[Tensor, Tensor]:
    """The best shift of each frame, as a matrix, and the log of its lead over any other.

    One that is far from the `expected` shift (n, dimension) must be twice as good as a near one,
    and none lies beyond any `reach`, in pixels.
    """
    shape, n = features.shape[2:], features.ndim - 2
    axes, power = tuple(range(2, 2 + n)), blur(template.square(), COARSEST)
    # A cell that is seldom active is faint in the mean, and must not lose to a busier one.
    template = template * (power + power.mean(axes, keepdim=True) + 1e-20).rsqrt()
    product = torch.fft.rfftn(template, dim=axes).conj() * torch.fft.rfftn(features, dim=axes)

    def gaps(places: Tensor) -> list[Tensor]:
        """Along each axis, in pixels and around the edges, from places (n, axes)."""
        lines = [
            (torch.arange(s) - at[:, None] + s / 2) % s - s / 2
            for at, s in zip(places.T, shape, strict=True)
        ]
        return [e.view(-1, *[1] * k, shape[k], *[1] * (n - 1 - k)) for k, e in enumerate(lines)]

    sides = torch.tensor(shape)
    centres = expected.flip(1) * sides / 2
    near = math.prod((-((each / (_NEAR * max(shape))) ** 2) / 2).exp() for each in gaps(centres))
    prior = 1 + near if reach is None else near * (sum(e**2 for e in gaps(centres)) <= reach**2)
    heights = (torch.fft.irfftn(product, shape, axes)[:, 0] * prior).flatten(1)
    top, at = heights.max(1)
    places = torch.stack(torch.unravel_index(at, shape), 1)
    matrices = torch.eye(n + 1).repeat(len(top), 1, 1)
    shifts = (places - centres + sides / 2) % sides - sides / 2 + centres
    matrices[:, :-1, -1] = (2 * shifts / sides).flip(1)
    summit: Any = math.prod((each.abs() <= COARSEST + 1).float() for each in gaps(places))
    second = (heights * (1 - summit.flatten(1))).amax(1)
    return matrices, (top.clamp_min(1e-9) / second.clamp_min(1e-9)).log().clamp_max(3)


@dataclass
class Level:
    """What the solvers know of the template at one resolution."""

    grid: Grid
    finest: Grid
    halves: Tensor  # (2, 1, *shape): the means of two sets of frames, which share no noise
    unrest: Tensor  # (1, 1, *shape): their variance about that, from noise and from activity
    stiffness: float = math.inf

    @cached_property
    def clarity(self) -> float:
        """The correlation of the halves."""
        first, second = self.halves.flatten(1)
        return float(F.cosine_similarity(first, second, dim=0, eps=1e-20))

    def fit_linear(
        self,
        template: Tensor,
        maps: Tensor,
        matrices: Tensor,
        model: TransformModel,
        steps: int,
        tolerance: float,
    ) -> tuple[Tensor, Tensor, Tensor]:
        """The matrices, the frames' correlations, and the covariance of the matrices' entries."""
        terms, normal = self._affine
        spreads = list[Tensor]()

        def linearise(matrices: Tensor, *data: Tensor) -> tuple[Tensor, Tensor, Tensor]:
            pulls, similarity = self._pulls(
                data[0], data[1], laid(data[2], matrices, None, self.finest)
            )
            # What is left of the cells' pulls scatters as noise and activity make them.
            moments = (pulls[:, :, None] * terms).flatten(1, 2)
            right = moments.sum(2)
            fitted = (right @ self._inverse).view(len(right), -1, len(terms)) @ terms
            left = pulls - torch.einsum("ijc,njc->nic", self._curvature, fitted)
            moments = (left[:, :, None] * terms).flatten(1, 2)
            spreads.append(moments @ moments.mT)
            rows.append(data[3])
            return normal.expand(len(right), -1, -1), right, similarity

        rows: list[Tensor] = []
        data = template, self._slopes(template), maps, torch.arange(len(maps))
        extent = (self.grid.extent / min(self.grid.spacing)).tolist()
        found = gauss_newton(linearise, matrices, data, model, extent, steps, tolerance)
        spread = spreads[0]
        for chosen, later in zip(rows[1:], spreads[1:], strict=True):
            spread[chosen] = later
        return found.matrices, found.similarity, self._inverse @ spread @ self._inverse

    def fit_field(
        self, template: Tensor, maps: Tensor, matrices: Tensor, amounts: Tensor, steps: int
    ) -> Tensor:
        if math.isinf(self.stiffness):
            return amounts
        slopes, (waves, penalty), amounts = self._slopes(template), self._field, amounts.clone()
        own = amounts[:, :, : len(waves)]
        for _ in range(steps):
            seen = laid(maps, matrices, amounts, self.finest)
            pulls, _ = self._pulls(template, slopes * _unlit(template, seen), seen)
            right = (pulls @ waves.T).flatten(1) - self.stiffness * penalty * own.flatten(1)
            own += (right @ self._gains).view(own.shape)
        return amounts

    def choose_stiffness(
        self, template: Tensor, maps: Tensor, matrices: Tensor, amounts: Tensor | None
    ) -> float:
        """Fit fields to the white cells of a chessboard, and keep the stiffness that best predicts
        the black ones. A cell's noise or activity says nothing of its neighbours.

        Returns the share of the black cells' mismatch that this explains.
        """
        seen = laid(maps, matrices, amounts, self.finest)
        pulls, (waves, penalty) = (
            self._pulls(template, self._slopes(template), seen)[0],
            self._field,
        )
        if amounts is not None:  # as if no field had been taken out yet
            so_far = amounts[:, :, : len(waves)] @ waves
            pulls = pulls + torch.einsum("ijc,njc->nic", self._curvature, so_far)
        white = torch.from_numpy(np.indices(_cells(self.grid)).sum(0).ravel() % 2 == 0)
        normal, right = self._normal(waves, white), (pulls * white @ waves.T).flatten(1)
        black, curvature, gains = pulls[..., ~white], self._curvature[..., ~white], [0.0]
        sizes, pixels = [0.0], torch.tensor(self.grid.size).view(-1, 1) / 2
        edges = curvature.diagonal().sum(1) + 1e-20
        for stiffness in _STIFFNESSES.tolist():
            factor = torch.linalg.cholesky(normal + torch.diag(stiffness * penalty))
            moves = torch.cholesky_solve(right.T, factor).T.reshape(*pulls.shape[:2], -1)
            moves = moves @ waves[:, ~white]
            cost = torch.einsum("nic,ijc,njc->", moves, curvature, moves)
            gains.append(float(2 * (moves * black).sum() - cost))
            sizes.append(float((moves * pixels).square().sum(1).mean(0) @ edges / edges.sum()))
            if gains[-1] < gains[-2]:
                break
        self.stiffness = [math.inf, *_STIFFNESSES.tolist()][best := int(np.argmax(gains))]
        vars(self).pop("_gains", None)
        mismatch = torch.einsum("nic,ijc,njc->", black, self._looseness[..., ~white], black)
        return gains[best] * (sizes[best] > _SLIGHT**2) / (float(mismatch) + 1e-30)

    def _pulls(self, template: Tensor, slopes: Tensor, seen: Tensor) -> tuple[Tensor, Tensor]:
        """(n, dimension, cells): how each cell would move a frame; and the frames' correlations."""
        values, mask = seen[:, :1], seen[:, 1:]
        wanted = template * mask
        a, b = wanted.flatten(1), values.flatten(1)
        both, own, other = (torch.linalg.vecdot(*pair) + 1e-20 for pair in ((a, b), (a, a), (b, b)))
        residual = wanted - values
        usual = (own + other - 2 * both).relu() / mask.flatten(1).sum(1).clamp_min(1) + 1e-3
        scale = (_OUTLIER * usual).view(-1, *[1] * (seen.ndim - 1))
        residual = residual * scale / torch.addcmul(scale, residual, residual)
        return self._pooled(slopes * residual), both / (own * other).sqrt()

    def _slopes(self, maps: Tensor) -> Tensor:
        """Times each pixel's weight."""
        return gradient(maps) * (self._weights / pixel(maps))

    @cached_property
    def _weights(self) -> Tensor:
        usual = self.unrest[self.unrest > 0].mean().nan_to_num(1) + 1e-3
        return usual / (self.unrest + _EVEN * usual)

    def _pooled(self, maps: Tensor) -> Tensor:
        for axis, count in reversed(list(enumerate(_cells(self.grid), 2))):
            maps = along(maps, axis, _boxes(maps.shape[axis], count))
        return maps.flatten(2)

    @cached_property
    def _curvature(self) -> Tensor:
        """(dimension, dimension, cells): of the mismatch. Noise would add to one mean's own."""
        first, second = self._slopes(self.halves) * self._weights.rsqrt()
        both = self._pooled(first[:, None] * second[None]).permute(2, 0, 1)
        mean = (first + second) / 2
        whole = self._pooled(mean[:, None] * mean[None]).permute(2, 0, 1)
        values, vectors = torch.linalg.eigh(0.4 * (both + both.mT) + 0.2 * whole)
        return (vectors * values.relu()[:, None] @ vectors.mT).permute(1, 2, 0).contiguous()

    @cached_property
    def _looseness(self) -> Tensor:
        curvature = self._curvature.permute(2, 0, 1)
        floor = torch.diag(0.1 * curvature.mean(0).diagonal() + 1e-9)
        return torch.linalg.inv(curvature + floor).permute(1, 2, 0)

    @cached_property
    def _affine(self) -> tuple[Tensor, Tensor]:
        """Each cell's coordinates and 1, and the normal matrix."""
        points = lattice(_cells(self.grid), self.halves)[0].flatten(1)
        terms = torch.cat([points, torch.ones_like(points[:1])])
        return terms, self._normal(terms, slice(None))

    @cached_property
    def _inverse(self) -> Tensor:
        normal = self._affine[1]
        return torch.linalg.inv(normal + torch.diag(1e-3 * normal.diagonal() + 1e-6))

    @cached_property
    def _field(self) -> tuple[Tensor, Tensor]:
        """The waves at the cells, and the penalty of each along each axis."""
        cells = _cells(self.grid)
        waves, numbers = _waves(cells, tuple(self.finest.extent[::-1]), _cells(self.finest))
        count = max(min(len(waves), math.prod(cells) // _CELLS_A_WAVE), 1)
        lengths = torch.from_numpy(self.grid.extent / self.grid.extent.max()).float().square()
        strength = (self._curvature.diagonal().sum(0) / lengths).mean() + 1e-9
        penalty = (numbers[:count] + 0.3) ** 3 / 1000
        return waves[:count], (strength * lengths[:, None] * penalty).flatten()

    @cached_property
    def _gains(self) -> Tensor:
        waves, penalty = self._field
        normal = self._normal(waves, slice(None)) + torch.diag(self.stiffness * penalty)
        return torch.cholesky_inverse(torch.linalg.cholesky(normal))

    def _normal(self, terms: Tensor, cells: Tensor | slice) -> Tensor:
        terms, curvature = terms[:, cells], self._curvature[..., cells]
        blocks = (curvature[:, :, None] * terms) @ terms.T
        return blocks.permute(0, 2, 1, 3).reshape(len(blocks) * len(terms), -1)


def _unlit(template: Tensor, seen: Tensor) -> Tensor:
    """1, and 0 around anything that has lit up. What motion takes from one side it adds to the
    other, but activity only adds."""
    half = halved(seen.shape[2:])
    added = resize(seen[:, :1] - template * seen[:, 1:], half, 2.0)
    usual = added.flatten(1).abs().median(1).values.view(-1, *[1] * (seen.ndim - 1)) + 1e-3
    lit = blur((added.abs() / usual - _LIT).relu(), 2.5)
    return resize(1 / (1 + (5 * lit) ** 2), seen.shape[2:])


def no_field(count: int, grid: Grid) -> Tensor:
    waves = _waves(_cells(grid), tuple(grid.extent[::-1]), _cells(grid))[0]
    return torch.zeros(count, len(grid.size), len(waves))


def _cells(grid: Grid) -> tuple[int, ...]:
    counts = np.rint(grid.extent / min(grid.spacing) / _CELL).clip(2, grid.size)
    return tuple(counts[::-1].astype(int).tolist())


@lru_cache(32)
def _boxes(side: int, count: int) -> Tensor:
    return (torch.arange(side) * count // side == torch.arange(count)[:, None]).float()


@lru_cache(16)
def _waves(
    shape: Sequence[int], extent: Sequence[float], cells: Sequence[int] | None = None
) -> tuple[Tensor, Tensor]:
    """The longest cosines that `cells` can hold, (waves, points), and their wave numbers."""
    cells = cells or [side // 2 for side in shape]
    orders = np.array(list(itertools.product(*map(range, cells))))
    numbers = np.linalg.norm(orders * max(extent) / extent, axis=1)
    kept = np.argsort(numbers, kind="stable")[:_WAVES]
    waves = torch.ones(len(kept), 1)
    for order, side in zip(torch.from_numpy(orders[kept]).T, shape, strict=True):
        line = torch.cos(math.pi * order[:, None] * (torch.arange(side) + 0.5) / side)
        waves = (waves[:, :, None] * line[:, None]).flatten(1)
    return waves, torch.from_numpy(numbers[kept]).float()
