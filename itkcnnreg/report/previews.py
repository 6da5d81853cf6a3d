"""Small pictures of a result, gathered while its sections pass on their way to disk."""

import base64
import io
from collections import defaultdict
from dataclasses import replace
from itertools import dropwhile

import numpy as np
import SimpleITK as sitk
from PIL import Image

from ..core.displacement import chain, displacements, jacobian, parts_of
from ..core.geometry import Grid, affine, angle_of, rigid, to_image, to_pixels
from ..core.grey import resize
from ..core.models import RIGID, to_matrix
from ..core.resample import resample
from ..io.record import Record
from ..io.series import Series
from ..stack.filling import blend, sources_of

STAGES = ("before", "after")
_PIXELS = 30_000_000  # in all pictures of one stage, which keeps the page to some megabytes
_GAP = 6  # pixels between the cuts of a volume
_LINES = 22  # of a field's mesh, across the longer side
_RAMP = np.array([(31, 111, 178), (255, 255, 255), (196, 35, 47)])  # blue, white and red
_GUESSED = np.array((240, 140, 20))
_SQUARES = 10  # of a checkerboard, across the longer side


class Previews:
    """Each section as it was laid and as aligned, and the two cuts through them."""

    def __init__(self, record: Record, series: Series, fixed: Series | None) -> None:
        self.record, self.limits = record, _limits(series)
        self.planes = [_preview_grid(record)] if record.dimension == 2 else _cuts(record.canvas)
        self.grid = self.planes[0]
        self.pictures: dict[str, list[str]] = defaultdict(list)
        self.fields: list[tuple[float, ...]] = []  # the largest displacement; the Jacobian's range
        self._lines: dict[str, list[tuple[np.ndarray, np.ndarray]]] = {s: [] for s in STAGES}
        self.cut_at = np.rint(self.grid.to_index(record.focus[:-1])).astype(int)
        self.cut_at = self.cut_at.clip(0, np.subtract(self.grid.size, 1))
        self.fixed, self._fixed = None, list[np.ndarray]()
        if fixed is not None:
            shown = self._shrunk(_laid(fixed[0], record.canvas), _limits(fixed))
            self._fixed = self._drawn(shown, self._as_laid(record.canvas), None)
            self.fixed = _side_by_side(self._fixed)

    @property
    def size(self) -> tuple[int, int]:
        """Of a picture, in which a volume's three cuts lie side by side."""
        widths, heights = zip(*(plane.size[:2] for plane in self.planes), strict=True)
        return sum(widths) + _GAP * (len(widths) - 1), max(heights)

    def add(self, image: sitk.Image) -> None:
        """Take the next section."""
        index = len(self.pictures["after"])
        section = self.record.sections[index]
        limits, (column, row, *_) = self.limits, self.cut_at
        if section.stain:  # shown as it is written
            gains, offsets = np.array(section.stain)[:, :3]
            limits = (limits - offsets) / gains
        shown = self._shrunk(_laid(image, section.grid), limits)
        fill = _display(np.array(section.background, np.float32)[None, None], limits).ravel()
        transforms = self._as_laid(section.grid), self.record.transforms[index]
        for stage, transform in zip(STAGES, transforms, strict=True):
            drawn = self._drawn(shown, transform, fill.tolist())
            self.pictures[stage].append(_side_by_side(drawn))
            self._lines[stage].append((drawn[0][row].copy(), drawn[0][:, column].copy()))
        if self._fixed:
            self.pictures["checks"].append(_side_by_side([*map(_checked, self._fixed, drawn)]))
        if self.record.deformable or self.record.kind == "pair":
            parts = [*dropwhile(sitk.Transform.IsLinear, parts_of(transforms[1]))]
            if parts:  # all that moves a point before the last linear parts do
                self._add_field(chain(*parts), drawn)
            if support := self.record.support:
                unmoved = self._as_laid(section.grid)
                maps = (resample(support, each, unmoved, background=[0]) for each in self.planes)
                tinted = map(_tinted, self._fixed or drawn, map(sitk.GetArrayFromImage, maps))
                self.pictures["support"].append(_side_by_side([*tinted]))

    def _add_field(self, field: sitk.Transform, aligned: list[np.ndarray]) -> None:
        """Its mesh over the `aligned` pictures, and its Jacobian from half to double."""
        meshes, changes, moves, jacobians = [], [], [], []
        for plane, picture in zip(self.planes, aligned, strict=True):
            vectors = sitk.GetArrayFromImage(displacements(field, plane))
            determinants = jacobian(field, plane).reshape(picture.shape[:2])
            meshes.append(_mesh(picture, to_pixels(vectors, plane)))
            doublings = np.log2(determinants.clip(1e-3))
            changes.append(np.dstack([np.interp(doublings, (-1, 0, 1), each) for each in _RAMP.T]))
            moves.append(float(np.linalg.norm(vectors, axis=-1).max()))
            jacobians += [float(determinants.min()), float(determinants.max())]
        self.pictures["mesh"].append(_side_by_side(meshes))
        self.pictures["change"].append(_side_by_side(changes))
        self.fields.append((max(moves), min(jacobians), max(jacobians)))

    def cut(self, stage: str, axis: int) -> str:
        """The cut along x (0) or y (1), a row for each plane; missing planes are clear."""
        lines = np.atleast_3d(np.stack([pair[axis] for pair in self._lines[stage]]))
        record = self.record if stage == "after" else replace(self.record, settings={})  # unfilled
        pixels = np.zeros((self.record.output.size[2], lines.shape[1], 4), np.uint8)
        for plane, sources in enumerate(sources_of(record)):
            if sources:
                pixels[plane, :, :3] = blend([(lines[index], share) for index, share in sources])
                pixels[plane, :, 3] = 255
        return encoded(pixels, "png")

    def _as_laid(self, grid: Grid) -> sitk.Transform:
        """No motion for a pair; centre on centre for the frames of a stack."""
        if self.record.kind == "pair":
            return sitk.Transform(self.record.dimension, sitk.sitkIdentity)
        rotation = angle_of(grid.matrix) - angle_of(self.grid.matrix)
        centre = self.grid.centre
        return RIGID.to_itk(rigid(rotation, grid.centre) @ rigid(0, -centre), centre)

    def _shrunk(self, image: sitk.Image, limits: np.ndarray) -> sitk.Image:
        """In 8 bits and, if 2D, no finer than the previews."""
        grid, channels = Grid.of(image), _channels(image)
        if len(grid.size) == 3:
            finite = (np.nan_to_num(plane, posinf=0, neginf=0) for plane in channels)
            return to_image(np.stack([_display(plane, limits) for plane in finite]), grid)
        wanted = grid.extent / self.grid.spacing[0]
        small = grid.resized(tuple(np.clip(wanted, 1, grid.size).round().astype(int).tolist()))
        planes = [
            resize(np.nan_to_num(channel.astype(np.float32)), small.size)
            for channel in np.moveaxis(channels, 2, 0)
        ]
        return to_image(_display(np.stack(planes, -1), limits), small)

    def _drawn(
        self, shown: sitk.Image, transform: sitk.Transform, fill: list[float] | None
    ) -> list[np.ndarray]:
        if self.record.dimension == 2 and transform.IsLinear():  # Pillow is several times quicker
            centred = rigid(0, (0.5, 0.5))
            between = np.linalg.inv(Grid.of(shown).matrix) @ to_matrix(transform) @ self.grid.matrix
            terms = (centred @ between @ np.linalg.inv(centred))[:2].ravel().tolist()
            picture = Image.fromarray(sitk.GetArrayViewFromImage(shown))
            layout = (self.grid.size[0], self.grid.size[1]), Image.Transform.AFFINE, terms
            colour = tuple(map(int, fill or [0]))
            picture = picture.transform(*layout, Image.Resampling.BILINEAR, fillcolor=colour)
            return [np.asarray(picture)]
        moved = (resample(shown, plane, transform, background=fill) for plane in self.planes)
        arrays = [sitk.GetArrayFromImage(image) for image in moved]
        return arrays if self.record.dimension == 2 else [array[0] for array in arrays]


