"""Pairs with a known field: pieces of real and generated tissue, bent, damaged and scanned.

A whole batch is made at once on the network's device, so that a GPU need not wait for it.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ..core.fields import integrate, pixel, sample, targets
from ..core.filters import blur, gradient, halved, resize
from ..errors import InputError
from ..synthetic.draws import Draws
from ..synthetic.scenes import generate
from .pieces import Pieces
from .specimens import Specimen


class Distorted(NamedTuple):
    fixed: Tensor  # (n, 2, *shape): the image and its mask
    moving: Tensor
    anatomy: Tensor  # (n, 2, *shape): both, in one contrast and without noise or damage
    truth: Tensor  # the field, on the finest nodes
    counterpart: Tensor  # (n, 1, *shape): 0 where one of the images has lost what the other shows
    subjects: Tensor  # 1 for pairs whose shapes differ by more than `truth`


class Distortions:
    """Three kinds of pair: two subjects, one specimen that has bent, and one that has not."""

    def __init__(
        self,
        specimens: list[Specimen],
        dimension: int,
        generated: float,
        device: torch.device,
        whole: int = 0,
    ) -> None:
        """With `whole`, each specimen is shown entire, across about that many pixels."""
        self.generated, self.device, self.whole = generated, device, whole
        self.pieces = Pieces(specimens, dimension, device, whole)

    def check(self) -> None:
        if not self.pieces.real and self.generated < 1:
            raise InputError(
                "the data holds no volume of 20 planes or more whose planes are aligned"
            )

    def draw(self, rng: np.random.Generator, count: int, shape: Sequence[int]) -> Distorted:
        draws = Draws(rng, count, shape, self.device)
        kind = draws.uniform()
        subjects, still = (kind < 0.42).float(), (kind > 0.72).float()
        other_contrast = draws.chance(0.7 if self.whole else 0.45 - 0.35 * subjects)
        differing = draws.chance(0.85 * subjects + (1 - subjects) * (1.1 - 0.3 * len(shape)))
        gap = differing * draws.between(0.4, 2.2) * (1 + 0.4 * subjects)
        focus, radius = draws.normal(len(shape)) * min(shape) / 6, draws.between(4, min(shape) / 4)
        ring = (draws.points() - focus) / (radius * draws.between(0.75, 1.3, len(shape)))
        hollow = draws.chance(0.5 + 0.25 * still)
        ring = ring.square().sum(1, keepdim=True).sqrt() + 10 * (1 - hollow)
        scenes = generate(draws, gap, other_contrast, ring, whole=bool(self.whole))
        if real := rng.binomial(count, (1 - self.generated) * bool(self.pieces.real)):
            self.pieces.put(scenes, real, draws, gap, other_contrast)

        velocity = _velocity(draws, subjects) + _affine(draws)
        velocity = velocity + _growth(draws, scenes.anatomy[:, 1:]) * subjects * draws.chance(0.8)
        velocity = velocity * (1 - still * (1 - draws.chance(0.5) * draws.uniform(0, 0.5) ** 2))
        beating = draws.chance(0.1 + 0.5 * hollow)
        velocity = velocity + _pinch(draws, focus, radius) * beating
        strength = draws.uniform(1.5 - 0.35 * len(shape), 1.15) * (0.3 if self.whole else 1)
        truth = integrate(velocity * strength * pixel(ring), 4)
        # Both images take a share of the distortion, so that neither can be told by its look.
        offset = draws.uniform(-0.5, 0.5, len(shape)) * draws.chance(0.5) * pixel(ring)
        backward = offset - truth * draws.uniform()
        forward = truth + sample(backward, targets(truth))
        sources = torch.stack(scenes, 2).unbind(1)
        views = [*map(_bent, sources, (forward, backward))]
        damaged = draws.chance(0.35 - 0.23 * subjects + 0.5 * still * (1 - beating))
        mildness, sign = 1 - 0.6 * subjects, 1 - 2 * draws.chance(0 if self.whole else 0.3)
        grain = draws.between(0.005, 0.4) * mildness
        images, kept = [], []
        for shown, _, core in (view.split(1, 1) for view in views):
            shown = shown / shown.flatten(1).amax(1).view(sign.shape).clamp_min(0.05)
            shown, lost = _damage(draws, shown, core, damaged)
            images.append(_scan(draws, shown, grain, mildness, sign))
            kept.append(1 - (3 * blur(lost, 1.0)).clamp_max(1))
        counterpart = kept[0] * sample(kept[1], targets(truth, shape))
        anatomy = torch.cat([view[:, 1:2] for view in views], 1)
        return Distorted(images[0], images[1], anatomy, truth, counterpart, subjects)


def _bent(maps: Tensor, field: Tensor) -> Tensor:
    points = targets(field, maps.shape[2:]).movedim(1, -1)
    return F.grid_sample(maps, points, "bilinear", "reflection", False)


def _velocity(draws: Draws, subjects: Tensor) -> Tensor:
    """In pixels: smooth noise of every grain above the finest. Subjects differ finely."""
    nodes, n = halved(draws.shape), draws.dimension
    finest = draws.between(4, 30).lerp(draws.between(2, 4.5), subjects)
    strain = draws.between(0.03, 0.25).lerp(draws.uniform(0.1, 0.42), subjects)
    limit = draws.between(0.7, 4.5).lerp(draws.between(0.6, 2.6), subjects) * (1.6 - 0.3 * n)
    # Some parts differ more than others.
    patchy = 1 + (2 * draws.noise(6, 14, 1, nodes) - 0.5).tanh() * draws.chance(0.6) * 0.9
    parts = [
        draws.noise(0.8 * grain, 1.25 * grain, n, nodes)
        * torch.minimum(strain * grain, limit)
        * (1.4 * grain > finest)
        * (patchy if grain < 8 else 1)
        for grain in (2.6, 5.5, 12, 26)
    ]
    return torch.stack(parts).sum(0)


def _affine(draws: Draws) -> Tensor:
    n, points = draws.dimension, draws.points(halved(draws.shape))
    linear = (draws.normal(n * n).unflatten(1, (n, n)) * points[:, None]).sum(2)
    linear = (0.6 * linear + draws.normal() * points) * draws.between(0.01, 0.13)
    return (linear + draws.normal(n) * draws.between(0.3, 3)) * draws.chance(0.5)


def _pinch(draws: Draws, focus: Tensor, radius: Tensor) -> Tensor:
    """A hollow organ fills or empties, and may be all that moves."""
    away = draws.points(halved(draws.shape)) - focus
    window = (away.square().sum(1, keepdim=True) / (radius * draws.uniform(1, 1.8)) ** 2 / -2).exp()
    aside = draws.normal(draws.dimension) * radius / 8
    return (away * draws.uniform(-0.9, 0.9) + aside) * window


def _growth(draws: Draws, anatomy: Tensor) -> Tensor:
    """A velocity under which the image's own structures swell or shrink."""
    nodes, reach = halved(draws.shape), draws.between(1.8, 6)
    uphill = gradient(draws.blur(resize(anatomy, nodes, 1.0), reach))
    steepness = uphill.square().sum(1, keepdim=True).sqrt()
    uphill = uphill / (steepness + 1.5 * steepness.flatten(1).mean(1).view(reach.shape) + 1e-6)
    amount = draws.noise(4, 14, 1, nodes) + draws.normal() * 0.6
    return blur(uphill * amount, 0.8) * reach * draws.uniform(0.4, 1.6)


