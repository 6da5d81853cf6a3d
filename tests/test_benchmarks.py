import importlib
import json
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import SimpleITK as sitk
import tifffile
from support import bent_pair, errors_on_tissue, tilted_grid

from itkcnnreg.synthetic.sectioning import mount

FOLDER = Path(__file__).parents[1] / "benchmarks"


def rows_from(script, output, *words):
    subprocess.run([sys.executable, FOLDER / script, *map(str, words), "-o", output], check=True)
    return json.loads((output / "results.json").read_text())["rows"]


@pytest.fixture
def volume(specimen, tmp_path):
    tifffile.imwrite(tmp_path / "volume.tif", specimen[:6])
    return tmp_path / "volume.tif"


def test_the_comparison_writes_a_table_json_and_a_plot(volume, tmp_path):
    out = tmp_path / "out"
    (row,) = rows_from("compare.py", out, volume, "--methods", "default", "--cases", "jitter")
    assert row["joint px"] < 1.5
    assert row["peak MB"] > 100
    assert "| jitter | default |" in (out / "results.md").read_text()
    assert (out / "accuracy-runtime.png").read_bytes().startswith(b"\x89PNG")


def test_the_thesis_experiments_cover_each_input(volume, tmp_path):
    options = "--networks", "fcn", "--varied", "--steps", 2, "--sections", 5
    rows = rows_from("thesis.py", tmp_path / "out", volume, "--test", volume, *options)
    variants = [row["variant"] for row in rows]
    assert variants == ["centring only", "shipped", "image", "edges", "edges-otsu"]
    assert all(0.5 < row["recover NCC"] <= row["recover NCC, no outliers"] < 1 for row in rows)


@pytest.mark.parametrize(
    ("name", "module"),
    [
        ("intensities", "torch"),
        ("edges", "torch"),
        ("pystackreg", "pystackreg"),
        ("sift", "cv2"),
        ("elastix", "itk"),
    ],
)
def test_each_rival_is_wired_to_succeed(name, module, section, monkeypatch):
    library = pytest.importorskip(module)
    if name == "elastix" and not hasattr(library, "ParameterObject"):
        pytest.skip("needs the bench extra")
    monkeypatch.syspath_prepend(FOLDER)
    slides = mount(section[None].repeat(3, 0), angle=180, shift=10)
    align = importlib.import_module("contenders").CONTENDERS[name](1)
    assert slides.errors(align(slides, True)).joints.max() < 0.5


def test_the_deformable_comparison_trains_its_variants(tmp_path):
    options = "--methods", "default", "localnet-edges", "--steps", 2, "--pairs", 2
    default, variant = rows_from("deformable.py", tmp_path, *options)
    assert default["median error"] < 0.5 < variant["median error"]
    assert default["dice"] > 0.9
    assert default["folded %"] == 0


@pytest.mark.parametrize(
    ("name", "module"),
    [
        ("demons", "SimpleITK"),
        ("bspline", "SimpleITK"),
        ("syn", "ants"),
        ("greedy", "picsl_greedy"),
    ],
)
def test_each_deformable_peer_is_wired_to_succeed(name, module, monkeypatch):
    pytest.importorskip(module)
    monkeypatch.syspath_prepend(FOLDER)
    fixed, moving, truth = bent_pair(tilted_grid((120, 130)), sitk.Euler2DTransform())
    field = importlib.import_module("field_peers").PEERS[name](fixed, moving, 1)
    before = errors_on_tissue(sitk.Euler2DTransform(), truth, fixed).mean()
    assert (
        errors_on_tissue(sitk.DisplacementFieldTransform(field), truth, fixed).mean() < before / 3
    )


def test_the_movie_benchmark_reuses_a_model(monkeypatch):
    monkeypatch.syspath_prepend(FOLDER)
    options = SimpleNamespace(data=None, frames=2, steps=1)
    assert [
        0.3 < row["reused"] < 1 for row in importlib.import_module("movies").transfer(options)
    ] == [True] * 2


def test_the_scale_benchmark_runs_under_its_cap(tmp_path):
    (row,) = rows_from("scale.py", tmp_path, "--cases", "3x512:2")
    assert row["worst px"] < 0.5
    assert row["peak MB"] < 2048
