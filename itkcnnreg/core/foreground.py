"""A first look at an image: its background, its padding and where its tissue lies."""

from dataclasses import dataclass, replace

import numpy as np
import SimpleITK as sitk
from scipy import ndimage as ndi

from .geometry import Grid, move
from .grey import median, resize, sides, to_grey
from .padding import Scan, find_scan

SMALLEST_SIDE = 8
_THUMBNAIL = 96
_COMPASS = np.array([f(np.arange(24) * np.pi / 12) for f in (np.cos, np.sin)])
_MARGIN = 1.22  # a view's half-width over the tissue's radius


@dataclass(frozen=True)
class Foreground:
    """What is kept of an image between readings. Lengths are physical."""

    grid: Grid
    channel: int | None
    scan: Scan | None
    shading: np.ndarray  # (3, 3): the background as a polynomial in (y, x), each from -1 to 1
    background: tuple[float, ...]  # of each channel
    centre: np.ndarray  # of the tissue
    radius: float
    area: float  # of the tissue; 0 if the image is flat
    mass: float  # that area times the tissue's contrast
    fills_frame: bool
    dark: bool  # whether the tissue is darker than the background
    outline: np.ndarray  # (n, 2): its furthest points in a few directions

    def moved(self, matrix: np.ndarray) -> "Survey":
        """By a matrix that keeps lengths."""
        centre, outline = move(matrix, self.centre), move(matrix, self.outline)
        return replace(self, grid=self.grid.moved(matrix), centre=centre, outline=outline)

    @property
    def half_width(self) -> float:
        """Of the square view that shows the tissue best."""
        frame = float(self.grid.extent.max()) / 2
        return min(_MARGIN * self.radius, frame) if self.area else frame

    def background_at(self, x: np.ndarray, y: np.ndarray) -> np.ndarray:
        """The grey background at pixel columns `x` and rows `y`."""
        width, height = self.grid.size
        return _powers(y, height) @ self.shading @ _powers(x, width).T


def find_foreground(image: sitk.Image, channel: int | None = None) -> Foreground:
    grid, grey = Grid.of(image), to_grey(image, channel)
    extent = grid.extent
    size = np.clip(np.round(extent / extent.max() * _THUMBNAIL), SMALLEST_SIDE, None)
    small = grid.resized(tuple(int(n) for n in np.minimum(size, grid.size)))
    thumbnail = resize(grey, small.size)
    ratio = np.divide(grid.size, small.size)
    x, y = ((np.arange(n) + 0.5) * r - 0.5 for n, r in zip(small.size, ratio, strict=True))

    scan = find_scan(grey)
    valid = np.ones(thumbnail.shape, bool) if scan is None else scan.holds(x, y, ratio.max() + 1.5)
    if valid.sum() < SMALLEST_SIDE**2:
        scan, valid = None, np.ones_like(valid)
    rim = valid & ~ndi.minimum_filter(valid, 5, mode="constant")
    powers = _powers(y, grid.size[1]), _powers(x, grid.size[0])
    shading = _fit_shading(thumbnail, rim, *powers)
    signal = (thumbnail - powers[0] @ shading @ powers[1].T) * valid

    weights = _tissue(signal) if _has_structure(signal, thumbnail, valid) else np.zeros_like(signal)
    rows, columns = np.nonzero(weights)
    centre, radius, outline = grid.centre, 0.0, np.zeros((0, 2))
    if len(rows):
        points, mass = small.to_physical(np.c_[columns, rows]), weights[rows, columns]
        centre = mass @ points / mass.sum()
        outline = points[(points @ _COMPASS).argmax(0)]
        reach = np.linalg.norm(points - centre, axis=1)
        outward = reach.argsort()
        radius = float(reach[outward[mass[outward].cumsum().searchsorted(0.985 * mass.sum())]])
        radius = max(radius + max(small.spacing), extent.max() / 40, 8 * min(grid.spacing))

    rim_rows, rim_columns = np.nonzero(rim)
    pixels = sitk.GetArrayViewFromImage(image)
    edge = pixels[np.rint(y[rim_rows]).astype(int), np.rint(x[rim_columns]).astype(int)]
    return Foreground(
        grid=grid,
        channel=channel,
        scan=scan,
        shading=shading,
        background=middle_of(edge),
        centre=centre,
        radius=radius,
        area=len(rows) * float(np.prod(small.spacing)),
        mass=float(np.abs(signal[rows, columns]).sum(dtype=float) * np.prod(small.spacing)),
        fills_frame=bool((weights[rim] > 0).mean() > 0.25),
        dark=bool(signal[rows, columns].sum(dtype=float) < 0),
        outline=outline,
    )


def background_of(image: sitk.Image) -> tuple[float, ...]:
    """The value of each channel around the specimen, in a 2D or 3D image."""
    if image.GetDimension() == 2:
        return find_foreground(image).background
    shape = image.GetSize()[::-1]
    return middle_of(sitk.GetArrayViewFromImage(image)[sides(shape)])


def middle_of(edge: np.ndarray) -> tuple[float, ...]:
    """Each channel's middle value among some pixels (n[, channels])."""
    edge = np.nan_to_num(edge.reshape(len(edge), -1), posinf=0, neginf=0)
    return tuple(np.sort(edge, 0)[len(edge) // 2].tolist())


def _powers(indices: np.ndarray, length: int) -> np.ndarray:
    return np.vander((2 * indices + 1) / length - 1, 3, increasing=True)


def _fit_shading(
    thumbnail: np.ndarray, rim: np.ndarray, down: np.ndarray, across: np.ndarray
) -> np.ndarray:
    """A quadratic through the pixels that look like the rim, which is taken to be background."""
    y_power, x_power = [0, 0, 1, 0, 1, 2], [0, 1, 0, 2, 1, 0]
    rows, columns = np.nonzero(rim)
    terms, values = down[rows][:, y_power] * across[columns][:, x_power], thumbnail[rim]
    level = float(median(values))
    values = values.astype(float) - level
    fitted = np.zeros(6)
    for _ in range(3):
        misfit = np.abs(values - terms @ fitted)
        near = misfit <= 3 * median(misfit)
        kept = terms.T * near
        fitted = np.linalg.solve(kept @ terms + 0.3 * np.eye(6), kept @ values)
    # Texture along the rim says little about the light, so trust the fit as far as it explains.
    before, after = median(np.abs(values)), median(np.abs(values - terms @ fitted))
    shading = np.zeros((3, 3))
    shading[y_power, x_power] = fitted * np.clip(3 * (1 - after / (before + 1e-30)), 0, 1)
    shading[0, 0] += level
    return shading


def _has_structure(signal: np.ndarray, thumbnail: np.ndarray, valid: np.ndarray) -> bool:
    return bool(np.abs(signal).max() > 1e-5 * np.abs(thumbnail[valid]).max())


def _tissue(signal: np.ndarray) -> np.ndarray:
    """Weights up to 1 on the tissue, and 0 on the background and on specks of dust."""
    strength = np.abs(ndi.gaussian_filter(signal / np.abs(signal).max(), 0.8, truncate=2.5))
    power = strength**2
    strength *= power.sum() / (power * strength).sum()
    parts, _ = ndi.label(strength > 0.2)
    weights = np.minimum(2 * strength, 1) * (parts > 0)
    masses = np.bincount(parts.ravel(), weights.ravel())
    large = masses >= 0.1 * masses.max()
    return weights * large[parts] if masses[large].sum() > 0.6 * masses.sum() else weights
