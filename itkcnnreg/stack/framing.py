"""A stack's space. Each change to it is composed into the transforms, and touches no pixel."""

import itertools
from dataclasses import replace

import numpy as np
from nibabel.orientations import axcodes2ornt

from ..core.displacement import linear_part, recast
from ..core.foreground import Foreground
from ..core.geometry import Grid, affine, move, move_back, rigid
from ..errors import InputError
from ..io.opening import Spacing, check_spacing
from ..io.record import Record
from ..io.series import Series

ORIENTATIONS = {"coronal": "LIP", "sagittal": "PIR", "axial": "LPS", "horizontal": "LPS"}
_MARGIN = 0.05  # around the tissue, of its longer side


def output_grids(
    series: Series, poses: np.ndarray, reference: int | None, margin: float = 0.0
) -> tuple[Grid, Grid]:
    """A plane on one section's lattice that holds every pixel and `margin` more; its volume."""
    finest = min(series.grids, key=lambda grid: np.prod(grid.spacing))
    lattice = finest if reference is None else series.grids[reference]
    unit_square = np.array(list(itertools.product((0, 1), repeat=2)))
    corners = []
    for pose, grid in zip(poses, series.grids, strict=True):
        own = grid.to_physical(unit_square * np.subtract(grid.size, 1))
        corners.append(lattice.to_index(move(np.linalg.inv(pose), own)))
    low, high = (np.rint(extreme(corners, axis=(0, 1))).astype(int) for extreme in (np.min, np.max))
    extra = np.rint(margin / np.array(lattice.spacing)).astype(int)
    low, high = low - extra, high + extra
    canvas = lattice.window(low, tuple((high - low + 1).tolist()))
    size = (*canvas.size, series.planes[-1] + 1)
    if series.frame:
        return canvas, series.frame.window([*low, 0], size)
    spacing, origin = (*canvas.spacing, series.thickness), (*canvas.origin, series.first_z)
    return canvas, Grid(size, spacing, origin, tuple(affine(canvas.axes, 0).ravel().tolist()))


def find_focus(foregrounds: list[Foreground], poses: np.ndarray) -> tuple[float, float, float]:
    """The middle of the aligned tissue, and the half-width of a square that holds nearly all."""
    centres = move_back(poses, np.array([found.centre for found in foregrounds]))
    areas = np.array([found.area for found in foregrounds]) + 1e-30
    x, y = middle = np.quantile(centres, 0.5, 0, weights=areas, method="inverted_cdf")
    reach = np.abs(centres - middle).max(1) + [found.half_width for found in foregrounds]
    return float(x), float(y), float(np.quantile(reach, 0.9, weights=areas, method="inverted_cdf"))


def with_tissue_box(record: Record, foregrounds: list[Foreground], grids: list[Grid]) -> Record:
    """With the box around its tissue, which was found while the sections had these `grids`."""
    points = [np.zeros((0, 2))]
    for index, section in enumerate(record.sections):
        if section.holds_tissue:
            pose = linear_part(record.transforms[index])
            back = np.linalg.inv(pose) @ section.grid.frame @ np.linalg.inv(grids[index].frame)
            points.append(move(back, foregrounds[index].outline))
    return replace(record, tissue=box_of(record.canvas.to_index(np.vstack(points))))


def box_of(indices: np.ndarray) -> list[list[float]] | None:
    """The first and the last pixel of a box around `indices` (n, 2), if there are any."""
    return [indices.min(0).tolist(), indices.max(0).tolist()] if len(indices) else None


def respaced(record: Record, spacing: Spacing) -> tuple[Record, list[np.ndarray]]:
    """As if the sections had been read with this spacing; and how each one's points have moved."""
    x, y, z = check_spacing(spacing)
    given = zip((x, y, z), record.settings["spacing"] or (None,) * 3, strict=True)
    sizes = [float(new) if new else old for new, old in given]
    old = [section.grid for section in record.sections]
    grids = [replace(grid, spacing=(float(x), float(y))) for grid in old] if x and y else old
    changes = [a.matrix @ np.linalg.inv(b.matrix) for a, b in zip(grids, old, strict=True)]
    change = changes[np.argmin([grid.spacing[0] for grid in old])]
    canvas, transforms = record.canvas, record.transforms
    if x:
        canvas = replace(canvas, spacing=grids[0].spacing, origin=canvas.moved(change).origin)
    back = record.canvas.matrix @ np.linalg.inv(canvas.matrix)
    if x:
        pairs = zip(transforms, changes, strict=True)
        transforms = [recast(each, moved, back, canvas.centre) for each, moved in pairs]
    scale = float(np.sqrt(abs(np.linalg.det(change))))
    known = record.thickness_known or bool(z)
    thickness = float(z or record.output.spacing[2]) if known else canvas.spacing[0]
    output = record.output.window([*record.canvas.to_index(canvas.origin), 0], record.output.size)
    rows = zip(record.sections, grids, strict=True)
    return replace(
        record,
        settings=record.settings | {"spacing": sizes},
        sections=[replace(s, grid=grid, kept_motion=s.kept_motion * scale) for s, grid in rows],
        transforms=transforms,
        canvas=canvas,
        output=replace(output, spacing=(*canvas.spacing, thickness)),
        focus=(*move(np.linalg.inv(back), record.focus[:2]).tolist(), record.focus[2] * scale),
        calibrated=record.calibrated or bool(x),
        thickness_known=known,
        # The box no longer holds if the sections have changed by different factors.
        tissue=record.tissue if np.allclose(changes, changes[0], 1e-9, 0) else None,
    ), changes


