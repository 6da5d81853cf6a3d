import json
import subprocess
import sys

import numpy as np
import pytest
import SimpleITK as sitk
import torch
from monai.metrics import compute_average_surface_distance, compute_hausdorff_distance
from support import carried, image_on, pixels, refused, tilted_grid

import itkcnnreg
from itkcnnreg import evaluate
from itkcnnreg.core.displacement import to_transform
from itkcnnreg.core.geometry import Grid

STILL = sitk.TranslationTransform(2)


def table(path, header, points):
    np.savetxt(path, points, "%s", ",", header=header, comments="")
    return path


def test_labels_agree_with_monai_and_keep_their_values(scene):
    values, grid = pixels(scene.moving), scene.grid
    labels = np.select([values > 0.7, values > 0.3], [614454277, 7]).astype(np.uint32)
    moved = np.roll(labels, 2, -1)
    labels[(0,) * scene.dimension] = 16777217
    both = {"fixed_labels": image_on(grid, labels), "moving_labels": image_on(grid, moved)}
    right = evaluate(sitk.TranslationTransform(scene.dimension, 2 * grid.matrix[:-1, 0]), **both)
    assert right.labels[7] == right.labels[614454277] == (1, 0, 0)
    assert (right.lost_labels, right.dice, right.hausdorff) == ([16777217], 2 / 3, 0)

    found = evaluate(sitk.TranslationTransform(scene.dimension), **both).labels[7]
    a, b = (torch.from_numpy(each == 7)[None, None] for each in (labels, moved))
    options = {"include_background": True, "spacing": grid.spacing[::-1]}
    means = [compute_average_surface_distance(*p, **options).item() for p in ((a, b), (b, a))]
    dice = (2 * (a & b).sum() / (a.sum() + b.sum())).item()
    wanted = dice, np.mean(means), compute_hausdorff_distance(a, b, **options).item()
    assert found == pytest.approx(wanted, 1e-4)


def test_labels_without_a_geometry_lie_on_their_images():
    grid, colours = tilted_grid((40, 30)), np.zeros((30, 40, 3), np.uint8)
    colours[10:20, 10:20] = 255, 0, 9
    image = image_on(grid, colours[..., 0])
    both = {"fixed_labels": colours, "moving_labels": np.roll(colours, 4, 1)}
    shift = sitk.TranslationTransform(2, 4 * grid.matrix[:-1, 0])
    assert evaluate(shift, **both, fixed=image, moving=image).labels == {(255, 0, 9): (1, 0, 0)}
    with refused("is 20×30, so it does not show the field"):
        evaluate(shift, **both | {"fixed_labels": colours[:, :20]}, fixed=image)


def test_folding_is_the_share_that_turns_over_and_a_mirror_has_none():
    grid, field = tilted_grid((44, 30)), np.zeros((2, 30, 44))
    field[0] = -3 * (np.arange(44).clip(10, 19) - 10)
    folded = to_transform(field, grid)
    mirror = sitk.AffineTransform((-1, 0, 0, 1), (0, 0))
    assert evaluate(folded).folding == 10 / 40
    assert evaluate(sitk.CompositeTransform([mirror, folded])).folding == 10 / 40
    assert evaluate(mirror).folding == 0


def test_inverse_consistency_is_what_a_round_trip_misses(scene):
    there = scene.linear("affine")
    off = sitk.TranslationTransform(scene.dimension, [3, 4, 0][: scene.dimension])
    back = sitk.CompositeTransform([off, there.GetInverse()])
    assert evaluate(there, inverse=back, fixed=scene.moving).inverse_consistency == pytest.approx(5)
    assert evaluate(there).figures() == {"folding": 0}


