"""Registering a body that bends: a field for each frame's pose, and the verifier's word on it."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

import numpy as np
import SimpleITK as sitk
import torch

from ..core.displacement import Warp
from ..io.corrections import Points
from ..io.transforms import Lazy
from ..networks.model import Model
from ..progress import Progress, counted
from ..stages.deformable import Deformable, one_to_one
from ..workers import Workers
from .atlas import Atlas
from .frames import Frames
from .inspection import Glanced, Inspected
from .judging import Judged, section_of, sections_of
from .placing import Followed, Pose
from .registered import Registered
from .shelf import Store
from .warping import Warper

_ROOM = 1.5  # for a field to fade in. Most of its nodes, and of the time to save it, lie there.


@dataclass
class Bender:
    frames: Glanced
    atlas: Atlas
    network: Model | None
    refine: bool
    workers: Workers

    def register(
        self, frames: Inspected, poses: list[Pose], followed: Followed | None, progress: Progress
    ) -> Registered:
        atlas, store, judged = self.atlas, Store(self.atlas.work), []
        moves = [k != atlas.index and status != "empty" for k, status in enumerate(frames.statuses)]
        found = self._each(range(len(frames)), poses, moves)
        for index, (warp, each) in enumerate(counted(found, "Registering", len(frames), progress)):
            store.add(index, warp)
            judged.append(each)
        matrices = np.array([pose.matrix for pose in poses])
        sections = sections_of(frames, atlas.index, frames.statuses, judged, matrices, atlas.work)
        parts = Lazy(len(frames), store.transform), followed and followed.links({}), followed
        return Registered("bending", frames, atlas, sections, *parts, self.network)

    def guide(self, movie: Registered, given: Points) -> Registered:
        """Register again those frames whose posture the `given` labels change, or no longer do."""
        assert movie.followed
        sections = [movie.guided.get(k, each) for k, each in enumerate(movie.sections)]
        sure = {k for k, each in enumerate(sections) if each.confidence >= 0.5}
        postures = movie.followed.guided(movie.atlas, given, sure)
        if not (changed := sorted({*postures, *movie.guided})):
            return movie
        guided, store = {k: sections[k] for k in postures}, Store(self.atlas.work)
        found = self._each(
            changed, movie.followed.poses(self.atlas, postures), [True] * len(sections)
        )
        for index, (warp, judged) in zip(changed, found, strict=True):
            store.add(index, warp)
            if index in postures:
                status = sections[index].status.replace("doubtful", "ok")
                sections[index] = section_of(self.frames, index, status, judged, False)

        def transform(index: int) -> sitk.Transform:
            return store.transform(index) if index in changed else movie.transforms[index]

        transforms, links = Lazy(len(sections), transform), movie.followed.links(postures)
        return replace(movie, sections=sections, transforms=transforms, links=links, guided=guided)

    def _each(
        self, indices: Iterable[int], poses: list[Pose], moves: list[bool]
    ) -> Iterator[tuple[Warp, Judged]]:
        # Pinning the spots does the work of the optimisation on the images, in a tenth of its time.
        refine = self.refine and not len(self.atlas.spots.points)
        stage = self.network and Deformable(self.network, refine=refine)
        shared = self.frames.detached(), Warper(self.frames, self.atlas), stage, self.refine
        calls = (
            (*shared, pixels, [poses[k] for k in some], [moves[k] for k in some])
            for some, pixels in self.frames.batches(indices)
        )
        return (each for batch in self.workers(_register, calls) for each in batch)


@torch.inference_mode()
def _register(
    frames: Frames,
    warper: Warper,
    stage: Deformable | None,
    pin: bool,
    batch: list[np.ndarray],
    poses: list[Pose],
    moves: list[bool],
) -> list[tuple[Warp, Judged]]:
    found = []
    for pixels, pose, moved in zip(batch, poses, moves, strict=True):
        image = warper.image(frames.flatten(frames.isolate(pixels)))
        field = warper.field(image, pose, stage, pin) if moved else warper.unbent
        verdict, similarity = warper.judge(image, pose, field)
        judged = Judged(verdict.confidence, verdict.cause, similarity, frames.background(pixels))
        found.append(
            (Warp(pose.matrix, *one_to_one(field, warper.work, warper.work, _ROOM)), judged)
        )
    return found
