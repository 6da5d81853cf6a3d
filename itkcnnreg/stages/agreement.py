"""How far images that lie on one grid agree, tile by tile and as a whole, whatever their contrast.

All work on batches of maps (n, channels and a mask, *shape) with square pixels, in 2D and 3D.
"""

import itertools
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from scipy.fft import next_fast_len
from torch import Tensor

from ..core.fields import resampled
from ..core.filters import along, blur, gradient
from ..core.similarity import average, dot, standardise

PIXELS = {2: 64**2, 3: 32**3}  # that the lengths here suit
_TILE = 8  # pixels a side
_REACH = {2: 4, 3: 2}  # pixels that a tile looks around it, about a sixteenth of the whole
_SHARPNESS = {2: 14.0, 3: 28.0}  # log-odds of a tile's shift for each unit of correlation
_FAINT = 0.045  # the energy of a pixel below which a region shows nothing
_STRAYS = 0.3  # the share of tiles that have no counterpart even in a right result
_SETTLED = {2: 1.0, 3: 0.5}  # pixels of motion that tiles measure in full; they understate more


class Tiles(NamedTuple):
    """What the tiles of each pair say. Lengths are in pixels from the middle, in array order."""

    motion: np.ndarray  # (n, ...): the matrix of the affine motion that most of them ask for
    evidence: np.ndarray  # (n,): log-odds that they match where they lie, and not just nearby
    fitted: np.ndarray  # the same after that motion
    weights: np.ndarray  # (n, tiles): each one's share of the tissue
    centres: np.ndarray  # (tiles, dimension + 1)

    @property
    def offset(self) -> np.ndarray:
        """The motion's mean length."""
        lengths = np.linalg.norm(self.centres @ self.motion.mT - self.centres, axis=-1)
        return (self.weights * lengths).sum(1)


def described(maps: Tensor) -> Tensor:
    """Masked grey images as the direction of their edges: without its sign, and then with it."""
    values, mask = maps[:, :1], (maps[:, 1:] > 0.99).float()
    slopes = gradient(torch.cat([standardise(values, mask, bright=False), mask], 1))
    mask = mask * (slopes[:, 1::2].abs().sum(1, keepdim=True) == 0)  # its own edge is none
    slopes = slopes[:, ::2] * mask
    squares = _energy(slopes)
    usual = average(lengths := squares.sqrt(), lengths.sqrt()) + 1e-9
    slopes = slopes * (squares + (usual / 2) ** 2).rsqrt()
    x, y, *z = slopes.square().unbind(1)
    parts = [x - y, *((x + y - 2 * each) / 3**0.5 for each in z)]
    parts += [2 * a * b for a, b in itertools.combinations(slopes.unbind(1), 2)]
    features = torch.cat([torch.stack(parts, 1), 0.7 * slopes], 1)
    return torch.cat([(features - blur(features, 4)) * mask, mask], 1)


def shared(fixed: Tensor, moving: Tensor) -> tuple[Tensor, Tensor]:
    """The features of described maps in their overlap, with one polarity."""
    first, second, n = fixed[:, :-1] * moving[:, -1:], moving[:, :-1].clone(), fixed.ndim - 2
    signs = (first[:, -n:] * second[:, -n:]).flatten(1).sum(1).sign()
    second[:, -n:] *= signs.view(-1, *[1] * (n + 1))
    return first, second


def feature_correlation(first: Tensor, second: Tensor) -> tuple[Tensor, Tensor]:
    """Of shared features around each pixel, and up to 1 where either shows anything."""
    sums = [(first * second).sum(1, keepdim=True), _energy(first), _energy(second)]
    both, *each = blur(torch.cat(sums, 1), _TILE / 4).unbind(1)
    weights = (torch.maximum(*each) / (3 * _FAINT)).clamp_max(1)
    return both * ((each[0] + _FAINT) * (each[1] + _FAINT)).rsqrt(), weights


