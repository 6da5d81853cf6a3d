"""Helpers for tests."""

import itertools
from contextlib import contextmanager

import numpy as np
import pytest
import SimpleITK as sitk
from scipy import ndimage as ndi
from scipy.linalg import expm
from scipy.spatial.transform import Rotation

from itkcnnreg.core.displacement import displacements, parts_of
from itkcnnreg.core.geometry import Grid, affine, move, rigid
from itkcnnreg.core.models import RIGID
from itkcnnreg.errors import InputError
from itkcnnreg.synthetic.sectioning import bend
from itkcnnreg.synthetic.worm import Worm


def noise(shape, dtype=np.uint8, seed=0):
    """Random pixels over the whole range of an integer type."""
    rng = np.random.default_rng(seed)
    if np.dtype(dtype).kind == "f":
        return rng.normal(0, 100, shape).astype(dtype)
    return rng.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype, endpoint=True)


def awkward_grid(size):
    """Unequal spacing, an origin and an oblique direction."""
    n = len(size)
    direction = rigid(0.4)[:n, :n]
    if n == 3:
        direction = direction @ np.roll(rigid(-0.3), 1, axis=(0, 1))
    return Grid(size, (0.46, 0.00038, 2.5)[:n], (-3.5, 12.25, 7.0)[:n], tuple(direction.flat))


def image_on(grid, array):
    return grid.place(sitk.GetImageFromArray(array, isVector=array.ndim > len(grid.size)))


def pixels(image):
    return sitk.GetArrayFromImage(image)


def assert_pixels(image, expected):
    """The same shape, type and values."""
    np.testing.assert_array_equal(pixels(image), expected, strict=True)


def assert_grid(grid, expected):
    """Equal to single precision, which is what NIfTI stores."""
    assert grid.size == expected.size
    np.testing.assert_allclose(grid.spacing, expected.spacing, rtol=1e-6)
    np.testing.assert_allclose(grid.origin, expected.origin, atol=1e-6)
    np.testing.assert_allclose(grid.direction, expected.direction, atol=1e-6)


def tilted_grid(size=(150, 190), unit=1.0):
    """Awkward, but with pixels near enough to square to hold a section."""
    direction = tuple(rigid(0.4)[:2, :2].flat)
    return Grid(size, (0.6 * unit, 0.45 * unit), (-31.0 * unit, 12.5 * unit), direction)


def known_pair(section, degrees, shift=(5.3, -3.6), grid=None):
    """Two images of `section`, and the transform from the first to the second.

    Both are resampled from a common original, so neither is the sharper. `shift` is in its pixels.
    """
    grid = grid or Grid.plain((170, 150))
    pixel = min(np.multiply(grid.size, grid.spacing)) / len(section)
    original = Grid.plain(section.shape[::-1], (pixel, pixel))
    original = original.window(original.to_index(grid.centre - original.centre), original.size)
    source = image_on(original, np.asarray(section, np.float32))
    truth = sitk.Euler2DTransform(grid.centre, np.radians(degrees), np.multiply(shift, pixel))
    frame = grid.place(sitk.Image(grid.size, sitk.sitkFloat32))
    fixed = sitk.Resample(source, frame, sitk.Euler2DTransform(), sitk.sitkBSpline)
    return fixed, sitk.Resample(source, frame, truth.GetInverse(), sitk.sitkBSpline), truth


def pixel_error(found, truth, image):
    """The mean distance between two transforms over the middle of `image`, in its finest pixels."""
    grid = Grid.of(image)
    shares = np.array([*itertools.product((0.3, 0.7), repeat=len(grid.size))])
    gaps = [
        np.subtract(found.TransformPoint(point), truth.TransformPoint(point))
        for point in grid.to_physical(shares * grid.size).tolist()
    ]
    return np.linalg.norm(gaps, axis=1).mean() / min(grid.spacing)


@contextmanager
def refused(pattern):
    """Expect a one-line InputError."""
    with pytest.raises(InputError, match=pattern) as caught:
        yield
    assert "\n" not in str(caught.value)


