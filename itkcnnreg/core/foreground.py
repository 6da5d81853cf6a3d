"""A first look at a 2D or 3D image: its background, its padding and where its tissue lies."""

import itertools
import math
import zlib
from base64 import b64decode, b64encode
from dataclasses import dataclass, replace
from functools import cache, lru_cache, reduce
from operator import truediv
from typing import Any, NamedTuple

import numpy as np
import SimpleITK as sitk
from scipy import ndimage as ndi

from .geometry import Grid, move
from .grey import along_each, median, resize, to_grey
from .padding import Scan, find_fill, find_scan

SMALLEST_SIDE = 8
_THUMBNAIL = {2: 96, 3: 40}  # pixels along the longest side
# The powers of each coordinate in the terms of the shading. A volume is not lit.
_ORDERS = {2: ([0, 0, 0, 1, 1, 2], [0, 1, 2, 0, 1, 0]), 3: ([0], [0], [0])}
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
        return along_each(self.shading, [*map(_powers, indices, self.grid.size)][::-1])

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
    (small, indices, powers), n = _thumbnail_of(grid), grey.ndim
    thumbnail = resize(grey, small.size)

    scan, valid = find_scan(grey) if n == 2 else None, np.ones(thumbnail.shape, bool)
    margin = max(map(truediv, grid.size, small.size)) + 1.5
    if scan and (scanned := scan.holds(*indices, margin=margin)).sum() >= SMALLEST_SIDE**2:
        valid = scanned
    else:
        scan = None
    finite, fill = _finite(image), find_fill(grey) if n == 3 else None
    finite = finite if fill is None else finite & _unfilled(grey, fill)
    known = valid if finite is True else valid & (_shares(finite, small.size) > 0.5)
    valid = valid if finite is True or not known.any() else ndi.binary_fill_holes(known)
    rim = _rim(valid.tobytes(), grid)
    shading = _fit_shading(thumbnail[rim.flags], rim.terms, n)
    known = known & mask.pixels(small.size) if mask else known
    signal = (thumbnail - along_each(shading, powers)) * known
    flat = np.abs(signal).max() <= 1e-5 * np.abs(thumbnail[valid]).max()
    weights = np.zeros_like(signal) if flat else _tissue(signal)

    tissue, pixel = np.flatnonzero(weights > 0), math.prod(small.spacing)
    centre, radius, outline = grid.centre, 0.0, np.zeros((0, n))
    if not flat:
        points, mass = _points(small).take(tissue, 1), weights.take(tissue)
        centre, outline = points @ mass / mass.sum(), points.T[(_compass(n) @ points).argmax(1)]
        reach = np.square(points - centre[:, None]).sum(0)
        outward = reach.argsort()
        radius = math.sqrt(reach[outward[mass[outward].cumsum().searchsorted(0.985 * mass.sum())]])
        radius = max(radius + max(small.spacing), grid.half_width / 20, 8 * min(grid.spacing))

    contrasts = signal.take(tissue).astype(float)
    return Foreground(
        grid=grid,
        channel=channel,
        scan=scan,
        fill=fill,
        mask=mask,
        shading=shading,
        background=middle_of(sitk.GetArrayViewFromImage(image)[rim.pixels]),
        centre=centre,
        radius=radius,
        area=len(tissue) * pixel,
        mass=float(np.abs(contrasts).sum() * pixel),
        fills_frame=bool(np.count_nonzero(weights[rim.flags]) > 0.25 * len(rim.terms.T)),
        dark=bool(contrasts.sum() < 0),
        outline=outline,
    )


def middle_of(edge: np.ndarray) -> tuple[float, ...]:
    """Each channel's middle value among some pixels (n[, channels])."""
    edge = np.where(np.isfinite(edge), edge, 0).reshape(len(edge), -1)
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