def rotated(record: Record, degrees: float) -> Record:
    """Clockwise as the planes are shown, about the tissue. The canvas keeps all that it held."""
    if not np.isfinite(degrees):
        raise InputError(f"rotate {degrees}: give an angle in degrees")
    canvas = record.canvas
    # About a pixel's centre, so that quarter turns keep to the lattice.
    pivot = canvas.to_physical(np.rint(canvas.to_index(record.focus[:2])))
    angle = np.radians(degrees) * (-1 if canvas.mirrored else 1)
    rotation = rigid(angle, pivot) @ rigid(0, -pivot)
    back = np.linalg.inv(rotation)
    transforms = [recast(each, np.eye(3), back, canvas.centre) for each in record.transforms]
    held = canvas.to_index(move(rotation, canvas.corners))
    frames = zip(transforms, record.sections, strict=True)
    used = np.vstack([move(np.linalg.inv(linear_part(t)), s.grid.corners) for t, s in frames])
    used = held if record.deformable else canvas.to_index(used)
    low, high = np.maximum(held.min(0), used.min(0)), np.minimum(held.max(0), used.max(0))
    start, stop = np.floor(low + 0.501).astype(int), np.ceil(high + 0.499).astype(int)
    total = (record.settings.get("rotate", 0) + float(degrees)) % 360
    record = replace(record, transforms=transforms, settings=record.settings | {"rotate": total})
    return _window(record, [*start, 0], [*stop, record.output.size[2]])


def cropped(record: Record, box: str | tuple[slice, ...]) -> Record:
    """To "tissue", or to slices of the volume's x, y and perhaps z."""
    size = record.output.size
    if box == "tissue":
        if not record.tissue:
            raise InputError("crop: no tissue was found to crop to")
        low, high = np.array(record.tissue)
        margin = _MARGIN * np.max((high - low) * record.canvas.spacing) / record.canvas.spacing + 2
        ends = np.floor(low - margin).clip(0), np.ceil(high + margin) + 1
        box = tuple(slice(int(a), int(b)) for a, b in zip(*ends, strict=True))
    if len(box) not in (2, 3) or not all(isinstance(part, slice) and not part.step for part in box):
        raise InputError('crop: give "tissue", or a range for each of x, y and perhaps z')
    ranges = [range(n)[part] for n, part in zip(size, (*box, slice(None)), strict=False)]
    if not all(ranges):
        raise InputError(f"crop: leaves nothing of the volume, which is {'×'.join(map(str, size))}")
    record = replace(record, settings=record.settings | {"cropped": True})
    return _window(record, [each.start for each in ranges], [each.stop for each in ranges])


def widened(record: Record) -> Record:
    """To hold tissue that has been moved past the canvas, unless that was cropped on purpose."""
    size = np.array(record.canvas.size)
    if not record.tissue or record.settings.get("cropped"):
        return record
    low, high = np.array(record.tissue)
    margin = _MARGIN * np.max(high - low)
    start = np.where(low < 0, np.floor(low - margin), 0).astype(int)
    stop = np.where(high > size - 1, np.ceil(high + margin), size).astype(int)
    return _window(record, [*start, 0], [*stop, record.output.size[2]])


def oriented(record: Record, orientation: str) -> Record:
    """Only the volume's header changes: its x, y and z come to point the way the letters say."""
    letters = ORIENTATIONS.get(orientation.lower(), orientation.upper())
    try:
        axes, signs = axcodes2ornt(letters, ("RL", "AP", "IS")).T
        order = axes.astype(int).tolist()
        complete = sorted(order) == [0, 1, 2]
    except ValueError:
        complete = False
    if not complete:
        raise InputError(
            f"orientation {orientation}: give coronal, sagittal, axial, or where x, y and z point, "
            "as one each of L or R, A or P, and I or S"
        )
    direction, output = np.eye(3)[:, order] * signs + 0.0, record.output
    turned: Grid = output.moved(affine(direction @ np.linalg.inv(output.axes), 0))
    output = replace(output, origin=turned.origin, direction=tuple(direction.ravel().tolist()))
    return replace(record, output=output, settings=record.settings | {"orientation": letters})


def _window(record: Record, start: list[int], stop: list[int]) -> Record:
    size = tuple(int(b - a) for a, b in zip(start, stop, strict=True))
    return replace(
        record,
        canvas=record.canvas.window(start[:2], size[:2]),
        output=record.output.window(start, size),
        sections=[replace(each, plane=each.plane - int(start[2])) for each in record.sections],
        tissue=record.tissue and np.subtract(record.tissue, start[:2]).tolist(),
    )