def texture(shape, seed=0, grain=2.5):
    """Regions and walls inside an off-centre oval, from 0 to 1, in 2D or 3D."""
    rng = np.random.default_rng(seed)
    fine, coarse = (ndi.gaussian_filter(rng.normal(size=shape), g) for g in (grain, 3 * grain))
    axes = np.meshgrid(*(np.linspace(-1, 1, n) for n in shape), indexing="ij")
    body = (
        sum(a**2 for a in axes) + 0.25 * axes[-1] * axes[-2] + 0.07 * coarse / coarse.std() < 0.55
    )
    values = 0.55 + 0.25 * np.tanh(2 * fine / fine.std()) + 0.15 * np.sign(coarse)
    return ndi.gaussian_filter(values * body, 0.8).astype(np.float32)


def mean_pixel(grid):
    return np.prod(grid.spacing) ** (1 / len(grid.size))


def oblique_volume(size=(56, 44, 24), unit=1.0):
    """A grid with an origin, unequal spacing and a direction tilted about two axes."""
    spacing = tuple(unit * s for s in (0.8, 1.0, 1.5))
    return Grid(size, spacing, (-3.5 * unit, 12.0 * unit, 7.0 * unit), awkward_grid(size).direction)


def turn_about_slices(grid, degrees, tilt=0.0, shift=(2.3, -1.6, 1.2)):
    """A rigid motion that turns within the plane of the slices, and then tips a little."""
    turn = Rotation.from_rotvec(np.radians(degrees) * grid.axes[:, 2])
    linear = (Rotation.from_rotvec(np.radians(tilt) * grid.axes[:, 0]) * turn).as_matrix()
    offset = grid.centre - linear @ grid.centre + np.multiply(shift, mean_pixel(grid))
    return RIGID.to_itk(affine(linear, offset), grid.centre)


def bent_pair(grid, rigid_part, pixels=2.5, seed=0):
    """Two images of one specimen on `grid`, and the transform from the first to the second."""
    side = min(grid.extent[:2])
    box = np.rint(np.minimum(grid.extent, side) / mean_pixel(grid)).astype(int)
    fine = grid.with_pixel(mean_pixel(grid))
    fine = fine.window((np.array(fine.size) - box) / 2, tuple(box.tolist()))
    source = image_on(fine, texture(tuple(box[::-1]), seed, grain=5 / len(box)))
    frame = grid.place(sitk.Image(grid.size, sitk.sitkFloat32))
    field = bend(grid, pixels, np.random.default_rng(seed))
    fixed = sitk.Resample(source, frame, field, sitk.sitkBSpline)
    moving = sitk.Resample(source, frame, rigid_part.GetInverse(), sitk.sitkBSpline)
    return fixed, moving, sitk.CompositeTransform([rigid_part, field])


def errors_on_tissue(found, truth, image):
    """The distance between two transforms at each bright pixel, in pixels of the mean size."""
    grid = Grid.of(image)
    first, second = (pixels(displacements(each, grid)) for each in (found, truth))
    return np.linalg.norm(first - second, axis=-1)[pixels(image) > 0.15] / mean_pixel(grid)


def small_worm(frames, neurons=14, **options):
    shape = {"size": (60, 56, 12), "spacing": (1.1, 1.2, 1.6), "length": 50}
    return Worm.crawling(frames, neurons, **shape | options)


def flat_worm(frames, neurons=12, **options):
    return Worm.crawling(frames, neurons, **{"size": (72, 64), "length": 56} | options)


METHODS = ["learned", "mattes", "chamfer"]
MODELS = ["translation", "rigid", "similarity", "affine"]


def itk_name(model, dimension):
    names = "Translation", f"Euler{dimension}D", f"Similarity{dimension}D", "Affine"
    return f"{names[MODELS.index(model)]}Transform"


def kinds_of(transform):
    """The ITK type of a plain transform, or of each part of a composite of several."""
    parts = parts_of(transform)
    return [type(part).__name__ for part in (parts if len(parts) > 1 else [transform])]


def carried(transform, points):
    return np.array([transform.TransformPoint(point) for point in np.asarray(points).tolist()])


def axis_orders(dimension):
    """Every way to store an image: 8 in 2D and 48 in 3D."""
    orders = itertools.permutations(range(dimension))
    return list(itertools.product(orders, itertools.product((False, True), repeat=dimension)))


