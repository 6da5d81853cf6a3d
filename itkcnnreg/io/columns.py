"""What the header of a table of points says: its axes, their units and the viewer that wrote it."""

import re
from collections.abc import Sequence

from .stored import MILLIMETRES

PIXELS = 0.0  # in place of a unit's length
UNITS = MILLIMETRES | dict.fromkeys(["px", "pix", "pixel", "pixels", "voxel", "voxels"], PIXELS)
UNIT_NAMES = {PIXELS: "pixels", 1e-6: "nm", 1e-3: "µm", 1.0: "mm"}
FIJI_MEASURES = {"Area", "Mean", "StdDev", "Min", "Max", "XM", "YM", "Perim.", "IntDen", "Slice"}
QUPATH_POINTS = {"x", "y", "z", "t", "c", "class", "name", "color"}
# The columns in which each viewer counts planes and frames.
COUNTERS: dict[str, dict[str, tuple[str, ...]]] = {
    "Fiji": {"z": ("slice",), "t": ()},
    "QuPath": {"z": ("z index", "z"), "t": ("time index", "t")},
}

_AXIS = re.compile(r"([xyz])(?:[\s_.,/(\[-]+(?:in[ _])?(\w+)[\s.)\]]*)?")
_CENTROID = re.compile(r"centroid[ .]([xy])[ .](\w+)")  # QuPath's
_MASS = re.compile(r"([xy])m()")  # Fiji's centre of mass


def key(name: str) -> str:
    return name.strip().strip('"').casefold()


def axis_of(name: str) -> tuple[str | None, float | None]:
    """The axis that a header names, and the unit that it states."""
    found = next(filter(None, (f.fullmatch(key(name)) for f in (_AXIS, _CENTROID, _MASS))), None)
    if not found or (found[2] and found[2] not in UNITS):
        return None, None
    return found[1], UNITS.get(found[2])


def rank(name: str) -> tuple[bool, ...]:
    """Of the columns of one axis, the bare one is read, else one in pixels, else any."""
    unit = axis_of(name)[1]
    return not _AXIS.fullmatch(key(name)), unit is not None, unit != PIXELS


def is_centroid(name: str) -> bool:
    return bool(_CENTROID.fullmatch(key(name)))


def napari_axes(names: Sequence[str]) -> list[str]:
    """x first, which is napari's last."""
    keys = {*map(key, names)}
    axes = [f"axis-{k}" for k in range(len(keys)) if f"axis-{k}" in keys]
    return axes[::-1] if len(axes) > 1 else []


def slicer_axes(names: Sequence[str]) -> str:
    """lps or ras, if these are the columns of 3D Slicer's control points."""
    keys = {*map(key, names)}
    return next(
        (axes for axes in ("lps", "ras") if {"label", *axes} <= keys and "x" not in keys), ""
    )


def has_points(names: list[str]) -> bool:
    plain = {"x", "y"} <= {axis_of(name)[0] for name in names}
    return plain or bool(napari_axes(names) or slicer_axes(names))
