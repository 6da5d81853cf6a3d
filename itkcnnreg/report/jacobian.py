"""Pictures of a displacement field, on a plane of a 2D or 3D image."""

from typing import NamedTuple

import numpy as np
import SimpleITK as sitk

from ..core.displacement import displacements, jacobian
from ..core.geometry import Grid, to_pixels

_LINES = 22  # across the longer side
_SHRUNK, _SAME, _GROWN = (31, 111, 178), (255, 255, 255), (196, 35, 47)


class FieldView(NamedTuple):
    mesh: np.ndarray  # RGB bytes: the plane under the lines of the moving image's square grid
    change: np.ndarray  # RGB bytes: the Jacobian, from half in blue to double in red
    largest: float  # displacement
    jacobians: tuple[float, float]  # the least and the greatest


def draw_field(field: sitk.Transform, plane: Grid, picture: np.ndarray) -> FieldView:
    """`picture` shows the aligned image on `plane`, which in 3D is one pixel thick along z."""
    shape = picture.shape[:2]
    vectors = sitk.GetArrayFromImage(displacements(field, plane))
    moved = np.indices(shape)[::-1] + to_pixels(vectors, plane)[:2].reshape(2, *shape)
    gap = max(max(shape) / _LINES, 4)
    lines = (1.1 - np.abs(moved % gap - gap / 2).min(0)).clip(0, 1)[..., None]
    grey = picture.reshape(*shape, -1).mean(2, keepdims=True) * 0.75
    mesh = grey + lines * ((255, 176, 46) - grey)

    determinants = jacobian(field, plane).reshape(shape)
    doublings = np.log2(determinants.clip(1e-3))
    colours = [
        np.interp(doublings, (-1, 0, 1), c) for c in zip(_SHRUNK, _SAME, _GROWN, strict=True)
    ]
    return FieldView(
        mesh.astype(np.uint8),
        np.stack(colours, -1).astype(np.uint8),
        float(np.linalg.norm(vectors, axis=-1).max()),
        (float(determinants.min()), float(determinants.max())),
    )
