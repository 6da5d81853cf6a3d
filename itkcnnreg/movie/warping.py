"""From a frame's pose to its field: the body's bend, the network, and each spot pinned in place."""

import numpy as np
import torch
from scipy.spatial.distance import cdist
from torch import Tensor

from ..core.fields import compose, lattice, moved, sample, targets
from ..core.filters import blur, halved
from ..core.geometry import Grid, move
from ..core.image import MaskedImage
from ..core.similarity import ncc
from ..stages.deformable import Deformable
from .atlas import Atlas
from .carrying import FOUND
from .marker import Marker
from .placing import Pose


class Warper:
    """Fields and points are in the networks' coordinates on the atlas's working grid."""

    def __init__(self, atlas: Atlas, frame: Grid, width: np.ndarray) -> None:
        self.work, self.frame, self.shape = atlas.work, frame, atlas.work.size[::-1]
        self.nodes, self.dimension = halved(self.shape), len(frame.size)
        self.unbent = torch.zeros(1, self.dimension, *self.nodes)
        self.fixed = self.view(self.copy(atlas.marker), np.eye(self.dimension + 1), self.unbent)
        self.spots = move(np.linalg.inv(self.work.frame), atlas.spots.points)
        self.reach = max(1.4 * float((width * frame.spacing).mean()), 2.4 * max(self.work.spacing))
        self._spreading = self._spread() if len(self.spots) else torch.zeros(0)

    def copy(self, marker: Marker) -> MaskedImage:
        """With a rim of zeros, which goes on outward."""
        rim = [1, 1, 0][: self.dimension]
        signal = np.pad(marker.compressed, [(k, k) for k in rim[::-1]])
        maps = torch.from_numpy(signal / (np.abs(signal).max() or 1)).float()[None, None]
        return MaskedImage(
            torch.cat([maps, torch.ones_like(maps)], 1), marker.grid.padded(rim)
        ).reduced(min(self.work.spacing))

    def bend(self, pose: Pose) -> Tensor:
        if pose.posture is None:
            return self.unbent
        moves = torch.from_numpy(self._on_work(pose.posture.smooth, pose) - self.spots).float()
        return (self._spreading @ moves).T.reshape(self.unbent.shape)

    def view(self, copy: MaskedImage, matrix: np.ndarray, field: Tensor) -> Tensor:
        """(1, 2, *shape): a frame through a field and a matrix, and 1 where it reaches."""
        points = targets(field, self.shape)
        seen = sample(copy.maps[:, :1], moved(points, copy.grid.seen_from(self.work, matrix)))
        inside = moved(points, self.frame.seen_from(self.work, matrix)).abs().amax(1) < 1
        return torch.cat([seen, inside[:, None]], 1)

    def labels(self, drawn: np.ndarray, matrix: np.ndarray, field: Tensor) -> np.ndarray:
        """A frame's label image, as `view` shows the frame."""
        points = targets(field, self.shape)[0].movedim(0, -1).numpy()
        voxels = np.rint(self.frame.to_index(move(matrix @ self.work.frame, points))).astype(int)
        nearest = np.moveaxis(voxels.clip(0, np.subtract(self.frame.size, 1)), -1, 0)
        return drawn[tuple(nearest[::-1])] * self.frame.holds(voxels)

    @torch.inference_mode()
    def field(self, copy: MaskedImage, pose: Pose, deformable: Deformable, pin: bool) -> Tensor:
        bend = self.bend(pose)
        field = compose(
            bend, deformable.field(self.fixed, self.view(copy, pose.matrix, bend), alike=True)
        )
        return self._pinned(field, pose) if pin and pose.posture else field

    def similarity(self, copy: MaskedImage, matrix: np.ndarray, field: Tensor) -> float:
        """The correlation of a frame with the atlas, with pixel noise smoothed away."""
        seen = self.view(copy, matrix, field)
        both = blur(torch.cat([self.fixed[:, :1], seen[:, :1]]), 0.7)
        return float(ncc(both[:1], both[1:], seen[:, 1:]))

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
        at = (
            torch.from_numpy(spots.T)
            .float()
            .view(1, self.dimension, -1, *[1] * (self.dimension - 1))
        )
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
