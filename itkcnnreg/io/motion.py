"""The table of a movie's motion, which for a long movie also holds its linear transforms."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import SimpleITK as sitk

from ..core.displacement import Warp
from ..core.geometry import Grid, angle_of, move
from ..core.models import RIGID, TransformModel
from ..errors import InputError
from .stored import reading
from .table import read_table
from .transforms import Lazy


def motion_of(
    transforms: Sequence[sitk.Transform], grid: Grid, focus: tuple[float, ...]
) -> dict[str, np.ndarray]:
    """How the middle of the tissue shifts, how it turns and bends, and each transform's matrix."""
    dimension, centre = len(grid.size), np.array(focus[:-1])
    near = grid.to_index(centre) + np.random.default_rng(0).uniform(
        -0.6, 0.6, (64, dimension)
    ) * np.minimum(focus[-1] / np.array(grid.spacing), np.divide(grid.size, 2))
    probes = grid.to_physical(near)
    matrices, bends = (
        np.zeros((len(transforms), dimension + 1, dimension + 1)),
        np.zeros(len(transforms)),
    )
    for index, transform in enumerate(transforms):
        warp = Warp.of(transform, grid)
        matrices[index] = warp.matrix
        if not transform.IsLinear():
            moves = grid.to_index(warp.forward(probes)) - grid.to_index(move(warp.matrix, probes))
            bends[index] = np.linalg.norm(moves, axis=1).mean()
    shifts = grid.to_index(matrices[:, :-1] @ [*centre, 1]) - grid.to_index(centre)
    columns = {f"shift_{axis}": each for axis, each in zip("xyz", shifts.T, strict=False)}
    rotations = grid.axes.T @ RIGID.project(matrices)[:, :-1, :-1] @ grid.axes
    columns |= {"angle": np.degrees(angle_of(rotations)), "field": bends}
    columns = {name: values.round(4) for name, values in columns.items()}
    return columns | dict(
        zip(_entries(dimension), matrices[:, :-1].reshape(len(matrices), -1).T, strict=True)
    )


def read_motion(path: Path, canvas: Grid, count: int) -> Lazy[sitk.Transform]:
    dimension = len(canvas.size)
    with reading(path, "a table"):
        table = read_table(path, lambda row: "shift_x" in row)
    entries = np.transpose([*map(table.numbers, _entries(dimension))])
    if len(entries) != count:
        raise InputError(f"{path}: has {len(entries)} rows, but the result has {count} frames")
    matrices = np.tile(np.eye(dimension + 1), (count, 1, 1))
    matrices[table.numbers("frame").argsort().argsort(), :-1] = entries.reshape(
        count, dimension, -1
    )
    return Lazy(count, lambda k: TransformModel.affine.to_itk(matrices[k], canvas.centre))


def _entries(dimension: int) -> list[str]:
    return [f"matrix_{row}{column}" for row in range(dimension) for column in range(dimension + 1)]
