"""Deformable registration of pairs, against known truth."""

import itk
import numpy as np
import pytest
import SimpleITK as sitk
import torch
from scipy import ndimage as ndi
from support import (
    assert_grid,
    bent_pair,
    errors_on_tissue,
    image_on,
    mean_pixel,
    pixels,
    refused,
    tilted_grid,
)

import itkcnnreg
from itkcnnreg import register
from itkcnnreg.core.displacement import chain, displacements, jacobian
from itkcnnreg.core.fields import targets
from itkcnnreg.core.filters import blur
from itkcnnreg.core.geometry import Grid, move
from itkcnnreg.core.image import working_grid
from itkcnnreg.stages.deformable import export
from itkcnnreg.synthetic.sectioning import bend


def test_a_turn_and_a_distortion_are_recovered(bent):
    assert errors_on_tissue(bent.result.rigid, bent.truth, bent.fixed).mean() > 1
    limit = {2: 0.2, 3: 0.7}[len(bent.grid.size)]
    assert errors_on_tissue(bent.result.transform, bent.truth, bent.fixed).mean() < limit
    assert bent.result.status == "ok"


def test_the_result_is_a_flat_composite_with_its_field_last(bent):
    transform, dimension = bent.result.transform, len(bent.grid.size)
    names = [transform.GetNthTransform(k).Downcast().GetName() for k in range(2)]
    assert names == [f"Euler{dimension}DTransform", "DisplacementFieldTransform"]
    assert transform.GetNumberOfTransforms() == 2
    joined = sitk.CompositeTransform([bent.result.rigid, bent.result.field])
    assert errors_on_tissue(joined, transform, bent.fixed).max() == 0


def test_the_field_reaches_past_the_canvas_and_never_folds_or_jumps(bent):
    nodes = Grid.of(bent.result.field.GetDisplacementField())
    corners = nodes.to_index(bent.grid.corners)
    assert (corners > 0).all() and (corners < np.array(nodes.size) - 1).all()
    assert jacobian(bent.result.field, nodes.padded(3)).min() > 0.2
    vectors = pixels(bent.result.field.GetDisplacementField())
    rim = max(np.abs(vectors.take([0, -1], axis)).max() for axis in range(vectors.ndim - 1))
    assert rim < 0.01 * mean_pixel(bent.grid) < 0.01 * np.abs(vectors).max()


def test_forward_then_inverse_returns(bent):
    inverse = sitk.ReadTransform(bent.folder / "out/inverses/0000.h5")
    for back in (inverse, bent.result.inverse):
        missed = pixels(displacements(chain(back, bent.result.transform), bent.grid))
        assert np.linalg.norm(missed, axis=-1).max() < 0.1 * mean_pixel(bent.grid)


def test_the_saved_files_reproduce_the_saved_image(bent):
    out = bent.folder / "out"
    saved = sitk.ReadImage(out / "aligned.nii.gz")
    assert_grid(Grid.of(saved), bent.grid)
    vectors = sitk.ReadImage(out / "fields/0000.nii.gz", sitk.sitkVectorFloat64)
    for transform in (
        sitk.ReadTransform(out / "transforms/0000.h5"),
        sitk.DisplacementFieldTransform(vectors),
    ):
        again = sitk.Resample(bent.moving, bent.fixed, transform)
        assert np.quantile(np.abs(pixels(again) - pixels(saved)), 0.9999) < 1e-3
    np.testing.assert_array_equal(pixels(itkcnnreg.load(out).resample()), pixels(saved))


