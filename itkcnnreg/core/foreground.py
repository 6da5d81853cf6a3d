"""A first look at a 2D or 3D image: its background, its padding and where its tissue lies."""

import itertools
import zlib
from base64 import b64decode, b64encode
from dataclasses import dataclass, replace
from functools import cache, lru_cache, reduce
from typing import Any, NamedTuple

import numpy as np
import SimpleITK as sitk
from scipy import ndimage as ndi

from .geometry import Grid, move
from .grey import median, resize, to_grey
from .padding import Scan, find_fill, find_scan

SMALLEST_SIDE = 8
_THUMBNAIL = {2: 96, 3: 40}  # pixels along the longest side
_MARGIN = 1.22  # a view's half-width over the tissue's radius, as the networks were trained


class Mask(NamedTuple):
    """Where an image counts, packed as text, since a stack holds and saves one for each section."""

    shape: tuple[int, ...]
    bits: str

    @classmethod
    def of(cls, pixels: np.ndarray) -> "Mask":
        packed = np.packbits(pixels != 0).tobytes()
        return cls(pixels.shape, b64encode(zlib.compress(packed)).decode())

    def pixels(self, size: tuple[int, ...] | None = None) -> np.ndarray:
        """By default in its own size; any other shows the same field, edge to edge."""
        bits = np.unpackbits(np.frombuffer(zlib.decompress(b64decode(self.bits)), np.uint8))
        pixels = bits[: np.prod(self.shape)].reshape(self.shape)
        return pixels > 0 if size in (None, self.shape[::-1]) else _shares(pixels, size or ()) > 0.5


@dataclass(frozen=True)
class Foreground:
    """What is kept of an image between readings. Lengths are physical."""

    grid: Grid
    channel: int | None
    scan: Scan | None
    fill: float | None  # of a volume's padding
    mask: Mask | None
    shading: np.ndarray  # (3, 3[, 3]): the background as a polynomial in coordinates from -1 to 1
    background: tuple[float, ...]  # of each channel
    centre: np.ndarray  # of the tissue
    radius: float
    area: float  # or volume, of the tissue; 0 if the image is flat
    mass: float  # that area times the tissue's contrast
    fills_frame: bool
    dark: bool  # whether the tissue is darker than the background
    outline: np.ndarray  # (n, dimension): its furthest points in a few directions

    def moved(self, matrix: np.ndarray) -> "Foreground":
        """By a matrix that keeps angles."""
        centre, outline = move(matrix, self.centre), move(matrix, self.outline)
        growth = abs(float(np.linalg.det(matrix)))
        sizes = self.radius * growth ** (1 / len(centre)), self.area * growth, self.mass * growth
        moved = replace(self, grid=self.grid.moved(matrix), centre=centre, outline=outline)
        return replace(moved, radius=sizes[0], area=sizes[1], mass=sizes[2])

    @property
    def beyond(self) -> tuple[float, ...]:
        """What to show outside the image: a volume's padding goes on, or else the background."""
        if self.fill is None or (self.fill and len(self.background) > 1):
            return self.background
        return (float(self.fill),) * len(self.background)

    @property
    def half_width(self) -> float:
        """Of the square view that shows the tissue best."""
        return min(_MARGIN * self.radius if self.area else np.inf, self.grid.half_width)

    def view(self, half_width: float) -> Grid:
        """One upright square pixel on the tissue, no further off the frame than it has to be."""
        n, grid = len(self.centre), self.grid.upright
        middle = np.subtract(grid.size, 1) / 2
        slack = abs(grid.extent / 2 - half_width) / grid.spacing
        index = np.clip(grid.to_index(self.centre), middle - slack, middle + slack)
        centre = grid.to_physical(index)
        return Grid((1,) * n, (2 * half_width,) * n, tuple(centre.tolist()), grid.direction)

    def background_at(self, *indices: np.ndarray) -> np.ndarray:
        """The grey background at these pixels along each axis, x first."""
        return _polynomial(self.shading, [*map(_powers, indices, self.grid.size)][::-1])

    def counts(self, image: sitk.Image) -> Any:
        """False off the mask, and where the image is not finite. It may be just True."""
        return _finite(image) & (self.mask.pixels(self.grid.size) if self.mask else True)

    def valid(self, image: sitk.Image) -> Any:
        """The same, and false on padding."""
        if self.scan:
            return self.counts(image) & self.scan.holds(*map(np.arange, self.grid.size), margin=1.5)
        if self.fill is not None:
            return self.counts(image) & _unfilled(to_grey(image, self.channel), self.fill)
        return self.counts(image)


