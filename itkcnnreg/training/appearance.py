"""What staining, mounting and scanning do to a section, drawn at random."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ..core.fields import lattice


def smooth_noise(rng: np.random.Generator, channels: int, knots: int, side: int) -> Tensor:
    """(channels, side, side) of about unit variance."""
    coarse = torch.from_numpy(rng.standard_normal((1, channels, knots, knots), np.float32))
    return F.interpolate(coarse, (side, side), mode="bilinear", align_corners=True)[0]


def restain(view: Tensor, rng: np.random.Generator, *, other_stain: bool) -> Tensor:
    """Change the contrast of a view in 0 to 1. Another stain need not keep the order of greys."""
    view = (view.clamp(0, 1) + 1e-6) ** float(np.exp(rng.normal(0, 0.25)))
    if other_stain:
        view = _other_greys(view, rng)
    return view * (1 + smooth_noise(rng, 1, 4, len(view))[0] * rng.uniform(0, 0.15))


def _other_greys(view: Tensor, rng: np.random.Generator) -> Tensor:
    """A view in 0 to 1 through a random curve that keeps only black."""
    knots = np.concatenate([[0], np.sort(rng.uniform(0.1, 0.95, rng.integers(1, 4))), [1]])
    levels = np.concatenate([[0], rng.uniform(0.05, 1, len(knots) - 1)])
    table = torch.tensor(np.interp(np.linspace(0, 1, 1025), knots, levels), dtype=view.dtype)
    return table[(view * 1024).long()]


def damage(view: Tensor, rng: np.random.Generator) -> Tensor:
    """Lose part of the tissue, or cover it with a fold, a blot or a bubble."""
    x, y = _coordinates(view, rng)
    strength, kind = 0.6 * 5 ** rng.random(), rng.integers(7)
    ragged = smooth_noise(rng, 1, 12, len(view))[0]
    bent = x + ragged * rng.uniform(0, 0.05)
    reach = torch.hypot(bent - rng.uniform(0, 0.6), y * rng.uniform(0.7, 1.3))
    radius = rng.uniform(0.08, 0.4)
    if kind <= 1:  # torn off
        return view * _below(bent, rng.uniform(-0.05, 0.5))
    if kind == 2:  # crack or fold
        line = _below((bent - rng.uniform(0, 0.5)).abs(), rng.uniform(0.01, 0.06))
        return view * (1 + line * rng.choice([-1, strength]))
    if kind == 3:  # blot
        return torch.lerp(view, torch.tensor(strength), _below(reach, 0.7 * radius))
    if kind == 4:  # bubble
        rim = _below((reach - radius).abs(), rng.uniform(0.01, 0.03))
        view = view * (1 - _below(reach, radius) * min(rng.uniform(0.3, 1.5), 1))
        return torch.lerp(view, torch.tensor(strength), rim)
    if kind == 5:  # flaked patches
        return view * _below(ragged * 0.1, rng.uniform(0.05, 0.15))
    return torch.maximum(view, strength * _below((reach - 2 * radius).abs() + y.relu(), 0.006))


def dust(side: int, rng: np.random.Generator) -> Tensor:
    draws = torch.from_numpy(rng.random((4, rng.integers(1, 30), 1), np.float32))
    width = 0.4 + rng.uniform(1, 3.5) * draws[2] ** 2
    squares = ((torch.arange(side) - draws[:2] * side) / width) ** 2
    rows, columns = torch.exp(-squares.clamp_max(40) / 2)
    return (rows * draws[3]).T @ columns * 0.4 * 10 ** rng.random()


def overlays(side: int, rng: np.random.Generator) -> Tensor:
    """What stays put while the tissue moves: dirt on the sensor, or a scale bar with its label."""
    if rng.random() < 0.4:
        return dust(side, rng)
    marks = torch.zeros(side, side)
    length, left = (int(side * rng.uniform(*limits)) for limits in ((0.1, 0.35), (0.02, 0.6)))
    top, height = int(side * rng.uniform(0.75, 0.88)), max(side // 25, 2)
    marks[top + height + 1 : top + height + rng.integers(2, 5), left : left + length] = 1
    letters = torch.from_numpy(rng.random((height, length), np.float32))
    marks[top : top + height, left : left + length] = letters.round() * rng.random()
    return marks.rot90(int(rng.integers(4))) * rng.uniform(0.7, 2.5)


def scan(view: Tensor, rng: np.random.Generator, *, dusty: bool) -> Tensor:
    """Add dust, blur, uneven light and noise."""
    side, contrast = len(view), float(view.std()) + 1e-3
    if dusty:
        view = torch.maximum(view, dust(side, rng))
    if rng.random() < 0.25:
        small = int(side * rng.uniform(0.35, 0.9))
        view = F.interpolate(view[None, None], (small, small), mode="bilinear", antialias=True)
        view = F.interpolate(view, (side, side), mode="bilinear")[0, 0]
    view = view + smooth_noise(rng, 1, 3, side)[0] * (0.4 * contrast * rng.random() ** 2)
    noise = torch.from_numpy(rng.standard_normal((side, side), np.float32))
    return view + noise * (0.45 * contrast * rng.random() ** 3)


def scanned_area(view: Tensor, rng: np.random.Generator, *, fills_frame: bool) -> Tensor:
    """1 inside the rectangle that the camera saw."""
    steps = torch.linspace(-1, 1, len(view))
    if fills_frame:
        half = np.repeat(rng.permutation([1.1, rng.choice([1.1, rng.uniform(0.55, 1)])]), 2)
    else:
        half = rng.uniform(0.6, 2.2, 4)
    rows, columns = ((steps > -low) & (steps < high) for low, high in half.reshape(2, 2))
    return (rows[:, None] & columns).float()


def turned_frame(view: Tensor, rng: np.random.Generator) -> Tensor:
    """1 inside an earlier frame that has since been turned."""
    x, y = _coordinates(view, rng)
    return _below(x.abs(), rng.uniform(0.9, 1.1)) * _below(y.abs(), rng.uniform(0.65, 1.1))


def _coordinates(view: Tensor, rng: np.random.Generator) -> tuple[Tensor, Tensor]:
    angle = rng.uniform(0, 2 * np.pi)
    x, y = lattice(view.shape, view)[0]
    return x * np.cos(angle) + y * np.sin(angle), y * np.cos(angle) - x * np.sin(angle)


def _below(values: Tensor, limit: float) -> Tensor:
    """A step with a soft edge about a pixel wide."""
    return ((limit - values) * 60 + 0.5).clamp(0, 1)