def _laid(image: sitk.Image, grid: Grid) -> sitk.Image:
    """Where the image that was registered lay, of which this may be a reduced copy."""
    return grid.resized(image.GetSize()).place(image)


def _cuts(volume: Grid) -> list[Grid]:
    """The x-y, x-z and y-z planes through the middle, each one square pixel thick along its z."""
    pixel, planes = float(volume.extent.max()) / 320, []
    for order in ([0, 1, 2], [0, 2, 1], [1, 2, 0]):
        size = (*np.rint(volume.extent[order[:2]] / pixel).clip(2).astype(int).tolist(), 1)
        axes = volume.axes[:, order]
        origin = volume.centre - axes @ (np.subtract(size, 1) * pixel / 2)
        planes.append(Grid.plain(size, (pixel,) * 3).moved(affine(axes, origin)))
    return planes


def _mesh(picture: np.ndarray, field: np.ndarray) -> np.ndarray:
    """The picture under the lines of the moving image's square grid. `field` is in its pixels."""
    shape = picture.shape[:2]
    moved = np.indices(shape)[::-1] + field[:2].reshape(2, *shape)
    gap = max(max(shape) / _LINES, 4)
    lines = (1.1 - np.abs(moved % gap - gap / 2).min(0)).clip(0, 1)[..., None]
    grey = _grey(picture) * 0.75
    return grey + lines * ((255, 176, 46) - grey)