def find_foreground(
    image: sitk.Image, channel: int | None = None, mask: Mask | None = None
) -> Foreground:
    """The background is taken from the rim of the scan, and the tissue from within the `mask`."""
    grid, grey = Grid.of(image), to_grey(image, channel)
    extent, n = grid.extent, grey.ndim
    size = np.clip(np.round(extent / extent.max() * _THUMBNAIL[n]), SMALLEST_SIDE, None)
    small = grid.resized(tuple(int(side) for side in np.minimum(size, grid.size)))
    thumbnail, ratio = resize(grey, small.size), np.divide(grid.size, small.size)
    indices = [(np.arange(side) + 0.5) * r - 0.5 for side, r in zip(small.size, ratio, strict=True)]

    scan, valid = find_scan(grey) if n == 2 else None, np.ones(thumbnail.shape, bool)
    margin = ratio.max() + 1.5
    if scan and (scanned := scan.holds(*indices, margin=margin)).sum() >= SMALLEST_SIDE**2:
        valid = scanned
    else:
        scan = None
    finite, fill = _finite(image), find_fill(grey) if n == 3 else None
    finite = finite if fill is None else finite & _unfilled(grey, fill)
    known = valid if finite is True else valid & (_shares(finite, small.size) > 0.5)
    valid = valid if finite is True or not known.any() else ndi.binary_fill_holes(known)
    rim = _rim(valid.tobytes(), valid.shape)

    powers = [*map(_powers, indices, grid.size)][::-1]
    shading = _fit_shading(thumbnail, rim, powers, order=2 if n == 2 else 0)  # a volume is not lit
    known = known & mask.pixels(small.size) if mask else known
    signal = (thumbnail - _polynomial(shading, powers)) * known
    flat = np.abs(signal).max() <= 1e-5 * np.abs(thumbnail[valid]).max()
    weights = np.zeros_like(signal) if flat else _tissue(signal)

    tissue = np.nonzero(weights)
    centre, radius, outline = grid.centre, 0.0, np.zeros((0, n))
    if not flat:
        points, mass = small.to_physical(np.transpose(tissue[::-1])), weights[tissue]
        centre, outline = mass @ points / mass.sum(), points[(points @ _compass(n)).argmax(0)]
        reach = np.linalg.norm(points - centre, axis=1)
        outward = reach.argsort()
        radius = float(reach[outward[mass[outward].cumsum().searchsorted(0.985 * mass.sum())]])
        radius = max(radius + max(small.spacing), extent.max() / 40, 8 * min(grid.spacing))

    edge = (np.rint(i[k]).astype(int) for i, k in zip(indices[::-1], np.nonzero(rim), strict=True))
    return Foreground(
        grid=grid,
        channel=channel,
        scan=scan,
        fill=fill,
        mask=mask,
        shading=shading,
        background=middle_of(sitk.GetArrayViewFromImage(image)[tuple(edge)]),
        centre=centre,
        radius=radius,
        area=len(tissue[0]) * float(np.prod(small.spacing)),
        mass=float(np.abs(signal[tissue]).sum(dtype=float) * np.prod(small.spacing)),
        fills_frame=bool((weights[rim] > 0).mean() > 0.25),
        dark=bool(signal[tissue].sum(dtype=float) < 0),
        outline=outline,
    )


def middle_of(edge: np.ndarray) -> tuple[float, ...]:
    """Each channel's middle value among some pixels (n[, channels])."""
    edge = np.nan_to_num(edge.reshape(len(edge), -1), posinf=0, neginf=0)
    return tuple(np.sort(edge, 0)[len(edge) // 2].tolist())


def _finite(image: sitk.Image) -> Any:
    pixels = sitk.GetArrayViewFromImage(image)
    if pixels.dtype.kind != "f" or (finite := np.isfinite(pixels)).all():
        return True
    return finite.reshape(*image.GetSize()[::-1], -1).all(-1)


def _unfilled(grey: np.ndarray, fill: float) -> np.ndarray:
    """False on patches of this value, and on the blended pixels beside them."""
    return ~ndi.maximum_filter(ndi.minimum_filter(grey == fill, 2), 4)


def _shares(flags: np.ndarray, size: tuple[int, ...]) -> np.ndarray:
    return resize(flags.astype(np.float32), size)


@lru_cache(4)  # most sections have no padding
def _rim(flags: bytes, shape: tuple[int, ...]) -> np.ndarray:
    """The faces of a volume often cut the specimen, so only their edges count."""
    valid, axes = np.frombuffer(flags, bool).reshape(shape), range(len(shape))
    outer = sum(~ndi.minimum_filter1d(valid, 5, axis, mode="constant") for axis in axes)
    return valid & (outer >= len(shape) - 1)


@cache
def _compass(dimension: int) -> np.ndarray:
    """(dimension, n): directions all round."""
    along = range(-3, 4) if dimension == 2 else (-1, 0, 1)
    steps = np.array([*itertools.product(along, repeat=dimension)])
    return steps[np.abs(steps).max(1) == steps.max()].T


def _powers(indices: np.ndarray, length: int) -> np.ndarray:
    return np.vander((2 * indices + 1) / length - 1, 3, increasing=True).astype(np.float32)


def _polynomial(shading: np.ndarray, powers: list[np.ndarray]) -> np.ndarray:
    for line in powers:  # each turns the first axis into the last
        shading = (shading.reshape(3, -1).T @ line.T).reshape(*shading.shape[1:], -1)
    return shading


def _fit_shading(
    thumbnail: np.ndarray, rim: np.ndarray, powers: list[np.ndarray], order: int
) -> np.ndarray:
    """A polynomial through the pixels that look like the rim, which is taken to be background."""
    orders = np.nonzero(np.indices((3,) * rim.ndim).sum(0) <= order)
    axes = zip(powers, np.nonzero(rim), orders, strict=True)
    factors = [line[:, k].take(at, 0) for line, at, k in axes]
    terms, values = reduce(np.multiply, factors).astype(float), thumbnail[rim]
    level = float(median(values))
    values = values.astype(float) - level
    fitted = np.zeros(terms.shape[1])
    for _ in range(3):
        residual = np.abs(values - terms @ fitted)
        near = residual <= 3 * median(residual)
        kept = terms.T * near
        fitted = np.linalg.solve(kept @ terms + 0.3 * np.eye(len(fitted)), kept @ values)
    # Texture along the rim says little about the light, so trust the fit as far as it explains.
    before, after = median(np.abs(values)), median(np.abs(values - terms @ fitted))
    shading = np.zeros((3,) * rim.ndim, np.float32)
    shading[orders] = fitted * np.clip(3 * (1 - after / (before + 1e-30)), 0, 1)
    shading.flat[0] += level
    return shading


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
