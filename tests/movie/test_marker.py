import numpy as np
import pytest
from scipy import ndimage as ndi
from support import small_worm

from itkcnnreg.movie.marker import despeckle, isolate
from itkcnnreg.movie.spots import SpotFinder, spot_width


@pytest.mark.parametrize("seed", range(3))
def test_outliers_take_the_median_and_other_pixels_stay(seed):
    rng = np.random.default_rng(seed)
    clean = rng.normal(size=(3, 17, 22)).astype(np.float32)
    hot = np.zeros(clean.shape, bool)
    hot[:, 1::5, 2::6] = True
    found = despeckle(clean + 500 * hot, 1.0)
    median = ndi.median_filter(clean + 500 * hot, (1, 3, 3), mode="nearest")
    np.testing.assert_array_equal(found, np.where(hot, median, clean))


@pytest.mark.parametrize("seed", range(3))
def test_spots_are_found_to_a_fraction_of_a_pixel(seed):
    worm = small_worm(1, seed=seed)
    marker = isolate(worm.frame(0)[..., 0], worm.grid)
    assert marker.noise == pytest.approx(2, abs=0.3)
    width = spot_width(marker)
    np.testing.assert_allclose(width * worm.grid.spacing, 2.3 / np.sqrt(2), 0.15)
    found = SpotFinder(marker, width).find().points
    assert len(found) == worm.points.shape[1]
    assert np.linalg.norm(found[:, None] - worm.points[0], axis=2).min(0).max() < 0.3
