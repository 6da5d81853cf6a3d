"""Similarity of images, as tensors (n, ...), one figure for each."""

from torch import Tensor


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
