"""The optimisers of the correlation and deformable networks."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

_MOMENTUM, _DECAY = 0.95, 0.02
_QUINTIC = 3.4445, -4.7750, 2.0315  # Newton-Schulz coefficients, by Keller Jordan


def optimisers_for(network: nn.Module, rate: float, slower: int = 3) -> list[torch.optim.Optimizer]:
    """Muon for hidden filters, and Adam at a `slower` rate for biases and output layers."""
    hidden = {p for p in network.parameters() if p.ndim > 1 and len(p) > 3}
    filters, rest = ([p for p in network.parameters() if (p in hidden) == k] for k in (True, False))
    return [Muon(filters, rate), torch.optim.Adam(rest, rate / slower)]


class Muon(torch.optim.Optimizer):
    """Momentum whose steps are made orthogonal, which gets much further than Adam in equal time.

    torch's own takes matrices only, and works in bfloat16, which most processors only emulate.
    """

    def __init__(self, filters: Iterable[Tensor], rate: float) -> None:
        super().__init__(filters, {"lr": rate})

    @torch.no_grad()
    def step(self, closure: Any = None) -> None:  # type: ignore[override]
        (group,), (a, b, c) = self.param_groups, _QUINTIC
        for weight in group["params"]:
            momentum = self.state[weight].setdefault("momentum", torch.zeros_like(weight))
            momentum.lerp_(weight.grad, 1 - _MOMENTUM)
            step = weight.grad.lerp(momentum, _MOMENTUM).flatten(1)
            step = step / step.norm().clamp_min(1e-12)
            for _ in range(5):
                gram = step @ step.T
                step = torch.addmm(step, b * gram + c * gram @ gram, step, beta=a)
            size = 0.2 * group["lr"] * max(step.shape) ** 0.5
            weight.mul_(1 - group["lr"] * _DECAY).sub_(step.view_as(weight), alpha=size)
