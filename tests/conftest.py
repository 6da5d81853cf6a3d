import os
import pickle
import sys
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest
import SimpleITK as sitk
import tifffile
from PIL import Image
from support import Scene, bent_pair, oblique_volume, small_worm, tilted_grid, turn_about_slices

import itkcnnreg
from itkcnnreg.cli import main
from itkcnnreg.synthetic.sectioning import mount
from itkcnnreg.synthetic.specimen import larva


def pytest_configure():
    """Two processes run the tests, so the workers that are about to start get a thread each."""
    for name in ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "ITK_GLOBAL_DEFAULT_NUMBER_OF_THREADS"):
        os.environ.setdefault(name, "1")


@pytest.fixture
def run_command(monkeypatch, capsys):
    """Run the program; return what it printed, or raise SystemExit with its message."""

    def run(*words):
        monkeypatch.setattr(sys, "argv", ["itkcnnreg", *map(str, words)])
        monkeypatch.setattr("signal.signal", lambda *_: None)
        try:
            main.run()
        except SystemExit as stop:
            if stop.code:
                raise
        return capsys.readouterr().out

    return run


@pytest.fixture(scope="session")
def shared() -> Path:
    """Public evaluation data, kept beside the checkout and not in it."""
    folder = Path(__file__).resolve().parents[2] / "shared" / "data"
    if not folder.is_dir():
        pytest.skip("no ../shared/data beside the checkout")
    return folder


@pytest.fixture(scope="session", params=[2, 3], ids=["2D", "3D"])
def dimension(request):
    return request.param


@pytest.fixture(scope="session")
def scene(dimension):
    return Scene(dimension)


@pytest.fixture(scope="session")
def filled(dimension):
    """A scene whose tissue reaches every edge of the image."""
    return Scene(dimension, filled=True)


@pytest.fixture(scope="session")
def specimen():
    """24 neighbouring planes, 128 pixels wide, from 0 to 1."""
    return larva(48, 128)[8:32]


@pytest.fixture(scope="session")
def section():
    """One plane of 160 × 160 pixels, from 0 to 1."""
    return larva(10, 160)[3]


@pytest.fixture(scope="session")
def rough(specimen):
    """Dusty colour slides at any angle; the one at index 16 is blank."""
    return mount(specimen, angle=180, shift=10, damaged=True)


@pytest.fixture(scope="session")
def scans(rough, tmp_path_factory):
    """The rough slides as files of differing sizes, numbered in tens without 100."""
    folder = tmp_path_factory.mktemp("scans")
    numbers = [n for n in range(10, 260, 10) if n != 100]
    for index, (number, image) in enumerate(zip(numbers, rough.images, strict=True)):
        Image.fromarray(image[: 128 - index % 3, : 128 - index % 4]).save(folder / f"s{number}.png")
    return folder


@pytest.fixture(scope="session")
def result(scans, tmp_path_factory):
    """The result folder of the scans, with pixels of 2 µm and sections of 10 µm."""
    folder = tmp_path_factory.mktemp("results") / "out"
    itkcnnreg.align_stack(scans, spacing=(0.002, 0.002, 0.01)).save(folder)
    return folder


@pytest.fixture(scope="session", params=[2, 3], ids=["2D", "3D"])
def bent(request, tmp_path_factory):
    """A turned and distorted pair on awkward geometry, as files, and its deformable result."""
    grid = tilted_grid((120, 150)) if request.param == 2 else oblique_volume()
    turn = sitk.Euler2DTransform(grid.centre, 2.0, (3, -2))
    fixed, moving, truth = bent_pair(
        grid, turn if request.param == 2 else turn_about_slices(grid, 130, 6), 5 / request.param
    )
    folder = tmp_path_factory.mktemp("bent")
    sitk.WriteImage(fixed, folder / "fixed.mha")
    sitk.WriteImage(moving, folder / "moving.mha")
    found = itkcnnreg.register(folder / "fixed.mha", folder / "moving.mha", deformable=True)
    found.save(folder / "out", fields=True, inverses=True)
    return SimpleNamespace(
        grid=grid, fixed=fixed, moving=moving, truth=truth, result=found, folder=folder
    )


@pytest.fixture(scope="session")
def tracked(tmp_path_factory):
    """A worm as a folder of oblique volumes with uncalibrated labels, and its result."""
    worm, folder = small_worm(8), tmp_path_factory.mktemp("worm")
    grid = replace(oblique_volume(), size=worm.grid.size, spacing=worm.spacing, origin=(0.3, -1, 2))
    (folder / "frames").mkdir()
    files = [folder / "frames" / f"t{index}.mha" for index in range(len(worm))]
    for index, file in enumerate(files):
        sitk.WriteImage(grid.place(sitk.GetImageFromArray(worm.frame(index), True)), file)
    tifffile.imwrite(folder / "atlas.tif", worm.labels(0))
    found = itkcnnreg.track(folder / "frames", atlas=0, labels=folder / "atlas.tif", steps=2)
    found.save(folder / "out")
    return SimpleNamespace(worm=worm, files=files, result=found, folder=folder, out=folder / "out")


@pytest.fixture
def in_process(monkeypatch):
    """A benchmark's methods run here, which saves their imports. The list gets each timed run."""
    runs = []

    def call(self, timeout, task, *arguments):
        self._pool = SimpleNamespace(shutdown=lambda **_: None)
        runs.extend([arguments] * (task.__name__ == "_timed"))
        return task(*pickle.loads(pickle.dumps(arguments)))

    monkeypatch.setattr("itkcnnreg.benchmarking.isolation.Isolated.call", call)
    return runs
