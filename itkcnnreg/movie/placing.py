"""Each frame's rough place beside the atlas: by its spots, or by matching it as an image."""

from collections.abc import Container
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from scipy.interpolate import RBFInterpolator
from scipy.spatial.distance import cdist

from ..core.geometry import affine, to_image
from ..core.image import MaskedImage
from ..io.corrections import Points
from ..progress import Progress, counted
from ..stages.linear import FAIR, LinearStage
from .atlas import MOST_OF_A_BODY, Atlas, centres_of
from .body import Body, fit_rigid
from .inspection import Inspected
from .marker import Marker
from .matching import Posture
from .postures import Hint, follow, guide, outward
from .spots import Links, Spots

_WEAK, _SHARE = 0.8, 0.3  # log odds a spot that are a toss-up: outright, and of the movie's usual
_CLEARLY = 0.3  # the share by which a frame must score better to be turned end for end


class Pose(NamedTuple):
    matrix: np.ndarray  # from the atlas to the frame
    confidence: float  # that no other pose suits the frame as well
    posture: Posture | None = None


class Followed(NamedTuple):
    """A body that has been followed by its spots."""

    body: Body
    spots: list[Spots]  # of each frame
    postures: dict[int, Posture]

    @classmethod
    def of(cls, frames: Inspected, atlas: Atlas, progress: Progress) -> "Followed":
        spots = [
            each.take(np.sort(np.argsort(-each.heights)[:MOST_OF_A_BODY])) for each in frames.spots
        ]
        spots[atlas.index] = atlas.spots
        first = Body.guess(atlas.spots, frames.width, frames.grid)
        body, postures = follow(first, spots, atlas.index, progress)
        return cls(body, spots, postures)

    def guided(self, atlas: Atlas, given: Points, sure: Container[int]) -> dict[int, Posture]:
        """The postures that change, where three or more of a frame's labels are `given`."""
        grid, start, hints = self.body.view, atlas.spots.points, {}
        for index, points in given.items():
            shared = {n: at for n, at in points.items() if n in atlas.regions and at is not None}
            if len(shared) >= 3 and index != atlas.index:
                sources = centres_of(atlas.regions, list(shared), grid)
                shape = _carried(start, sources, grid.to_physical([*shared.values()]))
                hints[index] = Hint(shape, cdist(sources, start).argmin(1))
        return guide(self.body, self.spots, self.postures, sure, hints)

    def poses(self, atlas: Atlas, guided: dict[int, Posture]) -> list[Pose]:
        start = atlas.spots.points
        strengths = {
            index: each.log_odds / max(self.body.in_view(each.points).sum(), len(start) / 3)
            for index, each in self.postures.items()
            if index != atlas.index
        }
        weak = max(_WEAK, _SHARE * float(np.median([*strengths.values()] or [0])))
        poses = {atlas.index: Pose(np.eye(start.shape[1] + 1), 1.0, self.postures[atlas.index])}
        for index, strength in strengths.items():
            posture = guided.get(index, self.postures[index])
            rotation, shift = fit_rigid(start, posture.points)
            odds = 1.0 if index in guided else 1 - 0.5 ** ((max(strength, 0) / weak) ** 3)
            poses[index] = Pose(
                affine(rotation.T, shift[0]), float(posture.certainty * odds), posture
            )
        return _with_gaps_filled(poses, len(self.spots))

    def links(self, guided: dict[int, Posture]) -> Links:
        """Each spot of the body is a track."""
        ids = [np.full(len(each.points), -1) for each in self.spots]
        chances = [np.ones(len(each.points)) for each in self.spots]
        for index, posture in (self.postures | guided).items():
            (found,) = np.nonzero(posture.matches >= 0)
            ids[index][posture.matches[found]] = found
            chances[index][posture.matches[found]] = posture.chances[found]
        return Links([each.points for each in self.spots], ids, chances)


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
