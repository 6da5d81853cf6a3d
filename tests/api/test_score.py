import numpy as np
import pytest
from scipy import ndimage as ndi

from itkcnnreg import score
from itkcnnreg.synthetic.sectioning import mount


@pytest.fixture(scope="module")
def stacks(specimen):
    """In the order of their true error: 0, about 0.4, 1.5, 4 and 6 pixels."""
    aligned, slight, mild, bad = (
        mount(specimen, angle=size, shift=size).images for size in (0, 0.5, 2, 7.5)
    )
    jumped = aligned.copy()
    jumped[12], jumped[13:] = 0, np.roll(aligned[13:], 8, 2)
    return [aligned, slight, mild, jumped, bad]


@pytest.fixture(scope="module")
def scores(stacks):
    return [score(stack) for stack in stacks]


def test_stacks_rank_in_the_order_of_their_true_error(scores):
    errors = [found.error for found in scores]
    assert errors == sorted(errors)
    assert errors[0] < 0.15
    assert errors[2] == pytest.approx(1.7, abs=0.5)


def test_a_jump_at_a_damaged_section_is_located_though_neighbours_miss_it(scores):
    aligned, _, mild, jumped, _ = scores
    assert [jump[:2] for jump in jumped.jumps] == [(11, 13)]
    assert jumped.jumps[0].pixels == pytest.approx(8, abs=0.7)
    assert jumped.unplaced == [12]
    assert aligned.jumps == mild.jumps == []
    assert {11, 12} <= set(jumped.ncc.outliers)
    assert jumped.ncc.mean_without_outliers > mild.ncc.mean_without_outliers


@pytest.mark.parametrize("index", [2, 3])
def test_blur_flatters_neighbour_measures_but_not_the_error(stacks, scores, index):
    sharp, blurred = scores[index], score(ndi.gaussian_filter(stacks[index], (0, 2, 2)))
    assert blurred.mse.mean < sharp.mse.mean
    assert blurred.ncc.mean > sharp.ncc.mean
    assert blurred.error > 0.93 * sharp.error


def test_neighbour_measures_are_the_plain_ones(stacks, scores):
    first, second = stacks[2][:2].astype(float).reshape(2, -1)
    assert scores[2].mse.values[0] == pytest.approx(np.mean((first - second) ** 2))
    assert scores[2].ncc.values[0] == pytest.approx(np.corrcoef(first, second)[0, 1])
