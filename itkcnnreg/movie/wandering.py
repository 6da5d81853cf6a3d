"""A movie of objects that move on their own: the drift that they share, and each frame's status."""

from itertools import pairwise

import numpy as np
import SimpleITK as sitk
import torch
from scipy.spatial.distance import cdist

from ..core.fields import warp
from ..core.geometry import Grid, affine
from ..core.models import RIGID
from ..core.similarity import ncc
from ..io.transforms import Lazy
from ..progress import Progress, counted
from ..stages.agreement import PIXELS
from ..stages.evidence import measure_laid
from ..stages.verifier import weigh
from .atlas import Atlas
from .features import as_tensor, reduced
from .inspection import Inspected
from .judging import Judged, sections_of
from .registered import Registered
from .spots import Links

_FEW = 0.3  # the share of a frame's light that is linked, at which its place is a toss-up


@torch.inference_mode()
def by_links(frames: Inspected, atlas: Atlas, links: Links, progress: Progress) -> Registered:
    """No field lays such frames on the atlas, so the verifier holds each against the last one."""
    grid, count = frames.grid, len(frames)
    small = grid.with_pixel(grid.pixel_for(PIXELS[len(grid.size)]))
    reach = max(2 * float((frames.width * grid.spacing).mean()), max(small.spacing))
    judged, joints, last = list[Judged](), np.zeros((count, 2)), None
    for index in counted(range(count), "Registering", count, progress):
        pixels = frames.movie.read(index)
        seen = reduced(as_tensor([frames.plain(pixels)]), small)
        seen, cause, similarity = torch.cat([seen, torch.ones_like(seen)], 1), "unrelated", 0.0
        if last and len(links.ids[index]):
            rows, columns = links.shared(last[0], index)
            starts, ends = links.points[last[0]][rows], links.points[index][columns]
            laid, light = (
                warp(seen, _field(starts, ends, small, reach)),
                frames.spots[index].heights,
            )
            share = light[columns] @ links.chances[index][columns] / light.sum()
            odds = 1 - 0.5 ** ((share / _FEW) ** 3)
            verdict = weigh(measure_laid(last[1], laid)[0], unrelated=float(odds))
            joints[last[0], 1] = joints[index, 0] = verdict.confidence
            cause, similarity = verdict.cause, float(ncc(last[1][:, :1], laid[:, :1]))
        last = (index, seen) if len(links.ids[index]) else last
        judged.append(Judged(0.0, cause, similarity, frames.background(pixels)))
    judged = [
        each._replace(confidence=float(own.max())) for each, own in zip(judged, joints, strict=True)
    ]

    labelled = links.ids[atlas.index][[*atlas.pinned.values()]]
    drift = _drift(links, labelled if 0 < len(labelled) < 3 else None)
    matrices = np.array(
        [affine(np.eye(len(grid.size)), each) for each in drift - drift[atlas.index]]
    )

    def transform(index: int) -> sitk.Transform:
        return RIGID.to_itk(matrices[index], grid.centre)

    sections = sections_of(frames, atlas.index, frames.statuses, judged, matrices, grid)
    return Registered("wandering", frames, atlas, sections, Lazy(count, transform), links)


def _field(starts: np.ndarray, ends: np.ndarray, grid: Grid, reach: float) -> torch.Tensor:
    """Each object's step around it, and none far from them all."""
    points = grid.points.reshape(-1, len(grid.size))
    weights = np.exp(-cdist(points / reach, starts / reach, "sqeuclidean").clip(max=60) / 2)
    moves = weights @ (ends - starts) / (weights.sum(1, keepdims=True) + 0.01)
    moves = moves @ np.linalg.inv(grid.frame)[:-1, :-1].T
    return torch.from_numpy(moves.T.reshape(1, -1, *grid.size[::-1])).float()


def _drift(links: Links, followed: np.ndarray | None) -> np.ndarray:
    """(frames, dimension): the path of the `followed` tracks, or the motion that all share."""
    times = [k for k, ids in enumerate(links.ids) if len(ids)]
    steps = np.zeros((len(links.ids), links.points[times[0]].shape[1]))
    chance = np.zeros(len(steps))  # the square of the step that independent objects would give
    for before, after in pairwise(times):
        rows, columns = links.shared(before, after)
        moves = links.points[after][columns] - links.points[before][rows]
        if followed is not None:
            moves = moves[np.isin(links.ids[before][rows], followed)]
        if len(moves) >= (3 if followed is None else 1):
            steps[after] = np.median(moves, 0)
            chance[after] = 2 * moves.var(0).sum() / len(moves) * (followed is None)
    sizes = np.square(steps).sum(1)
    steady = np.square(steps.sum(0)).sum() > 6 * chance.sum()
    kept = steady | (sizes.sum() > 3 * chance.sum()) | (sizes > 9 * chance)
    return np.cumsum(steps * kept[:, None], 0)
