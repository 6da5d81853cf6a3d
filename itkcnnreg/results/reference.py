"""Images in the space of a stack's reference volume, cut along the stack's planes."""

from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import SimpleITK as sitk
from scipy import ndimage as ndi

from ..core.geometry import Grid, move
from ..core.resample import cast
from ..errors import InputError
from ..io.planes import Plane
from ..io.record import Record
from ..io.series import Series
from ..io.stored import Box

_ROWS = 256  # that are sampled at a time


def in_reference_space(record: Record, series: Series, named: bool) -> bool:
    """Whether it is a volume on another grid than the output's, which its header or size places.

    `named` files are called as the sections' own are.
    """
    if not record.guided or len(series) == 1 or len({grid.size for grid in series.grids}) > 1:
        return False
    noted, size = record.settings["reference_volume"], (*series.grids[0].size, len(series))
    own, as_many = tuple(noted["grid"]["size"]), named or len(series) == record.output.size[2]
    if series.frame and not _bare(series.frame):
        parallel = np.allclose(series.frame.axes, record.output.axes, atol=1e-3)
        return size == own or not (as_many and parallel)
    if not _proportional(size, own):
        return not as_many
    path = Path(series.sources[0].path or "the input")
    settled = size == own and (not named or path.parent.name == noted["name"])
    if as_many and _proportional(size[:2], record.canvas.size) and not settled:
        raise InputError(
            f"{path}: by its size, could show {noted['name']} or the aligned sections; "
            "give one volume with the origin and spacing of either"
        )
    return True


def cut_along_sections(record: Record, series: Series, labels: bool) -> Series:
    """For each section, what the volume shows on the canvas at that section's z."""
    noted, volume = record.settings["reference_volume"], series.as_volume()
    grid, own = volume.grids[0], Grid(**{name: tuple(v) for name, v in noted["grid"].items()})
    name = volume.sources[0].path or "the input"
    if _bare(grid) and not series.calibrated:
        if not _proportional(grid.size, own.size):
            size, wanted = ("×".join(map(str, each.size)) for each in (grid, own))
            raise InputError(
                f"{name}: is {size} and has no spacing, so it does not show the same field as "
                f"{noted['name']} ({wanted}); save it with its origin and spacing"
            )
        grid = own.resized(grid.size)
    if not grid.holds(grid.to_index(own.centre)):
        raise InputError(
            f"{name}: lies outside the space of {noted['name']}; "
            "save it with that volume's origin and spacing"
        )
    pixels = sitk.GetArrayFromImage(volume[0]).reshape(*grid.size[::-1], -1)
    between, planes = np.linalg.inv(grid.matrix) @ record.output.matrix, list[Plane]()
    for section in record.sections:
        planes.append(_Cut(pixels, between, section.plane + section.offset, record.canvas, labels))
    cuts = volume.take([0] * len(planes))
    grids = [record.canvas] * len(planes)
    return replace(cuts, grids=grids, calibrated=record.calibrated, _planes=planes)


def _bare(grid: Grid) -> bool:
    return grid == Grid.plain(grid.size, grid.spacing)


def _proportional(size: tuple[int, ...], known: tuple[int, ...]) -> bool:
    """To a pixel and a half of the coarser. A volume may be finer within its planes alone."""
    if size[0] == known[0] or size[1] == known[1]:
        return size == known
    scale, axes = sum(size[:2]) / sum(known[:2]), 2 if size[2:] == known[2:] else 3
    return np.allclose(size[:axes], np.multiply(scale, known[:axes]), 0, 1.5 * max(scale, 1))


@dataclass(eq=False)
class _Cut(Plane):
    pixels: np.ndarray  # (z, y, x, component)
    between: np.ndarray  # from the output's indices to the volume's
    depth: float
    canvas: Grid
    labels: bool

    def whole(self) -> np.ndarray:
        return self.window((0, 0, self.canvas.size[0], self.canvas.size[1]))

    def window(self, box: Box, level: int = 0) -> np.ndarray:
        left, top, right, bottom = box
        bands = np.array_split(np.arange(top, bottom), -((top - bottom) // _ROWS))
        return np.concatenate([self._sampled(np.arange(left, right), rows) for rows in bands])

    def _sampled(self, columns: np.ndarray, rows: np.ndarray) -> np.ndarray:
        points = np.stack(np.broadcast_arrays(columns, rows[:, None], self.depth), -1)
        at, last = move(self.between, points)[..., ::-1], np.subtract(self.pixels.shape[:3], 1)
        inside, at = (
            ((at >= -0.5) & (at < last + 0.5)).all(-1),
            np.moveaxis(at.clip(0, last), -1, 0),
        )
        if self.labels:
            values = self.pixels[*np.rint(at).astype(int)]
        else:
            channels = np.moveaxis(self.pixels, -1, 0)
            values = np.stack([ndi.map_coordinates(c, at, float, order=1) for c in channels], -1)
        return np.where(
            inside[..., None], values if self.labels else cast(values, self.pixels.dtype), 0
        )
