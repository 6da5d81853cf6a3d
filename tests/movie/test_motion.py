"""Fields of view, tissue and wandering objects; corrections; found cells; and the files."""

import csv
import itertools

import numpy as np
import pytest
import SimpleITK as sitk
import tifffile
from scipy import ndimage as ndi
from scipy.spatial.distance import cdist
from support import flat_worm, pixels, refused

import itkcnnreg
from itkcnnreg import Corrections, track
from itkcnnreg.io.movies import open_movie


def tissue(shape, seed=0):
    pattern = ndi.gaussian_filter(np.random.default_rng(seed).normal(size=shape), 1.6)
    return 200 + 40 * pattern / pattern.std()


def noisy(frames, size=8):
    return (frames + np.random.default_rng(1).normal(0, size, np.shape(frames))).astype("f")


def shaken(shape, count, size=2.0):
    """The frames, and their shifts with x first."""
    shifts = np.random.default_rng(2).normal(0, size, (count, len(shape)))
    shifts[0], scene = 0, tissue(shape)
    return noisy([ndi.shift(scene, s, mode="mirror") for s in shifts]), shifts[:, ::-1]


def spots(paths, heights=100.0, shape=(72, 96)):
    """`paths` is (frames, spots, xy)."""
    places = np.moveaxis(np.indices(shape)[::-1], 0, -1)
    glows = np.exp(-np.square(places - paths[:, :, None, None]).sum(-1) / 8)
    return noisy(
        10 + (glows * np.broadcast_to(heights, paths.shape[:2])[..., None, None]).sum(1), 2
    )


def lattice():
    points = np.mgrid[14:90:22, 14:65:22].reshape(2, -1).T
    return points + np.random.default_rng(0).normal(0, 2, points.shape)


def wandering(count=20):
    steps = np.random.default_rng(3).normal(0, 1.0, (count, 12, 2))
    return lattice() + steps.cumsum(0) - steps[0]


def balls(points, shape=(72, 96)):
    gaps = cdist(np.argwhere(np.ones(shape))[:, ::-1], points)
    return np.where(gaps.min(1) < 3, gaps.argmin(1) + 1, 0).reshape(shape)


def column(result, name):
    return result.traces[name].reshape(len(result.frames), -1)


def places(result):
    return np.stack([column(result, axis) for axis in "xy"], -1)


def shifts_of(result):
    return np.transpose([result.moves[f"shift_{a}"] for a in "xyz"[: result.record.dimension]])


@pytest.mark.parametrize("shape", [(60, 84), (14, 36, 44)])
def test_a_shaking_view_is_followed_on_unequal_pixels(shape):
    # More frames than make the template.
    frames, shifts = shaken(shape, 40, 2.0) if len(shape) == 2 else shaken(shape, 8, 1.0)
    result = track(frames, atlas=0, spacing=(0.001, 0.0013, 0.002))
    assert (result.motion, result.flagged) == ("shaking", [])
    assert np.abs(shifts_of(result) - shifts).max() < 0.12
    moved = [pixels(result.resample(k))[..., 8:-8, 8:-8].ravel() for k in (0, 5)]
    assert np.corrcoef(moved)[0, 1] > 0.85


def test_a_still_movie_is_not_moved_and_keeps_its_transients(tmp_path):
    heights = np.zeros((40, 12))
    for cell in range(12):
        heights[3 * cell + 1 : 3 * cell + 4, cell] = 600
    frames = spots(np.tile(lattice(), (40, 1, 1)), heights) + noisy([tissue((72, 96))] * 40)
    timed = {"axes": "TYX", "finterval": 0.25}
    tifffile.imwrite(tmp_path / "in.tif", frames, imagej=True, metadata=timed)
    result = track(tmp_path / "in.tif", atlas=0, labels=balls(lattice()))
    assert (result.motion, result.flagged) == ("shaking", [])
    assert np.abs(shifts_of(result)).max() < 0.05
    np.testing.assert_allclose(pixels(result.resample(5)), frames[5], atol=15)
    assert np.corrcoef(column(result, "dff")[:, 4], heights[:, 4])[0, 1] > 0.99

    light = column(result, "mean_0") - column(result, "background_0")
    np.testing.assert_allclose(column(result, "dff"), light / np.percentile(light, 20, 0) - 1)
    result.save(tmp_path / "out")
    with (tmp_path / "out" / "motion.csv").open() as file:
        assert [float(row["time"]) for row in csv.DictReader(file)] == [*np.arange(40) / 4]
    assert itkcnnreg.load(tmp_path / "out").trace(3, "time")[-1] == 9.75
    assert "Heat map of all traces" in (tmp_path / "out" / "report.html").read_text("utf-8")


