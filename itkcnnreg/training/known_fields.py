"""The task of recovering a known field, which is how the general weights are made.

Each pair is a piece of a specimen and a distorted copy of it.
"""

import math
from collections.abc import Sequence
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from scipy.stats import ortho_group
from torch import Tensor

from ..compute import beside
from ..core.fields import integrate, lattice, pixel, sample, targets
from ..core.filters import blur, gradient, halved, resize
from ..core.similarity import average
from ..errors import InputError
from ..networks.inputs import Inputs
from ..networks.model import Model
from ..networks.pyramid import build_pyramid
from ..synthetic import scenes
from ..synthetic.scenes import between, noise
from . import appearance
from .loop import Task
from .specimens import Pool, Specimen, hold_out

_VALIDATION_BATCHES = 12
_SHAPES = {2: (96, 96), 3: (32, 32, 48)}
_SCENES = {2: 4000, 3: 700}
_THIN = 16  # fewer planes are no volume


class Distorted(NamedTuple):
    fixed: Tensor  # (n, 2, *shape): the image and its mask
    moving: Tensor
    clean_fixed: Tensor  # the same pair without noise, damage or any other difference
    clean_moving: Tensor
    truth: Tensor  # the field, on the finest nodes
    weights: Tensor  # (n, 1, *nodes): high on structure that both images show


class KnownFields(Task):
    def __init__(self, model: Model, specimens: list[Specimen]) -> None:
        super().__init__(model)
        self.dimension = dimension = model.dimension
        generated, seed = self.settings["generated"], self.settings["seed"]
        scene = partial(_scene, dimension=dimension)
        parts = [[s for s in p if dimension == 2 or _is_volume(s)] for p in hold_out(specimens)]
        self.training = Pool(parts[0], generated, _SCENES[dimension], scene, (seed, 0))
        self.validation = Pool(parts[1], generated, _SCENES[dimension], scene, (seed, 1))
        if not self.training.real and generated < 1:
            raise InputError(
                "the data holds no volume of 20 planes or more whose planes are aligned"
            )

    def draw(self, rng: np.random.Generator) -> Distorted:
        return self._pairs(self.training, rng)

    def loss(self, pairs: Distorted) -> Tensor:
        """The field's error and the clean pair's residual, on log scales: some are hopeless."""
        cleans = build_pyramid(pairs.clean_fixed, pairs.clean_moving, Inputs())
        total = pairs.fixed.new_zeros(())
        for coarseness, field in enumerate(self._fields(pairs)):
            total = total + (0.6 if coarseness else 1) * (_error(field, pairs) + 0.5).log().mean()
            if coarseness < 3:
                moved, weights = cleans[coarseness].seen(field)
                residual = ((cleans[coarseness].fixed[:, :1] - moved).square() + 1e-3).sqrt()
                residual = (average(residual, weights) + 0.08).log().mean()
                total = total + (0.6 if coarseness else 1.5) * residual
        return total

    @torch.no_grad()
    def validate(self) -> dict[str, float]:
        """The median error in pixels."""
        errors = [_error(self._fields(pairs)[0], pairs) for pairs in self._validation_pairs]
        return {"error": float(torch.cat(errors).median())}

    @cached_property
    def _validation_pairs(self) -> list[Distorted]:
        rng = np.random.default_rng(self.validation.seed)
        drawn = [self._pairs(self.validation, rng) for _ in range(_VALIDATION_BATCHES)]
        return beside(self.network, drawn)

    def _pairs(self, pool: Pool, rng: np.random.Generator) -> Distorted:
        shape = tuple(int(side) for side in rng.permutation(_SHAPES[self.dimension]))
        batch = range(self.settings["batch"])
        drawn = [_distort(self._views(pool, rng), shape, rng) for _ in batch]
        return Distorted(*map(torch.cat, zip(*drawn, strict=True)))

    def _views(self, pool: Pool, rng: np.random.Generator) -> Sequence[Tensor]:
        """Two of one place, in 0 to 1."""
        specimen = pool.draw(rng)
        if isinstance(specimen, Tensor):  # a generated scene, which is such a pair
            return specimen.float().unbind()
        if self.dimension == 3:
            return specimen.planes, specimen.planes
        planes = specimen.planes.movedim(int(rng.integers(3)) if _is_volume(specimen) else 0, 0)
        first = max(rng.integers(len(planes), size=2), key=lambda k: float(planes[k].std()))
        gap = rng.choice([0, 1, 1, 2]) * specimen.aligned
        return planes[first], planes[min(first + gap, len(planes) - 1)]

    def _fields(self, pairs: Distorted) -> list[Tensor]:
        """The finest first."""
        return list(self.network(build_pyramid(pairs.fixed, pairs.moving, self.inputs)))[::-1]


