"""Images in the space of a stack's reference volume, cut along the stack's planes."""

from dataclasses import dataclass, replace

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


def in_reference_space(record: Record, series: Series) -> bool:
    """Whether it is a volume on another grid than the output's, which its header then places."""
    if not (record.guided and series.frame and len(series) > 1):
        return False
    if series.frame.size == tuple(record.settings["reference_volume"]["grid"]["size"]):
        return True
    return len(series) != record.output.size[2] or not (
        _bare(series.frame) or np.allclose(series.frame.axes, record.output.axes, atol=1e-3)
    )


def cut_along_sections(record: Record, series: Series, labels: bool) -> Series:
    """For each section, what the volume shows on the canvas at that section's z."""
    noted, volume = record.settings["reference_volume"], series.as_volume()
    grid, own = volume.grids[0], Grid(**{name: tuple(v) for name, v in noted["grid"].items()})
    if grid.size == own.size and _bare(grid) and not series.calibrated:
        grid = own
    if not grid.holds(grid.to_index(own.centre)):
        raise InputError(
            f"{series.sources[0].path or 'the input'}: lies outside the space of {noted['name']}; "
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
