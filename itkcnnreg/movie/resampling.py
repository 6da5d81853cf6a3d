"""A frame's pixels through its transform, several times quicker than ITK moves them."""

import numpy as np
import SimpleITK as sitk
import torch

from ..core.displacement import Warp, chain, to_transform
from ..core.fields import lattice, moved, sample
from ..core.filters import along
from ..core.geometry import Grid, to_image
from ..core.models import TransformModel
from ..core.resample import cast, resample


def registered(
    pixels: np.ndarray, grid: Grid, warp: Warp, canvas: Grid, fill: tuple[float, ...]
) -> np.ndarray:
    """In the frame's own type. ITK moves what must stay exact, or what floats cannot hold."""
    unmoved = not warp.field.any() and np.allclose(warp.matrix, np.eye(len(warp.matrix)), 0, 1e-12)
    if not unmoved and (pixels.dtype.itemsize <= 2 or pixels.dtype == np.float32):
        return cast(resampled(pixels, grid, warp, canvas, fill), pixels.dtype)
    parts = [TransformModel.affine.to_itk(warp.matrix, grid.centre)]
    parts += [] if unmoved else [to_transform(warp.field, warp.nodes)]
    image = resample(to_image(pixels, grid), canvas, chain(*parts), background=fill)
    return sitk.GetArrayFromImage(image).reshape(*canvas.size[::-1], -1)


@torch.inference_mode()
def resampled(
    pixels: np.ndarray, grid: Grid, warp: Warp, canvas: Grid, fill: tuple[float, ...]
) -> np.ndarray:
    """([z,] y, x, channel) as floats on `canvas`, along whose axes the field's nodes lie."""
    points = lattice(canvas.size[::-1], torch.zeros(()))
    if warp.field.any():
        field, nodes = torch.from_numpy(warp.field).float()[None], warp.nodes
        first, last = nodes.to_index(
            canvas.to_physical([np.zeros(len(grid.size)), np.subtract(canvas.size, 1)])
        )
        for axis, side in enumerate(canvas.size):
            places = torch.linspace(first[axis], last[axis], side)
            field = along(
                field,
                field.ndim - 1 - axis,
                (1 - (places[:, None] - torch.arange(nodes.size[axis])).abs()).relu(),
            )
        scales = torch.tensor(2 * np.divide(nodes.spacing, canvas.extent)).float()
        points = torch.addcmul(points, field, scales.view(1, -1, *[1] * len(scales)))
    points = moved(points, grid.seen_from(canvas, warp.matrix))
    maps = torch.from_numpy(pixels.astype(np.float32)).movedim(-1, 0)[None]
    beyond = (points.abs().amax(1) > 1)[0, ..., None]
    return torch.where(
        beyond, torch.tensor(fill).float(), sample(maps, points)[0].movedim(0, -1)
    ).numpy()
