"""Small pictures of a result, gathered while its sections pass on their way to disk."""

from collections import defaultdict
from collections.abc import Iterable
from itertools import dropwhile

import cv2
import numpy as np
import SimpleITK as sitk

from ..core.displacement import chain, field_and_jacobian, linear_part, parts_of
from ..core.geometry import Grid, affine, move
from ..core.resample import resample_pixels
from ..io.record import Record
from ..io.series import Series
from .drawing import GAP, checked, display, encoded, meshed, overlaid, ramped, side_by_side, tinted

_PIXELS = 30_000_000  # in all pictures, which keeps the page to some megabytes
_MESH = 512  # pixels across that the mesh of a pair's field needs, however small the image
_Placed = tuple[np.ndarray, Grid]  # pixels ([z,] y, x, component), and where they lie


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
            laid = _laid(fixed.pixels(0)[0], record.canvas)
            shown = _shrunk(*laid, _limits(fixed), self.grid.spacing[0])
            self._fixed = self._drawn(shown, self._unmoved, None)
            self.fixed = side_by_side(self._fixed)

    @property
    def size(self) -> tuple[int, int]:
        """Of a picture, in which a volume's three cuts lie side by side."""
        widths, heights = zip(*(plane.size[:2] for plane in self.planes), strict=True)
        return sum(widths) + GAP * (len(widths) - 1), max(heights)

    def add(self, pixels: np.ndarray) -> None:
        """Take the next section."""
        record, index = self.record, len(self.fills)
        section, transform, limits = record.sections[index], record.transforms[index], self.limits
        if section.stain:  # shown as it is written
            gains, offsets = np.array(section.stain)[:, :3]
            limits = (limits - offsets) / gains
        (pixels, grid), pose = _laid(pixels, section.grid), linear_part(transform)
        pixel = self.grid.spacing[0] * abs(np.linalg.det(pose)) ** 0.5
        if record.kind == "stack" and not section.flagged:  # which may have to go anywhere
            around = move(pose, self.grid.padded(max(self.size) // 5).corners)
            if box := grid.box_around(around):
                pixels = pixels[box[1] : box[3], box[0] : box[2]]
                grid = grid.window(box[:2], pixels.shape[1::-1])
        shown = _shrunk(pixels, grid, limits, max(pixel, grid.half_width / max(self.size) / 1.5))
        fill = display(np.array(section.background, np.float32)[None, None], limits).ravel()
        self.fills.append(fill.tolist())
        if record.dimension == 2:
            self.frames.append(shown[1])
            self.pictures["own"].append(encoded(_plain(shown[0])))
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
            support = sitk.GetArrayFromImage(record.support)[..., None], Grid.of(record.support)
            maps = self._drawn(support, self._unmoved, [0])
            self._add("support", map(tinted, self._fixed or drawn, maps))

    def _add(self, name: str, planes: Iterable[np.ndarray]) -> None:
        self.pictures[name].append(side_by_side([*planes]))

    def _add_field(self, field: sitk.Transform, aligned: list[np.ndarray]) -> None:
        """Its mesh over the `aligned` pictures, and its Jacobian."""
        meshes, moves, jacobians = [], [], []
        for plane, picture in zip(self.planes, aligned, strict=True):
            steps, jacobian = field_and_jacobian(field, plane)
            jacobians.append(jacobian.reshape(picture.shape[:2]))
            meshes.append(meshed(picture, steps))
            moves.append(float(np.square(steps).sum(0).max() ** 0.5 * plane.spacing[0]))
        self._add("mesh", meshes)
        self._add("change", map(ramped, jacobians))
        extremes = [float(end) for each in jacobians for end in (each.min(), each.max())]
        self.fields.append((max(moves), min(extremes), max(extremes)))

    def _drawn(
        self, shown: _Placed, transform: sitk.Transform, fill: list[float] | None
    ) -> list[np.ndarray]:
        arrays = [_plain(resample_pixels(*shown, plane, transform, fill)) for plane in self.planes]
        return arrays if self.record.dimension == 2 else [array[0] for array in arrays]


def _shrunk(pixels: np.ndarray, grid: Grid, limits: np.ndarray, pixel: float) -> _Placed:
    """In 8 bits and, if 2D, no finer than `pixel`."""
    if len(grid.size) == 3:
        finite = (np.nan_to_num(plane, posinf=0, neginf=0) for plane in pixels)
        return np.stack([display(plane, limits) for plane in finite]), grid
    size = tuple(np.clip(grid.extent / pixel, 1, grid.size).round().astype(int).tolist())
    pixels = pixels if pixels.dtype == np.uint8 else np.nan_to_num(pixels.astype(np.float32))
    if size != grid.size:  # Means are quick only over whole numbers of pixels.
        between = np.rint(np.divide(grid.size, size)).astype(int) * size
        pixels = cv2.resize(cv2.resize(pixels, between), size, interpolation=cv2.INTER_AREA)
    return display(np.atleast_3d(pixels), limits), grid.resized(size)


def _laid(pixels: np.ndarray, grid: Grid) -> _Placed:
    """Where the image that was registered lay, of which this may be a reduced copy."""
    return pixels[..., :3], grid.resized(pixels.shape[-2::-1])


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
    meshed_pair = warped and record.kind == "pair"
    pixel = max(pixel, min(spacing.min(), extent.max() / _MESH if meshed_pair else np.inf))
    size = np.maximum(np.rint(extent / pixel), 2).astype(int)
    origin = canvas.to_physical(low + pixel / spacing / 2)
    return Grid(tuple(size.tolist()), (float(pixel),) * 2, tuple(origin.tolist()), canvas.direction)


def _plain(pixels: np.ndarray) -> np.ndarray:
    return pixels[..., 0] if pixels.shape[-1] == 1 else pixels


def _limits(series: Series) -> np.ndarray:
    """The values shown as black and as white, for each channel, from a few sections."""
    if series.dtype == np.uint8 and series.components == 3:
        return np.array([[0.0], [255.0]])
    samples = []
    for index in sorted({len(series) * k // 6 for k in range(1, 6)}):
        pixels, grid = series.pixels(index)
        some = pixels[..., :3][(slice(None, None, max(grid.size) // 256 + 1),) * len(grid.size)]
        samples.append(some.reshape(-1, some.shape[-1]).astype(float))
    values = np.nan_to_num(np.concatenate(samples), posinf=0, neginf=0)
    low, high = np.quantile(values, [0.0005, 0.9995], axis=0)
    return np.stack([low, np.where(high > low, high, np.maximum(values.max(0), low + 1))])