def _damage(draws: Draws, view: Tensor, core: Tensor, damaged: Tensor) -> tuple[Tensor, Tensor]:
    """The view with its outer layers stripped, a cut, holes or a lesion; and where that is."""
    holes = ((draws.noise(3, 10) - draws.uniform(1.2, 2.2)) * 8).clamp(0, 1)
    harms = (1 - core, 0.22), (draws.beyond(0.1, 0.8), 0.15), (holes, 0.12)
    gone = torch.stack([where * draws.chance(share) for where, share in harms]).amax(0) * damaged
    lesion = draws.ball(3, min(draws.shape) / 3.5) * draws.chance(0.3) * damaged
    harmed = view.lerp(draws.uniform(-1, 1.4).relu(), lesion) * (1 - gone)
    return harmed, torch.maximum(gone, lesion) * (blur((harmed - view).abs(), 1.5) * 20).clamp_max(
        1
    )


def _scan(draws: Draws, view: Tensor, grain: Tensor, mildness: Tensor, sign: Tensor) -> Tensor:
    """With uneven light, blur, thick slices and noise; and then the mask of what was scanned."""
    view = (view.relu() + 1e-6) ** (draws.normal() * 0.12).exp()
    light = draws.noise(15, 30) * draws.between(0.01, 0.2)
    view = view * (1 + (light + draws.noise(1.5, 4) * draws.between(0.003, 0.1)) * mildness)
    usual = view.flatten(1).std(1).view(sign.shape) + 0.01
    noise = draws.normal(1, draws.shape) * usual * grain * draws.uniform(0.6, 1.4)
    noise = noise * (view * 30 + draws.chance(0.75)).clamp(0, 1)
    soft = draws.between(0.2, 0.8) + draws.chance(0.08 * mildness) * draws.uniform(0.3, 1.2)
    thick = draws.chance(0.04 * draws.dimension * mildness, draws.dimension) * draws.uniform(
        0.4, 1.6
    )
    view = draws.blur(view + noise, soft + thick) + noise * draws.chance(0.5) * 0.6
    unseen = [draws.beyond(0.4, 1) * draws.chance(share) for share in (0.35, 0.15)]
    unseen.append(draws.ball(3, min(draws.shape) / 4) * draws.chance(0.05))
    valid = (torch.stack(unseen).amax(0) < 0.5).float()
    return torch.cat([view * sign * valid, valid], 1)
