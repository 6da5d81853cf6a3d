"""Refusing images that cannot be registered as they are given."""

import numpy as np

from ..core.foreground import SMALLEST_SIDE
from ..core.geometry import Grid
from ..errors import InputError
from ..io.series import Series


def check_sections(series: Series, channel: int | None) -> None:
    for source, grid in zip(series.sources, series.grids, strict=True):
        name = source.path or source.name
        if min(grid.size[:2]) < SMALLEST_SIDE:
            size = "×".join(map(str, grid.size))
            raise InputError(f"{name}: is {size} pixels; each side needs at least {SMALLEST_SIDE}")
    series.check_channel(channel)


def check_scales(names: list[str], grids: list[Grid]) -> None:
    """Fields of very different widths mean that one image's spacing is missing or wrong."""
    widths = np.array([grid.extent.max() for grid in grids])
    wide, narrow = int(widths.argmax()), int(widths.argmin())
    pixels = grids[wide].spacing[0], grids[narrow].spacing[0]
    if widths[wide] > 10 * widths[narrow] and pixels[0] > 3 * pixels[1]:
        raise InputError(
            f"{names[wide]}: has spacing {pixels[0]:.3g} and {names[narrow]} has {pixels[1]:.3g}, "
            "so they cannot show the same tissue; give the spacing"
        )
