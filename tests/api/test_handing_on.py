"""Manifests and slides of several sections going in, and files for some or each coming out."""

import csv
import json

import numpy as np
import pytest
import SimpleITK as sitk
from PIL import Image
from support import pixels, refused

import itkcnnreg
from itkcnnreg import align_stack, apply, read_image
from itkcnnreg.core.geometry import move
from itkcnnreg.synthetic.sectioning import mount


@pytest.fixture(scope="module")
def slides(specimen):
    return mount(specimen[6:12], angle=30, shift=3)


def rows_of(path):
    with path.open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def points_in(rows, names="xyz"):
    return np.array([[float(row[name]) for name in names] for row in rows])


def test_a_manifest_gives_order_z_pixel_size_and_mask(slides, tmp_path, run_command):
    names, z = ["f", "b", "e", "a", "d", "c"], [100, 120, 150, 170, 235, 260]
    images = [Image.fromarray(each.copy()) for each in slides.images]
    images[2] = images[2].resize((256, 256), Image.Resampling.BICUBIC)
    images[4].paste(255, (0, 0, 128, 14))
    Image.fromarray(np.indices((128, 128))[0] > 18).save(tmp_path / "mask.png")
    lines = ["Brain 7;;;", "File;z (µm);Pixel size [µm];mask"]
    for k in (3, 0, 5, 1, 2, 4):
        images[k].save(tmp_path / f"{names[k]}.png")
        lines.append(f"{names[k]}.png;{z[k]};{'1,25' if k == 2 else '2,5'};{'mask.png' * (k == 4)}")
    (tmp_path / "sections.csv").write_text("\r\n".join(lines), "cp1252")
    run_command("align", tmp_path / "sections.csv", "-o", tmp_path / "out")

    report = json.loads((tmp_path / "out/report.json").read_text())
    assert [row["z"] * 1000 for row in report["sections"]] == pytest.approx(z)
    stack = itkcnnreg.load(tmp_path / "out")
    assert stack.flagged == []
    assert slides.errors(stack.transforms, 0.0025).joints.max() < 1
    volume = stack.resample()
    assert (volume.GetSpacing()[2], volume.GetOrigin()[2]) == pytest.approx((0.02, 0.1))
    assert pixels(volume).max((1, 2)).min() > 100  # no plane is empty
    points = stack.to_volume(range(6), [[60, 70]] * 6)
    np.testing.assert_allclose(points[:, 2] * 1000, z)
    sections, back = stack.to_sections(points)
    assert sections.tolist() == [*range(6)]
    np.testing.assert_allclose(back, [[60, 70]] * 6)
    apply(tmp_path / "out", tmp_path / "sections.csv", tmp_path / "again.mha", labels=False)
    np.testing.assert_allclose(pixels(read_image(tmp_path / "again.mha")), pixels(volume), atol=1)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("file,z\na.png,1\nb.png,2", "give z a unit"),
        ("file,z (um)\na.png,1\nb.png,2", "needs a pixel_size column"),
        ("file,z (um)\na.png,1\nb.png,1", "line 3: has the z of an earlier"),
        ("file,depth (um)\na.png,1\nb.png,2", "'depth .um.' holds lengths"),
        ("file,pixel width (um),pixel height (um)\na.png,1,2", "needs an equal width"),
        ("name\na.png\nb.png", "needs a column named file"),
        ("file\na.png\na.png", "line 3: names a file again"),
        ("file\na.png\nc.png", "line 3: 'c.png' is no image file"),
        ("file,pixel_size (um)\na.png,1\nb.png,", "line 3: pixel_size .um. is ''"),
    ],
)
def test_a_faulty_manifest_is_refused_by_line(tmp_path, text, cause):
    for name in "ab":
        Image.new("L", (20, 20)).save(tmp_path / f"{name}.png")
    (tmp_path / "m.csv").write_text(text)
    with refused(cause):
        align_stack(tmp_path / "m.csv")


