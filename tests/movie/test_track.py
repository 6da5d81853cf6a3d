import csv
import json
from dataclasses import replace

import nibabel
import numpy as np
import pytest
import SimpleITK as sitk
import torch
from scipy import ndimage as ndi
from support import flat_worm, pixels, refused, small_worm

import itkcnnreg
from itkcnnreg.core.displacement import jacobian, last_field
from itkcnnreg.core.geometry import Grid
from itkcnnreg.synthetic.worm import mean_dice


def track(worm, movie=None, **options):
    given = {"atlas": 0, "labels": worm.labels(0), "spacing": worm.spacing, "steps": 0}
    return itkcnnreg.track(worm.movie() if movie is None else movie, **given | options)


def dices(worm, result):
    return np.array([worm.dice(k, pixels(result.labels(k))) for k in range(len(worm))])


def table(result, column):
    return result.traces[column].reshape(len(result.frames), -1)


def errors(worm, result):
    """(frames, neurons), in voxels."""
    found = np.stack([table(result, axis) for axis in "xyz"[: len(worm.grid.size)]], -1)
    return np.linalg.norm(found - worm.grid.to_index(worm.points), axis=-1)


def test_labels_and_traces_follow_a_crawling_worm(tracked):
    worm, result = tracked.worm, tracked.result
    assert result.flagged == []
    assert dices(worm, result).min() > 0.83
    assert errors(worm, result).max() < 0.5
    assert np.median(np.abs(table(result, "ratio") / worm.activity - 1)) < 0.05


def test_traces_are_means_of_the_original_pixels_under_the_written_labels(tracked):
    labels = nibabel.load(tracked.out / "labels.nii.gz")
    assert labels.shape == (*tracked.worm.grid.size, len(tracked.worm))
    with (tracked.out / "traces.csv").open() as file:
        rows = list(csv.DictReader(file))
    assert len(rows) == tracked.worm.activity.size
    for row in rows[::7]:
        frame = int(row["frame"])
        inside = int(row["label"]) == np.asarray(labels.dataobj[..., frame]).T
        red, green = tracked.worm.frame(frame)[inside].mean(0)
        assert [float(row["mean_0"]), float(row["mean_1"])] == pytest.approx([red, green])
        assert float(row["background_1"]) == pytest.approx(94, abs=0.3)
        ratio = (green - float(row["background_1"])) / (red - float(row["background_0"]))
        assert float(row["ratio"]) == pytest.approx(ratio, 1e-5)


def test_saved_transforms_repeat_the_registered_movie_on_oblique_frames(tracked):
    import itk

    aligned = np.asarray(nibabel.load(tracked.out / "aligned.nii.gz").dataobj)
    for index in (0, 5):
        frame, path = itkcnnreg.read_image(tracked.files[index]), f"{index:04}.h5"
        transform = sitk.ReadTransform(tracked.out / "transforms" / path)
        moved = sitk.Resample(sitk.Cast(frame, sitk.sitkVectorFloat32), transform)
        inside = pixels(moved)[..., 0] > 0
        assert (
            np.abs(pixels(moved) - aligned[..., index, :].transpose(2, 1, 0, 3))[inside].max()
            < 0.51
        )

        grid = Grid.of(frame)
        starts, ends = (tracked.worm.grid.to_index(tracked.worm.points[k]) for k in (0, index))
        starts = grid.to_physical(starts).tolist()
        moved = [transform.TransformPoint(point) for point in starts]
        assert np.abs(grid.to_index(moved) - ends).max() < 0.5
        inverse = sitk.ReadTransform(tracked.out / "inverses" / path)
        back = [inverse.TransformPoint(point) for point in moved]
        assert np.abs(grid.to_index(back) - grid.to_index(starts)).max() < 0.3
        other = itk.transformread(str(tracked.out / "transforms" / path))[0]
        np.testing.assert_allclose(other.TransformPoint(starts[0]), moved[0], atol=1e-9)
        assert jacobian(transform, grid).min() > 0
        field = pixels(last_field(transform.Downcast()).GetDisplacementField())
        assert not any(field.take([0, -1], axis).any() for axis in range(3))  # so nothing tears


