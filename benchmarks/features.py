"""The time of every feature through Python and as a command, and its memory, on all cores."""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
import time
from contextlib import chdir
from pathlib import Path
from typing import NamedTuple

import feature_cases
from tables import write_results

import itkcnnreg
from itkcnnreg.benchmarking.isolation import Isolated

ROOT = Path(__file__).resolve().parents[1]
SIZES = "tiny", "small", "large"
# Run by a small process of its own, since a child's peak memory starts from its parent's.
_TIMER = """
import resource, subprocess, sys, time
start = time.perf_counter()
subprocess.run(sys.argv[1:], check=True, stdout=subprocess.DEVNULL)
print(time.perf_counter() - start, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss // 1024)
"""


class Feature(NamedTuple):
    command: str
    inputs: str  # in the case's folder, where "result" is what its first feature wrote
    options: dict = {}  # noqa: RUF012
    output: str | None = "out"
    large: bool = True

    @property
    def name(self) -> str:
        return " ".join([self.command, *self._options()])

    def words(self) -> list[str]:
        writing = ["-o", self.output] if self.output else []
        return [*self.command.split(), *self.inputs.split(), *self._options(), *writing]

    def _options(self) -> list[str]:
        named = ((f"--{name.replace('_', '-')}", value) for name, value in self.options.items())
        return [word for name, v in named for word in ([name] if v is True else [name, str(v)])]


_PAIR, _FIELD = "fixed.nii.gz moving.nii.gz", {"deformable": True}
_LABELS = {f"{role}_labels": f"{role}_labels.nii.gz" for role in ("fixed", "moving")}
_OF_PAIRS = [
    Feature("register", _PAIR),
    Feature("register", _PAIR, {"transform": "affine"}),
    Feature("register", _PAIR, _FIELD),
    Feature("verify", f"{_PAIR} result/transforms/0000.tfm", output=None),
    Feature("apply", "result moving_labels.nii.gz", output="out.nii.gz"),
    Feature("evaluate", "result", _LABELS, None),
]
# Each function of `feature_cases`: what it makes; its tiny, small and large size; the features.
CASES = {
    "sections": (
        "{} colour sections of 300²",
        (6, 16, 125),
        [
            Feature("align", "images"),
            Feature("align", "images", {"transform": "affine"}),
            Feature("align", "images", _FIELD),
            Feature("align", "images", {"reference_volume": "volume.tif"}),
            Feature("align", "images", {"method": "mattes"}, large=False),
            Feature("finish", "result"),
            Feature("finish", "result", {"exclude": 2}),
            Feature("apply", "result labels", output="out.nii.gz"),
            Feature("score", "result", output=None),
            Feature("train rigid", "volume.tif", {"steps": 5}, "out.safetensors", False),
            Feature("train deformable", "volume.tif", {"steps": 5}, "out.safetensors", False),
        ],
    ),
    "nissl": (
        "the 68 Nissl sections",
        (None, None, ""),
        [Feature("align", "images"), Feature("finish", "result", {"grey": True})],
    ),
    "slides": (
        "two colour slides of {}²",
        (None, 2048, 6000),
        [
            Feature("align", "images"),
            Feature("finish", "result"),
            Feature("finish", "result", {"format": "ome.tif"}),
            Feature("finish", "result", {"format": "ome.zarr"}),
        ],
    ),
    "pair": ("a pair of {}²", (128, 256, 2048), _OF_PAIRS),
    "volumes": ("a pair of {}³", (None, 48, 128), _OF_PAIRS),
    "group": (
        "{} images of 256²",
        (None, 3, 10),
        [
            Feature("register", "fixed.nii.gz images"),
            Feature("template", "images"),
            Feature("benchmark", "images", {"methods": "learned", "repeats": 1}, large=False),
        ],
    ),
    "movie": (
        "{} frames of 96×88×18",
        (None, 10, 40),
        [Feature("track", "movie.tif", {"atlas": 0, "labels": "labels.tif"})],
    ),
}


def through_python(folder: Path, feature: Feature) -> float:
    """The seconds of the same job, from files to files, in a process that has the libraries."""
    with chdir(folder):
        return timed(feature)