def match_tiles(first: Tensor, second: Tensor, followed: int | None = None) -> Tiles:
    """Let each tile of shared features find its own best match nearby.

    For the first `followed` pairs, by default all, they go on from there while that fits better.
    """
    tiles, n = _match_once(first, second), first.ndim - 2
    unit = np.diag([*np.divide(first.shape[2:], 2), 1])[:, [*range(n)[::-1], n]]
    active, best = np.flatnonzero(tiles.offset[:followed] > _SETTLED[n]), tiles.fitted.copy()
    for _ in range(3):
        if not len(active):
            break
        matrices = first.new_tensor(np.linalg.inv(unit) @ tiles.motion[active] @ unit)
        further = _match_once(first[active], resampled(second[active], matrices))
        better = further.fitted > 0.85 * best[active]  # resampling blurs a little
        best[active] = further.fitted
        tiles.motion[active[better]] @= further.motion[better]
        active = active[better & (further.offset > _SETTLED[n] / 2)]
    return tiles


def _match_once(first: Tensor, second: Tensor) -> Tiles:
    n, reach = first.ndim - 2, _REACH[first.ndim - 2]
    wanted, offered, size = _tiled(first), _tiled(second, reach), (_TILE + 2 * reach,) * n
    shape, within = wanted.shape[2 : 2 + n], _windows(reach)
    kernels, slide = wanted.reshape(-1, 1, *[_TILE] * n), F.conv2d if n == 2 else F.conv3d
    sums = slide(offered.reshape(1, -1, *size), kernels, groups=len(kernels))
    sums = sums.reshape(*first.shape[:2], -1).sum(1)
    there = _tiled(_energy(second), reach).reshape(-1, 1, *size)
    for axis in range(2, 2 + n):
        there = along(there, axis, within)
    here = _tiled(_energy(first))[:, 0].flatten(-n).sum(-1, keepdim=True)
    sums, here, there = (e.reshape(len(first), shape.numel(), -1) for e in (sums, here, there))
    floor = _FAINT * _TILE**n
    correlations = sums * ((here + floor) * (there + floor)).rsqrt()
    odds = (correlations * _SHARPNESS[n]).softmax(-1) * correlations.shape[-1]
    weights = (torch.minimum(here[..., 0], there.mean(-1)) / (3 * floor)).clamp_max(1)
    centres = _indices(tuple(shape)) * _TILE
    return _vote(odds.numpy(), weights.numpy(), centres - centres.mean(0))


def _vote(odds: np.ndarray, weights: np.ndarray, places: np.ndarray) -> Tiles:
    """From the odds (n, tiles, shifts) of each shift, fit a motion by expectation-maximisation."""
    n, shares = places.shape[1], weights / (weights.sum(1, keepdims=True) + 1e-6)
    reach, middle = _REACH[n], (shares @ places)[:, None]
    centres = places - middle
    shifts = _indices((2 * reach + 1,) * n) - reach
    moments = np.c_[np.ones(len(shifts), "f"), shifts, np.square(shifts).sum(1)]
    terms = np.concatenate([centres, np.ones_like(centres[..., :1])], -1)

    def near(moves: np.ndarray, spread: float) -> np.ndarray:
        """The prior of each shift, about the move of its tile."""
        logs = np.empty((*moves.shape[:2], n + 2), np.float32)
        logs[..., 0] = np.square(moves).sum(-1) + 2 * n * spread**2 * np.log(2.507 * spread)
        logs[..., 1:-1], logs[..., -1] = -2 * moves, 1
        priors = logs @ (moments.T / np.float32(-2 * spread**2))
        return np.exp(np.maximum(priors, -30, out=priors), out=priors)

    def evidence(moves: np.ndarray) -> np.ndarray:
        """What lies out of reach has even odds."""
        ratios = 1 + np.vecdot(beyond_even, near(moves, 0.6 * reach**0.5))
        return (weights * np.log(_STRAYS + (1 - _STRAYS) * ratios.clip(0))).sum(1)

    beyond_even = odds - 1
    moves = unmoved = np.zeros_like(centres)
    for spread in np.geomspace(0.7 * reach, 0.6 * reach**0.5, 6).tolist():
        sums = (odds * near(moves, spread)) @ moments
        means = sums[..., 1:] / (sums[..., :1] + 1e-9)
        variances = (means[..., -1] - np.square(means[..., :-1]).sum(-1)) / n
        # A tile that could lie anywhere near, as on a straight edge, says little.
        sure = (1 - variances / spread**2).clip(0.3, 1)[..., None]
        weighted = (terms * (weights * sums[..., 0] / (sums[..., 0] + 0.5))[..., None]).mT
        normal = weighted @ (terms * sure) + np.diag([_TILE**2] * n + [0.3]).astype("f")
        motion = np.linalg.solve(normal, weighted @ (means[..., :-1] - moves * (1 - sure)))
        moves = terms @ motion
    matrices = np.tile(np.eye(n + 1), (len(odds), 1, 1))
    matrices[:, :n] += motion.mT
    matrices[:, :n, n] -= (middle @ motion[:, :n])[:, 0]
    centres = np.c_[places, np.ones(len(places))]
    return Tiles(matrices, evidence(unmoved), evidence(moves), shares, centres)


