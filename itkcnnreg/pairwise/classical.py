"""What the classical methods share: copies near full resolution, tried from many angles."""

from abc import abstractmethod
from collections.abc import Sequence

import numpy as np

from ..core.geometry import matrix_to_pose, pose_to_matrix
from ..stages.matching import Matches, Method, Prepared, Proposals, centred_starts
from ..stages.window import Window

_LARGEST_SIDE = 384


class Classical(Method[Prepared]):
    """Subclasses work in poses, so their results do not depend on the unit of length."""

    angles: int  # starts of the search

    @abstractmethod
    def prepare_one(self, window: Window, side: int) -> Prepared: ...

    @abstractmethod
    def optimise(
        self, fixed: Prepared, moving: Prepared, pose: np.ndarray, *, fine: bool
    ) -> tuple[np.ndarray, float]:
        """The improved pose and its score, from the coarse levels or from the fine ones."""

    def prepare(self, windows: Sequence[Window]) -> list[Prepared]:
        sides = (int(np.clip(window.native_side, 64, _LARGEST_SIDE)) for window in windows)
        return [self.prepare_one(window, side) for window, side in zip(windows, sides, strict=True)]

    def propose(
        self, pairs: Sequence[tuple[Prepared, Prepared]], starts: np.ndarray | None = None
    ) -> Proposals:
        starts = centred_starts(pairs, self.angles) if starts is None else starts
        return self._improve(pairs, starts, fine=False)

    def refine(self, pairs: Sequence[tuple[Prepared, Prepared]], starts: np.ndarray) -> Matches:
        matrices, scores = self._improve(pairs, starts[:, None], fine=True)
        return Matches.by_score(matrices[:, 0], scores[:, 0])

    def _improve(
        self, pairs: Sequence[tuple[Prepared, Prepared]], starts: np.ndarray, fine: bool
    ) -> Proposals:
        matrices, scores = np.empty(starts.shape), np.empty(starts.shape[:2])
        for index in np.ndindex(scores.shape):
            fixed, moving = pairs[index[0]]
            pose = matrix_to_pose(starts[index], fixed.view, moving.view)
            pose, scores[index] = self.optimise(fixed, moving, pose, fine=fine)
            matrices[index] = pose_to_matrix(pose, fixed.view, moving.view)
        return Proposals(matrices, scores)
