"""Removing each section's own distortion, and keeping the change of anatomy along z.

The field from one section to the next holds both. Distortion is independent from section to
section, so along z its differences lie at high frequencies; anatomy persists, and lies at low ones.
Their strengths are fitted to the stack for each width of structure within the plane, and only the
distortion's share is undone. In an undistorted stack that share is nil.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import SimpleITK as sitk
import torch
from scipy.fft import dst, idct
from scipy.optimize import nnls
from torch import Tensor

from ..geometry import Grid
from ..io.series import Series
from ..networks.fields import integrate
from ..networks.filters import blur, halved, resize, slopes
from ..pairwise.copies import Copy
from ..pairwise.deformable import Deformable, export
from ..preprocess.survey import Survey
from ..progress import Progress, counted
from .place import Placement

_SIDE = 192  # the most pixels across the tissue
_WIDTHS = (1.0, 2.0, 4.0, 8.0)  # nodes: the blurs that part one band from the next
_PERSISTENCES = (0.0, 0.6, 0.9)  # of anatomy's step, from one joint to the next
_SURPRISE = 3.0  # a joint that moves this many times more than is usual is cut down to that
DEBUG = {}


class Distortions(NamedTuple):
    fields: Tensor  # (n, 2, *nodes): what undoes each section's distortion
    grid: Grid

    @property
    def reach(self) -> float:
        """The largest displacement."""
        return float((self.fields.abs().amax((0, 2, 3)).numpy() * self.grid.extent / 2).max())

    def over(self, canvas: Grid) -> list[sitk.DisplacementFieldTransform]:
        return [export(field[None], self.grid, canvas) for field in self.fields]


@torch.inference_mode()
def find_distortions(
    series: Series,
    surveys: list[Survey],
    placement: Placement,
    grid: Grid,
    stage: Deformable,
    reference: int | None,
    progress: Progress,
) -> Distortions:
    """Sections that were not placed get no field of their own."""
    placed = np.isin(placement.statuses, ("ok", "doubtful"))
    nodes = halved(grid.size[::-1], 2)
    fields, order = torch.zeros(len(series), 2, *nodes), np.flatnonzero(placed).tolist()
    if len(order) < 2:
        return Distortions(fields, grid)
    steps, structure, before = [], [], None
    for index in counted(order, "Unbending", len(order), progress):
        found = surveys[index]
        copy = Copy.of(series[index], found.channel, min(grid.spacing))
        view = copy.on(grid, placement.poses[index])
        edges = slopes(blur(view[:, :1], 1.0)).norm(dim=1, keepdim=True) * view[:, 1:]
        structure.append(resize(edges, nodes, 4.0))
        if before is not None:
            steps.append(resize(stage(before, view), nodes, 0.8))
        before = view
    edges = torch.cat(structure)
    weights = (edges / (edges.amax((2, 3), keepdim=True) + 1e-12) * 3).clamp_max(1).square()
    steps, weights = torch.cat(steps), torch.minimum(weights[1:], weights[:-1])
    DEBUG.update(steps=steps, weights=weights)
    fields[order] = split(steps, weights)
    return Distortions(integrate(fields if reference is None else fields - fields[reference]), grid)


def split(steps: Tensor, weights: Tensor) -> Tensor:
    return sum(_own_part(band, weights) for band in _bands(steps))


def _bands(steps: Tensor) -> Iterator[Tensor]:
    finer = steps
    for width in _WIDTHS:
        coarser = blur(steps, width)
        yield finer - coarser
        finer = coarser
    yield finer


def _own_part(steps: Tensor, weights: Tensor) -> Tensor:
    """The Wiener estimate of n sections' own parts from the n - 1 differences between them."""
    count = len(steps) + 1
    angles = np.pi * np.arange(1, count) / count
    gains = 2 * np.sin(angles / 2)
    shapes = np.c_[
        gains**2, np.transpose([1 / (1 + p * p - 2 * p * np.cos(angles)) for p in _PERSISTENCES])
    ]
    power = np.square(dst((steps * weights).numpy(), 1, axis=0)).sum((1, 2, 3)).astype(float)
    if not power.any():
        return torch.zeros(count, *steps.shape[1:])
    fitted = power = power / power.max() + 1e-9
    for _ in range(4):
        strengths = nnls(shapes / fitted[:, None], power / fitted)[0]
        fitted = shapes @ strengths
    own = (
        dst(steps.numpy(), 1, axis=0, norm="ortho")
        * (-gains * strengths[0] / fitted)[:, None, None, None]
    )
    return torch.from_numpy(idct(np.r_[0 * own[:1], own], 2, axis=0, norm="ortho")).float()


def tissue_grid(canvas: Grid, focus: tuple[float, ...]) -> Grid:
    """Square pixels over the tissue, along the canvas's axes."""
    half = max(1.1 * focus[2], float(canvas.extent.max()) / 10)
    reach, centre = half / np.array(canvas.spacing), canvas.to_index(focus[:2])
    low, high = (np.clip(np.rint(centre + sign * reach), 0, canvas.size) for sign in (-1, 1))
    part = canvas.window(low, tuple((high - low).clip(1).astype(int).tolist()))
    return part.with_pixel(max(part.extent.max() / _SIDE, np.sqrt(np.prod(part.spacing))))
