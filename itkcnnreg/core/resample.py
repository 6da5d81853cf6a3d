"""Move an image's own pixels onto a grid, keeping their type."""

from collections.abc import Sequence

import cv2
import numpy as np
import SimpleITK as sitk

from .displacement import displacements
from .geometry import Grid, to_image
from .models import to_matrix


def resample(
    image: sitk.Image,
    grid: Grid,
    transform: sitk.Transform,
    *,
    background: Sequence[float] | None = None,
    labels: bool = False,
) -> sitk.Image:
    """`image` on `grid`, where `transform` maps points of the grid to points of the image.

    Intensities are interpolated linearly; labels take the nearest pixel. `background`, one value
    a component, fills what the image does not reach.
    """
    source = Grid.of(image)
    pixels = sitk.GetArrayViewFromImage(image).reshape(*source.size[::-1], -1)
    return to_image(resample_pixels(pixels, source, grid, transform, background, labels), grid)


def resample_pixels(
    pixels: np.ndarray,
    source: Grid,
    grid: Grid,
    transform: sitk.Transform,
    background: Sequence[float] | None = None,
    labels: bool = False,
) -> np.ndarray:
    """As `resample`, for arrays ([z,] y, x, component), which saves copying them into images."""
    count = pixels.shape[-1]
    fill = np.broadcast_to(np.asarray(0 if background is None else background, float), count)
    indices = _indices(source, grid, transform) if transform.IsLinear() else None
    if not labels and _suits_opencv(pixels, grid):
        if indices is None:
            return _bent_bytes(pixels, source, grid, transform, cast(fill, pixels.dtype))
        return _linear_bytes(pixels, indices[:2], grid.size, cast(fill, pixels.dtype))
    if labels or (indices is not None and _keeps_lattice(indices, grid)):
        return _nearest(pixels, source, grid, transform, cast(fill, pixels.dtype))
    moved = np.empty((*grid.size[::-1], count), pixels.dtype)
    for c in range(count):
        moved[..., c] = _linear(pixels[..., c], source, grid, transform, fill[c])
    return moved


def _keeps_lattice(indices: np.ndarray, grid: Grid) -> bool:
    """Whether every output pixel lands on the centre of an input pixel."""
    return bool((np.abs(indices - np.rint(indices)) @ (*grid.size, 1)).max() < 1e-6)


def _indices(source: Grid, grid: Grid, transform: sitk.Transform) -> np.ndarray:
    """The matrix from indices of `grid` to those of `source`."""
    return np.linalg.inv(source.matrix) @ to_matrix(transform) @ grid.matrix


def _suits_opencv(pixels: np.ndarray, grid: Grid) -> bool:
    """It is ten times as quick as ITK, and its single precision is exact enough for bytes."""
    picture = pixels.ndim == 3 and pixels.dtype == np.uint8 and pixels.shape[-1] in (1, 3)
    return picture and max(*pixels.shape, *grid.size) <= 8192


def _linear_bytes(
    pixels: np.ndarray, matrix: np.ndarray, size: tuple[int, ...], fill: np.ndarray
) -> np.ndarray:
    """As in ITK, an image reaches half a pixel past its outer centres."""
    first, last = _spans(matrix, size, pixels.shape[1::-1])
    flags = cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP
    if not first.any() and last.min() == size[0]:
        return np.atleast_3d(
            cv2.warpAffine(pixels, matrix, size, None, flags, cv2.BORDER_REPLICATE)
        )
    moved = cv2.warpAffine(_padded(pixels), matrix + np.eye(3)[2], size, None, flags)
    x = np.arange(size[0], dtype=np.int16)
    return _filled(moved, ((x >= first) & (x < last)).view(np.uint8), fill)


def _bent_bytes(
    pixels: np.ndarray, source: Grid, grid: Grid, transform: sitk.Transform, fill: np.ndarray
) -> np.ndarray:
    """The transform is evaluated once, where ITK would do so for each colour."""
    back, vectors = np.linalg.inv(source.matrix), displacements(transform, grid)
    along, down, start = (back @ grid.matrix)[:2].T
    at: np.ndarray = cv2.transform(sitk.GetArrayViewFromImage(vectors), back[:2, :2])
    at += np.outer(np.arange(grid.size[0]), along) + start + 1  # on the padded pixels
    for axis, step in enumerate(down):
        at[..., axis] += step * np.arange(grid.size[1])[:, None]
    inside = cv2.inRange(at, (0.5, 0.5), np.nextafter(np.add(source.size, 0.5), 0))
    moved = cv2.remap(_padded(pixels), at.astype(np.float32), None, cv2.INTER_LINEAR)
    return _filled(moved, inside, fill)


def _padded(pixels: np.ndarray) -> np.ndarray:
    """By a pixel, since OpenCV is four times as slow wherever it replicates the border itself."""
    return cv2.copyMakeBorder(pixels, 1, 1, 1, 1, cv2.BORDER_REPLICATE)