def _error(field: Tensor, pairs: Distorted) -> Tensor:
    """For each pair, the mean distance in pixels from the truth as this field's nodes see it."""
    nodes = field.shape[2:]
    ratio = round(max(pairs.truth.shape[2:]) / max(nodes))
    truth, weights = (resize(m, nodes, ratio // 2) for m in (pairs.truth, pairs.weights))
    squares = ((field - truth) / pixel(pairs.fixed)).square().sum(1, keepdim=True)
    return average((squares + 1e-3).sqrt(), weights)


def _scene(rng: np.random.Generator, _: int, dimension: int) -> Tensor:
    return scenes.generate(rng, dimension).half()


def _is_volume(specimen: Specimen) -> bool:
    return specimen.aligned and len(specimen.planes) >= _THIN


def _distort(
    source: Sequence[Tensor], shape: tuple[int, ...], rng: np.random.Generator
) -> Distorted:
    # Subjects differ finely and strongly in shape, but little in looks. Sections do the reverse.
    subjects = rng.random() < 0.4
    matrix, centre = _random_place(source[0], shape, rng)

    def cut(image: Tensor, bend: Tensor) -> Tensor:
        points = targets(bend, shape).movedim(1, -1) @ matrix + centre
        return F.grid_sample(image[None, None], points, "bilinear", "reflection", False)

    velocity = _random_velocity(shape, subjects, rng)
    if subjects and rng.random() < 0.8:
        velocity = velocity + _growth(cut(source[1], 0 * velocity), rng)
    truth = integrate(velocity * pixel(velocity) / 2, 4)
    # Both images take a share of the distortion, so that neither can be told by its look.
    backward = -truth * rng.random()
    forward = truth + sample(backward, targets(truth))
    views = [cut(source[0], forward), cut(source[1], backward), cut(source[1], forward)]
    low, high = (float(value) for value in torch.cat(views).aminmax())
    views = [(view - low) / max(high - low, 0.05) for view in views]
    cleans = views.pop(), views[1]
    if subjects:
        views[0] = views[0].lerp(cleans[0], rng.random())
        cleans = views[0], views[1]
    mildness = 0.35 if subjects else 1.0

    edges = resize(gradient(views[0]).square().sum(1, keepdim=True), halved(shape), 2.0).sqrt()
    other_stain, damaged, thick = rng.random(3) / mildness < [0.15, 0.2, 0.1 * len(shape)]
    grain, faint = between(rng, 0.005, 0.4) * mildness, between(rng, 0.005, 0.2) * mildness
    thinned = list(shape)
    thinned[rng.integers(len(shape))] //= int(rng.integers(2, 5)) if thick else 1
    sign, finished = rng.choice([-1, 1], p=[0.3, 0.7]), []
    for view in views:
        view = (view + 1e-6) ** float(np.exp(rng.normal(0, 0.12)))
        if other_stain and rng.random() < 0.7:
            view = appearance.other_greys(view, rng)
        view = view * (1 + noise(rng, 1, shape, 20) * between(rng, 0.01, 0.2) * mildness)
        view = view * (1 + noise(rng, 1, shape, between(rng, 1.5, 4)) * faint / 2)
        if damaged and rng.random() < 0.6:
            lost = (noise(rng, 1, shape, between(rng, 3, 12)) - rng.uniform(1, 2)) * 8
            view = view.lerp(view.new_tensor(rng.choice([0, rng.random()])), lost.clamp(0, 1))
        if rng.random() < 0.4:
            view = blur(view, round(rng.uniform(0.4, 0.9), 1))
        white = torch.from_numpy(rng.standard_normal(view.shape, np.float32))
        view = view + white * (view.std() + 0.01) * grain * rng.uniform(0.6, 1.4)
        if thick:
            view = resize(resize(view, thinned, 0.6), shape)
        valid = _scanned(view, rng)
        finished.append(torch.cat([view * sign * valid, valid], 1))

    fixed, moving = finished
    points = targets(truth)
    shown = resize(fixed[:, 1:], halved(shape)) * sample(moving[:, 1:], points)
    shown = shown * (points.abs().amax(1, keepdim=True) < 1)
    weights = (0.15 + edges / (edges + 1.5 * edges.mean() + 1e-3) * 2) * (0.1 + 0.9 * shown)
    masked = (torch.cat([c, v[:, 1:]], 1) for c, v in zip(cleans, finished, strict=True))
    return Distorted(fixed, moving, next(masked), next(masked), truth, weights)


def _random_velocity(shape: tuple[int, ...], subjects: bool, rng: np.random.Generator) -> Tensor:
    """In pixels: smooth noise of every grain above the finest."""
    nodes, dimension = halved(shape), len(shape)
    velocity = torch.zeros(1, dimension, *nodes)
    if subjects:
        grain, strain, limit = between(rng, 2.2, 5), rng.uniform(0.1, 0.45), between(rng, 0.6, 2.4)
    else:
        grain, strain, limit = between(rng, 4, 30), between(rng, 0.03, 0.25), between(rng, 1, 4.5)
    limit *= 1 if dimension == 2 else 0.7
    if rng.random() < 0.08:
        strain *= rng.random() ** 2
    while grain < 40:
        part = noise(rng, dimension, nodes, grain / 2) * min(strain * grain, limit)
        if grain < 8 and rng.random() < 0.6:  # some parts differ more than others
            part = part * torch.sigmoid(2 * noise(rng, 1, nodes, 5) - 0.5) * 1.9
        velocity, grain = velocity + part, 2 * grain
    return velocity


def _growth(view: Tensor, rng: np.random.Generator) -> Tensor:
    """A velocity in pixels under which the view's own structures swell or shrink."""
    nodes, reach = halved(view.shape[2:]), round(between(rng, 1.8, 6))
    uphill = gradient(resize(view, nodes, reach))
    steepness = uphill.norm(dim=1, keepdim=True)
    uphill = uphill / (steepness + 1.5 * steepness.mean() + 1e-6)
    amount = noise(rng, 1, nodes, between(rng, 4, 12)) + rng.normal(0, 0.5)
    return blur(uphill * amount, 0.8) * reach * rng.uniform(0.4, 1.5)


def _random_place(
    image: Tensor, shape: tuple[int, ...], rng: np.random.Generator
) -> tuple[Tensor, Tensor]:
    """A turned and scaled window on `image`, centred on something bright where it can be."""
    size, dimension = np.array(image.shape[::-1]), len(shape)
    zoom = between(rng, 0.6, 1.6 if math.prod(size) > 40 * math.prod(shape) else 1.25)
    rotation = ortho_group.rvs(dimension, random_state=rng)
    matrix = np.array(shape[::-1])[:, None] * rotation * zoom / size
    places = rng.uniform(0.15, 0.85, (3, dimension))
    place = max(places, key=lambda p: min(float(image[tuple((p * size).astype(int)[::-1])]), 0.15))
    return torch.tensor(matrix).float(), torch.tensor(2 * place - 1).float()


def _scanned(view: Tensor, rng: np.random.Generator) -> Tensor:
    """1 on the near side of a few straight edges."""
    valid, shape = torch.ones_like(view), view.shape[2:]
    for _ in range(rng.choice(3, p=[0.55, 0.3, 0.15])):
        normal = rng.normal(0, rng.choice([0.05, 0.5]), len(shape))
        normal[rng.integers(len(shape))] = rng.choice([-1, 1])
        points = lattice(shape, view).movedim(1, -1)
        valid = valid * (points @ torch.tensor(normal).float() < rng.uniform(0.5, 1))
    return valid
