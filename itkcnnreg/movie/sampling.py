"""The frames that a network is fitted on, laid on the atlas as it will meet them."""

import numpy as np
from torch import Tensor

from ..io.regions import Regions, draw_regions
from .atlas import Atlas
from .frames import Frames
from .placing import Pose
from .warping import Warper

_FITTED, _FITTED_LABELLED = 48, 96  # the most frames that the network is fitted on


def lay_frames(
    frames: Frames,
    atlas: Atlas,
    warper: Warper,
    poses: list[Pose],
    sound: list[int],
    taught: dict[int, Regions],
) -> list[tuple[Tensor, np.ndarray | None]]:
    """The maps and labels of the atlas, and then of frames from all through the movie."""
    chosen: set[int] = set()
    for group, most in ((sound, _FITTED), ([k for k in sound if k in taught], _FITTED_LABELLED)):
        chosen |= {*group[:: len(group) // most + 1]}
    indices, laid = [atlas.index, *sorted(chosen)], []
    for index, marker in zip(indices, frames.markers(indices), strict=True):
        matrix, bend = poses[index].matrix, warper.bend(poses[index])
        regions = atlas.regions if index == atlas.index else taught.get(index)
        labels = (
            warper.labels(draw_regions(regions, frames.grid), matrix, bend) if regions else None
        )
        view = warper.view(warper.copy(marker), matrix, bend)
        laid.append((view if index == atlas.index else view.half(), labels))
    return laid
