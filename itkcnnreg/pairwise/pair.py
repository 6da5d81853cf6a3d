"""Registration of two 2D or 3D images, from any start: a rigid pose, and then perhaps a field."""

from typing import NamedTuple

import numpy as np
import SimpleITK as sitk

from ..displacement import chain
from ..geometry import Grid, is_rigid, to_euler, to_matrix
from ..preprocess.grey import to_grey, without_hot_pixels
from ..preprocess.survey import background_of, survey
from ..resample import resample
from .copies import Copy, working_grid
from .deformable import export
from .method import Match
from .planes import match_planes
from .registry import Stages
from .volumes import match_volumes


class Outcome(NamedTuple):
    transform: sitk.Transform
    status: str
    confidence: float
    similarity: float


def register_pair(
    images: list[sitk.Image],
    channels: list[int | None],
    stages: Stages,
    *,
    initial: sitk.Transform | None,
    search: bool,
    refine: bool,
) -> Outcome:
    """`search` tries all angles as well as the start."""
    grid, start, before = Grid.of(images[0]), None, []
    unmoved = np.eye(len(grid.size) + 1)
    if initial is not None and is_rigid(initial):
        start = to_matrix(initial)
    elif initial is not None:  # find what remains once it has been applied
        wider = grid.padded(np.array(grid.size) // (4 if len(grid.size) == 2 else 10))
        moved = resample(images[1], wider, initial, background=background_of(images[1]))
        images, start, before = [images[0], moved], unmoved, [initial]

    exact = not stages.deformable
    match = match_rigidly(
        images, channels, stages, start, search=search, refine=refine, exact=exact
    )
    matrix = match.matrix if match else unmoved if start is None else start
    parts = [*before, to_euler(matrix, grid.centre)]
    if stages.deformable:
        work = working_grid(grid)
        fixed, moving = (
            Copy.of(*each, min(work.spacing)) for each in zip(images, channels, strict=True)
        )
        field = stages.deformable(fixed.on(work), moving.on(work, matrix))
        parts.append(export(field if match else 0 * field, work, grid))
    transform = chain(*parts) if len(parts) > 1 else parts[0]
    if match is None:
        return Outcome(transform, "blank", 0.0, 0.0)
    status = "ok" if match.confidence >= 0.5 else "doubtful"
    return Outcome(transform, status, match.confidence, match.score)


def match_rigidly(
    images: list[sitk.Image],
    channels: list[int | None],
    stages: Stages,
    start: np.ndarray | None,
    *,
    search: bool,
    refine: bool,
    exact: bool,
) -> Match | None:
    """None if either image is flat. `exact` takes refinement on to the images' finest detail."""
    pairs = list(zip(images, channels, strict=True))
    if images[0].GetDimension() == 2:
        greys = [sitk.GetImageFromArray(without_hot_pixels(to_grey(*each))) for each in pairs]
        images = [Grid.of(image).place(grey) for image, grey in zip(images, greys, strict=True)]
        surveys = [survey(image) for image in images]
        polished = exact and stages.method == "learned"
        return match_planes(
            images, surveys, stages.rigid, start, search=search, refine=refine, polished=polished
        )
    pixel = min(working_grid(Grid.of(images[0])).spacing)
    fixed, moving = (Copy.of(*each, pixel) for each in pairs)
    return match_volumes(
        fixed, moving, stages.method, start, searching=search, refine=refine, exact=exact
    )
