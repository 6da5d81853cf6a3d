"""The scripts in benchmarks/."""

import importlib
import json
import re
import sys
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import pytest
import SimpleITK as sitk
import tifffile
from support import small_worm

from itkcnnreg.benchmarking.methods import Job, Ours
from itkcnnreg.synthetic.sectioning import mount

ROOT = Path(__file__).parents[1]


@pytest.fixture
def script(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    return importlib.import_module


@pytest.fixture
def rows_from(script, monkeypatch, tmp_path):
    def run(name, *words):
        monkeypatch.setattr(sys, "argv", [name, *map(str, words), "-o", str(tmp_path / "out")])
        script(name).main()
        return json.loads((tmp_path / "out" / "results.json").read_text())["rows"]

    return run


@pytest.fixture
def volume(specimen, tmp_path):
    (tmp_path / "volumes").mkdir()
    tifffile.imwrite(tmp_path / "volumes" / "embryo.tif", specimen[:6])
    return tmp_path / "volumes" / "embryo.tif"


def test_one_command_rewrites_the_tables_and_nothing_else(script, volume, tmp_path, in_process):
    pytest.importorskip("matplotlib")
    regenerate, out = script("regenerate"), tmp_path / "out"
    before = (ROOT / "docs" / "benchmarks.md").read_text("utf-8")
    assert sorted(re.findall(r"<!-- table: (\w+) -->\n\|", before)) == sorted(regenerate.NAMES)
    words = "--tiny", "--tables", "stacks", "--methods", "default"
    regenerate.main([str(tmp_path), "-o", str(out), *words])
    old, new = map(
        regenerate.place_of("stacks").split, (before, (out / "benchmarks.md").read_text("utf-8"))
    )
    assert old[::2] == new[::2]
    name, _, jitter, *_ = new[1].strip("| ").split(" | ")
    assert name == "`default`"
    assert float(jitter.split()[0]) < 1.5
    assert (out / "accuracy-runtime.png").read_bytes().startswith(b"\x89PNG")


def test_the_thesis_experiments_cover_each_input(script, rows_from, volume, monkeypatch):
    variants = [*script("thesis").variants(["fcn"], [])]
    assert [settings["input"] for *_, settings in variants] == ["image", "edges", "edges-otsu"]
    monkeypatch.setattr(script("thesis"), "variants", lambda *_: variants[-1:])
    options = "--networks", "fcn", "--varied", "--steps", 1, "--sections", 4
    rows = rows_from("thesis", volume, "--test", volume, *options)
    assert [row["variant"] for row in rows] == ["centring only", "shipped", "edges-otsu"]
    assert all(0.5 < row["recover NCC"] <= row["recover NCC, no outliers"] < 1 for row in rows)


@pytest.mark.parametrize("name", ["intensities", "edges"])
def test_the_search_works_without_its_network(script, name, section):
    slides = mount(section[None].repeat(3, 0), angle=180, shift=10)
    job = Job([*map(sitk.GetImageFromArray, slides.images)], stack=True)
    found = Ours([], script("compare").OTHERS[name]).prepare(job, 1)()
    assert slides.errors(found.transforms).joints.max() < 0.5


def test_the_deformable_comparison_trains_its_variants(script, tmp_path, in_process):
    methods = ["default", "localnet-edges", "field-only", "demons"]
    default, variant, *others = script("deformable").fields(
        "generated", None, tmp_path, methods, 1, 1
    )
    assert default["median_landmark_error"] < 0.5 < variant["median_landmark_error"]
    assert min(row["dice"] for row in (default, *others)) > 0.9
    assert default["folding"] == 0


def test_the_movie_benchmark_reuses_a_model(script, monkeypatch):
    monkeypatch.setattr(script("movies"), "worm", lambda *_, **__: small_worm(2))
    monkeypatch.setattr(script("movies"), "_track", partial(script("movies")._track, project=True))
    options = SimpleNamespace(data=None, frames=2, steps=1)
    assert [0.3 < row["reused"] < 1 for row in script("movies").transfer(options)] == [True] * 2


def test_a_feature_is_timed_through_python_and_as_a_command(script, rows_from, in_process):
    (row,) = rows_from("features", "--sizes", "tiny", "--cases", "pair", "--only", "register")
    assert row["Python s"] > 0 < row["command s"]
    assert 100 < row["peak MB"] < 2048
    table = script("regenerate").Tables.features(
        SimpleNamespace(tiny=True, data=None, _script=lambda *_: [row])
    )
    assert table[2] == [
        "`register`",
        (row["Python s"], row["command s"], row["peak MB"]),
        (None,) * 3,
    ]


def test_a_device_is_compared_with_the_cpu(rows_from, monkeypatch):
    monkeypatch.setattr("itkcnnreg.compute._chosen", {})
    rows = rows_from("devices", "--size", "tiny", "--cases", "pair", "--device", "cpu")
    assert [row["feature"].split()[-1] for row in rows] == ["register", "affine", "--deformable"]
    assert max(row["from the CPU's"] + row["between runs"] for row in rows) < 1e-3


def test_the_scale_benchmark_runs_under_its_cap(rows_from):
    (row,) = rows_from("scale", "--cases", "3x512:2")
    assert row["worst px"] < 0.5
    assert 100 < row["peak MB"] < 2048