def test_a_saved_result_opens_whole(tracked, tmp_path):
    result, loaded = tracked.result, itkcnnreg.load(tracked.out)
    assert loaded.record.settings == result.record.settings
    assert loaded.transforms[-1].GetParameters() == result.transforms[-1].GetParameters()
    np.testing.assert_allclose(loaded.trace(3), result.trace(3), 1e-6)
    np.testing.assert_array_equal(pixels(loaded.labels(4)), pixels(result.labels(4)))
    np.testing.assert_array_equal(pixels(loaded.resample(4)), pixels(result.resample(4)))
    assert json.loads((tracked.out / "report.json").read_text())["format"] == 3


def test_apply_takes_another_movie_and_points(tracked, tmp_path):
    worm = tracked.worm
    labels = np.stack([worm.labels(k) for k in range(len(worm))])
    assert itkcnnreg.apply(tracked.out, labels, tmp_path / "labels.nii") == "labels"
    moved = np.asarray(nibabel.load(tmp_path / "labels.nii").dataobj).T
    assert mean_dice(moved[5], labels[0]) > 0.7
    itkcnnreg.apply(tracked.out, tracked.out / "traces.csv", tmp_path / "still.csv")
    points = np.genfromtxt(tmp_path / "still.csv", delimiter=",", names=True)
    assert np.ptp(points["voxel_x"].reshape(len(worm), -1), axis=0).max() < 0.5
    with refused("has 3 frames"):
        itkcnnreg.apply(tracked.out, labels[:3], tmp_path / "short.nii")


@pytest.mark.parametrize("seed", range(3))
def test_any_heading_is_found_without_swapping_head_and_tail(seed):
    worm = flat_worm(10, turning=150, seed=seed)
    assert errors(worm, track(worm)).max() < 0.6


def test_a_worm_that_rolls_over_is_followed():
    worm = small_worm(4)
    points = worm.points.copy()
    points[2:] = worm.grid.centre + (points[2:] - worm.grid.centre) * [1, -1, -1]
    worm = replace(worm, points=points)
    assert errors(worm, track(worm)).max() < 0.6


@pytest.mark.parametrize("spots", [True, False])
def test_neighbouring_frames_decide_between_the_ends_of_a_symmetric_body(spots):
    worm = flat_worm(16, 8)
    half = np.array([22 + 3j, 14 - 7j, 5 + 6j, 4 - 4j])
    turned = np.r_[half, -half] * np.exp(1j * np.radians(20) * np.arange(16))[:, None]
    points = np.stack([turned.real, turned.imag], -1) + worm.grid.centre
    worm = replace(worm, points=points, radii=np.full(8, 2.3), marker=np.full((16, 8), 100.0))
    result = track(worm, spots=spots)
    assert result.flagged == []
    assert errors(worm, result).max() < 0.6


def test_spots_that_bend_and_vary_fivefold_in_brightness_are_tracked():
    worm = flat_worm(24)
    worm = replace(worm, marker=np.random.default_rng(0).uniform(30, 150, worm.marker.shape))
    result = track(worm, worm.movie()[..., 0])
    assert np.mean(errors(worm, result) < 1) > 0.98
    assert np.isnan(result.traces["ratio"]).all()
    assert np.corrcoef(result.trace(2, "mean_0"), worm.marker[:, 1])[0, 1] > 0.97


@pytest.mark.parametrize("spots", [True, False])
def test_a_neuron_that_is_lost_or_out_of_view_is_left_empty(spots):
    worm = flat_worm(12, turning=2)
    points = worm.points if spots else worm.points[[0, 1, 2, 1] * 3]  # images bear less bending
    points, first = points.copy(), points[8, :, 0].argmin()
    points[4, 6] = np.nan
    points[8, :, 0] -= points[8, first, 0] + 3
    worm = replace(worm, points=points)
    result = track(worm, spots=spots)
    for frame, neuron in ((4, 6), (8, first)):
        assert table(result, "confidence")[frame, neuron] < 0.5
        assert np.isnan(
            [table(result, name)[frame, neuron] for name in ("x", "mean_1", "ratio")]
        ).all()
        assert neuron + 1 not in pixels(result.labels(frame))
    assert np.isfinite(table(result, "ratio")).mean() > 0.95


def test_empty_smeared_and_foreign_frames_are_flagged_and_harm_no_other():
    worm = flat_worm(14)
    movie = worm.movie()
    movie[3], movie[5] = 0, np.random.default_rng(0).poisson(4, movie[5].shape) + 90
    movie[8] = ndi.uniform_filter1d(movie[8], 11, 1)
    movie[11] = flat_worm(1, 30, seed=9).frame(0)
    result = track(worm, movie)
    statuses = {k: result.frames[k].status for k in result.flagged}
    assert statuses.pop(11)
    assert statuses == {3: "empty", 5: "empty", 8: "smeared"}
    assert np.isnan(table(result, "ratio")[[3, 5, 11]]).all()
    assert np.delete(errors(worm, result), result.flagged, 0).max() < 0.6