def correlate(fixed: Tensor, moving: Tensor) -> tuple[np.ndarray, np.ndarray]:
    """Of one described map with each of several, at shifts of up to a third; and those shifts."""
    n, reach = fixed.ndim - 2, np.array(fixed.shape[2:]) // 3
    size = [next_fast_len(int(side), real=True) for side in fixed.shape[2:] + reach]
    a, b = (torch.fft.rfftn(torch.cat([e, _energy(e[:, :-1])], 1), size) for e in (fixed, moving))
    products = a[:, :-2].conj() * b[:, :-2]
    parts = [products[:, :-n].sum(1), products[:, -n:].sum(1)]
    parts += [a[:, -1].conj() * b[:, -2], a[:, -2].conj() * b[:, -1]]
    steps = [np.arange(-each, each + 1) for each in reach]
    sums = torch.fft.irfftn(torch.stack(parts), size).numpy()[..., *np.ix_(*steps)]
    # A small overlap correlates well by chance, so it counts as half of the first one's at least.
    energies = np.maximum(sums[2:], sums[2:, :1, *(slice(r, r + 1) for r in reach)] / 2)
    heights = (sums[0] + np.abs(sums[1])) / np.sqrt(energies.clip(0).prod(0) + 1e-6)
    return heights, np.stack(np.meshgrid(*steps, indexing="ij"), -1)


def peak(heights: np.ndarray, allowed: np.ndarray | bool = True) -> float:
    """The greatest correlation among the `allowed` shifts, as it would be between the pixels."""
    open_ = np.where(allowed, heights, 0)
    at: Any = np.unravel_index(open_.argmax(), open_.shape)
    top, gain = float(open_.max()), 0.0
    for axis, index in enumerate(at):
        line = heights[*at[:axis], max(index - 1, 0) : index + 2, *at[axis + 1 :]]
        if len(line) == 3 and top > max(line[0], line[2], 0):
            gain += float((line[0] - line[2]) ** 2 / (8 * (2 * top - line[0] - line[2])))
    return top + gain


def second_piece(fixed: Tensor, moving: Tensor) -> float:
    """How much better the worse half of one described pair fits at a shift of its own."""
    first, second = shared(fixed, moving)
    own, weights = feature_correlation(first, second)
    total = weights.sum() + 1e-6
    worse = fixed * moving[:, -1:] * (own < (own * weights).sum() / total)
    (heights,), shifts = correlate(worse, moving)
    far = np.linalg.norm(shifts, axis=-1) >= 0.8 * _REACH[fixed.ndim - 2]
    shift = shifts.reshape(far.size, -1)[np.where(far, heights, -1).argmax()]
    other, _ = feature_correlation(first, second.roll((-shift).tolist(), [*range(2, fixed.ndim)]))
    return float((weights * (other - own.relu() - 0.15).relu()).sum() / total)


def _energy(features: Tensor) -> Tensor:
    return dot(features, features)[:, None]


def _tiled(maps: Tensor, margin: int = 0) -> Tensor:
    """(n, channels, *tiles, *their pixels), with a margin around each."""
    maps = F.pad(maps, [margin + (-s % _TILE + k) // 2 for s in maps.shape[:1:-1] for k in (0, 1)])
    for axis in range(2, maps.ndim):
        maps = maps.unfold(axis, _TILE + 2 * margin, _TILE)
    return maps


@cache
def _windows(reach: int) -> Tensor:
    """The matrix that sums a tile's length of a line at each shift."""
    steps = torch.arange(_TILE + 2 * reach) - torch.arange(2 * reach + 1)[:, None]
    return ((steps >= 0) & (steps < _TILE)).float()


def _indices(shape: tuple[int, ...]) -> np.ndarray:
    return np.indices(shape, np.float32).reshape(len(shape), -1).T
