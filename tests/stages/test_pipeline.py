"""What a pipeline's result says about itself, its errors, and its command."""

import pickle
import re
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

import numpy as np
import pytest
import SimpleITK as sitk
import torch
from scipy.ndimage import zoom
from skimage.data import gravel
from support import Scene, assert_pixels, kinds_of, pixels, refused

import itkcnnreg
from itkcnnreg import InputError, register
from itkcnnreg.core.displacement import chain
from itkcnnreg.stages import Deformable, Landmarks, Learned, Mattes

NAMES = ["Learned(rigid)", "Mattes(affine)", "Deformable"]


def test_a_result_lists_what_each_stage_did_and_keeps_that(scene, tmp_path):
    truth = scene.start("composite")
    stages = [Learned(search=False), Mattes("affine"), Deformable()]
    found = register(scene.image(truth), scene.moving, stages=stages)
    assert [stage.name for stage in found.stages] == NAMES
    errors = [scene.error(stage.transform, truth) for stage in found.stages]
    assert errors[0] > errors[1] > 1.5 * errors[2] == 1.5 * scene.error(found.transform, truth)
    assert found.stages[0].score < found.stages[2].score <= 1
    assert min(stage.seconds for stage in found.stages) > 0
    assert kinds_of(found.transform) == ["AffineTransform", "DisplacementFieldTransform"]
    first, *rest = repr(found).splitlines()
    assert f"ok, confidence {found.confidence:.2f}" in first
    assert all(name in line for name, line in zip(NAMES, rest, strict=True))

    found.save(tmp_path / "out")
    again = itkcnnreg.load(tmp_path / "out")
    for before, after in zip(found.stages, again.stages, strict=True):
        assert (before.name, before.score) == (after.name, after.score)
        assert scene.error(before.transform, after.transform) < 1e-4


def test_a_field_alone_has_no_linear_step(scene):
    truth = scene.spline()
    found = register(scene.image(truth), scene.moving, stages=[Deformable()])
    assert [stage.name for stage in found.stages] == ["Deformable"]
    assert scene.error(found.field, found.transform) == 0
    assert scene.error(found.transform, truth) < {2: 0.15, 3: 0.45}[scene.dimension]


def test_results_come_back_from_a_process_pool(specimen, monkeypatch):
    """The worker is a new process, which registers one pair and hands the other results back."""
    scene = Scene(3)
    pair, options = (scene.image(scene.linear()), scene.moving), {"stages": "deformable"}
    here = register(*pair, initial=scene.start("composite"), **options)
    stack = itkcnnreg.align_stack(specimen[:3, ::2, ::2], flip=False)
    monkeypatch.chdir(Path(__file__).parents[1] / "stored")
    movie = itkcnnreg.load("result-2-movie")
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        there = pool.submit(register, *pair, initial=scene.start("composite"), **options).result()
        results = here, stack, movie
        again, stack_again, movie_again = pool.map(pickle.loads, map(pickle.dumps, results))
    for each in (there, again):
        assert kinds_of(each.transform) == kinds_of(here.transform)
        assert scene.error(each.transform, here.transform) < 1e-3
    assert_pixels(again.resample(), pixels(here.resample()))
    assert_pixels(stack_again.resample(), pixels(stack.resample()))
    assert repr(stack_again).startswith("<AlignedStack: 3 sections (3 ok)")
    assert_pixels(movie_again.resample(1), pixels(movie.resample(1)))
    np.testing.assert_array_equal(movie_again.trace(3), movie.trace(3))
    assert repr(movie_again).startswith("<Tracking: 2 frames")


def test_the_version_is_a_release_number():
    assert re.fullmatch(r"\d+\.\d+\.\d+", itkcnnreg.__version__)


def test_stages_that_do_not_fit_are_named_before_any_runs(scene):
    other = 5 - scene.dimension
    for pattern, stage in {
        " is 'sift'; choose from learned, mattes, chamfer or deformable": "sift",
        r" is .*; call it, as in Mattes\(\)": Mattes,
        r" is a ReLU; wrap a network": torch.nn.ReLU(),
        " is a int; give a stage": 3,
        f", Deformable: voxelmorph-{other}d: is a {other}D": Deformable(f"voxelmorph-{other}d"),
        r", Learned\(rigid\): voxelmorph-2d: ": Learned(model="voxelmorph-2d"),
    }.items():
        with refused(f"stage 2{pattern}"):
            register(scene.moving, scene.moving, stages=[lambda *_: pytest.fail("ran"), stage])
    for pattern, options in {
        "Mattes: transform is 'bent'; choose from translation, rigid": {"stages": "mattes:bent"},
        "at least one": {"stages": []},
        "short forms of stages": {"stages": "mattes", "deformable": True},
    }.items():
        with refused(pattern):
            register(scene.moving, scene.moving, **options)


