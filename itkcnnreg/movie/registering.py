"""Registering a movie in the way that its kind of motion needs."""

from dataclasses import dataclass, replace
from typing import Any

from ..io.regions import Regions
from ..networks.model import Model
from ..options import MovieMotion
from ..progress import Progress
from ..stages.linear import LinearStage
from ..training.movie import Laid, fit_to_movie, spread_frames
from ..workers import Workers
from .atlas import Atlas, body_atlas, check_labels, choose_atlas, plain_atlas, with_masks
from .bending import Bender
from .detection import with_cells, with_width
from .inspection import Glanced, Inspected, inspect
from .judging import empty_atlas
from .kinds import field_of_view, leave_tissue, wander
from .linking import link
from .placing import Followed, Pose, by_images
from .registered import Registered
from .steadying import Steadier
from .validation import hold_out
from .wandering import by_links
from .warping import Warper

_STEPS = 150  # of the network's fit, by default


@dataclass
class Registrar:
    """How a movie is to be registered."""

    motion: MovieMotion
    spots: bool | None
    auto: bool  # whether its cells are to be found
    linear: LinearStage
    start: Model
    asked: bool  # whether the network was asked for, where spots would do without
    fit: dict[str, Any]
    refine: bool
    workers: Workers
    progress: Progress

    def register(self, frames: Glanced, given: dict[int, Regions], atlas: int | None) -> Registered:
        """By the kind of motion that the movie has. The labels are `given` as they were read."""
        labelled = {index: with_masks(frames, regions) for index, regions in given.items()}
        atlas = choose_atlas(frames, labelled) if atlas is None and labelled else atlas
        motion = "bending" if self.spots and self.motion == "auto" else self.motion
        if motion in ("shaking", "deforming"):
            found = self._steadied(Steadier.of(frames, atlas), motion == "deforming")
        elif motion == "auto" and (chosen := field_of_view(frames, atlas, self.spots is None)):
            found = self._steadied(*chosen)
            if labelled and self.spots is None and leave_tissue(found, labelled[found.atlas.index]):
                inspected = inspect(frames, self.workers, self.progress)
                found = self._followed(inspected, labelled, atlas, "wandering")
        else:
            found = self._followed(
                inspect(frames, self.workers, self.progress), labelled, atlas, motion
            )
            lost = 2 * sum(each.status == "doubtful" for each in found.sections) > len(frames)
            # What looked like spots may be a texture, of which none lasts.
            if motion == "auto" and lost and (steadier := Steadier.of(frames, atlas)).serves():
                found = self._steadied(steadier, steadier.deforms())
        own = given.get(found.atlas.index, {})
        masks = [len(region.voxels) for each in given.values() for region in each.values()]
        if found.steadied and not all(masks):  # points need the cells' width
            found = with_width(found)
        if found.motion != "bending":
            regions = with_masks(found.frames, own, found.motion == "wandering")
            found = replace(found, atlas=replace(found.atlas, regions=regions))
        return with_cells(found) if self.auto else found

    def _steadied(self, steadier: Steadier, deforming: bool) -> Registered:
        if deforming:
            steadier.deform()
        return steadier.register(self.workers, self.progress)

    def _followed(
        self, frames: Inspected, labelled: dict[int, Regions], atlas: int | None, motion: str
    ) -> Registered:
        atlas = frames.typical if atlas is None else atlas
        if frames.statuses[atlas] == "empty":
            raise empty_atlas(frames, atlas)
        check_labels(frames, labelled, atlas)
        regions = labelled.get(atlas, {})
        linked = plain_atlas(frames, atlas, regions, frames.spots[atlas])
        objects = (
            len(linked.pinned) >= 0.75 * len(regions) if regions else frames.spotted or self.auto
        )
        if motion == "wandering" or (
            motion == "auto" and self.spots is None and objects and wander(frames, atlas, regions)
        ):
            links = link(frames.spots, frames.width, frames.grid)
            return by_links(frames, linked, links, self.progress)

        reference = body_atlas(frames, atlas, regions, self.spots, self.auto)
        followed = (
            Followed.of(frames, reference, self.progress) if len(reference.spots.points) else None
        )
        poses = (
            followed.poses(reference, {})
            if followed
            else by_images(frames, reference, self.linear, self.progress)
        )
        network, steps = self._network(frames, reference, poses, labelled)
        bender = Bender(frames, reference, network, self.refine, self.workers)
        return replace(bender.register(frames, poses, followed, self.progress), steps=steps)

    def _network(
        self, frames: Inspected, atlas: Atlas, poses: list[Pose], labelled: dict[int, Regions]
    ) -> tuple[Model | None, int]:
        """Fitted to the frames whose pose is sound, with its steps. Spots need none."""
        spotted, held_out = len(atlas.spots.points) > 0, hold_out(labelled, atlas)
        steps = self.fit.get("steps", 0 if spotted else _STEPS)
        sound = [k for k, pose in enumerate(poses) if pose.confidence >= 0.5 and k != atlas.index]
        sound = [k for k in sound if frames.statuses[k] == "ok" and k not in held_out]
        if not (steps and sound):
            return self.start if self.asked or not spotted else None, 0
        warper = Warper(frames, atlas)
        markers = frames.markers([atlas.index, *spread_frames(sound, labelled)])
        laid = (Laid(*warper.laid(marker, poses[k], labelled.get(k, {}))) for k, marker in markers)
        return fit_to_movie(self.start, laid, self.fit | {"steps": steps}, self.progress), steps
