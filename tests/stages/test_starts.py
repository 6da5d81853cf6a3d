"""Any kind of start is kept, improved and stored, even where tissue reaches the image's edge."""

import numpy as np
import pytest
import SimpleITK as sitk
from support import METHODS, Scene, carried, kinds_of, pixels, refused

import itkcnnreg
from itkcnnreg import register
from itkcnnreg.core.displacement import chain


@pytest.mark.parametrize("kind", ["rigid", "mirror", "B-spline", "field"])
@pytest.mark.parametrize("stage", [*METHODS, "deformable"])
def test_no_stage_spoils_the_true_transform(filled, stage, kind):
    truth = filled.start(kind)
    found = register(filled.image(truth), filled.moving, initial=truth, stages=stage)
    assert filled.error(found.transform, truth) < (0.25 if stage == "deformable" else 0.05)
    assert found.status == "ok"


@pytest.mark.parametrize("method", METHODS)
def test_what_a_non_rigid_start_leaves_is_found(filled, method):
    start = filled.start("composite")
    truth = chain(start, filled.linear())
    found = register(filled.image(truth), filled.moving, initial=start, method=method, search=False)
    assert filled.error(found.transform, truth) < 0.2
    euler = f"Euler{filled.dimension}DTransform"
    assert kinds_of(found.transform) == ["AffineTransform", "BSplineTransform", euler]


@pytest.mark.parametrize("kind", ["affine", "mirror", "B-spline", "field"])
def test_after_any_start_a_result_saves_loads_applies_and_inverts(scene, kind, tmp_path):
    start, out = scene.start(kind, height=1.5), tmp_path / "out"
    truth = chain(start, scene.linear("translation", shift=0.6))
    fixed, parameters = scene.image(truth), start.GetParameters()
    for name, image in (("fixed", fixed), ("moving", scene.moving)):
        sitk.WriteImage(image, tmp_path / f"{name}.mha")
    pair = tmp_path / "fixed.mha", tmp_path / "moving.mha"
    found = register(*pair, initial=start, transform="translation")
    assert start.GetParameters() == parameters
    found.save(out, format="mha")

    again, (file,) = itkcnnreg.load(out), (out / "transforms").iterdir()
    for transform in (again.transform, sitk.ReadTransform(file)):
        assert scene.error(transform, found.transform) < 1e-4
    assert scene.error(again.transform, truth) < 0.1
    itkcnnreg.apply(out, pair[1], tmp_path / "there.mha")
    for name in ("out/aligned.mha", "there.mha"):
        assert np.abs(pixels(sitk.ReadImage(tmp_path / name) - fixed)).mean() < 0.012
    back = carried(again.inverse, carried(again.transform, scene.points))
    assert np.abs(back - scene.points).max() < 0.1 * scene.pixel
    if scene.dimension == 2 or start.IsLinear():  # a volume's field would take seconds again
        itkcnnreg.apply(out, pair[0], tmp_path / "back.mha", inverse=True)
        assert np.abs(pixels(sitk.ReadImage(tmp_path / "back.mha") - scene.moving)).mean() < 0.012


def test_an_inverse_is_computed_only_when_it_is_asked_for(scene, tmp_path, monkeypatch):
    start = scene.start("field", height=1)
    with monkeypatch.context() as patch:
        patch.setattr("itkcnnreg.io.record.Record.inverse", lambda *_: pytest.fail("inverted"))
        found = register(scene.image(start), scene.moving, initial=start, stages="deformable")
        found.save(tmp_path / "plain")
        itkcnnreg.load(tmp_path / "plain").resample(scene.moving)
    assert not (tmp_path / "plain/inverses").exists()
    found.save(tmp_path / "both", inverses=True)
    inverse = sitk.ReadTransform(tmp_path / "both/inverses/0000.h5")
    unmoved = sitk.TranslationTransform(scene.dimension)
    assert scene.error(chain(inverse, found.transform), unmoved) < 0.05


def test_a_start_that_folds_saves_and_says_that_it_has_no_inverse(tmp_path):
    scene = Scene(2, (30, 36))
    vectors = -2.0 * (scene.grid.points - scene.centre) @ scene.grid.axes[:, :1]
    vectors = vectors.clip(0) * scene.grid.axes[:, 0]  # one half is laid over the other
    field = scene.grid.place(sitk.GetImageFromArray(vectors, isVector=True))
    start = sitk.DisplacementFieldTransform(field)
    found = register(scene.image(start), scene.moving, stages=[lambda *_: start])
    found.save(tmp_path / "out")
    assert scene.error(itkcnnreg.load(tmp_path / "out").transform, start) < 1e-4
    with refused("has no inverse"):
        found.save(tmp_path / "both", inverses=True)
    assert not (tmp_path / "both").exists()
