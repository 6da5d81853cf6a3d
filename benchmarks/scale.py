"""Memory, growth and precision at the sizes that scanners produce, under a cap on memory."""

import argparse
import os
import resource
import tempfile
import time
from pathlib import Path

import numpy as np
import tifffile
from isolation import isolated, peak_megabytes
from slide import Slide
from tables import write_results

import itkcnnreg
from itkcnnreg.core.geometry import move
from itkcnnreg.core.models import to_matrix
from itkcnnreg.libraries import load_quickly

_KINDS = 25  # different files; a longer series links to them in turn
_TILE = 512


def write_series(folder: Path, count: int, side: int) -> list[np.ndarray]:
    """RGB scans of one specimen, and their poses. From 4,096 pixels they are tiled pyramids."""
    slide, steps = Slide(side), [4**k for k in range(4) if side >= 4096 or not k]
    poses = [slide.pose(index % _KINDS) for index in range(count)]
    for index, pose in enumerate(poses):
        path = folder / f"s{index}.tif"
        if index >= _KINDS:
            os.link(folder / f"s{index % _KINDS}.tif", path)
            continue
        with tifffile.TiffWriter(path, bigtiff=True) as file:
            for step in steps:
                size, tile = side // step, _TILE if side >= 4096 else side
                corners = ((x, y) for y in range(0, size, tile) for x in range(0, size, tile))
                file.write(
                    (slide.draw(pose, (x, y, x + tile, y + tile), step) for x, y in corners),
                    shape=(size, size, 3),
                    dtype=np.uint8,
                    photometric="rgb",
                    tile=(tile, tile) if side >= 4096 else None,
                    compression="jpeg" if side >= 4096 else None,
                    subifds=len(steps) - 1 if step == 1 else None,
                    subfiletype=int(step > 1),
                )
    return poses


def measure(folder: Path, poses: list[np.ndarray], side: int, format: str, cap: float) -> dict:
    resource.setrlimit(resource.RLIMIT_DATA, (int(cap * 2**30),) * 2)
    load_quickly()  # as the command does
    align, start = itkcnnreg.align_stack, time.perf_counter()  # loading is not timed
    stack = align(folder)
    middle = time.perf_counter()
    stack.save(folder / "out", format=format)
    end = time.perf_counter()
    placed = np.linalg.inv([to_matrix(each) for each in stack.transforms]) @ poses
    points = np.array([[0.2, 0.2], [0.8, 0.2], [0.2, 0.8], [0.8, 0.8]]) * side
    steps = np.diff([move(each, points) for each in placed], axis=0)
    joints = np.linalg.norm(steps, axis=2).mean(1)
    return {
        "align s": middle - start,
        "write s": end - middle,
        "s a section": (end - start) / len(poses),
        "peak MB": peak_megabytes(),
        "joint px": float(np.median(joints)),
        "worst px": float(joints.max()),
    }


def main() -> None:
    cases = ["125x1024:2", "1250x1024:2", "2000x1024:2", "6x4096:2", "3x20000:4"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("-o", "--output", type=Path, required=True)
    parser.add_argument("--cases", nargs="+", default=cases, help="SECTIONSxSIDE:CAP, in GiB")
    parser.add_argument("--format", default="nii.gz")
    parser.add_argument("--threads", type=int, default=1)
    options = parser.parse_args()

    rows = []
    for case in options.cases:
        count, side, cap = case.replace("x", ":").split(":")
        with tempfile.TemporaryDirectory() as folder:
            poses = write_series(Path(folder), int(count), int(side))
            arguments = Path(folder), poses, int(side), options.format, float(cap)
            row = isolated(case, options.threads, measure, *arguments)
        rows.append({"sections": int(count), "side": int(side), "cap GiB": float(cap)} | row)
        write_results(options.output, vars(options), rows)
    print((options.output / "results.md").read_text(encoding="utf-8"))


if __name__ == "__main__":
    main()
