"""Worm movies with known labels. With the public data, neurons follow a real animal's tracks."""

from dataclasses import replace
from pathlib import Path

import numpy as np
from scipy import ndimage as ndi

from itkcnnreg.core.geometry import Grid
from itkcnnreg.movie.body import fit_rigid
from itkcnnreg.synthetic.worm import Worm

PREALIGNED = Grid.plain((112, 112, 32), (1.2, 1.2, 1.6))
RAW = Grid.plain((512, 512, 35), (0.4, 0.4, 1.5))


def worm(
    data: Path | None,
    frames: int,
    neurons: int,
    *,
    prealigned: bool = False,
    grid: Grid = PREALIGNED,
    first: int = 100,
    seed: int = 0,
) -> Worm:
    """Tracks begin at frame `first`, and run backwards and forwards if they are too short."""
    radius = 3.2 if neurons < 15 else 2.0
    made = Worm.crawling(
        frames, neurons, size=grid.size, spacing=grid.spacing, length=90, radius=radius, seed=seed
    )
    points = made.points if data is None else _tracked(data, frames, neurons, first) + grid.centre
    if prealigned:
        rotations, shifts = fit_rigid(points, points[frames // 2])
        points = points @ rotations + shifts
    return replace(made, points=points)


def _tracked(data: Path, frames: int, neurons: int, first: int) -> np.ndarray:
    """Of the neurons that were seen most often, some from all along the head."""
    tracks = np.load(data / "worm" / "tracks.npy").astype(float)
    tracks = tracks[:, np.argsort(np.isnan(tracks[..., 0]).sum(0))[: max(neurons, 28)]]
    tracks -= np.nanmean(tracks, 1, keepdims=True)
    # A neuron that the tracker missed stays where it was last or next seen.
    missed = np.isnan(tracks[..., 0])
    nearest = ndi.distance_transform_edt(missed, (1, 1e6), False, True)
    tracks = tracks[tuple(nearest)]
    axis = np.linalg.svd(tracks[first], full_matrices=False)[2][0]
    along = np.argsort(tracks[first] @ axis)
    chosen = along[np.linspace(0, len(along) - 1, neurons).round().astype(int)]
    times = np.pad(np.arange(first, len(tracks)), (0, frames), "reflect")[:frames]
    return tracks[times][:, chosen]