def _grey(picture: np.ndarray) -> np.ndarray:
    return np.atleast_3d(picture).mean(2, keepdims=True)


def _checked(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """A checkerboard of two pictures, in grey."""
    squares = (np.indices(first.shape[:2]) * _SQUARES // max(first.shape[:2])).sum(0)
    return np.where(squares % 2, _grey(first)[..., 0], _grey(second)[..., 0])


def _tinted(picture: np.ndarray, support: np.ndarray) -> np.ndarray:
    """From orange where `support` is 0 to blue where it is 1."""
    tint = _GUESSED + support.reshape(*picture.shape[:2], 1) * (_RAMP[0] - _GUESSED)
    return 0.5 * _grey(picture) + 0.5 * tint


def _side_by_side(pictures: list[np.ndarray]) -> str:
    height, padded = max(map(len, pictures)), []
    for picture in pictures:
        widths = [(0, height - len(picture)), (0, _GAP), (0, 0)][: picture.ndim]
        padded.append(np.pad(picture, widths, constant_values=255))
    return encoded(np.concatenate(padded, 1)[:, :-_GAP].astype(np.uint8))


def _preview_grid(record: Record) -> Grid:
    """Square pixels along the canvas's axes, over the tissue."""
    canvas, (x, y, reach) = record.canvas, record.focus
    spacing = np.array(canvas.spacing)
    low, high = np.full(2, -0.5), np.array(canvas.size) - 0.5
    if record.kind == "stack":
        centre = canvas.to_index([x, y])
        low, high = (np.clip(centre + sign * 1.1 * reach / spacing, low, high) for sign in (-1, 1))
    extent = (high - low).clip(1) * spacing
    longest = 320 if record.kind == "stack" else 800
    pixel = extent.max() / np.clip(np.sqrt(_PIXELS / len(record.sections)), 96, longest)
    if (
        record.kind == "stack" or record.transforms[0].IsLinear()
    ):  # else the field's mesh needs the room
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


def _display(values: np.ndarray, limits: np.ndarray) -> np.ndarray:
    """Grey or RGB bytes. Two channels become magenta and green; beyond three are left out."""
    low, high = limits.astype(np.float32)
    scaled = ((values[..., :3] - low) * (255 / (high - low)) + 0.5).clip(0, 255).astype(np.uint8)
    return scaled[..., [0, 1, 0]] if scaled.shape[-1] == 2 else scaled


def encoded(pixels: np.ndarray, kind: str = "jpeg") -> str:
    file = io.BytesIO()
    Image.fromarray(pixels).save(file, kind, quality=80)
    return f"data:image/{kind};base64,{base64.b64encode(file.getvalue()).decode()}"
