import numpy as np
import pytest
import SimpleITK as sitk
from support import assert_pixels, awkward_grid, image_on, noise, pixels, tilted_grid

from itkcnnreg.core.displacement import chain
from itkcnnreg.core.geometry import Grid, to_image
from itkcnnreg.core.resample import block_means, resample
from itkcnnreg.synthetic.sectioning import bend

HALF_PIXEL = sitk.TranslationTransform(2, (0.5, 0))


def oblique(size):
    grid = awkward_grid(size)
    return Grid(size, (0.46, 0.7, 1.3)[: len(size)], grid.origin, grid.direction)


@pytest.mark.parametrize("dtype", ["u1", "i2", "u4", "i8", "u8", "f4", "f8"])
@pytest.mark.parametrize("size", [(17, 15), (9, 7, 5)])
def test_identity_changes_nothing(dtype, size):
    grid, array = awkward_grid(size), noise(size[::-1], dtype)
    result = resample(image_on(grid, array), grid, sitk.Transform(len(size), sitk.sitkIdentity))
    assert_pixels(result, array)
    assert Grid.of(result) == grid


@pytest.mark.parametrize(
    ("dtype", "row", "expected"),
    [
        ("u2", [0, 65535, 65535], [32768, 65535]),
        ("i1", [-128, -127, 126], [-128, 0]),
        ("u4", [2**32 - 1, 2**32 - 3, 1], [2**32 - 2, 2**31 - 1]),
        ("i8", [2**62 + 1, 2**62 + 3, 2**62 + 9], [2**62 + 2, 2**62 + 6]),
        ("f8", [1, 1 + 2**-40, 1], [1 + 2**-41, 1 + 2**-41]),
    ],
)
def test_values_are_rounded_and_precise(dtype, row, expected):
    image = sitk.GetImageFromArray(np.array([row], dtype))
    assert_pixels(resample(image, Grid.plain((2, 1)), HALF_PIXEL), np.array([expected], dtype))


@pytest.mark.parametrize("seed", range(6))
def test_agrees_with_itk(seed):
    rng, n = np.random.default_rng(seed), 2 + seed % 2
    grid = oblique((23, 17, 9)[:n])
    image = image_on(grid, noise((*grid.size[::-1], 2), "u2", seed))
    transform = sitk.Euler2DTransform() if n == 2 else sitk.Euler3DTransform()
    transform.SetCenter(grid.centre.tolist())
    transform.SetParameters(rng.uniform(-1, 1, 3 * n - 3).tolist())
    exact = sitk.Resample(image, transform, sitk.sitkLinear, 0, sitk.sitkVectorFloat64)
    assert np.abs(pixels(resample(image, grid, transform)) - pixels(exact)).max() < 0.51


@pytest.mark.parametrize("labels", [False, True])
def test_background_is_per_component_and_clipped(labels):
    grid = oblique((31, 20))
    image = image_on(grid, np.full((20, 31, 3), (255, 90, 3), np.uint8))
    turn = sitk.Euler2DTransform(grid.centre.tolist(), 0.3)
    result = pixels(resample(image, grid, turn, background=(300, 199.6, -4), labels=labels))
    assert np.unique(result.reshape(-1, 3), axis=0).tolist() == [[255, 90, 3], [255, 200, 0]]
    assert result[0, 0].tolist() == [255, 200, 0]


@pytest.mark.parametrize("values", [[0, 7, 16777217, 614454277], [0, 2**63 - 1, 2**53 + 1, -5]])
def test_labels_are_exact(values):
    grid, choice = oblique((16, 16)), noise((16, 16)) % 4
    turn = sitk.Euler2DTransform(grid.centre.tolist(), 1.0)
    moved = pixels(sitk.Resample(image_on(grid, choice), turn, sitk.sitkNearestNeighbor))
    result = resample(image_on(grid, np.array(values)[choice]), grid, turn, labels=True)
    assert_pixels(result, np.array(values)[moved])


@pytest.mark.parametrize("bent", [False, True])
@pytest.mark.parametrize("seed", range(8))
def test_bytes_come_out_as_itk_interpolates_them(seed, bent):
    rng, grid, count = np.random.default_rng(seed), tilted_grid((41, 30)), 3 if seed % 3 else 1
    colours, fill = rng.integers(0, 256, (30, 41, count), np.uint8), (9, 99, 0)[:count]
    angle = rng.uniform(-3, 3) if seed > 1 else seed * np.pi
    turn = sitk.Euler2DTransform(grid.centre, angle, rng.normal(0, 3, 2))
    transform = chain(turn, bend(grid, 2, rng)) if bent else turn
    canvas = grid.padded(-12 if seed == 7 else 4)
    quick, exact = (
        pixels(resample(to_image(each, grid), canvas, transform, background=fill))
        for each in (colours, colours.astype(float))
    )
    assert abs(quick - exact).max() < 0.51


@pytest.mark.parametrize("step", [2, 4, 16])
@pytest.mark.parametrize("shape", [(16, 32, 3), (13, 22, 1), (35, 18, 3)])
def test_the_last_blocks_may_be_smaller(step, shape):
    colours = noise(shape)
    wanted = [
        [colours[y : y + step, x : x + step].mean((0, 1)) for x in range(0, shape[1], step)]
        for y in range(0, shape[0], step)
    ]
    np.testing.assert_allclose(block_means(colours, step), wanted, atol=0.5001)
    np.testing.assert_allclose(block_means(colours / 1, step), wanted)


def test_nan_stays_local_under_a_field():
    array = np.ones((6, 9), np.float32)
    array[2, 4] = np.nan
    field = sitk.GetImageFromArray(np.full((6, 9, 2), (0.25, 0)), isVector=True)
    warp = sitk.DisplacementFieldTransform(field)
    result = pixels(resample(sitk.GetImageFromArray(array), Grid.plain((9, 6)), warp))
    assert np.isnan(result[2, 3:5]).all()
    assert (result[3:] == 1).all()
