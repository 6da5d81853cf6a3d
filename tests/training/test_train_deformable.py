import numpy as np
import pytest
import SimpleITK as sitk
import tifffile
import torch
from support import pixels, refused, texture

import itkcnnreg
from itkcnnreg import train_deformable
from itkcnnreg.core.geometry import Grid
from itkcnnreg.io.opening import open_stacks
from itkcnnreg.progress import silent
from itkcnnreg.synthetic.sectioning import bend
from itkcnnreg.training import collection
from itkcnnreg.training import unsupervised as similarity
from itkcnnreg.training.examples import attach_labels, open_groups


def subjects(shape, count):
    """One anatomy, distorted anew for each, as raw 16-bit images with their labels."""
    anatomy, rng = sitk.GetImageFromArray(texture(shape)), np.random.default_rng(0)
    images = [sitk.Resample(anatomy, bend(Grid.of(anatomy), 2.5, rng)) for _ in range(count)]
    arrays = [sitk.GetArrayFromImage(image) for image in images]
    raw = [(array * 3000 + 400).astype(np.uint16) for array in arrays]
    return raw, [np.digitize(array, [0.15, 0.6]).astype(np.uint8) for array in arrays]


@pytest.fixture(scope="module")
def planes():
    return subjects((56, 64), 6)


def weights(model):
    return torch.cat([parameter.flatten() for parameter in model.network.parameters()])


@pytest.mark.parametrize(
    "options",
    [
        {"loss": "mse"},
        {"loss": "ncc", "input": "edges"},
        {"network": "localnet"},
        {"network": "voxelmorph-classic"},
    ],
    ids=str,
)
def test_training_from_nothing_improves_the_match(planes, options, tmp_path):
    model = train_deformable(planes[0], tmp_path / "m", from_scratch=True, steps=30, **options)
    first, last = (model.training["curve"][k]["ncc"] for k in (0, -1))
    assert 1 - last < 0.7 * (1 - first)
    assert itkcnnreg.register(*planes[0][:2], deformable=True, model=tmp_path / "m").status == "ok"


def test_labels_for_some_volumes_are_found_by_number_and_improve_dice(tmp_path):
    images, labels = subjects((18, 22, 26), 4)
    (tmp_path / "data" / "labels").mkdir(parents=True)
    for k in range(4):
        sitk.WriteImage(sitk.GetImageFromArray(images[k][k:]), tmp_path / f"data/scan{k}.nii.gz")
    for k in (1, 3):
        sitk.WriteImage(
            sitk.GetImageFromArray(labels[k][k:]), tmp_path / f"data/labels/seg_0{k}.mha"
        )
    options = {"labels": tmp_path / "data/labels", "from_scratch": True, "steps": 30}
    model = train_deformable(tmp_path / "data", tmp_path / "m", **options)
    assert (model.dimension, model.training["used"]) == (3, {"images": 4, "labelled": 2})
    assert model.training["curve"][-1]["dice"] > model.training["curve"][0]["dice"] + 0.02


def test_with_an_atlas_every_pair_holds_it(planes, tmp_path, monkeypatch):
    cut, seen = collection.Collection._cut, []

    def watched(self, fixed, moving, *rest, **options):
        seen.append(any(np.array_equal(pixels(e.image[0]), planes[0][0]) for e in (fixed, moving)))
        return cut(self, fixed, moving, *rest, **options)

    monkeypatch.setattr(collection.Collection, "_cut", watched)
    labels = [planes[1][1], None, None, None, None, planes[1][0]]
    model = train_deformable(
        planes[0][1:], tmp_path / "m", atlas=planes[0][0], labels=labels, steps=3
    )
    assert all(seen) and len(seen) > 6
    assert model.training["used"] == {"images": 5, "labelled": 1}


def test_serial_sections_pair_with_their_neighbours_at_any_angle(specimen):
    turned = [np.rot90(plane, k) for k, plane in enumerate(specimen[:20:2])]
    images = collection.Collection(open_groups(open_stacks(turned), 2), None, None, silent)
    assert max(map(len, images.partners.values())) == 5
    batch = images.draw(6, np.random.default_rng(0))
    assert np.corrcoef(batch.fixed[:, 0].flatten(), batch.moving[:, 0].flatten())[0, 1] > 0.8


def test_only_a_few_images_are_held_and_large_ones_are_cut(planes, monkeypatch):
    monkeypatch.setattr(collection, "_CACHE", 1)
    monkeypatch.setitem(collection._MOST_PIXELS, 2, 30**2)
    images = collection.Collection(open_groups(open_stacks(planes[0]), 2), None, None, silent)
    assert images.draw(8, np.random.default_rng(0)).fixed[0, 0].numel() < 33**2
    assert images._load.cache_info().currsize == 2


