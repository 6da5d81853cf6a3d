"""Rough rigid poses between two volumes: every turn within the slices' plane, and every shift."""

import numpy as np
import torch
from scipy.fft import next_fast_len
from scipy.spatial.transform import Rotation
from torch import Tensor

from ..core.filters import band_pass
from ..core.geometry import Grid, affine
from ..core.image import MaskedImage

_ANGLES = 24


def search(fixed: MaskedImage, moving: MaskedImage) -> tuple[np.ndarray, np.ndarray]:
    """For each turn, the physical matrix of its best shift and their correlation.

    Both copies hold detail as `detail` makes it. The first turn is none.
    """
    turns, pixel = _turns(fixed.grid, moving.grid), max(fixed.grid.spacing)
    lattice = fixed.grid.with_pixel(pixel)
    corners = (moving.grid.corners - moving.grid.centre) @ turns @ lattice.axes
    size = np.ceil(2 * np.abs(corners).max((0, 1)) / lattice.spacing).astype(int)
    box = lattice.window((np.array(lattice.size) - size) / 2, tuple(size.tolist()))
    # Shifts that leave the two mostly apart may wrap around; they score little either way.
    shape = [
        next_fast_len(int(0.75 * (a + b)) + 1, True)
        for a, b in zip(size, lattice.size, strict=True)
    ]
    shape = np.maximum(shape, np.maximum(size, lattice.size))[::-1].tolist()

    def spectrum(maps: Tensor) -> Tensor:
        signal = maps[0, 0] * maps[0, 1]
        return torch.fft.rfftn(signal / signal.norm().clamp_min(1e-9), shape)

    wanted, matrices, scores = spectrum(fixed.on(lattice)).conj(), [], []
    for turn in turns:
        matrix = affine(turn, moving.grid.centre - turn @ lattice.centre)
        correlations = torch.fft.irfftn(spectrum(moving.on(box, matrix)) * wanted, shape).numpy()
        peak = np.unravel_index(correlations.argmax(), shape)
        sides = np.array(shape[::-1])
        shift = (peak[::-1] + (np.array(lattice.size) - size) / 2 + sides / 2) % sides - sides / 2
        matrices.append(matrix @ affine(np.eye(3), lattice.matrix[:3, :3] @ shift))
        scores.append(correlations[peak])
    return np.array(matrices), np.array(scores)


def detail(copy: MaskedImage, finest: float, coarsest: float) -> MaskedImage:
    """Structure between these widths, in the copy's pixels."""
    values, valid = copy.maps.split(1, 1)
    return MaskedImage(torch.cat([band_pass(values, valid, finest, coarsest), valid], 1), copy.grid)


def _turns(fixed: Grid, moving: Grid) -> np.ndarray:
    """About the slices' normal and about z, from how the volumes lie and how they are stored."""
    stored = moving.axes @ fixed.axes.T
    starts = [(np.eye(3), fixed.axes[:, 2]), (np.eye(3), np.eye(3)[2])]
    starts += [(stored, fixed.axes[:, 2])] if np.linalg.det(stored) > 0 else []
    angles, turns = np.arange(_ANGLES) * 2 * np.pi / _ANGLES, list[np.ndarray]()
    for start, axis in starts:
        for turn in start @ Rotation.from_rotvec(np.outer(angles, axis)).as_matrix():
            if all(np.trace(turn.T @ other) < 1 + 2 * np.cos(np.radians(10)) for other in turns):
                turns.append(turn)
    return np.array(turns)
