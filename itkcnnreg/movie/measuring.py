"""The last reading of a movie, which gives each frame its transform, labels and traces."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ..core.displacement import Warp
from ..io.regions import Regions
from ..stages.deformable import Deformable, one_to_one
from .atlas import Atlas
from .carrying import FOUND, Carrier
from .inspection import Inspection
from .placing import Pose
from .traces import measure
from .validation import Comparison, compare
from .warping import Warper

_SAMPLES = 8  # frames that show how well this movie usually registers
_UNLIKE = 0.4  # a frame that correlates this much with the atlas, once registered, is a toss-up


class Registered(NamedTuple):
    warp: Warp
    status: str
    confidence: float
    similarity: float
    background: tuple[float, ...]
    regions: Regions
    traces: np.ndarray
    comparison: Comparison | None  # with the frame's own labels, if they were held out


@dataclass(frozen=True)
class Registrar:
    seen: Inspection
    atlas: Atlas
    warper: Warper
    deformable: Deformable
    pin: bool
    activity: int | None

    def frames(
        self, poses: list[Pose], labelled: dict[int, Regions], held_out: set[int]
    ) -> Iterator[Registered]:
        """A labelled frame keeps the labels that it was given, and gets the others."""
        frames, warper = self.seen.frames, self.warper
        carrier, names = Carrier(self.atlas, frames.grid, poses), names_in(labelled)
        tolerance = self._tolerance(poses)
        for index, pose in enumerate(poses):
            pixels, status = frames.movie.read(index), self.seen.statuses[index]
            whole = frames.isolate(pixels)
            marker = frames.flatten(whole)
            copy, field = warper.copy(marker), warper.unbent
            if index != self.atlas.index and status != "empty":
                field = warper.field(copy, pose, self.deformable, self.pin)
            warp = Warp(pose.matrix, *one_to_one(field, warper.work, warper.work))
            similarity = warper.similarity(copy, pose.matrix, field) if status != "empty" else 0.0
            confidence = min(pose.confidence, 1 - 0.5 ** ((max(similarity, 0) / _UNLIKE) ** 3))
            confidence = min(confidence, 0.5 ** (((1 - similarity) / tolerance) ** 4))
            regions, chances = carrier.carry(marker, pose, warp, confidence, self.pin)

            comparison = None
            if index in held_out:
                matrices = np.eye(len(pose.matrix)), pose.matrix
                before = [warper.similarity(copy, matrix, warper.unbent) for matrix in matrices]
                comparison = compare(
                    self.atlas.regions,
                    labelled[index],
                    regions,
                    pose.matrix,
                    frames.grid,
                    [*before, similarity],
                )
            if index in labelled and status != "empty":
                given = labelled[index]
                taken = {tuple(voxel) for region in given.values() for voxel in region.voxels}
                regions = {
                    n: r for n, r in regions.items() if taken.isdisjoint(map(tuple, r.voxels))
                }
                chances = {n: c if n in regions or c < FOUND else 0.0 for n, c in chances.items()}
                regions, chances = regions | given, chances | dict.fromkeys(given, 1.0)
            chances = {name: chances.get(name, 0.0) for name in names}
            mask = frames.mask(whole)
            traces = measure(pixels, mask, regions, chances, frames.channel, self.activity)
            regions = {
                n: regions[n] for n, row in zip(names, traces, strict=True) if row[-1] >= FOUND
            }
            status = "doubtful" if status == "ok" and confidence < 0.5 else status
            background = frames.background(pixels)
            yield Registered(
                warp, status, confidence, similarity, background, regions, traces, comparison
            )

    def _tolerance(self, poses: list[Pose]) -> float:
        """The misfit that is a toss-up. Matched spots have their own evidence; images do not."""
        sound = [k for k, pose in enumerate(poses) if pose.confidence > 0 and k != self.atlas.index]
        if len(self.atlas.spots.points) or len(sound) < _SAMPLES:
            return np.inf
        chosen, residuals = sound[:: len(sound) // _SAMPLES], []
        for index, marker in zip(chosen, self.seen.frames.markers(chosen), strict=True):
            copy, pose = self.warper.copy(marker), poses[index]
            field = self.warper.field(copy, pose, self.deformable, self.pin)
            residuals.append(1 - self.warper.similarity(copy, pose.matrix, field))
        return 0.1 + 3 * float(np.median(residuals))


def names_in(labelled: dict[int, Regions]) -> list[int]:
    return sorted({name for regions in labelled.values() for name in regions})
