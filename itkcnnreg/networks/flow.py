"""What two images say, node by node, of the displacement that remains between them."""

import torch
from torch import Tensor

from ..core.fields import pixel
from ..core.filters import blur, gradient, resize
from ..core.similarity import average
from .pyramid import Level

CHANNELS = {2: 22, 3: 30}
_POOL, _WINDOW = 1.1, 1.5  # a node's reach in pixels, and that of a local correlation in nodes
_FLAT = 1e-3  # a variance that counts as no contrast


def flow_features(level: Level, field: Tensor, coarseness: int) -> Tensor:
    """A network's input (n, CHANNELS, *nodes), where `field` has brought the images so far.

    Convolutions are slow to learn products of two images, so they are given the terms that optical
    flow is made of, both for equal greys and for any local change of contrast.
    """
    fixed, (moving, weights) = level.fixed[:, :1], level.seen(field)
    fixed, moving = fixed - average(fixed, weights), moving - average(moving, weights)
    spreads = average(fixed.square(), weights) + 1e-6, average(moving.square(), weights) + 1e-6
    moving = moving * (spreads[0] / spreads[1]).sqrt()
    similarity = average(fixed * moving, weights) / spreads[0]

    def pooled(*terms: Tensor) -> list[Tensor]:
        return [resize(term * weights, level.nodes, _POOL) for term in terms]

    still, slope = gradient(fixed), gradient(moving)
    dimension = slope.shape[1]
    powers = torch.cat([fixed, moving, fixed.square(), moving.square(), fixed * moving], 1)
    powers, cover = *pooled(powers), resize(weights, level.nodes, _POOL)
    still_mean, still_power, still_pull = pooled(
        still, still.square().sum(1, keepdim=True), still * (fixed - moving)
    )
    mean, with_fixed, with_moving = pooled(slope, slope * fixed, slope * moving)
    tensor = pooled(*(slope[:, k:] * slope[:, : dimension - k] for k in range(dimension)))
    power = tensor[0].sum(1, keepdim=True)

    f, m, ff, mm, fm = powers.split(1, 1)
    residual = (ff + mm - 2 * fm).relu()
    steepness = still_power + power + residual / 4 + _FLAT / 4
    plain = (still_pull + with_fixed - with_moving) / steepness

    f, m, ff, mm, fm = (blur(powers, _WINDOW) / (blur(cover, _WINDOW) + 1e-3)).split(1, 1)
    ff, mm, fm = (ff - f * f).relu() + _FLAT, (mm - m * m).relu() + _FLAT, fm - f * m
    gain, correlation = fm / mm, fm * (ff * mm).rsqrt()
    pull = gain * (with_fixed - gain * with_moving - (f - gain * m) * mean)
    local = pull / (gain.square() * power + (ff - gain * fm).relu() / 6 + _FLAT / 4)

    energies = torch.cat([still_power, power, residual / 4], 1)
    field = field / pixel(level.fixed)
    return torch.cat(
        [
            2 * plain,
            3 * local,
            2 * torch.cat(tensor, 1) / (power + _FLAT),
            correlation,
            powers[:, :2],
            cover,
            still_mean * (still_power + 10 * _FLAT).rsqrt(),
            mean * (power + 10 * _FLAT).rsqrt(),
            (energies * 100 + 0.02).log() / 3,
            2 * (field - blur(field, 2.0)),
            similarity.expand_as(cover),
            torch.full_like(cover, 0.5 ** min(coarseness, 2)),
        ],
        1,
    ).clamp(-6, 6)
