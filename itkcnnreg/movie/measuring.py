"""The last reading of a movie, which gives each frame its transform, labels and traces."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ..core.displacement import Warp
from ..io.record import Section
from ..io.regions import Regions
from ..stages.deformable import Deformable, one_to_one
from .atlas import Atlas
from .carrying import FOUND, Carrier
from .inspection import Inspected
from .placing import Pose
from .traces import measure
from .validation import Comparison, compare
from .warping import Warper

_REASONS = {
    "unrelated": "fits the atlas poorly, or in more than one way",
    "rival": "fits the atlas better if it is not moved at all",
    "offset": "fits the atlas only in part",
}
_NEXT = ", so no label was carried to it; label this frame, or try another --atlas"


class Registered(NamedTuple):
    warp: Warp
    section: Section
    regions: Regions
    traces: np.ndarray
    comparison: Comparison | None  # with the frame's own labels, if they were held out


@dataclass
class Registrar:
    frames: Inspected
    atlas: Atlas
    warper: Warper
    poses: list[Pose]
    deformable: Deformable
    pin: bool
    activity: int | None

    def __post_init__(self) -> None:
        self.carrier = Carrier(self.atlas, self.frames.grid, self.poses)

    def register(self, index: int, names: list[int], given: Regions, held_out: bool) -> Registered:
        """A frame keeps the labels that it was `given`, and gets the other `names`."""
        frames, warper, pose = self.frames, self.warper, self.poses[index]
        pixels, status = frames.movie.read(index), frames.statuses[index]
        whole = frames.isolate(pixels)
        marker = frames.flatten(whole)
        image, field = warper.image(marker), warper.unbent
        if index != self.atlas.index and status != "empty":
            field = warper.field(image, pose, self.deformable, self.pin)
        warp = Warp(pose.matrix, *one_to_one(field, warper.work, warper.work))
        similarity = warper.similarity(image, pose.matrix, field) if status != "empty" else 0.0
        verdict = warper.judge(image, pose, field)
        confidence = 1.0 if index == self.atlas.index else verdict.confidence * (status != "empty")
        regions, chances = self.carrier.carry(marker, pose, warp, confidence, self.pin)

        comparison = None
        if held_out:
            matrices = np.eye(len(pose.matrix)), pose.matrix
            before = [warper.similarity(image, matrix, warper.unbent) for matrix in matrices]
            dice = compare(self.atlas.regions, given, regions, pose.matrix, frames.grid)
            comparison = Comparison(dice, [*before, similarity])
        if given and status != "empty":
            taken = {tuple(voxel) for region in given.values() for voxel in region.voxels}
            regions = {n: r for n, r in regions.items() if taken.isdisjoint(map(tuple, r.voxels))}
            chances = {n: c if n in regions or c < FOUND else 0.0 for n, c in chances.items()}
            regions, chances = regions | given, chances | dict.fromkeys(given, 1.0)
        chances, mask = {name: chances.get(name, 0.0) for name in names}, frames.mask(whole)
        traces = measure(pixels, mask, regions, chances, frames.channel, self.activity)
        regions = {n: regions[n] for n, row in zip(names, traces, strict=True) if row[-1] >= FOUND}
        status = "doubtful" if status == "ok" and confidence < 0.5 else status
        figures = status, confidence, similarity, 0.0, frames.background(pixels)
        why = _REASONS.get(verdict.cause, _REASONS["unrelated"])
        reason = why + _NEXT if status == "doubtful" else None
        section = Section(frames.movie.sources[index], frames.grid, 0, *figures, reason=reason)
        return Registered(warp, section, regions, traces, comparison)
