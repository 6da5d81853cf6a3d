"""Each frame's rough place beside the atlas: by its spots, or by matching it as an image."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
from scipy.interpolate import RBFInterpolator

from ..core.geometry import affine, to_image
from ..core.image import MaskedImage
from ..io.regions import Regions
from ..progress import Progress, counted
from ..stages.linear import FAIR, LinearStage
from .atlas import Atlas, centres_of
from .body import Body, fit_rigid
from .inspection import Inspected
from .marker import Marker
from .matching import Posture
from .postures import follow, outward

_WEAK, _SHARE = 0.8, 0.3  # log odds a spot that are a toss-up: outright, and of the movie's usual
_CLEARLY = 0.3  # the share by which a frame must score better to be turned end for end


class Pose(NamedTuple):
    matrix: np.ndarray  # from the atlas to the frame
    confidence: float  # that no other pose suits the frame as well
    posture: Posture | None = None


def by_spots(
    frames: Inspected, atlas: Atlas, labelled: dict[int, Regions], progress: Progress
) -> list[Pose]:
    """The labels of other frames guide the search there, and so in the frames around them."""
    grid, start = frames.grid, atlas.spots.points
    spots = [atlas.spots if k == atlas.index else each for k, each in enumerate(frames.spots)]
    hints = {}
    for index, regions in labelled.items():
        if len(shared := [name for name in atlas.regions if name in regions]) >= 3:
            ends = (centres_of(each, shared, grid) for each in (atlas.regions, regions))
            hints[index] = _carried(start, *ends)
    body = Body.guess(atlas.spots, frames.width, grid)
    postures = follow(body, spots, atlas.index, hints, progress)

    poses = {atlas.index: Pose(np.eye(len(grid.size) + 1), 1.0, postures.pop(atlas.index))}
    strengths = {
        index: each.log_odds / max(body.in_view(each.points).sum(), len(start) / 3)
        for index, each in postures.items()
    }
    weak = max(_WEAK, _SHARE * float(np.median([*strengths.values()] or [0])))
    for index, posture in postures.items():
        rotation, shift = fit_rigid(start, posture.points)
        confidence = posture.certainty * (1 - 0.5 ** ((max(strengths[index], 0) / weak) ** 3))
        poses[index] = Pose(affine(rotation.T, shift[0]), float(confidence), posture)
    return _with_gaps_filled(poses, len(spots))


def by_images(
    frames: Inspected, atlas: Atlas, stage: LinearStage, progress: Progress
) -> list[Pose]:
    """Outward from the atlas. A search at all angles must clearly beat the last frame's pose."""
    count, fixed = len(frames), _image(atlas.marker)
    poses, scores = {atlas.index: Pose(np.eye(len(fixed.grid.size) + 1), 1.0)}, list[float]()
    order = [k for k in outward(atlas.index, count, count) if frames.statuses[k] != "empty"]
    for index, marker in counted(frames.markers(order), "Turning the frames", len(order), progress):
        trusted = [k for k, pose in poses.items() if pose.confidence >= 0.5]
        last = poses[min(trusted, key=lambda k: abs(k - index))].matrix
        if not (moving := _image(marker)).foreground.area or not fixed.foreground.area:
            continue
        found = replace(stage, search=False).match(fixed, moving, last, exact=False)
        if len(scores) < 8 or found.score < np.median(scores):
            other = replace(stage, search=True).match(fixed, moving, last, exact=False)
            rotation = np.linalg.norm((other.matrix - last)[:-1, :-1]) / 8**0.5  # 1 is end for end
            found = other if other.score > found.score * (1 + _CLEARLY * rotation**2) else found
        scores.append(found.score)
        poses[index] = Pose(found.matrix, float(found.reaches(*FAIR)))
    return _with_gaps_filled(poses, count)


def _with_gaps_filled(poses: dict[int, Pose], count: int) -> list[Pose]:
    known = np.array(list(poses))
    return [
        poses.get(index) or Pose(poses[known[np.abs(known - index).argmin()]].matrix, 0.0)
        for index in range(count)
    ]


def _carried(points: np.ndarray, sources: np.ndarray, targets: np.ndarray) -> np.ndarray:
    """`points` by a smooth map that takes `sources` near `targets`."""
    (rotation, shift), reach = fit_rigid(sources, targets), points.std(0).max()
    rest = targets - sources @ rotation - shift
    bend = RBFInterpolator(sources, rest, None, 0.02, "gaussian", 0.8 / reach)
    return points @ rotation + shift + bend(points)


def _image(marker: Marker) -> MaskedImage:
    return MaskedImage.read(to_image(marker.compressed, marker.grid))
