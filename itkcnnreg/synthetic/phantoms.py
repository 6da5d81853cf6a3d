"""Generated tissue for rigid training: neighbouring planes through random organs and textures."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

SIDE, PLANES = 208, 4


class _Fields:
    """Smooth random fields that change between planes as a 3D field of the same grain would."""

    def __init__(self, rng: np.random.Generator, gap: float) -> None:
        self.rng, self.gap = rng, gap
        self.mirrored = self.half_turned = 0.0

    def __call__(self, grain: float, stretch: float = 1.0) -> Tensor:
        """(PLANES, SIDE, SIDE) values of about unit variance, with features `grain` pixels wide."""
        z = np.arange(PLANES) * self.gap / (grain * self.rng.uniform(0.6, 2.5))
        mixing = np.linalg.cholesky(np.exp(-((z[:, None] - z) ** 2)) + 1e-6 * np.eye(PLANES))
        rows, columns = int(SIDE / grain) + 3, int(SIDE / grain / stretch) + 3
        noise = np.tensordot(mixing, self.rng.normal(size=(PLANES, rows, columns)), 1)
        for share, axes in ((self.mirrored, (2,)), (self.half_turned, (1, 2))):
            noise = (noise + share * np.flip(noise, axes)) / np.hypot(1, share)
        coarse = torch.tensor(noise, dtype=torch.float32)[None]
        return F.interpolate(coarse, (SIDE, SIDE), mode="bicubic", align_corners=True)[0]


def generate(rng: np.random.Generator, fills_frame: bool) -> Tensor:
    """(PLANES, SIDE, SIDE) in 0 to 1: an organ on black, or texture from edge to edge."""
    fields = _Fields(rng, gap=rng.uniform(0.7, 3.5))
    if fills_frame:
        planes = _texture(fields, rng, coarsest=45)
    else:
        fields.mirrored = rng.choice([0, rng.uniform(0.6, 1)])
        fields.half_turned = rng.uniform(0.2, 0.8) * (rng.random() < 0.3)
        planes = _organ(fields, rng)
    planes = planes - planes.min()
    return _bend(planes / planes.max().clamp_min(1e-6), fields)


def _organ(fields: _Fields, rng: np.random.Generator) -> Tensor:
    steps = torch.linspace(-1, 1, SIDE)
    across, along = rng.uniform(0.3, 0.72, 2)
    if rng.random() < 0.12:  # a root or a vessel, which runs out of the frame
        across, along = rng.uniform(0.1, 0.3), 3.0
    growth = 1 + rng.normal(0, 0.012) * fields.gap * torch.arange(PLANES).view(-1, 1, 1)
    depth = growth - torch.hypot(steps / along, steps[:, None] / across)
    depth = depth + fields(_between(rng, 25, 80)) * _between(rng, 0.015, 0.45)
    depth = depth + fields(_between(rng, 6, 20)) * _between(rng, 0.003, 0.06)
    body = torch.sigmoid(depth * rng.uniform(15, 90))

    stretch = 6.0 if along > 1 else 1.0
    inside = _texture(fields, rng, coarsest=60, stretch=stretch)
    inside = (inside - inside.mean()) / (inside.std() + 1e-6)
    tissue = rng.uniform(0.15, 0.7) + inside * _between(rng, 0.03, 0.3)
    for _ in range(rng.integers(4)):  # skin, cortex and other layers that follow the outline
        layer = (depth - rng.uniform(0, 0.6) ** 2) / _between(rng, 0.02, 0.2)
        tissue = tissue + rng.uniform(-0.3, 0.7) * torch.exp(-(layer**2))
    if rng.random() < 0.4:  # cavities
        hollow = fields(_between(rng, 15, 60)) + depth * rng.uniform(0, 3) - rng.uniform(0.8, 2)
        tissue = tissue * torch.sigmoid(-hollow * rng.uniform(5, 25))
    return body * tissue.clamp_min(0.02)


def _texture(
    fields: _Fields, rng: np.random.Generator, coarsest: float, stretch: float = 1.0
) -> Tensor:
    if rng.random() < 0.15:
        stretch = rng.uniform(1.5, 5)
    total = fields(_between(rng, 1.5, 5), stretch) * _between(rng, 0.01, 0.15)
    for _ in range(rng.integers(2, 5)):
        kind, grain = rng.integers(5), _between(rng, 4, coarsest)
        field = fields(grain, stretch) + fields(grain / 2.7, stretch) * rng.uniform(0, 0.5)
        if kind == 0:  # regions
            part = torch.sigmoid((field - rng.uniform(-0.5, 1.2)) * rng.uniform(3, 20))
        elif kind == 1:  # walls
            part = torch.exp(-((field * grain / rng.uniform(1.2, 4)) ** 2))
        elif kind == 2:  # spots
            part = torch.sigmoid((fields(_between(rng, 2.5, 12)) - rng.uniform(1.2, 2.2)) * 6)
        elif kind == 3:  # cells with membranes
            rivals = torch.stack([field, *(fields(grain, stretch) for _ in range(3))], -1)
            (best, second), names = (part.unbind(-1) for part in rivals.topk(2))
            part = torch.exp(-(((best - second) * grain / rng.uniform(2, 6)) ** 2))
            part = part + names[0] * rng.uniform(0, 0.15)
        else:
            part = field / 4
        if rng.random() < 0.3:
            part = part * torch.sigmoid(fields(_between(rng, 20, 70)) * 3)
        total = total + part * rng.uniform(0.25, 1) * rng.choice([1, 1, -1])
    return total


def _bend(planes: Tensor, fields: _Fields) -> Tensor:
    """Distort all planes alike, which hides the lattice that the fields were drawn on."""
    steps = torch.linspace(-1, 1, SIDE)
    grid = torch.stack(torch.meshgrid(steps, steps, indexing="xy"), -1)
    bend = torch.stack([fields(50)[0], fields(50)[0]], -1) * fields.rng.uniform(0, 0.04)
    return F.grid_sample(planes[None], (grid + bend)[None], "bilinear", "reflection", True)[0]


def _between(rng: np.random.Generator, low: float, high: float) -> float:
    """A draw that is even on a log scale."""
    return float(np.exp(rng.uniform(np.log(low), np.log(high))))
