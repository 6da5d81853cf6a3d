import csv
import os
import re
import threading
import time

import numpy as np
import pytest
import SimpleITK as sitk
import tifffile
from support import Scene, bent_pair, carried, errors_on_tissue, known_pair, refused, tilted_grid

import itkcnnreg
from itkcnnreg.benchmarking import running
from itkcnnreg.benchmarking.journal import fingerprint
from itkcnnreg.benchmarking.methods import Job
from itkcnnreg.benchmarking.naming import PEERS, methods_of
from itkcnnreg.benchmarking.pairs import KNOWN, PairTrial
from itkcnnreg.benchmarking.stacks import cut
from itkcnnreg.core.geometry import Grid
from itkcnnreg.io.opening import open_series
from itkcnnreg.synthetic.sectioning import mount


def answer(name, job):
    (method,) = methods_of([name], [job]).values()
    if reason := method.unfit(job):
        pytest.skip(f"{name} {reason}")
    return method.prepare(job, 1)()


@pytest.fixture
def cases(tmp_path):
    """Two pairs with labels and landmarks, listed as a spreadsheet saves them."""
    scene, lines = (
        Scene(2),
        ["Case;Fixed;Moving;Fixed labels;moving_labels;fixed_points;moving_points"],
    )
    (data := tmp_path / "data").mkdir()

    def write(name, image, points):
        sitk.WriteImage(image, data / f"{name}.mha")
        sitk.WriteImage(image > 0.5, data / f"{name}-labels.mha")
        np.savetxt(data / f"{name}.csv", points, delimiter=",", header="x (mm),y (mm)", comments="")

    write("m", scene.moving, scene.points)
    for name, degrees in (("=a", 10), ("<b>", 120)):
        truth = scene.linear(degrees=degrees)
        write(degrees, scene.image(truth), carried(truth.GetInverse(), scene.points))
        files = (
            f"data\\{k}{end}" for end in (".mha", "-labels.mha", ".csv") for k in (degrees, "m")
        )
        lines.append(";".join([name, *files]))
    (tmp_path / "cases.csv").write_text("\r\n".join(lines), "utf-8-sig")
    return tmp_path / "cases.csv"


def test_a_table_gives_results_and_a_page_and_resumes(cases, tmp_path, run_command, in_process):
    out, mine = tmp_path / "out", tmp_path / "mine.py"
    mine.write_text("import SimpleITK\ndef still(a, b): return SimpleITK.Euler2DTransform()")
    methods = f"learned,learned+learned+deformable,{mine}:still,convexadam"
    said = run_command("benchmark", cases, "-o", out, "--methods", methods, "--both-ways")
    assert "convexadam, 2 case(s) skipped: takes 3D images only" in said
    with (out / "results.csv").open() as file:
        rows = [*csv.DictReader(file)]
    assert [row["case"] for row in rows] == ["'=a"] * 4 + ["<b>"] * 4
    for row in rows[:2] + rows[4:6]:
        assert float(row["dice"]) > 0.9
        assert float(row["landmark_error"]) < 0.15
        assert 0 < float(row["inverse_consistency"]) < 0.15
    assert float(rows[6]["landmark_error"]) > 5
    page = (out / "report.html").read_text()
    assert page.count("<svg") == 4
    assert page.count("<img") == 6
    assert page.index("<b>&lt;b&gt;</b>") < page.index("<b>=a</b>")  # the worst comes first
    assert "http" not in re.sub('"data:[^"]*"', "", page)

    def again(*names, **options):
        in_process.clear()
        rows = itkcnnreg.benchmark(cases, out, methods=names, **{"both_ways": True} | options)
        return len(rows), len(in_process)

    assert again("learned", f"{mine}:still") == (8, 0)
    sitk.WriteImage(Scene(2).moving > 0.6, tmp_path / "data" / "10-labels.mha")
    assert again("none") == (6, 5)  # the changed case loses its runs
    whole = cases.read_text("utf-8-sig")
    cases.write_text("\n".join(whole.splitlines()[::2]).replace("<b>", "renamed"))
    assert again("learned") == (5, 0)  # without a case, and with the other renamed
    assert (out / "results.csv").read_text().count("renamed") == 5
    cases.write_text(whole)
    assert again("none") == (6, 0)
    with refused("holds a benchmark of other cases"):
        itkcnnreg.benchmark(tmp_path / "data" / "m.mha", out, both_ways=True)
    with refused("holds a benchmark with both_ways True"):
        again("none", both_ways=False)

    assert not [*out.glob("previous-*")]
    for name in ("results.csv", "runs/notes.txt"):
        (out / name).write_text("my notes")
    assert again("none", both_ways=False, overwrite=True) == (2, 3)
    for name in ("previous-results.csv", "runs/notes.txt"):
        assert (out / name).read_text() == "my notes"