def test_a_view_that_drifts_by_half_its_width_is_followed():
    scene = tissue((48, 110))
    result = track(noisy([scene[:, 2 * k : 2 * k + 70] for k in range(18)]), atlas=0)
    assert np.abs(shifts_of(result) - np.outer(range(18), [-2, 0])).max() < 0.2


def test_one_labelled_object_is_followed_over_a_still_background():
    path = np.array([[[20.0 + 3 * k, 30 + k]] for k in range(12)])
    result = track(spots(path, 400) + tissue((72, 96)) / 2, atlas=0, labels=balls(path[0]))
    assert result.motion == "wandering"
    assert np.abs(places(result) - path).max() < 1


def test_faint_tissue_is_followed_behind_a_bright_rim():
    frames, shifts = shaken((110, 120), 10, 3)
    lens = np.hypot(*(np.indices((110, 120)) - 57)) < 50
    result = track(noisy(lens * (frames / 4 + 900), 1), atlas=0)
    assert np.abs(shifts_of(result) - shifts).max() < 0.3


def test_tissue_that_deforms_gets_a_field_that_leaves_a_lit_cell_alone():
    (y, x), scene = np.indices((72, 80)), tissue((72, 80))
    bends = 2 * np.sin(np.arange(8))[:, None, None] * np.sin(y / 11)
    frames = noisy([ndi.map_coordinates(scene, [y, x - bend], mode="mirror") for bend in bends])
    frames[2] += 500 * (glow := np.exp(-((x - 40 - bends[2]) ** 2 + (y - 30) ** 2) / 8))
    result = track(frames, atlas=0)
    assert (result.motion, result.flagged) == ("deforming", [])
    for index in (2, 5):
        field = pixels(result.displacement(index))[8:-8, 8:-8]
        assert np.hypot(field[..., 0] - bends[index, 8:-8, 8:-8], field[..., 1]).mean() < 0.2
    added = (pixels(result.resample(2)) - scene)[22:39, 32:49].sum()
    assert added / (500 * glow.sum()) == pytest.approx(1, abs=0.1)
    assert track(frames, motion="shaking").transforms[2].IsLinear()


def test_a_blank_a_foreign_and_a_jumping_frame_are_flagged_and_harm_no_other():
    frames, shifts = shaken((64, 80), 16, 0.4)
    frames[3], frames[7], frames[12] = 0, tissue((64, 80), 5), np.roll(frames[12], 12, 1)
    result = track(frames, atlas=0)
    statuses = {k: result.frames[k].status for k in result.flagged}
    assert statuses == {3: "empty", 7: "doubtful", 12: "jumped"}
    assert np.delete(np.abs(shifts_of(result) - shifts), result.flagged, 0).max() < 0.1


def test_a_long_movie_keeps_its_transforms_in_one_table(tmp_path, monkeypatch):
    monkeypatch.setattr("itkcnnreg.results.movie._MOST_FILES", 4)
    frames, _ = shaken((48, 56), 6)
    tifffile.imwrite(tmp_path / "in.tif", frames, imagej=True, metadata={"axes": "TYX"})
    (result := track(tmp_path / "in.tif", atlas=2)).save(tmp_path / "out")
    assert not (tmp_path / "out" / "transforms").exists()
    itkcnnreg.apply(tmp_path / "out", frames, tmp_path / "again.nii")
    again = open_movie(tmp_path / "again.nii").read(4)[8:-8, 8:-8, 0]
    np.testing.assert_allclose(again, pixels(result.resample(4))[8:-8, 8:-8], atol=0.01)
    itkcnnreg.load(tmp_path / "out").save(tmp_path / "files", transform_files=True)
    saved = sitk.ReadTransform(tmp_path / "files" / "transforms" / "0004.h5")
    np.testing.assert_allclose(saved.GetParameters(), result.transforms[4].GetParameters())


