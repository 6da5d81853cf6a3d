"""Each job on the CPU and on a GPU in turn: its times, and how far its results differ."""

import argparse
import tempfile
from contextlib import chdir
from pathlib import Path

import feature_cases
import features
import numpy as np
from tables import write_results

import itkcnnreg

_COMPUTING = "align", "register", "track"
_CASES = "sections", "nissl", "pair", "volumes", "movie"


def landings(result: Path) -> np.ndarray:
    """Where each transform takes points from the middle of the aligned image, in its pixels."""
    found = itkcnnreg.load(result)
    grid = found.record.canvas
    shares = np.random.default_rng(0).uniform(0.25, 0.75, (50, len(grid.size)))
    points = grid.to_physical(shares * grid.size).tolist()
    moved = [[*map(each.TransformPoint, points)] for each in found.transforms]
    return np.divide(moved, min(grid.spacing))


def run(feature: features.Feature, device: str) -> tuple[float, np.ndarray]:
    itkcnnreg.configure(device=device)
    features.clear(Path())
    seconds = features.timed(feature)
    return seconds, landings(Path("out"))


def measure(feature: features.Feature, gpu: str) -> dict:
    """Each device runs twice, and the second is timed, since the first loads its kernels."""
    _, (cpu_s, wanted), (_, first), (gpu_s, found) = (
        run(feature, device) for device in ("cpu", "cpu", gpu, gpu)
    )
    row = {"feature": feature.name, "CPU s": cpu_s, "GPU s": gpu_s}
    for name, other in (("from the CPU's", wanted), ("between runs", first)):
        row[name] = float(np.linalg.norm(found - other, axis=-1).mean(1).max())
    return row


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("-o", "--output", type=Path, required=True)
    parser.add_argument("--data", type=Path, help="the public data, for the Nissl sections")
    parser.add_argument("--cases", nargs="+", choices=_CASES, default=_CASES)
    parser.add_argument("--size", choices=features.SIZES, default="large")
    parser.add_argument("--device", default="cuda")
    options, rows = parser.parse_args(), []
    output, data = options.output.absolute(), options.data and options.data.absolute()
    for case in options.cases:
        title, sizes, listed = features.CASES[case]
        size = sizes[features.SIZES.index(options.size)]
        listed = [each for each in listed if each.command in _COMPUTING and each.large]
        if not (size or (size == "" and data)):
            continue
        with tempfile.TemporaryDirectory() as folder, chdir(folder):
            getattr(feature_cases, case)(Path(folder), size or data)
            for feature in listed:
                rows.append({"input": title.format(size)} | measure(feature, options.device))
                print(*rows[-1].values(), sep=" | ", flush=True)
                write_results(output, vars(options), rows)


if __name__ == "__main__":
    main()