def test_camera_faults_padding_and_uneven_light_do_not_steer():
    worm, rng = flat_worm(8), np.random.default_rng(0)
    movie = worm.movie() + np.linspace(0, 30, 72, dtype=np.float32)[:, None]
    movie[rng.random(movie.shape) < 0.003] = 60_000
    movie[:, :3], movie[2, 40, 3] = 0, np.nan
    assert np.mean(errors(worm, track(worm, movie)) < 0.7) > 0.97


def test_points_serve_in_place_of_masks(tmp_path):
    worm = flat_worm(8)
    names = ["=AVA", *(f"RI{k}" for k in range(1, 12))]
    rows = [f"{n};{x:.2f};{y:.2f}" for n, (x, y) in zip(names, worm.points[0], strict=True)]
    (tmp_path / "points.csv").write_text("\n".join(["Name;X;Y", *rows]).replace(".", ","))
    result = track(worm, labels=tmp_path / "points.csv")
    assert errors(worm, result).max() < 0.5
    assert np.median(np.abs(table(result, "ratio") / worm.activity - 1)) < 0.05
    result.save(tmp_path / "out")
    assert "\n0,1,'=AVA," in (tmp_path / "out" / "traces.csv").read_text()
    assert itkcnnreg.load(tmp_path / "out").traces["name"][:12].tolist() == names


def test_large_label_values_are_kept():
    worm = flat_worm(3)
    values = np.r_[0, 7, 16777217, 614454277, 20:29]
    result = track(worm, labels=values[worm.labels(0)])
    assert set(np.unique(pixels(result.labels(2)))) == set(values)


def test_several_labelled_frames_choose_the_atlas_teach_and_check():
    worm = flat_worm(16)
    labels = {k: worm.labels(k) for k in range(0, 16, 2)}
    labels[0] = np.where(labels[0] > 6, 0, labels[0])
    labels[2] = ndi.grey_dilation(labels[2], 4)
    result = track(worm, atlas=None, labels=labels, steps=3)
    checked = result.validation
    assert result.atlas in range(4, 16, 2)
    assert len(checked["frames"]) == 2
    assert result.atlas not in checked["frames"]
    assert checked["dice"]["recorded"] < checked["dice"]["rigid"] < checked["dice"]["tracked"] < 1
    assert checked["ncc"]["rigid"] < checked["ncc"]["tracked"]
    assert len(checked["labels"]) == 12
    assert result.model.training["settings"]["dice"] > 0
    np.testing.assert_array_equal(pixels(result.labels(2)), labels[2])


def test_with_no_labels_a_typical_frame_is_chosen_and_the_movie_stands_still(tmp_path):
    worm = flat_worm(9)
    movie = worm.movie()
    movie[0] = 94
    result = itkcnnreg.track(movie, steps=0)
    still = np.stack([pixels(result.resample(k))[..., 0].ravel() for k in range(1, 9)])
    assert result.atlas != 0
    assert np.corrcoef(still).min() > 0.9
    result.save(tmp_path, format="ome.tif")
    assert not (tmp_path / "traces.csv").exists()
    assert itkcnnreg.load(tmp_path).flagged == [0]


def test_texture_that_fills_the_frame_is_stabilised(section):
    shifts = np.random.default_rng(0).uniform(-5, 5, (5, 2))
    movie = np.stack([ndi.shift(section, shift)[45:115, 35:125] for shift in shifts])
    result = itkcnnreg.track(movie, atlas=0, steps=0)
    assert not result.record.settings["spots"]
    for transform, shift in zip(result.transforms, shifts - shifts[0], strict=True):
        points = np.mgrid[15:80:8, 12:60:8].reshape(2, -1).T
        moved = np.array([transform.TransformPoint(point) for point in points.tolist()])
        assert np.linalg.norm(moved - points - shift[::-1], axis=1).mean() < 0.2