def test_torch_simpleitk_and_itk_agree_on_a_saved_transform(bent, tmp_path):
    work, dimension = working_grid(bent.grid), len(bent.grid.size)
    nodes = [(side + 1) // 2 for side in work.size[::-1]]
    field = blur(torch.randn(1, dimension, *nodes, generator=torch.manual_seed(0)), 3) * 0.15
    sitk.WriteTransform(chain(bent.result.rigid, export(field, work, bent.grid)), tmp_path / "t.h5")

    indices = np.random.default_rng(0).integers(work.size, size=(200, dimension))
    indices[:2] = [[0] * dimension, np.array(work.size) - 1]
    warped = targets(field, work.size[::-1])[0].numpy()[:, *indices.T[::-1]].T
    wanted = [bent.result.rigid.TransformPoint(p) for p in move(work.frame, warped).tolist()]
    for read in (sitk.ReadTransform, lambda path: itk.transformread(str(path))[0]):
        transform = read(tmp_path / "t.h5")
        found = [list(transform.TransformPoint(p)) for p in work.to_physical(indices).tolist()]
        assert np.abs(np.subtract(found, wanted)).max() < 0.01 * min(bent.grid.spacing)


def test_labels_go_both_ways(bent, tmp_path):
    for source, target, inverse in (
        (bent.moving, bent.fixed, False),
        (bent.fixed, bent.moving, True),
    ):
        sitk.WriteImage(sitk.Cast(source > 0.3, sitk.sitkInt32) * 16777217, tmp_path / "in.mha")
        options = {"inverse": inverse, "overwrite": True}
        kind = itkcnnreg.apply(
            bent.folder / "out", tmp_path / "in.mha", tmp_path / "out.mha", **options
        )
        found = sitk.ReadImage(tmp_path / "out.mha")
        assert_grid(Grid.of(found), bent.grid)
        assert (kind, set(np.unique(pixels(found)))) == ("labels", {0, 16777217})
        assert ((pixels(found) > 0) != (pixels(target) > 0.3)).mean() < 0.025


def test_points_go_both_ways(bent, tmp_path):
    axes = "xyz"[: len(bent.grid.size)]
    wanted = bent.grid.to_physical(np.outer([0.4, 0.5, 0.6], bent.grid.size))
    given = bent.grid.to_index([bent.result.transform.TransformPoint(p) for p in wanted.tolist()])
    np.savetxt(tmp_path / "in.csv", given, delimiter=",", header=",".join(axes), comments="")
    itkcnnreg.apply(bent.folder / "out", tmp_path / "in.csv", tmp_path / "there.csv")
    itkcnnreg.apply(
        bent.folder / "out", tmp_path / "there.csv", tmp_path / "back.csv", inverse=True
    )
    for name, points in (("there.csv", wanted), ("back.csv", given)):
        table = np.genfromtxt(tmp_path / name, delimiter=",", names=True, encoding="utf-8-sig")
        np.testing.assert_allclose(np.transpose([table[axis] for axis in axes]), points, atol=1e-3)


@pytest.fixture(scope="module")
def pair():
    grid = Grid.plain((131, 97))
    return bent_pair(grid, sitk.Euler2DTransform(grid.centre, 0.5, (2, 1)))


def error(pair, moving=None, **options):
    found = register(pair[0], pair[1] if moving is None else moving, deformable=True, **options)
    return errors_on_tissue(found.transform, pair[2], pair[0]).mean()


@pytest.mark.parametrize(
    "options",
    [{"refine": False}, {"method": "mattes"}, {"method": "chamfer"}, {"model": "fcn"}],
    ids=str,
)
def test_the_field_follows_any_rigid_stage(pair, options):
    assert error(pair, **options) < 0.3


@pytest.mark.parametrize(
    "change",
    [
        lambda a: 1 - a,
        lambda a: np.interp(a, [0, 0.3, 0.6, 1], [0, 0.9, 0.3, 0.6]),
        lambda a: (a.clip(0) * 900 + 60000).astype(np.uint16),
        lambda a: np.where(np.arange(a.size).reshape(a.shape) == 6400, 1e4, a),
        lambda a: a[:90, :120],
    ],
    ids=["inverted", "other stain", "raw 16 bits", "hot pixel", "other size"],
)
def test_the_images_need_not_look_the_same(pair, change):
    assert error(pair, change(pixels(pair[1]))) < 0.5


def test_the_unit_of_length_does_not_matter():
    errors = []
    for unit in (1, 0.00038):
        grid = tilted_grid((100, 120), unit)
        errors.append(error(bent_pair(grid, sitk.Euler2DTransform(grid.centre, 1.0))))
    assert errors[0] == pytest.approx(errors[1], abs=0.01)


def test_stiffness_smooths_the_field(pair):
    grid = Grid.of(pair[0])
    spreads = [
        jacobian(register(*pair[:2], deformable=True, stiffness=s).transform, grid).std()
        for s in (1, 4, 16)
    ]
    assert spreads[0] > spreads[1] > 2 * spreads[2]


def test_the_same_image_stays_put_and_the_same_call_repeats(pair):
    first, second = (register(pair[0], pair[0], deformable=True).transform for _ in range(2))
    assert errors_on_tissue(first, sitk.Euler2DTransform(), pair[0]).mean() < 0.05
    assert first.GetParameters() == second.GetParameters()
    first, second = (register(*pair[:2], deformable=True).transform for _ in range(2))
    assert errors_on_tissue(first, second, pair[0]).max() == 0


def test_an_initial_affine_stays_in_a_flat_composite(pair, tmp_path):
    squeeze = sitk.AffineTransform((1.15, 0, 0, 0.9), (0, 0), (65, 48))
    moving = sitk.Resample(pair[1], squeeze.GetInverse())
    found = register(pair[0], moving, deformable=True, initial=squeeze)
    assert found.transform.GetNumberOfTransforms() == 3
    assert errors_on_tissue(found.transform, chain(squeeze, pair[2]), pair[0]).mean() < 0.3
    assert (
        errors_on_tissue(
            chain(found.inverse, found.transform), sitk.Euler2DTransform(), pair[0]
        ).max()
        < 0.1
    )


def test_sparse_spots_that_do_not_overlap_are_found():
    rng, grid = np.random.default_rng(3), Grid.plain((160, 140))
    places = np.array([(x, y) for x in (30, 65, 100) for y in (35, 70, 105)]) + rng.integers(
        -9, 9, (9, 2)
    )
    moved = places + np.rint(np.c_[[20] * 9, 7 * np.sin(places[:, 0] / 22)]).astype(int)
    images = np.zeros((2, 140, 160))
    for image, points in zip(images, (places, moved), strict=True):
        image[*points.T[::-1]] = np.linspace(0.5, 1, 9)
    fixed, moving = (image_on(grid, ndi.gaussian_filter(image, 2)) for image in images)
    transform = register(fixed, moving, deformable=True).transform
    found = [transform.TransformPoint(point) for point in places.astype(float).tolist()]
    assert np.abs(found - moved).max() < 0.5


@pytest.mark.parametrize("shape", [(8, 8), (9, 300), (2, 20, 24), (30, 8, 9)], ids=str)
def test_at_any_size_an_image_lands_on_itself_whole(shape):
    image = ndi.gaussian_filter(np.random.default_rng(0).normal(size=shape), 1)
    found = register(image, image, deformable=True)
    assert np.abs(pixels(found.displacement())).max() < 0.3
    np.testing.assert_allclose(found.inverse.TransformPoint([1.0] * len(shape)), 1, atol=0.3)


@pytest.mark.parametrize("shape", [(40, 50), (12, 20, 24)], ids=str)
def test_a_blank_image_moves_nothing(shape):
    found = register(np.full(shape, 7), np.random.default_rng(0).random(shape), deformable=True)
    assert found.status == "blank"
    assert not pixels(found.displacement()).any()


def test_models_and_settings_that_do_not_fit_are_named(pair):
    with refused("voxelmorph-3d: is a 3D model, but the images are 2D"):
        register(*pair[:2], deformable=True, model="voxelmorph-3d")
    with refused("this model is for deformable registration"):
        register(*pair[:2], model="voxelmorph-2d")
    with refused("is a second rigid model"):
        register(*pair[:2], model=["fcn", "vgg16"])
    with refused("stiffness nan: give"):
        register(*pair[:2], deformable=True, stiffness=float("nan"))


def test_on_a_clean_volume_the_optimisation_improves_on_the_network():
    rng = np.random.default_rng(0)
    moving = sitk.GetImageFromArray(ndi.gaussian_filter(rng.normal(size=(44, 48, 52)), 1.5) * 10)
    truth = bend(Grid.of(moving), 0.8, rng)
    fixed = sitk.Resample(moving, truth, sitk.sitkBSpline)
    found = [register(fixed, moving, deformable=True, refine=r).transform for r in (True, False)]
    polished, alone = (np.median(errors_on_tissue(each, truth, fixed)) for each in found)
    assert polished < min(alone, 0.1)
