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


@contextmanager
def refused(pattern):
    """Expect a one-line InputError."""
    with pytest.raises(InputError, match=pattern) as caught:
        yield
    assert "\n" not in str(caught.value)
