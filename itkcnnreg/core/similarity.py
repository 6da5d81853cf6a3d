"""Similarity of images, as tensors (n, ...), one figure for each."""

import torch
from torch import Tensor

from .filters import blur, halved, resize

_GREYS = 24  # knots of the curve that matches intensities, from -2 to 2


def dot(first: Tensor, second: Tensor) -> Tensor:
    """At each pixel, over the channels, which are few, without holding the products of them all."""
    (a, b), *others = zip(first.unbind(1), second.unbind(1), strict=True)
    total = a * b
    for a, b in others:
        total.addcmul_(a, b)
    return total


def mse(first: Tensor, second: Tensor) -> Tensor:
    return (first - second).square().flatten(1).mean(1)


def ncc(first: Tensor, second: Tensor, weights: Tensor | None = None) -> Tensor:
    """The correlation coefficient: 1 is best, and a constant image gives 0."""
    first, second = first.flatten(1), second.flatten(1)
    weights = first.new_ones(first.shape) if weights is None else weights.flatten(1)
    weights = weights / (weights.sum(1, keepdim=True) + 1e-12)
    first, second = (x - (x * weights).sum(1, keepdim=True) for x in (first, second))
    spreads = (first.square() * weights).sum(1) * (second.square() * weights).sum(1)
    return (first * second * weights).sum(1) / (spreads + 1e-20).sqrt()


def local_correlation(
    first: Tensor, second: Tensor, weights: Tensor, window: float, flat: float
) -> tuple[Tensor, Tensor]:
    """At every second pixel, the squared correlation over `window` of those, and its mean weight.

    A variance under `flat` is no contrast. MONAI's takes no mask, and is unstable without that.
    """
    a, b = first * weights, second * weights
    sums = torch.cat([a, b, a * first, b * second, a * second, weights], 1)
    sums = blur(resize(sums, halved(first.shape[2:]), 1.1), window)
    f, m, ff, mm, fm = (sums[:, :5] / (sums[:, 5:] + 1e-3)).split(1, 1)
    variances = ((ff - f * f).relu() + flat) * ((mm - m * m).relu() + flat)
    return (fm - f * m).square() / variances, sums[:, 5:]


def average(maps: Tensor, weights: Tensor) -> Tensor:
    """The weighted mean of each map, with its axes kept."""
    axes = tuple(range(2, maps.ndim))
    return (maps * weights).sum(axes, keepdim=True) / (weights.sum(axes, keepdim=True) + 1e-6)


def standardise(signal: Tensor, valid: Tensor, *, bright: bool = True) -> Tensor:
    """Tissue near 1, whatever its type and share of the view and, if `bright`, its polarity."""
    axes = tuple(range(1, signal.ndim))
    signal = signal * valid
    signal = signal / signal.abs().amax(axes, keepdim=True).clamp_min(1e-30)
    power = signal.square()
    skew = (signal * power).sum(axes, keepdim=True) * bright
    size = (signal.abs() * power).sum(axes, keepdim=True) / (power.sum(axes, keepdim=True) + 1e-9)
    signal = signal / torch.where(skew < 0, -size, size).masked_fill(size == 0, 1)
    return 2 * signal / (1 + signal.abs())


def match_intensities(seen: Tensor, wanted: Tensor, weights: Tensor) -> Tensor:
    """`seen` through the piecewise linear curve that best turns it into `wanted`."""

    place = (seen.flatten(1) + 2).clamp(0, 3.999) * ((_GREYS - 1) / 4)
    low, above = place.long(), place.frac()
    below, weights, wanted = 1 - above, weights.flatten(1), wanted.flatten(1)

    def total(values: Tensor) -> Tensor:
        """On the CPU, as the solve is tiny and not every device has doubles."""
        sums = values.new_zeros(len(values), _GREYS).scatter_add_(1, low, values * weights)
        return sums.cpu().double()

    diagonal = total(below * below) + total(above * above).roll(1, 1)
    beside = torch.diag_embed(total(below * above)[:, :-1], 1)
    bend = torch.eye(_GREYS, dtype=torch.double).diff(n=2, dim=0)
    normal = torch.diag_embed(diagonal + 1e-6) + beside + beside.mT + 3 * bend.T @ bend
    curve = torch.linalg.solve(normal, total(below * wanted) + total(above * wanted).roll(1, 1))
    ends = (curve.float().to(seen.device).gather(1, low + k) for k in (0, 1))
    return torch.lerp(next(ends), next(ends), above).view(seen.shape)
