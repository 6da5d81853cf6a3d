"""Helpers for tests."""

from contextlib import contextmanager

import numpy as np
import pytest
import SimpleITK as sitk

from itkcnnreg.errors import InputError
from itkcnnreg.geometry import Grid, rigid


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
    shares = np.array([[0.3, 0.3], [0.3, 0.7], [0.7, 0.3], [0.7, 0.7]])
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
