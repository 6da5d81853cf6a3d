"""Between the physical matrices of pairs and the networks' poses."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from ..geometry import matrix_to_pose, pose_to_matrix
from ..preprocess.window import Window
from .method import Viewed

ViewedPairs = Sequence[tuple[Viewed, Viewed]]


def cut(windows: Sequence[Window], side: int, *, cubic: bool = False) -> tuple[Tensor, Tensor]:
    """The signal and the mask of each window, both (n, 1, side, side)."""
    cuts = torch.from_numpy(np.stack([window.cut(side, cubic=cubic) for window in windows]))
    return cuts[:, :1], cuts[:, 1:]


def zooms(pairs: ViewedPairs) -> Tensor:
    return torch.tensor([float(a.view.half_width / b.view.half_width) for a, b in pairs])


def to_poses(matrices: np.ndarray, pairs: ViewedPairs) -> Tensor:
    poses = [matrix_to_pose(m, a.view, b.view) for m, (a, b) in zip(matrices, pairs, strict=True)]
    return torch.tensor(np.array(poses), dtype=torch.float32)


def to_matrices(poses: Tensor, pairs: ViewedPairs) -> np.ndarray:
    rows = zip(poses.double().numpy(), pairs, strict=True)
    return np.stack([pose_to_matrix(pose, a.view, b.view) for pose, (a, b) in rows])
