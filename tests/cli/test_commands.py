import json
import shutil

import numpy as np
import pytest
import SimpleITK as sitk
import tifffile
from support import errors_on_tissue, flat_worm, known_pair, pixel_error, pixels, refused

import itkcnnreg
from itkcnnreg.cli.arguments import parse_spacing


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_the_demo_recovers_its_truth(run_command, tmp_path):
    lines = run_command("demo", "-o", tmp_path / "demo").splitlines()
    joint, shape, lost = map(float, lines[2].split()[1:])
    assert joint < 0.4
    assert shape < 2.5
    assert lost == 0
    assert lines[-1] == f"1 needs a look; open {tmp_path / 'demo/report.html'}"


@pytest.mark.parametrize("format", ["nii", "mha", "nrrd", "ome.tif"])
def test_align_takes_files_in_any_order_and_writes_each_format(
    run_command, scans, tmp_path, format
):
    files = [scans / f"s{number}.png" for number in (110, 70, 90, 80)]
    said = run_command(
        "align", *files, "-o", tmp_path / "out", "--format", format, "--spacing", "2,2,9um"
    )
    assert "Missing from the numbering: 100 (kept as a gap in z)" in said
    names = [section.source.name for section in itkcnnreg.load(tmp_path / "out").sections]
    assert names == ["s70.png", "s80.png", "s90.png", "s110.png"]
    volume = itkcnnreg.read_image(tmp_path / f"out/aligned.{format}")
    assert (volume.GetDepth(), volume.GetPixelID()) == (5, sitk.sitkVectorUInt8)
    assert volume.GetSpacing() == pytest.approx((0.002, 0.002, 0.009))


