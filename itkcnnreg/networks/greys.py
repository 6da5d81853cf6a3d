"""Giving one image the greys of another that it has been laid on."""

import torch
from torch import Tensor

_GREYS = 24  # knots of the curve, from -2 to 2


def match_intensities(image: Tensor, seen: Tensor, wanted: Tensor, weights: Tensor) -> Tensor:
    """`image` through the piecewise linear curve that best turns `seen` into `wanted`."""

    def knots(values: Tensor) -> tuple[Tensor, Tensor]:
        place = (values.flatten(1) + 2).clamp(0, 3.999) * ((_GREYS - 1) / 4)
        return place.long(), place.frac()

    low, above = knots(seen)
    below, weights, wanted = 1 - above, weights.flatten(1), wanted.flatten(1)

    def total(values: Tensor) -> Tensor:
        """On the CPU, as the solve is tiny and not every device has doubles."""
        return (
            values.new_zeros(len(values), _GREYS)
            .scatter_add_(1, low, values * weights)
            .cpu()
            .double()
        )

    diagonal = total(below * below) + total(above * above).roll(1, 1)
    beside = torch.diag_embed(total(below * above)[:, :-1], 1)
    bend = torch.eye(_GREYS, dtype=torch.double).diff(n=2, dim=0)
    normal = torch.diag_embed(diagonal + 1e-6) + beside + beside.mT + 3 * bend.T @ bend
    curve = torch.linalg.solve(normal, total(below * wanted) + total(above * wanted).roll(1, 1))
    low, above = knots(image)
    ends = (curve.float().to(image.device).gather(1, low + k) for k in (0, 1))
    return torch.lerp(next(ends), next(ends), above).view(image.shape)
