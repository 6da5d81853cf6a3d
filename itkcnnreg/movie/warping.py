"""A frame's field: the body's bend, the network, and each spot pinned in place."""

from typing import Any

import numpy as np
import torch
from scipy import ndimage as ndi
from scipy.spatial.distance import cdist
from torch import Tensor

from ..core.fields import compose, lattice, moved, sample, targets
from ..core.filters import blur, halved, resize
from ..core.geometry import move
from ..core.image import MaskedImage
from ..core.similarity import ncc
from ..io.regions import Regions, draw_regions
from ..io.series import section_grid
from ..stages.agreement import PIXELS
from ..stages.deformable import Deformable
from ..stages.evidence import measure_laid
from ..stages.verifier import Verdict, weigh
from .atlas import Atlas
from .inspection import Glanced
from .marker import Marker
from .places import FOUND
from .placing import Pose

_CONTINUITY = 0.2  # the lead that a pose has from the frames around it, which settles a tie
_STILL = 0.04  # of the width: a frame that moves less has no rival in staying put


class Warper:
    """Fields and points are in the networks' coordinates on the atlas's working grid."""

    def __init__(self, frames: Glanced, atlas: Atlas) -> None:
        frame, width = frames.grid, frames.width
        self.work, self.frame, self.shape = atlas.work, frame, atlas.work.size[::-1]
        self.nodes, self.dimension = halved(self.shape), len(frame.size)
        self.unbent = torch.zeros(1, self.dimension, *self.nodes)
        self.fixed = self.view(self.image(atlas.marker), np.eye(self.dimension + 1), self.unbent)
        self.spots = move(np.linalg.inv(self.work.frame), atlas.spots.points)
        self.reach = max(1.4 * float((width * frame.spacing).mean()), 2.4 * max(self.work.spacing))
        self._spreading = self._spread() if len(self.spots) else torch.zeros(0)

    def image(self, marker: Marker) -> MaskedImage:
        """With a rim of zeros, which goes on outward."""
        rim = [1, 1, 0][: self.dimension]
        signal = np.pad(marker.compressed, [(k, k) for k in rim[::-1]])
        maps = torch.from_numpy(signal / (np.abs(signal).max() or 1)).float()[None, None]
        whole = MaskedImage(torch.cat([maps, torch.ones_like(maps)], 1), marker.grid.padded(rim))
        return whole.reduced(min(self.work.spacing))

    def bend(self, pose: Pose) -> Tensor:
        if pose.posture is None:
            return self.unbent
        moves = torch.from_numpy(self._on_work(pose.posture.smooth, pose) - self.spots).float()
        # Far from the spots, the smooth map would run wild.
        low, high = moves.aminmax(dim=0)
        field = (self._spreading @ moves).clamp(low - (high - low) / 10, high + (high - low) / 10)
        return field.T.reshape(self.unbent.shape)

    def view(self, image: MaskedImage, matrix: np.ndarray, field: Tensor) -> Tensor:
        """(1, 2, *shape): a frame through a field and a matrix, and 1 where it reaches."""
        points = targets(field, self.shape)
        seen = sample(image.maps[:, :1], moved(points, image.grid.seen_from(self.work, matrix)))
        inside = moved(points, self.frame.seen_from(self.work, matrix)).abs().amax(1) < 1
        return torch.cat([seen, inside[:, None]], 1)

    def laid(self, marker: Marker, pose: Pose, regions: Regions) -> tuple[Tensor, Any]:
        """A frame's view as the network will meet it, and its label image there or None."""
        bend, labels = self.bend(pose), None
        if regions:
            points = targets(bend, self.shape)[0].movedim(0, -1).numpy()
            voxels = np.rint(self.frame.to_index(move(pose.matrix @ self.work.frame, points)))
            drawn = draw_regions(regions, self.frame)
            labels = ndi.map_coordinates(drawn, np.moveaxis(voxels, -1, 0)[::-1], order=0)
        return self.view(self.image(marker), pose.matrix, bend), labels

    def field(
        self, image: MaskedImage, pose: Pose, deformable: Deformable | None, pin: bool
    ) -> Tensor:
        field = self.bend(pose)
        if deformable:
            seen = self.view(image, pose.matrix, field)
            field = compose(field, deformable.field(self.fixed, seen, alike=True))
        return self._pinned(field, pose) if pin and pose.posture else field

    def judge(self, image: MaskedImage, pose: Pose, field: Tensor) -> tuple[Verdict, float]:
        """The verifier's verdict on a frame, and its correlation with the atlas, noise apart."""
        unmoved, work = np.eye(self.dimension + 1), self.work
        views = [self.fixed, seen := self.view(image, pose.matrix, field)]
        both = blur(torch.cat([self.fixed[:, :1], seen[:, :1]]), 0.7)
        similarity = float(ncc(both[:1], both[1:], seen[:, 1:]))
        if (
            pose.posture
        ):  # A few spots fill too few tiles to prove anything, and their odds say more.
            flat = torch.cat(views)
            flat, plane = (
                (flat.amax(2), section_grid(work)) if self.dimension == 3 else (flat, work)
            )
            small = MaskedImage(flat, plane).reduced(plane.pixel_for(PIXELS[2])).maps
            return weigh(
                measure_laid(small[:1], small[1:])[0], unrelated=pose.confidence
            ), similarity
        # Not to have moved at all is a rival to any pose.
        points = moved(targets(field), work.seen_from(work, pose.matrix))
        moves = (points - lattice(self.nodes, field))[0].movedim(0, -1).numpy() * work.extent / 2
        light = resize(self.fixed[:, :1], self.nodes)[0, 0].abs().numpy() + 1e-9
        if np.average(np.linalg.norm(moves, axis=-1), weights=light) > _STILL * work.extent.max():
            views.append(self.view(image, unmoved, self.unbent))
        small = (
            MaskedImage(torch.cat(views), work).reduced(work.pixel_for(PIXELS[self.dimension])).maps
        )
        own, *others = measure_laid(small[:1].expand_as(small[1:]), small[1:])
        if own and others and others[0]:
            own["lead"] = own["evidence"] - others[0]["evidence"] + _CONTINUITY
        return weigh(own, search=pose.confidence), similarity

    def _pinned(self, field: Tensor, pose: Pose) -> Tensor:
        """Add a bump at each matched spot, so that the field takes it to its match."""
        assert pose.posture
        found = pose.posture.chances > FOUND
        spots, scale = self.spots[found], self.work.extent / 2 / self.reach
        if not len(spots):
            return field
        moves = self._on_work(pose.posture.points[found], pose) - spots
        overlaps = np.exp(-cdist(spots * scale, spots * scale, "sqeuclidean") / 2)
        solving = np.linalg.inv(overlaps + 0.03 * np.eye(len(spots)))
        bumps = [
            np.exp(-np.square(((2 * np.arange(n) + 1) / n - 1 - spots[:, k, None]) * scale[k]) / 2)
            for k, n in enumerate(self.nodes[::-1])
        ]
        planes = torch.from_numpy(bumps[1][:, :, None] * bumps[0][:, None]).float().flatten(1)
        depths = bumps[2] if self.dimension == 3 else np.ones((len(spots), 1))
        at = torch.from_numpy(spots.T).float().view(1, self.dimension, -1, *[1] * (field.ndim - 3))
        for _ in range(3):
            sizes = solving @ (moves - sample(field, at)[0].flatten(1).T.numpy())
            columns = torch.from_numpy(sizes.T[:, None] * depths.T).float()
            field = field + (columns @ planes).view(field.shape)
        return field

    def _spread(self) -> Tensor:
        """(nodes, spots): the weights that carry smooth moves of the spots to the nodes."""
        nodes = lattice(self.nodes, self.unbent)[0].flatten(1).T.numpy() * self.work.extent
        spots = self.spots * self.work.extent
        size = np.linalg.norm(spots.std(0))

        def kernel(points: np.ndarray) -> np.ndarray:
            squares = cdist(points, spots, "sqeuclidean") / size**2
            return np.exp(-squares / 8) + 0.05 * np.exp(-squares)

        solving = np.linalg.inv(kernel(spots) + 3e-4 * np.eye(len(spots)))
        return torch.from_numpy(kernel(nodes) @ solving).float()

    def _on_work(self, points: np.ndarray, pose: Pose) -> np.ndarray:
        return move(np.linalg.inv(pose.matrix @ self.work.frame), points)