def test_tables_of_pixels_lengths_and_markups_give_one_answer(tmp_path):
    grid, indices = tilted_grid(), np.array([[20, 30], [120, 40], [70.5, 170]])
    image, points = image_on(grid, np.zeros((190, 150))), grid.to_physical(indices)
    marks = [{"position": [-x, -y, 0]} for x, y in points]
    markups = {"markups": [{"coordinateSystem": "RAS", "controlPoints": marks}]}
    (tmp_path / "e.mrk.json").write_text(json.dumps(markups))
    for path in (
        table(tmp_path / "a.csv", "x,y", indices),
        table(tmp_path / "b.csv", "x,y", points),
        table(tmp_path / "c.csv", "X (um),Y (um)", 1000 * points),
        table(tmp_path / "d.csv", "index,axis-0,axis-1", np.c_[range(3), indices[:, ::-1]]),
        tmp_path / "e.mrk.json",
    ):
        found = evaluate(STILL, fixed_points=path, moving_points=points + (3, 4), fixed=image)  # noqa: RUF005
        np.testing.assert_allclose(found.landmark_errors, 5)
    named = np.c_[["nose", "ear", "tail"], points]
    a, b = (table(tmp_path / f"{k}.csv", "name,x,y", named[::k]) for k in (1, -1))
    b.write_text(b.read_text().replace("nose", "Nose"))
    assert evaluate(STILL, fixed_points=a, moving_points=b).landmark_error == 0
    b.write_text(b.read_text().replace("ear", "eye"))
    with refused("has 'nose' in another row"):
        evaluate(STILL, fixed_points=a, moving_points=b)


def test_what_is_ambiguous_or_incomplete_is_refused(tmp_path, result):
    image = image_on(Grid.plain((50, 50), (1.2, 1.2)), np.zeros((50, 50)))
    path = table(tmp_path / "a.csv", "x,y", [[10, 10], [40, 30]])
    given = {"fixed_points": path, "moving_points": [[12, 12], [48, 36]]}
    with refused("may be pixels or physical; give --units"):
        evaluate(STILL, **given, fixed=image)
    assert evaluate(STILL, **given, fixed=image, units="px").landmark_error == 0
    with refused("give the images too"):
        evaluate(STILL, **given, units="px")
    with refused("give the images too"):
        evaluate(STILL, fixed_points=[[12, 12], [48, 36]], moving_points=path, fixed=image)
    with refused("has points outside its image"):
        evaluate(STILL, **given, fixed=image[:20, :20])
    with refused("has 1 points, but .*a.csv has 2"):
        evaluate(STILL, fixed_points=path, moving_points=[[0, 0]])
    with refused("both fixed_labels and moving_labels"):
        evaluate(STILL, fixed_labels=image)
    with refused("not whole numbers"):
        evaluate(STILL, fixed_labels=image + 0.5, moving_labels=image)
    with refused("is a stack, not a pair"):
        evaluate(result)


@pytest.mark.parametrize("bent", [2], indirect=True)
def test_the_command_measures_a_result_without_torch(bent, tmp_path, run_command):
    indices = np.argwhere(pixels(bent.fixed) > 0.3)[::200, ::-1]
    points = carried(bent.truth, bent.grid.to_physical(indices))
    words = ["evaluate", bent.folder / "out"]
    words += ["--fixed-points", table(tmp_path / "a.csv", "x (px),y (px)", indices)]
    words += ["--moving-points", table(tmp_path / "b.csv", "x (mm),y (mm)", points)]
    for role in ("fixed", "moving"):
        itkcnnreg.write_image(path := tmp_path / f"{role}.png", getattr(bent, role) > 0.5)
        words += [f"--{role}-labels", path]
    python = [sys.executable, "-X", "importtime", "-m", "itkcnnreg"]
    done = subprocess.run([*python, *words, "--json"], capture_output=True, text=True, check=True)
    assert "torch" not in done.stderr
    found = json.loads(done.stdout)
    assert found["landmark_error"] < 0.3
    assert found["unit"] == "mm"
    assert found["dice"] == found["labels"]["1"]["dice"] > 0.93
    assert found["folding"] == 0 < found["inverse_consistency"] < 0.02
    assert f"Dice: {found['dice']:.3f}" in run_command(*words)