def test_objects_that_wander_keep_their_identity_out_of_view_and_in_the_dark():
    paths, heights = wandering(), np.full((20, 12), 100.0)
    paths[:, 11, 0] = np.interp(range(20), [0, 9, 19], [paths[0, 11, 0], 108, 80])
    heights[6:9, 4] = 0
    result = track(spots(paths, heights), atlas=0, labels=balls(paths[0]))
    assert (result.motion, result.flagged) == ("wandering", [])
    errors = np.linalg.norm(places(result) - paths, axis=2)
    assert np.isnan([errors[9, 11], errors[7, 4]]).all()
    assert errors[-1].max() < 0.7
    assert np.nanmax(errors[paths[..., 0] < 93]) < 1


def test_objects_that_cross_go_on_and_those_that_meet_and_rest_lose_confidence():
    paths = np.tile(lattice(), (21, 1, 1))
    times = 14 * np.tanh((np.arange(21) - 10.5) / 3)
    for cell, side in ((0, -1), (3, 1)):
        paths[:, cell] = np.c_[24 + side * times, 0 * times + 10 + 3 * side]
    paths[:, 7], paths[:, 10] = [66, 36], [76, 36]
    paths[14:, 7], paths[14:, 10] = [71.2, 31], [70.8, 41]
    result = track(spots(paths), atlas=0, labels=balls(paths[0]), motion="wandering")
    assert np.linalg.norm(places(result) - paths, axis=2)[-1, [0, 3]].max() < 0.7
    sure = column(result, "confidence")
    assert sure[13, [7, 10]].min() > 0.9 > 0.7 > sure[14:, [7, 10]].max()
    assert result.suggested[0] == 14


@pytest.fixture(scope="module", params=["bending", "wandering"])
def first(request):
    worm = flat_worm(14)
    paths = worm.points if request.param == "bending" else wandering(14)
    movie = worm.movie()[..., 0] if request.param == "bending" else spots(paths)
    options = {"atlas": 0, "labels": balls(paths[0], movie.shape[1:]), "motion": request.param}
    return movie, paths, options, track(movie, **options)


def test_corrections_hold_and_carry_without_registering_again(first, monkeypatch):
    movie, paths, options, earlier = first
    monkeypatch.delattr("itkcnnreg.tracking.glance")
    points = {6: {1: paths[6, 1], 2: paths[6, 0]}, 3: {"AVA": None}}
    fixed = Corrections(points, {5: "AVA"})
    result = track(movie, **options, corrections=fixed, reuse=earlier)
    wanted = paths.copy()
    wanted[6:, :2], wanted[3, 4] = paths[6:, 1::-1], np.nan
    np.testing.assert_allclose(places(result), wanted, atol=0.8)
    np.testing.assert_allclose(places(result)[6, :2], wanted[6, :2])
    assert result.traces["name"][:5].tolist() == ["1", "2", "3", "4", "AVA"]


def test_a_label_that_the_atlas_lacks_is_followed_both_ways(first):
    movie, paths, options, _ = first
    labels = np.where(options["labels"] == 7, 0, options["labels"])
    result = track(
        movie, **options | {"labels": labels}, corrections=Corrections({8: {7: paths[8, 6]}})
    )
    assert np.mean(np.linalg.norm(places(result) - paths, axis=2)[:, 6] < 1) > 0.9


def test_three_points_turn_a_body_end_for_end_and_the_frames_after_it():
    half = np.array([22 + 3j, 14 - 7j, 5 + 6j, 4 - 4j])
    turned = np.r_[half, -half] * np.exp(0.1j * np.arange(8))[:, None]
    paths = np.stack([turned.real, turned.imag], -1) + np.array([48, 36])
    fixed = Corrections({7: {n + 1: paths[7, n + 4] for n in range(3)}})
    result = track(spots(paths), atlas=0, labels=balls(paths[0]), corrections=fixed, spots=True)
    np.testing.assert_allclose(places(result)[7], np.roll(paths[7], 4, 0), atol=0.7)