def test_the_command_takes_stages_a_model_a_mask_and_inverses(run_command, tmp_path):
    scene = Scene(2)
    truth, files = scene.start("composite"), [tmp_path / f"{name}.mha" for name in "abm"]
    fixed = scene.image(truth)
    mask = fixed > -1
    fixed[:20, :], mask[:20, :] = 1, 0
    for image, file in zip((fixed, scene.moving, mask), files, strict=True):
        sitk.WriteImage(image, file)
    words = ["register", *files[:2], "--fixed-mask", files[2], "-o"]

    run_command(
        *words, tmp_path / "a", "--stages", "learned,mattes:affine,deformable", "--inverses"
    )
    found = itkcnnreg.load(tmp_path / "a")
    assert [stage.name for stage in found.stages] == NAMES
    assert found.record.settings["masked"] == ["fixed"]
    assert scene.error(found.transform, truth) < 0.2
    inverse = sitk.ReadTransform(tmp_path / "a/inverses/0000.h5")
    assert scene.error(chain(inverse, found.transform), sitk.TranslationTransform(2)) < 0.05

    run_command(*words, tmp_path / "b", "--transform", "similarity")
    assert "Similarity2DTransform" in (tmp_path / "b/transforms/0000.tfm").read_text()
    assert not (tmp_path / "b/inverses").exists()
    with pytest.raises(SystemExit, match="stage 2 is 'sift'"):
        run_command(*words, tmp_path / "c", "--stages", "learned,sift")


def test_transforms_that_are_not_finite_or_singular_are_named(scene):
    n, pair = scene.dimension, (scene.moving, scene.moving)
    for bad in (
        sitk.TranslationTransform(n, [np.nan] * n),
        sitk.AffineTransform([0] * n * n, [0] * n),
    ):
        with refused("initial"):
            register(*pair, initial=bad, stages="mattes")
        with refused("stage 1"):
            register(*pair, stages=[lambda *_, bad=bad: bad, "mattes"])


def test_a_loaded_result_shows_no_nan(tmp_path):
    image = Scene(2).moving
    register(image, image).save(tmp_path / "out")
    assert "nan" not in repr(itkcnnreg.load(tmp_path / "out"))


def test_a_class_is_called_a_class():
    with refused("stage 1 is (a|the) (class|type)"):
        register(Scene(2).moving, Scene(2).moving, stages=[Mattes])


def test_a_transform_that_no_stage_uses_is_refused():
    with refused("transform"):
        register(Scene(2).moving, Scene(2).moving, transform="affine", stages=[Mattes()])


def test_a_field_does_not_vouch_for_a_wrong_pose(scene):
    scene = Scene(scene.dimension, filled=True)
    wrong = scene.linear(degrees=70, shift=3)
    for first in ([], [Learned(search=False)]):
        stages = [*first, lambda *_: wrong, "deformable"]
        assert register(scene.moving, scene.moving, stages=stages).status == "doubtful"
    assert register(scene.image(wrong), scene.moving, stages="deformable").status == "doubtful"


def test_a_users_stage_that_is_slightly_less_exact_casts_no_doubt(scene):
    near = scene.linear(degrees=0.2, shift=0.2)
    found = register(scene.moving, scene.moving, stages=[Learned(), lambda *_: near])
    assert found.stages[1].score < found.stages[0].score
    assert found.status == "ok"


def test_a_stage_that_succeeds_clears_a_failed_search():
    fixed = gravel()[:128, :128]
    moving, points = zoom(fixed, 1.5, order=1), np.array([[10.0, 20], [100, 30], [50, 110]])
    assert register(fixed, moving).status == "doubtful"
    stages = [Learned(), Landmarks(points, points * 191 / 127, "similarity")]
    assert register(fixed, moving, stages=stages).status == "ok"


def test_a_function_of_other_arguments_is_named(scene):
    with pytest.raises(InputError, match="stage 1, <lambda>: must take"):
        register(scene.moving, scene.moving, stages=[lambda fixed, moving: None])