@lru_cache(4)  # as with the next two, the sections of a stack mostly share these
def _thumbnail_of(grid: Grid) -> tuple[Grid, list[np.ndarray], list[np.ndarray]]:
    """Its grid; where its pixels lie among the image's, x first; and their powers, x last."""
    size = np.round(grid.extent / grid.extent.max() * _THUMBNAIL[len(grid.size)])
    small = grid.resized(
        tuple(np.minimum(size.clip(SMALLEST_SIDE), grid.size).astype(int).tolist())
    )
    sides = zip(small.size, grid.size, strict=True)
    indices = [(np.arange(new) + 0.5) * (old / new) - 0.5 for new, old in sides]
    return small, indices, [*map(_powers, indices, grid.size)][::-1]


@lru_cache(4)
def _points(grid: Grid) -> np.ndarray:
    """(dimension, pixels)"""
    return np.ascontiguousarray(grid.points.reshape(-1, len(grid.size)).T)


class _Rim(NamedTuple):
    flags: np.ndarray  # on the thumbnail
    pixels: tuple[np.ndarray, ...]  # the nearest of the image
    terms: np.ndarray  # (terms, pixels): of the shading


@lru_cache(4)
def _rim(flags: bytes, grid: Grid) -> _Rim:
    """Of the valid pixels. The faces of a volume often cut the specimen, so only edges count."""
    small, indices, powers = _thumbnail_of(grid)
    valid, n = np.frombuffer(flags, bool).reshape(small.size[::-1]), len(grid.size)
    outer = sum(~ndi.minimum_filter1d(valid, 5, axis, mode="constant") for axis in range(n))
    places = np.nonzero(rim := valid & (outer >= n - 1))
    pixels = (np.rint(i[k]).astype(int) for i, k in zip(indices[::-1], places, strict=True))
    axes = zip(powers, places, _ORDERS[n], strict=True)
    terms = reduce(np.multiply, [line.T[k].take(at, 1) for line, at, k in axes])
    return _Rim(rim, tuple(pixels), terms.astype(float))


@cache
def _compass(dimension: int) -> np.ndarray:
    """(n, dimension): directions all round."""
    along = range(-3, 4) if dimension == 2 else (-1, 0, 1)
    steps = np.array([*itertools.product(along, repeat=dimension)])
    return steps[np.abs(steps).max(1) == steps.max()].astype(float)


def _powers(indices: np.ndarray, length: int) -> np.ndarray:
    x = (2 * indices + 1) / length - 1
    return np.array([np.ones_like(x), x, x * x], np.float32).T


@lru_cache(64)
def _blur(length: int) -> np.ndarray:
    return ndi.gaussian_filter1d(np.eye(length, dtype=np.float32), 0.8, 0, truncate=2.5)


@cache
def _neighbours(dimension: int) -> np.ndarray:
    return ndi.generate_binary_structure(dimension, 1)


def _fit_shading(rim: np.ndarray, terms: np.ndarray, dimension: int) -> np.ndarray:
    """A polynomial through the rim's values, which are taken to be mostly background."""
    level = float(median(rim))
    values, ridge = rim.astype(float) - level, 0.3 * np.eye(len(terms))
    residuals = np.abs(values)
    before = after = median(residuals)
    for _ in range(3):
        kept = terms * (residuals <= 3 * after)
        fitted = np.linalg.solve(kept @ terms.T + ridge, kept @ values)
        after = median(residuals := np.abs(values - fitted @ terms))
    # Texture along the rim says little about the light, so trust the fit as far as it explains.
    shading = np.zeros((3,) * dimension, np.float32)
    shading[_ORDERS[dimension]] = fitted * min(max(3 * (1 - after / (before + 1e-30)), 0), 1)
    shading.flat[0] += level
    return shading


def _tissue(signal: np.ndarray) -> np.ndarray:
    """Weights up to 1 on the tissue, and 0 on the background and on specks of dust."""
    blurs = [*map(_blur, signal.shape)]
    strength = np.abs(along_each(signal / np.abs(signal).max(), blurs))
    power = strength**2
    strength *= power.sum() / (power * strength).sum()
    parts, count = ndi.label(solid := strength > 0.2, _neighbours(signal.ndim))
    weights = np.minimum(2 * strength, 1) * solid
    if count == 1:
        return weights
    masses = np.bincount(parts.ravel(), weights.ravel())
    large = masses >= 0.1 * masses.max()
    return weights * large.take(parts) if masses[large].sum() > 0.6 * masses.sum() else weights
