"""Registration of two 2D or 3D images, from any start: a rigid pose, and then perhaps a field."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
import SimpleITK as sitk
import torch

from ..core.displacement import chain
from ..core.filters import halved
from ..core.foreground import background_of, find_foreground
from ..core.geometry import Grid, is_rigid, to_euler, to_image, to_matrix
from ..core.grey import to_grey, without_hot_pixels
from ..core.image import MaskedImage, working_grid
from ..core.overlays import find_overlays
from ..core.resample import resample
from ..io.series import Series
from ..stages.deformable import Deformable, export
from ..stages.matching import Match
from ..stages.patches import Sheet, sharpen
from ..stages.pipeline import Stages
from .intensities import POLISHED
from .planes import match_planes
from .volumes import match_volumes

_STRIP = 12  # an image this many times as long as wide is too thin for the networks' maps


@dataclass(frozen=True)
class Pair:
    """The fixed and the moving image, and the channel of each to match on."""

    images: list[sitk.Image]
    channels: list[int | None]

    @property
    def work(self) -> Grid:
        return working_grid(Grid.of(self.images[0]))

    @cached_property
    def copies(self) -> list[MaskedImage]:
        both = zip(self.images, self.channels, strict=True)
        return [MaskedImage.of(image, channel, min(self.work.spacing)) for image, channel in both]


class Outcome(NamedTuple):
    transform: sitk.Transform
    status: str
    confidence: float
    similarity: float


def register_pair(
    pair: list[Series],
    channels: list[int | None],
    stages: Stages,
    *,
    initial: sitk.Transform | None,
    search: bool,
    refine: bool,
    ignore_marks: bool,
) -> tuple[Outcome, tuple[float, ...]]:
    """From two series of one image each, the outcome and the moving image's background.

    `search` tries all angles as well as the start.
    """
    small, grid = [series.overview() for series in pair], pair[0].grids[0]
    images, flat = [series[0] for series in small], len(grid.size) == 2
    background = background_of(images[1])
    if flat and channels[0] == channels[1]:
        images = [*map(find_overlays(images * ignore_marks, channels[0]).removed, images)]
    found = _register_copies(images, channels, stages, initial, search, refine)
    large = flat and max(grid.size) > POLISHED
    if large and refine and stages.method == "learned" and is_rigid(found.transform):
        sheets = [*map(Sheet, pair, small, map(find_foreground, images, channels))]
        if all(sheet.find_foreground.area for sheet in sheets):
            matrix, _ = sharpen(sheets[0], sheets[1], to_matrix(found.transform))
            found = found._replace(transform=to_euler(matrix, grid.centre))
    return found, background


def _register_copies(
    images: list[sitk.Image],
    channels: list[int | None],
    stages: Stages,
    initial: sitk.Transform | None,
    search: bool,
    refine: bool,
) -> Outcome:
    grid, start, before = Grid.of(images[0]), None, []
    unmoved = np.eye(len(grid.size) + 1)
    if initial is not None and is_rigid(initial):
        start = to_matrix(initial)
    elif initial is not None:  # find what remains once it has been applied
        wider = grid.padded(np.array(grid.size) // (4 if len(grid.size) == 2 else 10))
        moved = resample(images[1], wider, initial, background=background_of(images[1]))
        images, start, before = [images[0], moved], unmoved, [initial]

    pair = Pair(images, channels)
    match = match_rigidly(
        pair, stages, start, search=search, refine=refine, exact=not stages.deformable
    )
    matrix = match.matrix if match else unmoved if start is None else start
    parts = [*before, to_euler(matrix, grid.centre)]
    if stages.deformable:
        parts.append(find_field(pair, stages.deformable if match else None, matrix))
    transform = chain(*parts) if len(parts) > 1 else parts[0]
    if match is None:
        return Outcome(transform, "blank", 0.0, 0.0)
    status = "ok" if match.confidence >= 0.5 else "doubtful"
    return Outcome(transform, status, match.confidence, match.score)


def find_field(pair: Pair, stage: Deformable | None, matrix: np.ndarray) -> sitk.Transform:
    """What remains after `matrix`. With no `stage` it is zero."""
    (fixed, moving), work = pair.copies, pair.work
    if stage is None:
        field = torch.zeros(1, len(work.size), *halved(work.size[::-1]))
    else:
        field = stage(fixed.on(work), moving.on(work, matrix))
    return export(field, work, Grid.of(pair.images[0]))


def match_rigidly(
    pair: Pair,
    stages: Stages,
    start: np.ndarray | None,
    *,
    search: bool,
    refine: bool,
    exact: bool,
) -> Match | None:
    """None if either image is flat. `exact` takes refinement on to the images' finest detail."""
    if pair.images[0].GetDimension() == 2:
        both = zip(pair.images, pair.channels, strict=True)
        greys = [to_image(without_hot_pixels(to_grey(i, c)), Grid.of(i)) for i, c in both]
        extent = Grid.of(greys[0]).extent
        exact |= bool(extent.max() > _STRIP * extent.min())
        exact &= stages.method == "learned"  # the classical methods end on their own measure
        return match_planes(greys, stages.rigid, start, search=search, refine=refine, exact=exact)
    fixed, moving = pair.copies
    return match_volumes(
        fixed, moving, stages.method, start, searching=search, refine=refine, exact=exact
    )