def test_a_step_that_is_not_finite_never_reaches_the_weights(planes, tmp_path, monkeypatch):
    loss = similarity.Unsupervised.loss
    monkeypatch.setattr(similarity.Unsupervised, "loss", lambda *both: (0 * loss(*both)).sqrt())
    model = train_deformable(planes[0], tmp_path / "m", steps=3)
    assert weights(model).equal(weights(itkcnnreg.load_model("voxelmorph-2d")))


@pytest.mark.parametrize("dimension", [2, 3])
def test_known_distortions_train_from_one_image_and_repeat(dimension, tmp_path):
    image = texture((24, 40, 40)[-dimension:])
    options = {"loss": "supervised", "dimension": dimension, "steps": 2, "batch": 1}
    first, second = (train_deformable(image, tmp_path / name, **options) for name in "ab")
    assert weights(first).equal(weights(second))
    assert not weights(first).equal(weights(itkcnnreg.load_model(f"voxelmorph-{dimension}d")))


def test_an_interrupted_run_resumes_to_the_same_weights(planes, tmp_path):
    def interrupt(stage, done, total):
        if stage == "Training" and done > 0.7 * total:
            raise KeyboardInterrupt

    whole = train_deformable(planes[0], tmp_path / "whole", steps=16)
    with pytest.raises(KeyboardInterrupt):
        train_deformable(planes[0], tmp_path / "m", steps=16, progress=interrupt)
    resumed = train_deformable(planes[0], tmp_path / "m", steps=16, resume=True)
    torch.testing.assert_close(weights(resumed), weights(whole))


def test_what_cannot_be_trained_on_is_named(planes, tmp_path):
    images, labels = planes
    tifffile.imwrite(tmp_path / "small.tif", labels[0][:30])
    for message, data, options in (
        ("at least two images", images[:1], {}),
        ("2 label images for 6 images", images, {"labels": labels[:2]}),
        ("small.tif: must be a label image", images[:1], {"labels": tmp_path / "small.tif"}),
        ("no two labelled images", images[:2], {"labels": [labels[0], None]}),
        ("is 2D, but the model is to be 3D", images, {"dimension": 3}),
        ("is a correlation model, not deformable", images, {"start": "correlation"}),
    ):
        with refused(message):
            train_deformable(data, tmp_path / "m", steps=1, **options)


def owners_of(folder, images, labels):
    """Each labelled image's file, with the file of its labels."""
    for name in images + labels:
        (folder / name).parent.mkdir(exist_ok=True)
        tifffile.imwrite(folder / name, np.zeros((9, 9), np.uint8))
    stacks = open_stacks([folder], without={folder / name for name in labels})
    examples = [each for group in open_groups(stacks, 2) for each in group]
    attach_labels(examples, None, [folder / name for name in labels], 2)
    pairs = [(each.image, each.labels) for each in examples if each.labels]
    return dict([s.sources[0].path.removeprefix(f"{folder}/") for s in pair] for pair in pairs)


@pytest.mark.parametrize(
    ("images", "labels"),
    [
        (["c2.tif", "c3.tif", "c1.tif"], ["l/c2.tif", "l/c3.tif", "l/c4.tif"]),
        (["c_02_0000.tif", "c_03_0000.tif", "c_01_0000.tif"], ["l/c_02.tif", "l/c_03.tif"]),
        (["bea.tif", "anna.tif", "carl.tif"], ["bea_mask.tif", "anna_mask.tif"]),
        (["scan10.tif", "scan2.tif", "scan1.tif"], ["seg010.tif", "seg002.tif"]),
        (["s2/t1.tif", "s10/t1.tif", "s1/t1.tif"], ["s2/seg.tif", "s10/seg.tif"]),
    ],
)
def test_labels_find_their_own_images(images, labels, tmp_path):
    assert owners_of(tmp_path, images, labels) == dict(zip(images[:2], labels[:2], strict=True))


def test_labels_numbered_from_another_start_are_refused(tmp_path):
    with refused("seg0.tif: belongs to no one image"):
        owners_of(tmp_path, ["scan1.tif", "scan2.tif"], ["seg0.tif", "seg1.tif"])


def test_labels_stored_in_another_orientation_are_refused(planes, tmp_path):
    labels = [sitk.Flip(sitk.GetImageFromArray(each), [True, False]) for each in planes[1]]
    with refused("another orientation"):
        train_deformable(planes[0], tmp_path / "m", labels=labels, steps=1)


def test_a_stray_first_image_is_left_out(tmp_path):
    images, _ = subjects((18, 22, 26), 4)
    stray = np.random.default_rng(0).integers(4000, size=(18, 22, 26), dtype=np.uint16)
    model = train_deformable([stray, *images], tmp_path / "m", steps=1)
    assert model.training["used"]["images"] == 4