def test_a_function_is_known_by_the_globals_that_it_names():
    names = {"__name__": "notebook"}
    exec("STEP = 1\ndef step(): return [STEP for _ in 'xy']\ndef mine(a, b): return step()", names)
    before = fingerprint(names["mine"])
    names["unused"] = 2
    assert fingerprint(names["mine"]) == before
    names["STEP"] = 2
    assert fingerprint(names["mine"]) != before


def test_an_interrupted_run_keeps_what_it_did(cases, tmp_path, in_process):
    def interrupt(stage, done, total):
        if (stage, done) == ("none", 1):
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        itkcnnreg.benchmark(cases, tmp_path / "out", methods="none", progress=interrupt)
    first = (tmp_path / "out" / "results.csv").read_text()
    assert "1 method on 1 case<" in (tmp_path / "out" / "report.html").read_text()
    assert len(itkcnnreg.benchmark(cases, tmp_path / "out", methods="none")) == 2
    assert first.count("done") == 1
    assert (tmp_path / "out" / "results.csv").read_text().startswith(first)


def test_a_crash_a_delay_and_an_error_are_rows(tmp_path):
    class UnpicklableError(Exception):
        def __init__(self, text, code):
            super().__init__(text)

    def moody(fixed, moving):
        mood = fixed.GetWidth()
        if mood == 21:
            os._exit(7)
        time.sleep(1000 * (mood == 22))
        if mood == 23:
            raise SystemExit("no")
        if mood == 26:
            raise UnpicklableError("<my text>", 1)
        threading.Thread(target=time.sleep, args=[1000]).start()
        return sitk.TranslationTransform(2, (3, 4)) if mood == 25 else None

    images = [np.random.default_rng(0).random((20, width)) for width in range(21, 27)]
    points = {"fixed_points": [[1, 1]], "moving_points": [[1, 1]]}
    pairs = [{"fixed": image, "moving": image} | points for image in images]
    rows = itkcnnreg.benchmark(pairs, tmp_path, methods=[moody], timeout=2)
    statuses = ["crashed", "timed out", "failed", "failed", "done", "failed"]
    assert [row["status"] for row in rows] == statuses
    assert "UnpicklableError: &lt;my text&gt;" in (tmp_path / "report.html").read_text()
    assert "(7)" in rows[0]["message"]
    assert "is not a SimpleITK or itk transform" in rows[3]["message"]
    assert (rows[4]["method"], rows[4]["landmark_error"]) == ("moody", 5)
    assert "was stopped after 2 s" in (tmp_path / "report.html").read_text()
    late = rows[1] | {"method_key": "", "timeout": 2}
    assert running._stands(late, late)
    assert not running._stands(late, late | {"timeout": 3})


