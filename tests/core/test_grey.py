import numpy as np
import pytest

from itkcnnreg.core.grey import in_order, median


@pytest.mark.parametrize("count", range(1, 12))
@pytest.mark.parametrize("shape", [(), (5, 7)])
def test_few_rows_or_many_are_sorted_as_numpy_does_it(count, shape):
    values = np.random.default_rng(count).integers(-4, 5, (count, *shape)).astype(np.float32)
    given = values.copy()
    np.testing.assert_array_equal(in_order(given), np.sort(values, 0))
    np.testing.assert_array_equal(median(given), np.median(values, 0))
    np.testing.assert_array_equal(given, values)