def test_register_then_refine_then_apply(run_command, section, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    fixed, moving, truth = known_pair(section, 77)
    sitk.WriteImage(fixed, "fixed.mha")
    sitk.WriteImage(moving, "moving.mha")
    assert "Nothing is flagged" in run_command("register", "fixed.mha", "moving.mha", "-o", "a")
    start = ["--method", "mattes", "--initial", "a/transforms/0000.tfm"]
    run_command("register", "fixed.mha", "moving.mha", "-o", "b", *start)
    assert pixel_error(sitk.ReadTransform("b/transforms/0000.tfm"), truth, fixed) < 0.3
    run_command("apply", "b", "moving.mha", "-o", "again.nrrd")
    assert np.abs(pixels(sitk.ReadImage("again.nrrd")) - pixels(fixed)).mean() < 0.01


def test_score_reads_a_result_folder(run_command, result):
    figures = json.loads(run_command("score", result, "--json"))
    assert figures["error"] < 0.3
    assert (figures["jumps"], figures["unplaced"]) == ([], [16])
    assert "with 0 jump(s)" in run_command("score", result)


def test_train_writes_a_model_that_align_takes(run_command, specimen, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    tifffile.imwrite("stack.tif", specimen[:8])
    said = run_command(
        "train", "rigid", "stack.tif", "-o", "m", "--network", "fcn", "--minutes", "0.005"
    )
    assert "median error" in said
    run_command("align", "stack.tif", "-o", "out", "--model", "m", "--no-search")
    assert itkcnnreg.load("out").record.settings["model"] == str(tmp_path / "m")


def test_a_failed_run_names_the_file_and_leaves_the_earlier_result(
    run_command, scans, result, tmp_path
):
    folder, out = shutil.copytree(scans, tmp_path / "in"), shutil.copytree(result, tmp_path / "out")
    (folder / "s50.png").write_bytes((scans / "s50.png").read_bytes()[:2000])
    before = contents(tmp_path)
    with pytest.raises(SystemExit, match="--overwrite"):
        run_command("align", scans, "-o", out)
    with pytest.raises(SystemExit, match=r"^itkcnnreg: .*s50\.png: [^\n]*$"):
        run_command("align", folder, "-o", out, "--overwrite")
    with pytest.raises(SystemExit, match="input"):
        run_command("align", folder, "-o", folder, "--overwrite")
    assert contents(tmp_path) == before


def test_an_interrupted_save_leaves_the_earlier_result(result, tmp_path):
    def interrupt(stage, done, total):
        if done == 5:
            raise KeyboardInterrupt

    out = shutil.copytree(result, tmp_path / "out")
    before = contents(tmp_path)
    with pytest.raises(KeyboardInterrupt):
        itkcnnreg.load(out).save(out, overwrite=True, progress=interrupt)
    assert contents(tmp_path) == before


@pytest.mark.parametrize(
    ("text", "sizes"),
    [
        ("5um", (0.005, 0.005, None)),
        ("55,55,200 µm", (0.055, 0.055, 0.2)),
        ("4nm,4nm,0.05um", (4e-6, 4e-6, 5e-5)),
        ("z=.2mm", (None, None, 0.2)),
    ],
)
def test_spacing_has_a_unit(text, sizes):
    assert parse_spacing(text) == pytest.approx(sizes)


@pytest.mark.parametrize("text", ["5", "5,20um", "5px", "-5um"])
def test_ambiguous_spacing_is_refused(text):
    with refused("--spacing"):
        parse_spacing(text)


def test_a_deformable_pair_with_a_model_of_each_kind(run_command, bent, tmp_path):
    dimension, files = len(bent.grid.size), [bent.folder / f"{n}.mha" for n in ("fixed", "moving")]
    models = ["--model", f"voxelmorph-{dimension}d", *["--model", "correlation"] * (dimension == 2)]
    run_command(
        "register",
        *files,
        "--deformable",
        *models,
        "--fields",
        "--format",
        "mha",
        "-o",
        tmp_path / "out",
    )
    field = sitk.ReadImage(tmp_path / "out/fields/0000.mha", sitk.sitkVectorFloat64)
    found = sitk.DisplacementFieldTransform(field)
    assert errors_on_tissue(found, bent.result.transform, bent.fixed).max() < 0.01


def test_training_a_deformable_model_says_what_it_used(run_command, specimen, tmp_path):
    tifffile.imwrite(tmp_path / "stack.tif", specimen[:6, ::2, ::2])
    said = run_command(
        "train", "deformable", tmp_path / "stack.tif", "--steps", 2, "-o", tmp_path / "m"
    )
    assert "Used 6 2D images" in said
    assert itkcnnreg.load_model(tmp_path / "m").kind == "deformable"


def test_track_reports_on_held_out_labels(run_command, tmp_path):
    worm = flat_worm(6)
    stack = np.moveaxis(worm.movie(), -1, 1)
    tifffile.imwrite(tmp_path / "movie.tif", stack, imagej=True, metadata={"axes": "TCYX"})
    (tmp_path / "masks").mkdir()
    for index in (1, 4):
        tifffile.imwrite(tmp_path / "masks" / f"worm2_t{index}.tif", worm.labels(index))
    words = "track", tmp_path / "movie.tif", "--labels", tmp_path / "masks", "--steps", 1
    said = run_command(*words, "-o", tmp_path / "out")
    assert "Followed 12 labels, found in 100.0%" in said
    assert "Dice on 1 held-out frame(s): 0.9" in said
    assert "Against your own labels" in (tmp_path / "out" / "report.html").read_text("utf-8")


def test_finish_corrects_a_result_in_place(run_command, result, tmp_path):
    itkcnnreg.load(result).save(out := tmp_path / "out", format="mha")
    own = f"s30.png={out / 'transforms' / '0002.tfm'}"
    words = "finish", out, "-o", out, "--exclude", "5-6,s210", "--place", own, "--fill", "nearest"
    with pytest.raises(SystemExit, match="pass --overwrite"):
        run_command(*words)
    said = run_command(*words, "--crop", "20:120,:90", "--spacing", "z=50um", "--overwrite")
    assert "× 1.25 mm" in said
    assert "Excluded: section(s) 5, 6, 19." in said
    assert "plane(s) 5, 6, 9, 17 (section 16), 20 (section 19)." in said
    assert sitk.ReadImage(out / "aligned.mha").GetSize() == (100, 90, 25)


def test_apply_names_the_unit_and_the_lost_labels(run_command, result, tmp_path):
    (tmp_path / "in.csv").write_text(" ,Label,X,Y\n1,s20.png,80,100\n")
    said = run_command(
        "apply", result, tmp_path / "in.csv", "-o", tmp_path / "out.csv", "--units", "um"
    )
    assert "points read in µm" in said
    labels = np.zeros(itkcnnreg.load(result).record.output.size[::-1], np.uint8)
    labels[9, 60:70, 60:70] = 77  # the plane of the missing section
    tifffile.imwrite(tmp_path / "in.tif", labels)
    said = run_command(
        "apply", result, tmp_path / "in.tif", "-o", tmp_path / "out.mha", "--inverse"
    )
    assert "Labels lost from the output" in said
    assert said.endswith(": 77.\n")


def test_irregular_numbers_set_the_planes(run_command, specimen, tmp_path):
    (tmp_path / "in").mkdir()
    for number, plane in zip((4, 14, 24, 29, 39), specimen, strict=False):
        tifffile.imwrite(tmp_path / "in" / f"s{number}.tif", plane)
    said = run_command("align", tmp_path / "in", "-o", tmp_path / "out", "--spacing", "2,2,50um")
    assert "in steps of 5, though the files usually lie 10 apart" in said
    rows = json.loads((tmp_path / "out/report.json").read_text())["sections"]
    np.testing.assert_allclose([row["z"] for row in rows], [0, 0.1, 0.2, 0.25, 0.35])