def timed(feature: Feature) -> float:
    for name in itkcnnreg.__all__:
        getattr(itkcnnreg, name)
    inputs, options, output = feature.inputs.split(), dict(feature.options), feature.output
    name, start = feature.command.replace(" ", "_"), time.perf_counter()
    if name == "finish":
        saving = {"format": options.pop("format", "nii.gz")}
        itkcnnreg.load(*inputs).finish(**options).save(output, **saving)
    elif name == "register" and inputs[1] == "images":
        for k, result in enumerate(itkcnnreg.register_many(*inputs)):
            result.save(f"{output}/{k}")
    elif name in ("align", "register", "template", "track"):
        getattr(itkcnnreg, name.replace("align", "align_stack"))(*inputs, **options).save(output)
    else:
        getattr(itkcnnreg, name)(*inputs, *filter(None, [output]), **options)
    return time.perf_counter() - start


def as_command(folder: Path, feature: Feature, checkout: Path) -> tuple[float, int]:
    """Seconds and peak megabytes. The first result in a folder is kept for later features."""
    clear(folder)
    words = sys.executable, "-c", _TIMER, sys.executable, "-m", "itkcnnreg", *feature.words()
    settings = os.environ | {"PYTHONPATH": str(checkout.resolve())}
    said = subprocess.run(words, cwd=folder, env=settings, check=True, stdout=subprocess.PIPE)
    if not (folder / "result").exists():
        (folder / "out").rename(folder / "result")
    clear(folder)
    seconds, peak = said.stdout.split()
    return float(seconds), int(peak)


def clear(folder: Path) -> None:
    for path in folder.glob("out*"):
        shutil.rmtree(path) if path.is_dir() else path.unlink()


def measure(case: str, size: object, large: bool, options: argparse.Namespace, python: Isolated):
    """A row for each feature. Each checkout has a copy of the files, and they take turns."""
    title, _, features = CASES[case]
    checkouts = {"": ROOT} | ({"beside ": options.beside} if options.beside else {})
    wanted = [f for f in features if not options.only or f.name in options.only]
    with tempfile.TemporaryDirectory() as temporary:
        folders = {key: Path(temporary, f"{key}case") for key in checkouts}
        folders[""].mkdir()
        getattr(feature_cases, case)(folders[""], size or options.data)
        for key in [*checkouts][1:]:
            shutil.copytree(folders[""], folders[key], symlinks=True)
        for key in checkouts if features[0] not in wanted else ():
            as_command(folders[key], features[0], checkouts[key])
        for feature in (each for each in wanted if each.large or not large):
            row = {"case": case, "input": title.format(size), "feature": feature.name}
            runs = [
                {key: as_command(folders[key], feature, path) for key, path in checkouts.items()}
                for _ in range(options.repeats)
            ]
            for key in checkouts:
                row[f"{key}command s"], row[f"{key}peak MB"] = min(run[key] for run in runs)
            if options.beside:
                row["ratio"] = row["beside command s"] / row["command s"]
            else:
                row["Python s"] = python.call(None, through_python, folders[""], feature)
            print(*(f"{v:.2f}" if isinstance(v, float) else v for v in row.values()), sep=" | ")
            yield row | {"large": large}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("-o", "--output", type=Path, required=True)
    parser.add_argument("--data", type=Path, help="the public data, for the Nissl sections")
    parser.add_argument("--cases", nargs="+", choices=CASES, default=[*CASES])
    parser.add_argument("--only", nargs="+", help="these features, such as 'finish --grey'")
    parser.add_argument("--sizes", nargs="+", choices=SIZES, default=SIZES[1:])
    parser.add_argument("--beside", type=Path, help="another checkout, in place of Python's times")
    parser.add_argument("--repeats", type=int, default=1, help="of which the quickest counts")
    options, rows = parser.parse_args(), []
    with Isolated(int(os.environ.get("OMP_NUM_THREADS", len(os.sched_getaffinity(0))))) as python:
        for case, name in ((case, name) for case in options.cases for name in options.sizes):
            size = CASES[case][1][SIZES.index(name)]
            if size or (size == "" and options.data):
                rows += measure(case, size, name == "large", options, python)
                write_results(options.output, vars(options), rows)


if __name__ == "__main__":
    main()
