"""The user's own SimpleITK methods, functions and networks as stages."""

import numpy as np
import pytest
import SimpleITK as sitk
import torch
from monai.networks.blocks import Warp
from monai.networks.nets import LocalNet, VoxelMorph, VoxelMorphUNet
from support import (
    assert_grid,
    assert_pixels,
    axis_orders,
    carried,
    kinds_of,
    pixels,
    refused,
    stored_as,
)

from itkcnnreg import register
from itkcnnreg.core.displacement import chain
from itkcnnreg.core.geometry import Grid
from itkcnnreg.stages import Deformable, Learned


def method_for(transform, scene, in_place=True, steps=40):
    method = sitk.ImageRegistrationMethod()
    method.SetMetricAsMeanSquares()
    method.SetInterpolator(sitk.sitkLinear)
    method.SetOptimizerAsRegularStepGradientDescent(
        0.5 * scene.pixel, 0.02 * scene.pixel, steps, gradientMagnitudeTolerance=1e-12
    )
    method.SetInitialTransform(transform, inPlace=in_place)
    return method


@pytest.mark.parametrize("start", [None, "affine", "B-spline"])
def test_a_simpleitk_method_finds_what_the_start_leaves(scene, start):
    start, shift = start and scene.start(start), scene.linear("translation")
    truth = chain(start, shift) if start else shift
    method = method_for(sitk.TranslationTransform(scene.dimension), scene)
    found = register(scene.image(truth), scene.moving, initial=start, stages=[method])
    assert scene.error(found.transform, truth) < 0.1
    assert kinds_of(found.transform)[-1] == "TranslationTransform"


@pytest.mark.parametrize(
    ("kind", "in_place"), [("translation", True), ("translation", False), ("B-spline", False)]
)
def test_a_simpleitk_method_gives_the_same_when_it_is_used_again(scene, kind, in_place):
    own = sitk.TranslationTransform(scene.dimension) if kind == "translation" else scene.spline(0)
    method, truth = method_for(own, scene, in_place, steps=2), scene.linear("translation")
    first, second = (register(scene.image(truth), scene.moving, stages=[method]) for _ in range(2))
    unmoved = sitk.TranslationTransform(scene.dimension)
    assert scene.error(first.transform, truth) < scene.error(unmoved, truth) - 0.01
    assert scene.error(first.transform, second.transform) < 1e-6


def test_a_simpleitk_method_starts_from_its_own_transform_and_may_be_listed_twice(scene):
    truth = scene.linear("translation", shift=3)
    half = sitk.TranslationTransform(scene.dimension, np.divide(truth.GetTranslation(), 2))
    method = method_for(half, scene, steps=0)
    found = register(scene.image(truth), scene.moving, stages=[method, method])
    assert scene.error(found.stages[0].transform, half) < 1e-6
    assert scene.error(found.transform, truth) < 1e-6


def test_a_function_gets_the_images_and_the_transform_so_far(scene):
    truth, seen = scene.linear("similarity"), []

    def mine(fixed, moving, initial):
        seen.extend([fixed, moving, initial])
        return truth

    fixed = scene.image(truth)
    found = register(fixed, scene.moving, stages=[Learned(search=False), mine])
    for given, image in zip(seen, (fixed, scene.moving), strict=False):
        assert_pixels(given, pixels(image))
        assert_grid(Grid.of(given), scene.grid)
    assert scene.error(seen[2], found.stages[0].transform) == 0
    assert kinds_of(found.transform) == [f"Similarity{scene.dimension}DTransform"]
    assert scene.error(found.transform, truth) < 1e-6
    assert (found.stages[1].name, found.status) == ("mine", "ok")


def test_a_function_that_changes_its_arguments_spoils_nothing_else(scene):
    def careless(fixed, moving, initial):
        moving *= 0
        initial.SetTranslation([0] * scene.dimension)
        return initial

    start, moving = scene.linear(), sitk.Image(scene.moving)
    found = register(scene.image(start), moving, stages=[lambda *_: start, careless])
    assert scene.error(found.stages[0].transform, start) < 1e-6
    assert_pixels(moving, pixels(scene.moving))
    assert pixels(found.resample()).max() > 0.8


def test_a_wrong_answer_of_the_users_is_kept_and_scores_low(scene):
    wrong = scene.linear(degrees=70, shift=3)
    stages = [Learned(search=False), lambda *_: wrong]
    found = register(scene.moving, scene.moving, stages=stages)
    assert scene.error(found.transform, wrong) < 1e-6
    assert found.stages[1].score < 0.5 * found.stages[0].score


class Constant(torch.nn.Module):
    """Called as VoxelMorph is. Its field is in voxels, in the order of the array's axes."""

    def __init__(self, *voxels):
        super().__init__()
        self.voxels = torch.tensor(voxels).view(1, -1, *[1] * len(voxels))

    def forward(self, moving, fixed):
        self.seen = moving, fixed
        return moving, self.voxels * torch.ones_like(fixed)


