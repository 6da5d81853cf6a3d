"""Between the physical matrices of pairs and the networks' poses."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from ..core.geometry import matrix_to_pose, pose_to_matrix
from ..stages.matching import Viewed
from ..stages.window import Window

ViewedPairs = Sequence[tuple[Viewed, Viewed]]


def cut(
    windows: Sequence[Window], side: int, *, cubic: bool = False, device: torch.device | None = None
) -> tuple[Tensor, Tensor]:
    """The signal and the mask of each window, both (n, 1, side, side)."""
    cuts = torch.from_numpy(np.stack([window.cut(side, cubic=cubic) for window in windows])).to(
        device
    )
    return cuts[:, :1], cuts[:, 1:]


def zooms(pairs: ViewedPairs, device: torch.device | None = None) -> Tensor:
    return torch.tensor(
        [float(a.view.half_width / b.view.half_width) for a, b in pairs], device=device
    )


def to_poses(
    matrices: np.ndarray, pairs: ViewedPairs, device: torch.device | None = None
) -> Tensor:
    poses = [matrix_to_pose(m, a.view, b.view) for m, (a, b) in zip(matrices, pairs, strict=True)]
    return torch.tensor(np.array(poses), dtype=torch.float32, device=device)


def to_array(values: Tensor) -> np.ndarray:
    return values.cpu().double().numpy()


def to_matrices(poses: Tensor, pairs: ViewedPairs) -> np.ndarray:
    rows = zip(to_array(poses), pairs, strict=True)
    return np.stack([pose_to_matrix(pose, a.view, b.view) for pose, (a, b) in rows])
