"""From a rigidly placed series to the field that undoes each section's own distortion."""

import itertools
from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

import numpy as np
import SimpleITK as sitk
import torch
from torch import Tensor

from ..core.displacement import chain
from ..core.fields import integrate, sample, warp
from ..core.filters import blur, gradient, halved, resize
from ..core.foreground import Foreground
from ..core.geometry import Grid
from ..core.image import MaskedImage, points_on
from ..core.models import to_linear
from ..core.resample import resample
from ..io.series import Series
from ..progress import Progress, counted
from ..stages.deformable import Deformable, export
from .place import Placement
from .wiener import section_distortions

_SIDE = 192  # the most pixels across the tissue
_WIDEST_GAP = 4
FEWEST = 3  # sections: between two, distortion cannot be told from anatomy


class Corrections(NamedTuple):
    fields: Tensor  # (n, 2, *nodes), over a grid of the aligned space
    grid: Grid
    poses: np.ndarray  # which follow the fields

    @property
    def reach(self) -> float:
        """The largest displacement along an axis."""
        return float((self.fields.abs().amax((0, 2, 3)).numpy() * self.grid.extent / 2).max())

    def over(self, canvas: Grid) -> list[sitk.DisplacementFieldTransform]:
        return [export(field[None], self.grid, canvas) for field in self.fields]

    def undone(self, series: Series, foregrounds: list[Foreground]) -> Series:
        """Each section where it lies, without its distortion."""
        rows = zip(self.poses, self.fields, foregrounds, strict=True)
        return series.mapped(
            partial(_undo, p, f.clone(), self.grid, s.background) for p, f, s in rows
        )

    def before(self, poses: np.ndarray) -> "Corrections":
        """The same corrections of the sections, as fields that other poses follow."""
        nodes, fields = self.grid.resized(self.fields.shape[:1:-1]), []
        for field, change in zip(self.fields, np.linalg.inv(self.poses) @ poses, strict=True):
            back = np.linalg.inv(nodes.seen_from(nodes, change))[:2, :2]
            seen = sample(field[None], points_on(nodes, nodes, change))[0]
            fields.append(torch.tensordot(torch.from_numpy(back).float(), seen, 1))
        return Corrections(torch.stack(fields), self.grid, poses)


@torch.inference_mode()
def find_corrections(
    series: Series,
    foregrounds: list[Foreground],
    placement: Placement,
    grid: Grid,
    stage: Deformable,
    reference: int | None,
    progress: Progress,
) -> Corrections:
    """Match neighbours with the network; to refine, match them again, corrected and reversed.

    Optimising on each pair would only follow the anatomy more closely. Sections that were not
    placed get no field of their own.
    """
    nodes = halved(grid.size[::-1], 2)
    fields = torch.zeros(len(series), 2, *nodes)
    order = np.flatnonzero(placement.placed).tolist()

    def views(doing: str) -> Iterator[Tensor]:
        for index in counted(order, doing, len(order), progress):
            copy = MaskedImage.of(series[index], foregrounds[index]).reduced(min(grid.spacing))
            yield warp(copy.resampled(grid, placement.poses[index]).maps, fields[index, None])

    # Across a gap anatomy changes more, so share that step among the sections that are missing.
    spans = torch.from_numpy(np.diff(np.array(series.planes)[order]).clip(1, _WIDEST_GAP))
    present = [0, *spans.cumsum(0).tolist()]
    alone = Deformable(stage.model, refine=False)
    passes = 0 if len(order) < FEWEST else 2 if stage.refine else 1
    for again in range(passes):
        steps, weights = [], []
        for first, second in itertools.pairwise(views("Refining fields" if again else "Unbending")):
            step = -alone.field(second, first) if again else alone.field(first, second)
            steps.append(resize(step, nodes, 0.8))
            weights.append(torch.minimum(_structure(first, nodes), _structure(second, nodes)))
        whole = (torch.cat(steps) + fields[order].diff(dim=0)) / spans.view(-1, 1, 1, 1)
        joints = (each.repeat_interleave(spans, 0) for each in (whole, torch.cat(weights)))
        fields[order] = section_distortions(next(joints), next(joints), stage.stiffness)[present]
    fields = integrate(fields if reference is None else fields - fields[reference])
    return Corrections(fields, grid, placement.poses)


def _undo(
    pose: np.ndarray, field: Tensor, grid: Grid, background: tuple[float, ...], image: sitk.Image
) -> sitk.Image:
    linear = to_linear(pose, grid.centre)
    transform = chain(linear, export(field[None], grid, grid), linear.GetInverse())
    return resample(image, Grid.of(image), transform, background=background)


def tissue_grid(canvas: Grid, focus: tuple[float, ...]) -> Grid:
    """Square pixels over the tissue, along the canvas's axes."""
    half = max(1.1 * focus[2], float(canvas.extent.max()) / 10)
    reach, centre = half / np.array(canvas.spacing), canvas.to_index(focus[:2])
    low, high = (np.clip(np.rint(centre + sign * reach), 0, canvas.size) for sign in (-1, 1))
    part = canvas.window(low, tuple((high - low).clip(1).astype(int).tolist()))
    return part.with_pixel(max(part.extent.max() / _SIDE, np.sqrt(np.prod(part.spacing))))


def _structure(view: Tensor, nodes: tuple[int, ...]) -> Tensor:
    """1 near edges, and 0 on the empty slide and off the scan."""
    scanned = (2 * blur(view[:, 1:], 2.0) - 1).relu() ** 4
    edges = gradient(blur(view[:, :1], 1.0)).square().sum(1, keepdim=True).sqrt()
    edges = resize(edges * scanned, nodes, 4.0)
    return (3 * edges / (edges.max() + 1e-12)).clamp_max(1).square()