def test_the_fit_improves_the_network_repeats_and_is_reused(tmp_path):
    worm, options = flat_worm(12, 20), {"spots": False, "refine": False}
    fitted = track(worm, **options, steps=40)
    before, after = (row["ncc"] for row in fitted.model.training["curve"])
    assert after > before
    fitted.model.save(tmp_path / "worm.safetensors")
    again = track(worm, **options, steps=None, model=tmp_path / "worm.safetensors")
    assert again.record.settings["steps"] == 0
    assert again.transforms[5].GetParameters() == fitted.transforms[5].GetParameters()
    first, second = (track(worm, steps=2).model.network.state_dict() for _ in range(2))
    assert all(torch.equal(first[name], second[name]) for name in first)


def test_the_2d_mode_measures_only_under_the_marker():
    worm = small_worm(5, 8)
    movie = worm.movie()
    movie[:, 0, ..., 1] += 500  # green that belongs to no neuron
    result = track(worm, movie, project=True)
    assert result.transforms[1].GetDimension() == 2
    assert np.nanmedian(errors(worm, result)) < 0.7
    assert np.nanmedian(np.abs(table(result, "ratio") / worm.activity - 1)) < 0.12
    assert np.median(pixels(result.resample(2))[..., 1]) == 94


def test_a_small_animal_in_a_large_frame_is_cropped_out():
    worm = flat_worm(3, size=(420, 300))
    worm = replace(worm, points=worm.points + np.array([[[140, 60]], [[-150, 0]], [[0, -90]]]))
    result = track(worm)
    assert errors(worm, result).max() < 0.6
    assert result.resample(1).GetSize() == (256, 256)
    assert result.labels(1).GetSize() == (420, 300)
    assert pixels(result.resample(1))[..., 0].max() > 150


def test_the_answer_in_pixels_does_not_depend_on_the_units():
    worm = flat_worm(4)
    plain, tiny = (track(worm, spacing=each) for each in (None, (0.00038, 0.00038, None)))
    np.testing.assert_allclose(plain.traces["x"], tiny.traces["x"], atol=0.01)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"atlas": 1}, "in frame 0, not in frame 1"),
        ({"atlas": 4}, "count from 0 to 3"),
        ({"atlas": None}, "say which frame"),
        ({"labels": np.ones((5, 6), int)}, "is 6×5, but the frames"),
        ({"labels": np.zeros((64, 72), int)}, "holds no label"),
        ({"labels": np.full((64, 72), 0.5)}, "whole numbers"),
        ({"channel": 2}, "has no channel 2"),
        ({"model": "voxelmorph-3d"}, "is a 3D model"),
        ({"movie": np.zeros((4, 64, 72))}, "nothing to follow"),
        ({"movie": np.zeros((1, 64, 72))}, "a single frame"),
    ],
)
def test_bad_input_is_refused_with_its_cause(options, message):
    with refused(message):
        track(flat_worm(4, turning=40), **options)


def test_labels_of_another_frame_are_refused_or_set_aside():
    worm = flat_worm(10, turning=30)
    with refused("frame 6"):
        track(worm, atlas=6)
    labels = {0: worm.labels(0), 2: worm.labels(2), 4: worm.labels(4), 8: worm.labels(1)}
    result = track(worm, labels=labels)
    assert result.record.settings["mislabelled"] == [8]
    assert np.nanmax(errors(worm, result)) < 0.7


def test_one_corrected_neuron_leaves_the_others_tracked():
    worm = flat_worm(6)
    third = np.where(worm.labels(4) == 3, 3, 0)
    result = track(worm, labels={0: worm.labels(0), 4: third})
    assert errors(worm, result).max() < 0.5
    assert dices(worm, result).min() > 0.87
    assert np.abs(table(result, "ratio") / worm.activity - 1).max() < 0.3
    np.testing.assert_array_equal(pixels(result.labels(4)) == 3, third == 3)


@pytest.mark.parametrize("height", [200, 1500])
def test_a_glowing_gut_or_one_bright_neuron_does_not_hide_the_spots(height):
    worm, (y, x) = flat_worm(10), np.mgrid[:64, :72]
    glow = height * np.exp(-((x - 8) ** 2 + (y - 8) ** 2) / (50 if height == 200 else 5.3))
    result = track(worm, worm.movie() + glow[..., None])
    assert result.record.settings["spots"]
    assert np.mean(errors(worm, result) < 1) > 0.9


def test_the_2d_mode_takes_labels_drawn_on_the_projection():
    worm = small_worm(3, 8)
    result = track(worm, labels=worm.labels(0).max(0), project=True)
    assert np.nanmedian(errors(worm, result)) < 0.7