def test_the_command_corrects_a_result_in_place(first, tmp_path, run_command, monkeypatch):
    movie, paths, options, _ = first
    monkeypatch.chdir(tmp_path)
    tifffile.imwrite("in.tif", movie, imagej=True, metadata={"axes": "TYX"})
    words = "track", "in.tif", "--atlas", 0, "--labels", "auto", "--motion", options["motion"]
    assert f"The motion is {options['motion']}" in run_command(*words, "-o", "out")
    before = places(itkcnnreg.load("out"))
    assert np.sort(cdist(before[0], paths[0]).argmin(1)).tolist() == [*range(12)]
    rows = [f"5;{n};{x:.2f};{y:.2f}" for n, (x, y) in zip((2, 1), before[5], strict=False)]
    (tmp_path / "fix.csv").write_text(
        "\n".join(["Frame;Label;X;Y", *rows, "2;3;;"]).replace(".", ",")
    )
    for place in ("tracking.glance", "results.movie._registered"):
        monkeypatch.delattr(f"itkcnnreg.{place}")
    run_command(*words, "--corrections", "fix.csv", "-o", "out", "--overwrite")
    after = places(itkcnnreg.load("out"))
    np.testing.assert_allclose(after[5:, :2], before[5:, 1::-1], atol=0.5)
    assert np.isnan(after[:, 2, 0]).tolist() == [k == 2 for k in range(14)]
    assert len([*(tmp_path / "out" / "inverses").iterdir()]) == 14


def test_another_movie_does_not_reuse_a_registration():
    frames, shifts = shaken((48, 56), 5)
    result = track(frames[::-1], atlas=0, reuse=track(frames, atlas=0))
    assert np.abs(shifts_of(result) - (shifts - shifts[-1])[::-1]).max() < 0.2


@pytest.mark.parametrize(
    ("points", "message"),
    [
        ({9: {1: (5, 5)}}, "frame 9 is not"),
        ({1: {1: (5, 500)}}, "lies outside"),
        ({1: {4: None}}, "no label 4"),
    ],
)
def test_bad_corrections_are_refused(points, message):
    with refused(message):
        track(shaken((48, 56), 3)[0], corrections=Corrections(points))


def test_cells_are_found_though_they_touch_or_are_mostly_dark():
    points, heights = np.r_[lattice(), [lattice()[4] + [6, 0]]], np.full((30, 13), 60.0)
    heights[:, 2] = 150 * (np.arange(30) // 2 == 7)
    shifts = np.random.default_rng(0).normal(0, 1.5, (30, 1, 2))
    result = track(spots(points + shifts, heights), atlas=0, labels="auto")
    gaps = cdist(points + shifts[0], places(result)[0])
    assert (result.motion, gaps.shape) == ("shaking", (13, 13))
    assert gaps.min(1).max() < 1.5


@pytest.mark.parametrize(
    ("name", "codec"), [("a.mp4", "libx264"), ("a.avi", "mjpeg"), ("b.avi", "libx264")]
)
def test_a_video_is_read_in_any_order_with_its_time_step(tmp_path, name, codec):
    av = pytest.importorskip("av")
    frames = np.array([np.roll(tissue((48, 64)) - 80, k, 1) for k in range(50)]).clip(0, 255)
    with av.open(tmp_path / name, "w") as file:
        stream = file.add_stream(codec, 20, {"crf": "10"}, width=64, height=48, bit_rate=10**6)
        stream.pix_fmt = "yuvj420p" if codec == "mjpeg" else "yuv420p"
        pictures = (av.VideoFrame.from_ndarray(each.astype("u1"), "gray") for each in frames)
        for picture in itertools.chain(pictures, [None]):
            file.mux(stream.encode(picture))
    movie = open_movie(tmp_path / name)
    assert (len(movie), movie.components, movie.time_step) == (50, 1, 0.05)
    for index in (0, 1, 47, 3, 49):
        assert np.abs(frames - movie.read(index)[..., 0]).mean((1, 2)).argmin() == index
    (tmp_path / name).write_bytes((tmp_path / name).read_bytes()[:300])
    with refused(name):
        open_movie(tmp_path / name)


@pytest.mark.parametrize("first", ["bending"], indirect=True)
def test_a_scheduler_gives_the_same_result(first, tmp_path):
    distributed = pytest.importorskip("distributed")
    movie, _, options, here = first
    setup = {"host": "127.0.0.1", "dashboard_address": None, "local_directory": tmp_path}
    frames = shaken((48, 56), 36)[0]
    with distributed.Client(n_workers=1, processes=False, protocol="tcp", **setup) as client:
        there = track(movie, **options, scheduler=client)
        there.save(tmp_path / "out", scheduler=client)
        steadied = track(frames, scheduler=client)
        done = client.run_on_scheduler(lambda dask_scheduler: [*dask_scheduler.task_prefixes])
    assert {"find", "place", "registered"} <= {*done}
    np.testing.assert_array_equal(places(there), places(here))
    np.testing.assert_array_equal(shifts_of(steadied), shifts_of(track(frames)))
