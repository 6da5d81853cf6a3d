"""Small pictures of a result, gathered while its sections pass on their way to disk."""

from collections import defaultdict
from collections.abc import Iterable
from itertools import dropwhile

import numpy as np
import SimpleITK as sitk

from ..core.displacement import chain, displacements, jacobian, linear_part, parts_of
from ..core.geometry import Grid, affine, move, to_image, to_pixels
from ..core.grey import resize
from ..core.resample import resample
from ..io.record import Record
from ..io.series import Series
from .drawing import GAP, checked, display, encoded, meshed, overlaid, ramped, side_by_side, tinted

_PIXELS = 30_000_000  # in all pictures, which keeps the page to some megabytes


class Previews:
    """Each 2D section as it was scanned, for the page to place, and what only ITK can draw."""

    def __init__(self, record: Record, series: Series, fixed: Series | None) -> None:
        self.record, self.limits = record, _limits(series)
        self.warped = not all(each.IsLinear() for each in record.transforms)
        flat = record.dimension == 2
        self.planes = [_preview_grid(record, self.warped)] if flat else middle_cuts(record.canvas)
        self.grid = self.planes[0]
        self.pictures: dict[str, list[str]] = defaultdict(list)
        self.frames: list[Grid] = []  # of each section's own picture
        self.fills: list[list[int]] = []  # and its background
        self.fields: list[tuple[float, ...]] = []  # the largest displacement; the Jacobian's range
        self.fixed, self._fixed = None, list[np.ndarray]()
        self._unmoved = sitk.Transform(record.dimension, sitk.sitkIdentity)
        if fixed is not None:
            shown = _shrunk(_laid(fixed[0], record.canvas), _limits(fixed), self.grid.spacing[0])
            self._fixed = self._drawn(shown, self._unmoved, None)
            self.fixed = side_by_side(self._fixed)

    @property
    def size(self) -> tuple[int, int]:
        """Of a picture, in which a volume's three cuts lie side by side."""
        widths, heights = zip(*(plane.size[:2] for plane in self.planes), strict=True)
        return sum(widths) + GAP * (len(widths) - 1), max(heights)

    def add(self, image: sitk.Image) -> None:
        """Take the next section."""
        record, index = self.record, len(self.fills)
        section, transform, limits = record.sections[index], record.transforms[index], self.limits
        if section.stain:  # shown as it is written
            gains, offsets = np.array(section.stain)[:, :3]
            limits = (limits - offsets) / gains
        image, pose = _laid(image, section.grid), linear_part(transform)
        pixel = self.grid.spacing[0] * abs(np.linalg.det(pose)) ** 0.5
        if record.kind == "stack" and not section.flagged:  # which may have to go anywhere
            around = move(pose, self.grid.padded(max(self.size) // 5).corners)
            if box := Grid.of(image).box_around(around):
                image = image[box[0] : box[2], box[1] : box[3]]
        shown = _shrunk(image, limits, max(pixel, Grid.of(image).half_width / max(self.size) / 1.5))
        fill = display(np.array(section.background, np.float32)[None, None], limits).ravel()
        self.fills.append(fill.tolist())
        if record.dimension == 2:
            self.frames.append(Grid.of(shown))
            self.pictures["own"].append(encoded(sitk.GetArrayViewFromImage(shown)))
        if not (self.warped or self._fixed):
            return
        drawn = self._drawn(shown, transform, fill.tolist())
        if self.warped and record.dimension == 2:
            self.pictures["after"].append(side_by_side(drawn))
        if self._fixed:
            laid = self._drawn(shown, self._unmoved, fill.tolist())
            self._add("before", map(overlaid, self._fixed, laid))
            self._add("overlay", map(overlaid, self._fixed, drawn))
            self._add("checks", map(checked, self._fixed, drawn))
        # All that moves a point before the last linear parts do.
        parts = [*dropwhile(sitk.Transform.IsLinear, parts_of(transform))]
        if parts and (record.deformable or record.kind == "pair"):
            self._add_field(chain(*parts), drawn)
        if record.support:
            maps = self._drawn(record.support, self._unmoved, [0])
            self._add("support", map(tinted, self._fixed or drawn, maps))

    def _add(self, name: str, planes: Iterable[np.ndarray]) -> None:
        self.pictures[name].append(side_by_side([*planes]))

    def _add_field(self, field: sitk.Transform, aligned: list[np.ndarray]) -> None:
        """Its mesh over the `aligned` pictures, and its Jacobian."""
        meshes, moves, jacobians = [], [], []
        for plane, picture in zip(self.planes, aligned, strict=True):
            vectors = sitk.GetArrayFromImage(displacements(field, plane))
            jacobians.append(jacobian(field, plane).reshape(picture.shape[:2]))
            meshes.append(meshed(picture, to_pixels(vectors, plane)))
            moves.append(float(np.linalg.norm(vectors, axis=-1).max()))
        self._add("mesh", meshes)
        self._add("change", map(ramped, jacobians))
        extremes = [float(end) for each in jacobians for end in (each.min(), each.max())]
        self.fields.append((max(moves), min(extremes), max(extremes)))

    def _drawn(
        self, shown: sitk.Image, transform: sitk.Transform, fill: list[float] | None
    ) -> list[np.ndarray]:
        moved = (resample(shown, plane, transform, background=fill) for plane in self.planes)
        arrays = [sitk.GetArrayFromImage(image) for image in moved]
        return arrays if self.record.dimension == 2 else [array[0] for array in arrays]


def _shrunk(image: sitk.Image, limits: np.ndarray, pixel: float) -> sitk.Image:
    """In 8 bits and, if 2D, no finer than `pixel`."""
    grid, channels = Grid.of(image), _channels(image)
    if len(grid.size) == 3:
        finite = (np.nan_to_num(plane, posinf=0, neginf=0) for plane in channels)
        return to_image(np.stack([display(plane, limits) for plane in finite]), grid)
    wanted = grid.extent / pixel
    small = grid.resized(tuple(np.clip(wanted, 1, grid.size).round().astype(int).tolist()))
    planes = [
        resize(np.nan_to_num(channel.astype(np.float32)), small.size)
        for channel in np.moveaxis(channels, 2, 0)
    ]
    return to_image(display(np.stack(planes, -1), limits), small)


def _laid(image: sitk.Image, grid: Grid) -> sitk.Image:
    """Where the image that was registered lay, of which this may be a reduced copy."""
    return grid.resized(image.GetSize()).place(image)


def middle_cuts(volume: Grid) -> list[Grid]:
    """The x-y, x-z and y-z planes through the middle, each one square pixel thick along its z."""
    pixel, planes = float(volume.extent.max()) / 320, []
    for order in ([0, 1, 2], [0, 2, 1], [1, 2, 0]):
        size = (*np.rint(volume.extent[order[:2]] / pixel).clip(2).astype(int).tolist(), 1)
        axes = volume.axes[:, order]
        origin = volume.centre - axes @ (np.subtract(size, 1) * pixel / 2)
        planes.append(Grid.plain(size, (pixel,) * 3).moved(affine(axes, origin)))
    return planes


def _preview_grid(record: Record, warped: bool) -> Grid:
    """Square pixels along the canvas's axes, over the tissue."""
    canvas, (x, y, reach) = record.canvas, record.focus
    spacing = np.array(canvas.spacing)
    low, high = np.full(2, -0.5), np.array(canvas.size) - 0.5
    if record.kind == "stack":
        centre = canvas.to_index([x, y])
        low, high = (np.clip(centre + sign * 1.1 * reach / spacing, low, high) for sign in (-1, 1))
    extent = (high - low).clip(1) * spacing
    longest, count = 512 if record.kind == "stack" else 800, len(record.sections) * (1 + 2 * warped)
    pixel = extent.max() / np.clip(np.sqrt(_PIXELS / count), 64, longest)
    if record.kind == "stack" or not warped:  # else the field's mesh needs the room
        pixel = max(pixel, spacing.min())
    size = np.maximum(np.rint(extent / pixel), 2).astype(int)
    origin = canvas.to_physical(low + pixel / spacing / 2)
    return Grid(tuple(size.tolist()), (float(pixel),) * 2, tuple(origin.tolist()), canvas.direction)


def _channels(image: sitk.Image) -> np.ndarray:
    return sitk.GetArrayViewFromImage(image).reshape(*image.GetSize()[::-1], -1)[..., :3]


def _limits(series: Series) -> np.ndarray:
    """The values shown as black and as white, for each channel, from a few sections."""
    if series.dtype == np.uint8 and series.components == 3:
        return np.array([[0.0], [255.0]])
    samples = []
    for index in sorted({len(series) * k // 6 for k in range(1, 6)}):
        image = series[index]
        step = max(image.GetSize()) // 256 + 1
        some = _channels(image)[(slice(None, None, step),) * image.GetDimension()]
        samples.append(some.reshape(-1, some.shape[-1]).astype(float))
    values = np.nan_to_num(np.concatenate(samples), posinf=0, neginf=0)
    low, high = np.quantile(values, [0.0005, 0.9995], axis=0)
    return np.stack([low, np.where(high > low, high, np.maximum(values.max(0), low + 1))])
