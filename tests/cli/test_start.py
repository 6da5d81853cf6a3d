"""What a command loads, as a process of its own."""

import json
import os
import re
import shutil
import subprocess
import sys

import itkcnnreg

_SEVERAL = """
import json, sys
from itkcnnreg.cli.main import app
for words in json.loads(sys.argv[1]):
    app(words, standalone_mode=False)
    assert "torch" not in sys.modules, words
"""


def test_only_what_matches_images_loads_torch(result, scans, bent, tmp_path):
    own = shutil.copytree(result, tmp_path / "own")
    itkcnnreg.load_model().save(own / "model.safetensors")
    (table := tmp_path / "points.csv").write_text("x,y,z\n1,2,3\n")
    out, pair, shared = tmp_path / "out", bent.folder / "out", ["--threads", 1, "--device", "cpu"]
    stack = [
        *([*command, "--help"] for command in ([], ["align"], ["train", "rigid"])),
        ["finish", own, "-o", out, "--crop", "tissue", "--even", "--grey", "--rotate", 9, *shared],
        ["apply", out, scans, "-o", tmp_path / "stack.mha", *shared],
        ["apply", out, table, "-o", tmp_path / "back.csv", "--inverse", "--units", "px"],
    ]
    commands = [
        *stack * (len(bent.grid.size) == 2),
        ["apply", pair, bent.folder / "moving.mha", "-o", tmp_path / "pair.mha"],
        ["evaluate", pair, *shared],
    ]
    words = json.dumps([[*map(str, each)] for each in commands])
    subprocess.run([sys.executable, "-c", _SEVERAL, words], check=True)
    assert not out.exists() or itkcnnreg.load_model(out / "model.safetensors").kind == "rigid"


def test_a_command_loads_little_of_monai_and_leaves_with_its_status(scans, tmp_path):
    files = [scans / f"s{number}.png" for number in (160, 170, 180)]  # the last is blank
    words = "-v", "-m", "itkcnnreg", "align", *files, "-o", tmp_path / "out", "--strict"
    shown = os.environ | {"OMP_DISPLAY_ENV": "verbose"}
    done = subprocess.run([sys.executable, *words], capture_output=True, text=True, env=shown)
    assert {*re.findall(r"GOMP_SPINCOUNT = '(\d+)'", done.stderr)} <= {"2000"}
    assert (done.returncode, done.stdout.splitlines()[-1][:14]) == (3, "1 needs a look")
    assert "import 'monai.networks.blocks.convolutions'" in done.stderr
    for unused in ("monai.transforms", "pandas", "pydicom", "h5py"):
        assert f"import '{unused}'" not in done.stderr


def test_what_is_put_off_or_hidden_still_works():
    program = """
from itkcnnreg.libraries import load_quickly
load_quickly()
import numpy.testing, torch, itkcnnreg
from monai.networks.layers import Conv
from monai.losses import DiceLoss
for name in "voxelmorph-2d", "resnet50":
    itkcnnreg.load_model(name)
numpy.testing.assert_equal(DiceLoss()(*torch.ones(2, 1, 1, 4, 4)).item(), 0)
import skimage.data
"""
    subprocess.run([sys.executable, "-c", program], check=True)


def test_a_command_without_standard_output_leaves_quietly():
    program = "import sys; sys.stdout = None; import itkcnnreg.__main__"  # as under pythonw
    done = subprocess.run([sys.executable, "-c", program, "--help"], capture_output=True)
    assert (done.returncode, done.stderr) == (0, b"")