def test_a_volume_is_cut_into_stacks(specimen, tmp_path, in_process):
    tifffile.imwrite(path := tmp_path / "volume.tif", specimen[:6])
    methods = "learned", "none", "demons"
    options = {"methods": methods, "kinds": "jitter", "repeats": 1}
    ours, unmoved, field = itkcnnreg.benchmark(path, tmp_path / "out", **options)
    assert ours["joint_error"] < 1.5 < 10 < unmoved["joint_error"]
    assert (ours["sections"], ours["lost_joints"], field["status"]) == (6, 0, "skipped")
    finer = open_series(specimen[:6].repeat(2, 1), spacing=(1, 0.5, 1))
    assert np.abs(cut(finer, 6) - cut(open_series(path), 6)).mean() < 0.02


def test_images_without_truth_get_known_transforms(section, tmp_path, in_process):
    pair = dict(zip(("fixed", "moving"), known_pair(section[::2, ::2], 30), strict=False))
    rows = itkcnnreg.benchmark([pair], tmp_path, methods="learned", repeats=1)
    assert [row["group"] for row in rows] == ["pairs", *KNOWN]
    own, upright, turned, bent = (row["landmark_error"] for row in rows)
    assert own is None
    assert max(upright, turned) < 0.1 < 1 < bent < 5


@pytest.mark.parametrize("kind", KNOWN)
def test_known_landmarks_show_the_same_tissue(scene, kind):
    trial = PairTrial.known(scene.moving, "mm", kind, 1)
    here, there = (
        [image.EvaluateAtPhysicalPoint(point) for point in points.tolist()]
        for image, points in zip(trial.job.images, trial.truth.points, strict=True)
    )
    assert np.corrcoef(here, there)[0, 1] > 0.98


def test_mistakes_are_refused_before_anything_runs(cases, tmp_path):
    out = tmp_path / "out"
    with refused("method 'mates': is no model file"):
        itkcnnreg.benchmark(cases, out, methods="learned,mates")
    (tmp_path / "runs").mkdir()
    (tmp_path / "runs" / "settings.json").write_text("{}")  # another program's
    with refused("holds no benchmark"):
        itkcnnreg.benchmark(cases, tmp_path, overwrite=True)
    with refused("has a column fixed_landmarks"):
        itkcnnreg.benchmark([{"fixed": cases, "fixed_landmarks": cases}], out)
    (tmp_path / "data" / "120.csv").write_text("x (mm),y (mm)\n-20,60\n")
    with refused("120.csv has 1"):
        itkcnnreg.benchmark(cases, out)
    (tmp_path / "data" / "120.csv").unlink()
    with refused("line 3: .*120.csv: no such file"):
        itkcnnreg.benchmark(cases, out)
    assert not out.exists()


@pytest.mark.parametrize("name", ["pystackreg", "sift", "itk-mattes", "elastix"])
def test_each_linear_peer_is_wired_to_succeed(name, section):
    slides = mount(section[None].repeat(2, 0), angle=180, shift=10)
    found = answer(name, Job([*map(sitk.GetImageFromArray, slides.images)], stack=True))
    assert slides.errors(found.transforms).joints.max() < 0.5

    fixed, moving, truth = known_pair(section, 140, grid=tilted_grid())
    wider = Grid.of(moving).moved(np.diag([1.04, 1.04, 1])).place(moving)
    truth = sitk.CompositeTransform([sitk.ScaleTransform(2, (1.04, 1.04)), truth])
    (found,) = answer(f"{name}:affine", Job([fixed, wider])).transforms
    assert errors_on_tissue(found, truth, fixed).mean() < 0.5


@pytest.mark.parametrize("name", ["demons", "bspline", "syn", "greedy"])
def test_each_deformable_peer_is_wired_to_succeed(name):
    if not PEERS[name].package.installed:
        pytest.skip("needs the bench extra")
    fixed, moving, truth = bent_pair(tilted_grid((90, 100)), sitk.Euler2DTransform())
    field = sitk.DisplacementFieldTransform(PEERS[name].field(fixed, moving, 1))
    before = errors_on_tissue(sitk.Euler2DTransform(), truth, fixed).mean()
    assert errors_on_tissue(field, truth, fixed).mean() < before / 3