def test_a_networks_field_is_in_voxels_of_the_fixed_image_however_that_is_stored(scene):
    voxels = [1.0, 2.0, -3.0][-scene.dimension :]
    for order in axis_orders(scene.dimension)[:: 6 * scene.dimension - 11]:
        fixed, network = stored_as(scene.moving, *order), Constant(*voxels)
        found = register(fixed, scene.moving, stages=[Deformable(network, refine=False)])
        ends = [
            fixed.TransformContinuousIndexToPhysicalPoint(i)
            for i in (voxels[::-1], [0.0] * len(voxels))
        ]
        moves = carried(found.transform, scene.points) - scene.points
        assert np.abs(moves - np.subtract(*ends)).max() < 1e-3 * scene.pixel, order
        for image in network.seen:
            np.testing.assert_allclose(
                image[0, 0], pixels(sitk.RescaleIntensity(fixed, 0, 1)), atol=1e-4
            )


def test_a_network_sees_and_follows_the_transform_so_far(scene):
    start, network = scene.linear(degrees=90), Constant(*[0.0] * (scene.dimension - 1), 2.0)
    stages = [Deformable(network, refine=False)]
    found = register(scene.image(start), scene.moving, initial=start, stages=stages)
    assert (network.seen[0] - network.seen[1]).abs().mean() < 0.015
    step = sitk.TranslationTransform(scene.dimension, 2 * scene.grid.matrix[:-1, 0])
    assert scene.error(found.transform, chain(start, step)) < 1e-3


def test_the_optimisation_goes_on_from_a_networks_field(scene):
    step = sitk.TranslationTransform(scene.dimension, 5 * scene.grid.matrix[:-1, 0])
    network = Constant(*[0.0] * (scene.dimension - 1), 4.0)
    found = register(scene.image(step), scene.moving, stages=[Deformable(network)])
    assert scene.error(found.transform, step) < 0.25


def voxelmorph(dimension):
    backbone = VoxelMorphUNet(dimension, 2, 4, (4,) * 6, (4,))
    network = VoxelMorph(backbone, integration_steps=2, spatial_dims=dimension)
    torch.nn.init.normal_([*network.parameters()][-1], 1)  # its field starts out as zero
    return network


def localnet(dimension):
    return LocalNet(dimension, 2, 2, (0, 1, 2), out_channels=dimension)


@pytest.mark.parametrize("build", [voxelmorph, localnet])
def test_a_monai_network_moves_the_image_as_monai_does_at_a_size_that_needs_padding(scene, build):
    torch.manual_seed(0)
    network, fields = build(scene.dimension), []
    network.register_forward_hook(
        lambda _, __, out: fields.append(out[-1] if build is voxelmorph else out)
    )
    found = register(scene.moving, scene.moving, stages=[Deformable(network, refine=False)])
    assert network.training
    moving = torch.from_numpy(pixels(scene.moving))[None, None]
    field = fields[-1][(..., *map(slice, moving.shape[2:]))].clone()
    wanted = Warp()(moving, field)[0, 0].numpy()
    unmoved = np.abs(wanted - pixels(scene.moving)).mean()
    assert unmoved > 0.003
    assert np.abs(pixels(found.resample()) - wanted).mean() < 0.05 * unmoved


def test_own_stages_that_do_not_fit_are_named(scene):
    n, other = scene.dimension, 5 - scene.dimension
    method = "ImageRegistrationMethod"
    for pattern, stage in {
        f"{method}: has no transform": sitk.ImageRegistrationMethod(),
        f"{method}: has a {other}D transform": method_for(sitk.AffineTransform(other), scene),
        f"<lambda>: its answer: is a {other}D transform": lambda *_: sitk.AffineTransform(other),
        "<lambda>: a NoneType is not a SimpleITK": lambda *_: None,
        f"Deformable: VoxelMorph failed on {n}D images": Deformable(voxelmorph(other)),
        "Deformable: Conv.d gave a field of shape": Deformable(
            getattr(torch.nn, f"Conv{n}d")(2, 1, 1)
        ),
        "Deformable: Constant gave a field that is not finite": Deformable(Constant(*[np.nan] * n)),
    }.items():
        with refused(f"stage 2, {pattern}"):
            register(scene.moving, scene.moving, stages=[lambda *given: given[2], stage])


def test_a_methods_fixed_initial_transform_counts(scene):
    n, truth = scene.dimension, scene.linear("translation")
    method = method_for(sitk.TranslationTransform(n), scene)
    method.SetFixedInitialTransform(sitk.TranslationTransform(n, [0.5] * n))
    found = register(scene.image(truth), scene.moving, stages=[method])
    assert scene.error(found.transform, truth) < 0.1


def test_a_b_spline_method_repeats_in_place(scene):
    method, fixed = method_for(scene.spline(0), scene, steps=2), scene.image(scene.linear())
    first, second = (register(fixed, scene.moving, stages=[method]).transform for _ in range(2))
    assert scene.error(first, second) < 1e-6


def test_a_wrong_answer_of_the_users_is_flagged(scene):
    stages = [Learned(search=False), lambda *_: scene.linear(degrees=70, shift=3)]
    assert register(scene.moving, scene.moving, stages=stages).status == "doubtful"


@pytest.mark.parametrize("wrap", ["DataParallel", "trace"])
def test_a_wrapped_network_is_called_as_the_network_is(scene, wrap):
    n = scene.dimension
    network, example = Constant(*[1.0] * n), (torch.ones(1, 1, *[8] * n),) * 2
    wrapped = (
        torch.jit.trace(network, example) if wrap == "trace" else torch.nn.DataParallel(network)
    )
    first, second = (
        register(scene.moving, scene.moving, stages=[Deformable(each, refine=False)]).transform
        for each in (network, wrapped)
    )
    assert scene.error(first, second) < 1e-6