def stored_as(image, order, flips):
    """The same pixels at the same physical points, in another order."""
    return sitk.Flip(sitk.PermuteAxes(image, order), flips)


class Scene:
    """A specimen that is known at every point, on a small oblique grid of unequal spacing.

    `scene.image(truth)` is a fixed image whose transform to `scene.moving` is exactly `truth`.
    With `filled`, the tissue reaches every edge. Lengths that go in or out are in mean pixels.
    """

    def __init__(self, dimension, size=None, *, filled=False, unit=1.0):
        self.dimension, self.filled = dimension, filled
        self.grid = (
            tilted_grid(size or (69, 83), unit)
            if dimension == 2
            else oblique_volume(size or (35, 29, 21), unit)
        )
        self.pixel, self.centre = mean_pixel(self.grid), self.grid.centre
        self.moving = self.image()
        shares = np.random.default_rng(0).uniform(-0.45, 0.45, (60, dimension))
        self.points = move(self.grid.frame, shares)

    def image(self, transform=None, grid=None):
        grid, rng = grid or self.grid, np.random.default_rng(1)
        points = grid.points + (pixels(displacements(transform, grid)) if transform else 0)
        waves = rng.normal(size=(24, self.dimension))
        waves *= (np.linspace(0.15, 0.7, 24) / np.linalg.norm(waves, axis=1))[:, None]
        phases = (points - self.centre) / self.pixel @ waves.T + rng.uniform(0, 7, 24)
        values = 0.6 + 0.35 * np.tanh(np.sin(phases).sum(-1) / 3)
        if not self.filled:
            shares = move(np.linalg.inv(self.grid.frame), points)
            x, y = shares[..., 0], shares[..., 1]
            radius = np.sqrt((shares**2).sum(-1) + 0.5 * x * y + 0.5 * x * y * y)
            values *= 0.5 + 0.5 * np.tanh((0.72 - radius) * min(self.grid.size) / 2)
        return image_on(grid, values.astype(np.float32))

    def linear(self, model="rigid", degrees=6.0, shift=1.0):
        """A motion of about two pixels that needs every freedom of `model`."""
        n, axes = self.dimension, self.grid.axes
        spin = np.array([[0, -degrees, 2], [degrees, 0, -3], [-2, 3, 0]])[:n, :n]
        stretch = np.array([[1.07, 0.04, 0], [0.04, 0.93, -0.03], [0, -0.03, 1.04]])[:n, :n]
        shape = {"similarity": 1.07 * np.eye(n), "affine": stretch}.get(model, np.eye(n))
        matrix = expm(np.radians(spin) * (model != "translation")) @ shape
        offset = shift * self.pixel * np.array([1.6, -1.2, 0.9])[:n]
        return sitk.AffineTransform((axes @ matrix @ axes.T).ravel(), offset, self.centre)

    def spline(self, height=4.0):
        """A B-spline over the image, as SimpleITK's users make one."""
        spline = sitk.BSplineTransformInitializer(self.moving, [2] * self.dimension)
        count, rng = spline.GetNumberOfParameters(), np.random.default_rng(2)
        spline.SetParameters(rng.normal(0, height * self.pixel, count).tolist())
        return spline

    def start(self, kind, height=4.0):
        """A transform of a kind that a user may bring as `initial`."""
        if kind in MODELS:
            return self.linear(kind)
        if kind == "mirror":
            scales = np.diag([-1, 1, 1][: self.dimension])
            matrix = self.grid.axes @ scales @ self.grid.axes.T
            return sitk.AffineTransform(matrix.ravel(), [0] * self.dimension, self.centre)
        if kind == "B-spline":
            return self.spline(height)
        both = sitk.CompositeTransform([self.linear("affine"), self.spline(height)])
        if kind == "field":
            return sitk.DisplacementFieldTransform(displacements(both, self.grid))
        assert kind == "composite"
        return both

    def error(self, found, truth, points=None):
        """The mean distance between two transforms, by default over the middle of the tissue."""
        points = self.points if points is None else points
        gaps = carried(found, points) - carried(truth, points)
        return np.linalg.norm(gaps, axis=1).mean() / self.pixel
