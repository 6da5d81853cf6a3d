"""One tile of the output, from no more of its sections than it shows."""

from typing import NamedTuple

import numpy as np
import SimpleITK as sitk

from ..core.displacement import displacements
from ..core.geometry import Grid
from ..core.resample import cast, resample
from ..io.series import OVERVIEW, Series
from ..stack.filling import blend

_PROBES = 17  # along each side of a tile, which find where a field takes it


class Layer(NamedTuple):
    section: Series  # of one image
    transform: sitk.Transform | None  # None shows only the background
    background: tuple[float, ...]
    stain: tuple[tuple[float, ...], ...] | None
    weight: float


def draw(layers: list[Layer], grid: Grid, labels: bool) -> np.ndarray:
    """([z,] y, x, component), in the sections' pixel type."""
    parts = [(_drawn(layer, grid, labels), layer.weight) for layer in layers]
    return parts[0][0] if len(parts) == 1 else cast(blend(parts), parts[0][0].dtype)


def _drawn(layer: Layer, grid: Grid, labels: bool) -> np.ndarray:
    section, transform = layer.section, layer.transform
    shape = (*grid.size[::-1], section.components)
    image = None if transform is None else _needed(section, grid, transform)
    if image is None:
        pixels = np.full(shape, cast(np.array(layer.background, float), section.dtype))
    else:
        moved = resample(image, grid, transform, background=layer.background, labels=labels)
        pixels = sitk.GetArrayFromImage(moved).reshape(shape)
    if layer.stain:
        return cast(pixels * np.array(layer.stain[0]) + layer.stain[1], section.dtype)
    return pixels


def _needed(section: Series, grid: Grid, transform: sitk.Transform) -> sitk.Image | None:
    own = section.grids[0]
    if len(own.size) == 3 or max(own.size) <= OVERVIEW:
        return section[0]
    # Probes reach past the tile, by more than a one-to-one field can bulge between two of them.
    probes = grid.resized((_PROBES, _PROBES)).padded(1 if transform.IsLinear() else 2)
    points = probes.to_physical(np.indices(probes.size[::-1])[::-1].reshape(2, -1).T)
    moves = sitk.GetArrayFromImage(displacements(transform, probes)).reshape(-1, 2)
    box = own.box_around(points + moves)
    return section.region(0, box) if box else None