def test_slides_are_split_in_reading_order_and_other_data_follow(slides, tmp_path, run_command):
    corners = [(5, 20), (140, 0), (20, 150), (150, 135), (10, 10), (150, 30)]
    glass, cells = np.zeros((2, 290, 300), np.uint8), ["source,x,y"]
    for k, (x, y) in enumerate(corners):
        part = glass[k // 4, y : y + 128, x : x + 128]
        np.maximum(part, slides.images[k], out=part)
        u, v = move(slides.poses[k], [55, 70])
        cells.append(f"slide{k // 4}.png,{x + u},{y + v}")
    for folder, scale in ("in", 1), ("large", 2):
        (tmp_path / folder).mkdir()
        for k, slide in enumerate(glass):
            Image.fromarray(255 - slide).resize((300 * scale, 290 * scale)).save(
                tmp_path / folder / f"slide{k}.png"
            )
    out = tmp_path / "out"
    assert "but 2 on slide1.png" in run_command(
        "align", tmp_path / "in", "--split", "--sections", "-o", out
    )
    stack = itkcnnreg.load(out)
    assert [each.source.name for each in stack.sections][3:5] == ["slide0.png#4", "slide1.png#1"]
    volume = pixels(stack.finish(exclude=["slide0.png#2"]).resample())
    np.testing.assert_array_equal(
        pixels(read_image(out / "sections/slide1_2.png")), pixels(stack.resample())[5]
    )
    assert np.ptp(volume[1]) == 0

    assert apply(out, tmp_path / "in/slide1.png", tmp_path / "some").absent == [0, 1, 2, 3]
    assert sorted(each.stem for each in tmp_path.glob("some/*.png")) == ["slide1_1", "slide1_2"]

    (tmp_path / "cells.csv").write_text("\n".join(cells))
    apply(out, tmp_path / "cells.csv", tmp_path / "3d.csv")
    points = points_in(rows_of(tmp_path / "3d.csv"))
    assert points[:, 2].tolist() == [*range(6)]
    assert np.linalg.norm(np.diff(points[:, :2], axis=0), axis=1).max() < 1.5
    apply(out, tmp_path / "3d.csv", tmp_path / "back.csv", inverse=True)
    given, back = (points_in(rows_of(tmp_path / name), "xy") for name in ("cells.csv", "back.csv"))
    np.testing.assert_allclose(back, given, atol=1e-4)
    large = pixels(stack.resample(tmp_path / "large")).astype(float)
    assert (
        np.abs(
            large.reshape(6, -1, 2, large.shape[2] // 2, 2).mean((2, 4)) - pixels(stack.resample())
        ).mean()
        < 2
    )


def test_a_manifest_overrides_the_files_and_fills_only_its_gaps(slides, tmp_path):
    (tmp_path / "in").mkdir()
    lines = ["file;Z position (um);Pixel width (um);Pixel height (um);thickness (um);sex (m/f)"]
    for k, z in enumerate(["0", "10,5", "31,5", "42"]):
        image = sitk.GetImageFromArray(slides.images[k] * (k != 1))
        image.SetSpacing((0.5, 0.5))
        sitk.WriteImage(image, tmp_path / f"in/s{k}.mha")
        lines.append(f"in/s{k}.mha;{z};2;2;8;f")
    (tmp_path / "m.csv").write_text("\n".join(lines))
    stack = align_stack(tmp_path / "m.csv")
    assert stack.record.output.spacing == pytest.approx((0.002, 0.002, 0.0105))
    assert stack.record.assumptions == ["The manifest's column(s) thickness (um) were not used."]
    volume = pixels(stack.resample())
    assert (volume[1].max(), [each["plane"] for each in stack.record.filled]) == (0, [2])
    np.testing.assert_allclose(pixels(stack.resample(tmp_path / "in")), volume, atol=1)
    for fill, planes in ("none", []), ("nearest", [1, 2]):
        assert [each["plane"] for each in stack.finish(fill=fill).record.filled] == planes


def test_viewers_count_split_slides_and_one_slide_needs_no_count(slides, tmp_path):
    glass, out = [np.hstack(slides.images[k : k + 2]) for k in (0, 2)], tmp_path / "out"
    align_stack(np.array(glass), split=True).save(out)
    (tmp_path / "fiji.csv").write_text(" ,X,Y,Slice\n1,192,64,1\n2,64,64,2\n3,192,64,2\n")
    apply(out, tmp_path / "fiji.csv", tmp_path / "3d.csv")
    assert points_in(rows_of(tmp_path / "3d.csv"), "z").ravel().tolist() == [1, 2, 3]
    point = {"type": "Point", "coordinates": [192, 64], "plane": {"z": 1}}
    (tmp_path / "0.json").write_text(json.dumps(point))
    for k, plane in enumerate([3, 1]):
        apply(out, tmp_path / f"{k}.json", moved := tmp_path / f"{k + 1}.json", inverse=k > 0)
        assert json.loads(moved.read_text())["plane"]["z"] == plane

    Image.fromarray(glass[0]).save(tmp_path / "slide.png")
    align_stack(tmp_path / "slide.png", split=True).save(tmp_path / "one")
    (tmp_path / "cells.csv").write_text("x,y\n192,64\n64,64\n")
    apply(tmp_path / "one", tmp_path / "cells.csv", tmp_path / "one.csv")
    assert points_in(rows_of(tmp_path / "one.csv"))[:, 2].tolist() == [1, 0]


def test_labels_of_only_some_sections_and_the_output_of_another_apply(result, scans, tmp_path):
    stack, files = itkcnnreg.load(result), []
    for name in ("s30", "s120"):
        labels = np.zeros(Image.open(scans / f"{name}.png").size[::-1], np.uint8)
        labels[50:70, 55:75] = 7
        Image.fromarray(labels).save(file := tmp_path / f"{name}_labels.png")
        files.append(file)
    assert apply(result, files[0], tmp_path / "one.mha").absent == [0, 1, *range(3, 24)]
    assert apply(result, files, tmp_path / "two.mha") == "labels"
    volume = pixels(read_image(tmp_path / "two.mha"))
    assert np.flatnonzero(volume.any((1, 2))).tolist() == [2, 11]
    np.testing.assert_array_equal(volume[2], pixels(read_image(tmp_path / "one.mha"))[2])
    files[0] = files[0].rename(tmp_path / "cells_30_scan120.png")
    with refused("its numbers 30 and 120 could each be"):
        apply(result, files[0], tmp_path / "no.mha")
    files[0] = files[0].rename(tmp_path / "cells_30_ch2.png")
    assert 2 not in apply(result, files[0], tmp_path / "numbered.mha").absent
    with refused("its name fits no section"):
        apply(result, files[0].rename(tmp_path / "s35.png"), tmp_path / "no.mha")

    # The sections differ in size, so this one is padded.
    apply(result, tmp_path / "two.mha", tmp_path / "back.mha", inverse=True)
    assert (pixels(stack.resample(tmp_path / "back.mha")) != volume).sum() < 40
    apply(result, files[1], tmp_path / "forth")
    apply(result, tmp_path / "forth", tmp_path / "slides", inverse=True)
    back = pixels(read_image(tmp_path / "slides/s120.png"))
    assert (back != labels).sum() < 20


def test_points_go_on_through_a_pair_and_back(slides, tmp_path):
    align_stack(slides.images, spacing=(0.5, 0.5, 4)).save(tmp_path / "stack", format="mha")
    moving = sitk.ReadImage(tmp_path / "stack/aligned.mha")
    shift = sitk.TranslationTransform(3, (2, -3, 0))
    itkcnnreg.verify(moving, tmp_path / "stack/aligned.mha", shift).save(tmp_path / "pair")
    (tmp_path / "0.csv").write_text("section,x,y\n1,60,70\n4,50,64\n")
    for k, name in enumerate(["stack", "pair", "pair", "stack"]):
        apply(tmp_path / name, tmp_path / f"{k}.csv", tmp_path / f"{k + 1}.csv", inverse=k > 1)
    first, second, last = (rows_of(tmp_path / f"{k}.csv") for k in (1, 2, 4))
    np.testing.assert_allclose(points_in(first) - points_in(second), [[2, -3, 0]] * 2, atol=1e-6)
    np.testing.assert_allclose(
        points_in(last, ["section", "x", "y"]), [[1, 60, 70], [4, 50, 64]], atol=1e-4
    )
    with refused("pass --inverse"):
        apply(tmp_path / "pair", tmp_path / "2.csv", tmp_path / "twice.csv")