def _filled(moved: np.ndarray, inside: np.ndarray, fill: np.ndarray) -> np.ndarray:
    background = np.empty((*inside.shape, len(fill)), moved.dtype)
    background[:] = np.tile(fill, (inside.shape[1], 1))
    return cv2.copyTo(moved, inside, background).reshape(background.shape)


def _spans(matrix: np.ndarray, size: tuple[int, ...], sides: tuple[int, ...]) -> np.ndarray:
    """(2, rows, 1): where each row of `size` enters an image of these `sides`, and leaves it."""
    (x, y), spans = map(np.arange, size), []
    for (along, down, start), side in zip(matrix, sides, strict=True):
        ends = np.subtract.outer((0, side), down * y + start + 0.5)
        found = np.searchsorted(np.sort(along * x), ends)
        spans.append(found if along >= 0 else len(x) - found[::-1])
    first, last = np.moveaxis(np.array(spans, np.int16), 1, 0)
    return np.array([first.max(0), last.min(0)])[..., None]


def _nearest(
    pixels: np.ndarray, source: Grid, grid: Grid, transform: sitk.Transform, fill: np.ndarray
) -> np.ndarray:
    # ITK passes values through doubles, so move the pixels' numbers and look the values up.
    rows = pixels.reshape(-1, pixels.shape[-1])
    numbers = np.arange(len(rows), dtype=np.min_scalar_type(len(rows))).reshape(pixels.shape[:-1])
    found = _warp(numbers, source, grid, transform, sitk.sitkNearestNeighbor, len(rows))
    moved = rows.take(found, axis=0, mode="clip")
    moved[found == len(rows)] = fill
    return moved


def _linear(
    values: np.ndarray, source: Grid, grid: Grid, transform: sitk.Transform, fill: float
) -> np.ndarray:
    dtype = values.dtype
    if dtype.kind == "f" or dtype.itemsize < 8:
        exact = values.astype(np.promote_types(dtype, np.float32), copy=False)
        return cast(_warp(exact, source, grid, transform, sitk.sitkLinear, fill), dtype)
    # Doubles cannot hold every 64-bit integer, so interpolate the heights above the lowest.
    lowest = values.min()
    heights = (values - lowest).view(np.uint64).astype(float)
    moved = _warp(heights, source, grid, transform, sitk.sitkLinear, np.nan)
    restored = cast(moved, np.dtype(np.uint64)).view(dtype) + lowest
    return np.where(np.isnan(moved), cast(np.array(fill), dtype), restored)


def _warp(
    values: np.ndarray,
    source: Grid,
    grid: Grid,
    transform: sitk.Transform,
    interpolator: int,
    fill: float,
) -> np.ndarray:
    image = to_image(values, source)
    geometry = grid.origin, grid.spacing, grid.direction
    size = [int(side) for side in grid.size]
    moved = sitk.Resample(image, size, transform, interpolator, *geometry, float(fill))
    return sitk.GetArrayFromImage(moved)


def block_means(pixels: np.ndarray, step: int) -> np.ndarray:
    """Of squares of `step` pixels along the first two axes; the last ones may be smaller."""
    if step == 1:
        return pixels
    down, across = (side // step for side in pixels.shape[:2])
    if not (down and across and pixels.dtype == np.uint8 and pixels.shape[2:] in ((1,), (3,))):
        return _block_means(pixels, step)
    # OpenCV is many times as quick, but takes only whole squares.
    rows, columns = down * step, across * step
    whole = cv2.resize(pixels[:rows, :columns], (across, down), interpolation=cv2.INTER_AREA)
    upper = np.hstack([np.atleast_3d(whole), _block_means(pixels[:rows, columns:], step)])
    return np.vstack([upper, _block_means(pixels[rows:], step)])


def _block_means(pixels: np.ndarray, step: int) -> np.ndarray:
    sums = pixels
    for axis in (0, 1):
        lines = np.moveaxis(sums, axis, 0)
        sums = lines[::step].astype(np.promote_types(pixels.dtype, np.float32))
        for offset in range(1, step):
            sums[: len(lines[offset::step])] += lines[offset::step]
        sums[:-1] /= step
        sums[-1:] /= (len(lines) - 1) % step + 1
        sums = np.moveaxis(sums, 0, axis)
    return cast(np.ascontiguousarray(sums), pixels.dtype)


def cast(values: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """Round and clip, where a plain cast would truncate and wrap."""
    if dtype.kind == "f":
        return values.astype(dtype, copy=False)
    limits = np.iinfo(dtype)
    top = limits.max if dtype.itemsize < 8 else np.nextafter(float(limits.max), 0)
    rounded = np.asarray(np.rint(values))
    rounded[np.isnan(rounded)] = 0
    return rounded.clip(limits.min, top, out=rounded).astype(dtype)
