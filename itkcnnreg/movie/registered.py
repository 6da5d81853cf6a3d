"""A movie whose frames are registered, and whose labels have yet to be carried."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import SimpleITK as sitk

from ..core.displacement import Warp
from ..io.record import Section
from ..io.regions import Regions
from ..networks.model import Model
from .atlas import Atlas
from .inspection import Glanced
from .placing import Followed
from .spots import Links


@dataclass(frozen=True)
class Registered:
    motion: str
    frames: Glanced
    atlas: Atlas
    sections: list[Section]
    transforms: Sequence[sitk.Transform]
    links: Links | None = None  # if the frames were followed by their spots
    followed: Followed | None = None  # if those are a body's
    network: Model | None = None  # if one shaped the fields
    steps: int = 0  # of its fit
    guided: dict[int, Section] = field(
        default_factory=dict
    )  # as they were before labels moved them
    later: dict[int, Regions] = field(default_factory=dict)  # cells that were found in other frames

    @property
    def steadied(self) -> bool:
        return self.motion in ("shaking", "deforming")

    def warp(self, index: int) -> Warp:
        return Warp.of(self.transforms[index], self.frames.grid)
