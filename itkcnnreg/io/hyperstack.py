"""Images that are stored along named axes, as those of microscopes are."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from ..core.geometry import Grid
from ..errors import InputError
from .stored import Stored, itk_dtype

Choice: TypeAlias = int | str | None  # one of a file's images, by index or name

_UNNAMED = re.compile(r"(channel[ :]?[\d:]*)?", re.IGNORECASE)


class Metadata(NamedTuple):
    spacing: Sequence[float] = (0, 0, 0)  # x, y and z in mm; 0 where unknown
    time_step: float | None = None
    channels: Sequence[str] = ()
    origin: Sequence[float] = (0, 0, 0)
    geometry: Mapping[str, Any] | None = None  # a grid's fields, in files that itkcnnreg wrote


def hyperstack(
    path: Path,
    sizes: Mapping[str, int],
    dtype: np.dtype,
    read: Callable[[int], np.ndarray],
    metadata: Metadata,
) -> Stored:
    """`sizes` has X and Y, and any of T, Z, C and the samples S. Planes count along Z, then T."""
    if others := [axis for axis, size in sizes.items() if axis not in [*"TZCYXS"] and size > 1]:
        raise InputError(f"{path}: has an axis {others[0]} beside x, y, z, time and channels")
    times, depth, channels, height, width, samples = (sizes.get(axis, 1) for axis in "TZCYXS")
    is_time = times > 1 and depth == 1
    frames, depth = (1, times) if is_time else (times, depth)
    geometry = {name: tuple(values) for name, values in (metadata.geometry or {}).items()}
    n = 3 if depth > 1 or len(geometry.get("origin", ())) == 3 else 2

    dx, dy, dz = metadata.spacing
    calibrated = bool(dx and dy)
    thickness_known = calibrated and bool(dz) and n == 3 and not is_time
    spacing = (dx, dy, dz if thickness_known else dx) if calibrated else (1.0, 1.0, 1.0)
    grid = Grid.plain((width, height, depth)[:n], spacing[:n])
    if len(geometry.get("origin", ())) == n:
        if calibrated and not np.allclose(geometry["spacing"], grid.spacing, 1e-9, 0):
            del geometry["spacing"]  # Another program has changed it since.
        grid = replace(grid, **geometry)
    elif calibrated:
        grid = replace(grid, origin=tuple(map(float, metadata.origin[:n])))

    stored = Stored(grid, itk_dtype(dtype, path), channels * samples, read, calibrated)
    return replace(
        stored,
        thickness_known=thickness_known,
        is_time=is_time,
        frames=frames,
        time_step=metadata.time_step if times > 1 else None,
        channels=_names(metadata.channels, stored.components),
    )


def _names(given: Sequence[str], count: int) -> tuple[str, ...]:
    """None, unless they say more than the channels' numbers or a picture's colours."""
    names = tuple("" if _UNNAMED.fullmatch(name.strip()) else name.strip() for name in given)
    colours = [name.lower() for name in names] == ["red", "green", "blue"]
    return names if len(names) == count and any(names) and not colours else ()


def choose(path: Path, names: Sequence[str], image: Choice) -> int:
    """The index of the image that is wanted, which need not be said if there is only one."""
    if image is None and len(names) == 1:
        return 0
    if isinstance(image, str) and names.count(image) == 1:
        return names.index(image)
    if image in range(len(names)):
        return int(image or 0)
    if not names:
        raise InputError(f"{path}: the file is truncated or holds no image")
    listed = ", ".join(f"{k} {name!r}" if name else str(k) for k, name in enumerate(names[:12]))
    raise InputError(
        f"{path}: holds {len(names)} separate image(s): {listed}{', …' * (len(names) > 12)}; "
        "export one, or choose it with itkcnnreg.read_image(path, image=0)"
    )
