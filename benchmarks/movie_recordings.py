"""Measure `track` on real recordings: beside suite2p, at length, by known points, and run again."""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import SimpleITK as sitk
import tifffile
import torch
from isolation import isolated, peak_megabytes, run_part
from movie_cases import worm
from scipy import ndimage as ndi
from scipy.interpolate import RegularGridInterpolator

import itkcnnreg
from itkcnnreg.synthetic.worm import mean_dice

pixels = sitk.GetArrayFromImage


def shaking(options: argparse.Namespace) -> list[dict]:
    """From an array in memory to the motion of each frame. suite2p also moves the pixels,
    so ours is timed with that too."""
    rows, raw = [], tifffile.imread(options.data / "movies" / "two_photon.tif")
    still = tifffile.imread(options.data / "movies" / "still.tif").astype(np.uint16)
    count = options.frames or 200
    cases = {
        "256×128": _shaken(raw, raw.shape[1:], count),
        "512×512": _shaken(raw, (512, 512), count),
        "still, 64×64": (still, np.zeros((len(still), 3))),
    }
    itkcnnreg.track(still[:4])  # to load the libraries
    for name, (frames, motion) in cases.items():
        points = np.mgrid[0.2:0.81:0.15, 0.2:0.81:0.15].reshape(2, -1).T * frames.shape[:0:-1]
        true = np.array([_moves(each, points, frames.shape[1]) for each in motion])
        start = time.process_time()
        found = itkcnnreg.track(frames, atlas=0)
        seconds = [time.process_time() - start]
        for index in range(len(frames)):
            found.resample(index)
        seconds.append(time.process_time() - start)
        moves = [[t.TransformPoint(p) for p in points.tolist()] for t in found.transforms] - points
        methods = {"itkcnnreg": (moves, *seconds)}
        for block in (None, 64, 128):
            if find_spec("suite2p") and min(frames.shape[1:]) > (block or 0):  # two blocks a side
                methods[f"suite2p, {f'blocks of {block}' if block else 'rigid'}"] = _suite2p(
                    frames, points, block
                )
        for method, (moves, *seconds) in methods.items():
            errors = np.linalg.norm(moves - true - np.median(moves - true, 0), axis=2).mean(1)
            row = {"movie": name, "method": method, "px": errors.mean(), "worst": errors.max()}
            times = zip(("ms a frame", "with pixels"), seconds, strict=True)
            rows.append(row | {title: 1000 * each / len(frames) for title, each in times})
    return rows


def _suite2p(frames: np.ndarray, points: np.ndarray, block: int | None) -> tuple:
    from suite2p import default_settings
    from suite2p.registration import nonrigid, registration_wrapper

    settings = default_settings()["registration"] | {"nonrigid": bool(block)}
    settings |= {"block_size": (block, block)} if block else {}
    copy, start = frames.astype(np.int16), time.process_time()
    found = registration_wrapper(copy, settings=settings, device=torch.device("cpu"))
    seconds = time.process_time() - start
    moves = np.c_[found["xoff"], found["yoff"]][:, None] + 0 * points
    if block:
        rows, columns, *_ = nonrigid.make_blocks(*frames.shape[1:], block_size=(block, block))
        centres = [np.unique(np.mean(each, 1)) for each in (rows, columns)]
        blocks = np.stack([found["xoff1"].T, found["yoff1"].T], 2)
        blocks = blocks.reshape(*map(len, centres), len(frames), 2)
        within = np.clip(points[:, ::-1], *np.transpose([each[[0, -1]] for each in centres]))
        single = [k for k, each in enumerate(centres) if len(each) == 1]
        for axis in single:
            centres[axis], blocks = centres[axis] + [0, 1], blocks.repeat(2, axis)
        moves = moves + RegularGridInterpolator(centres, blocks)(within).swapaxes(0, 1)
    return moves, seconds, seconds


def _shaken(raw: np.ndarray, shape: tuple[int, int], count: int) -> tuple[np.ndarray, np.ndarray]:
    """A real movie's mean, mirrored out to `shape`, with shifts, the shear of a line scan and noise
    of half the real one's size. Returns the frames and each one's shift and shear."""
    rng, mean = np.random.default_rng(1), ndi.gaussian_filter(raw.mean(0), 0.8)
    photon = np.diff(raw[:2].astype(float), axis=0).var() / 8 / mean.mean()
    mean = np.pad(
        mean, [(0, max(n - m, 0)) for n, m in zip(shape, mean.shape, strict=True)], "symmetric"
    )
    # So that the mirrored copies differ from one another.
    mean = ndi.spline_filter(
        mean[: shape[0], : shape[1]]
        * np.exp(0.3 * ndi.gaussian_filter(rng.normal(size=shape), 3) * 10)
    )
    motion = rng.normal(0, 3, (count, 3)) * (np.arange(count) > 0)[:, None]
    y, x = np.indices(shape)
    frames = np.empty((count, *shape), np.uint16)
    for frame, (dx, dy, shear) in zip(frames, motion, strict=True):
        places = [y - dy, x - dx - shear * ((y - dy) / shape[0] - 0.5)]
        light = ndi.map_coordinates(mean, places, mode="mirror", prefilter=False).clip(0)
        frame[:] = rng.poisson(light / photon) * photon
    return frames, motion


def _moves(motion: np.ndarray, points: np.ndarray, height: int) -> np.ndarray:
    return motion[:2] + np.outer(points[:, 1] / height - 0.5, [motion[2], 0])


def memory(options: argparse.Namespace) -> list[dict]:
    """From a TIFF on disk to a result folder, each length in a process of its own."""
    raw, rows = tifffile.imread(options.data / "movies" / "two_photon.tif"), []
    frames = _shaken(raw, (96, 96), 200)[0]
    for count in (2000, 20_000):
        with tempfile.TemporaryDirectory() as folder:
            path, planes = Path(folder, "movie.tif"), (frames[k % 200] for k in range(count))
            tifffile.imwrite(
                path, planes, shape=(count, 96, 96), dtype="u2", metadata={"axes": "TYX"}
            )
            rows.append({"frames": count} | isolated("memory", options.threads, _whole, path))
    return rows


def _whole(path: Path) -> dict:
    start = time.process_time()
    found = itkcnnreg.track(path)
    middle = time.process_time()
    found.save(path.with_name("out"))
    seconds = {"s to register": middle - start, "s to save": time.process_time() - middle}
    return seconds | {"peak MB": peak_megabytes()}


def activity(options: argparse.Namespace) -> list[dict]:
    """The share of a cell's added light that is left in the registered movie; and, for the fly, how
    well each channel's frames correlate with the others' mean. Only the first is matched on."""
    rows, folder = [], options.data / "movies"
    for name in ("still", "two_photon", "fly"):
        movie = tifffile.imread(folder / f"{name}.tif").astype(np.float32)
        movie = np.moveaxis(movie, 1, -1) if movie.ndim == 4 else movie[..., None]
        found = itkcnnreg.track(movie, atlas=0)
        moved = _registered(found, movie.shape)
        row = {"movie": name, "motion": found.motion, "flagged": len(found.flagged)}
        row |= {"before": _match(movie), "after": _match(moved)}

        rng, (y, x) = np.random.default_rng(0), np.indices(movie.shape[1:3])
        lit, cells = movie.copy(), []
        for index in range(1, len(movie), len(movie) // 8):
            centre = rng.uniform(0.25, 0.75, 2) * movie.shape[2:0:-1]
            there = found.transforms[index].TransformPoint(centre.tolist())
            glow, home = (np.exp(-((x - a) ** 2 + (y - b) ** 2) / 12) for a, b in (there, centre))
            lit[index, ..., 0] += 3 * movie[..., 0].mean() * glow
            cells.append((index, home > 0.3, 3 * movie[..., 0].mean() * home[home > 0.3].mean()))
        rise = (_registered(itkcnnreg.track(lit, atlas=0), movie.shape) - moved)[..., 0]
        kept = [rise[index][cell].mean() / added for index, cell, added in cells]
        rows.append(row | {"kept": float(np.mean(kept)), "least kept": float(min(kept))})
    return rows


def _registered(found: itkcnnreg.Tracking, shape: tuple[int, ...]) -> np.ndarray:
    return np.reshape([pixels(found.resample(k)) for k in range(shape[0])], shape)


def _match(movie: np.ndarray) -> list[float]:
    smooth = ndi.gaussian_filter(movie, (0, 1.5, 1.5, 0))[:, 16:-16, 16:-16]
    channels = np.moveaxis(smooth, -1, 0).reshape(movie.shape[-1], len(movie), -1)
    means = (np.mean([np.corrcoef(f, c.sum(0) - f)[0, 1] for f in c]) for c in channels)
    return [round(float(each), 3) for each in means]


def identity(options: argparse.Namespace) -> list[dict]:
    """Labels from one frame against the true points of the others, in pixels."""
    crawl, folder = options.data / "movies", options.data / "worm" / "nuclei"
    path = np.loadtxt(crawl / "crawl.csv", delimiter=",", skiprows=1)
    tables = [np.loadtxt(folder / f"points_{k}.csv", delimiter=",", skiprows=1) for k in range(3)]
    cases = {
        "crawl": (crawl / "crawl.tif", [np.c_[1, [row[1:]]] for row in path], [0], 6),
        "nuclei": (folder, tables, range(3), 5),
    }
    rows = []
    for name, (movie, true, atlases, limit) in cases.items():
        errors, axes = [], "xyz"[: true[0].shape[1] - 1]
        for atlas in atlases:
            with tempfile.TemporaryDirectory() as work:
                start, header = Path(work, "start.csv"), ",".join(["label", *axes])
                np.savetxt(start, true[atlas], "%g", ",", header=header, comments="")
                found = itkcnnreg.track(movie, atlas=atlas, labels=start)
            errors += [
                np.linalg.norm([found.trace(label, axis)[index] for axis in axes] - np.array(point))
                for index, table in enumerate(true)
                for label, *point in table
                if index != atlas and label in true[atlas][:, 0]
            ]
        shares = np.less_equal(errors, limit), np.isnan(errors), np.greater(errors, limit)
        row = {"movie": name, "motion": found.motion, "points": len(errors)}
        rows.append(
            row
            | {
                f"% {k}": 100 * v.mean()
                for k, v in zip(("right", "lost", "wrong"), shares, strict=True)
            }
        )
    return rows


def command(options: argparse.Namespace) -> list[dict]:
    """Sixty drawn neurons from the command to the result folder, and again with two swapped."""
    made, rows = worm(options.data, options.frames or 300, 60), []
    atlas, spacing = len(made) // 2, ",".join(map(str, made.grid.spacing)) + "um"
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        stack = np.moveaxis(made.movie(), -1, 2)
        tifffile.imwrite(folder / "movie.tif", stack, imagej=True, metadata={"axes": "TZCYX"})
        tifffile.imwrite(folder / "atlas.tif", made.labels(atlas))
        a, b = (",".join(map(str, each)) for each in made.grid.to_index(made.points[atlas + 9, :2]))
        (folder / "swap.csv").write_text(
            f"frame,label,x,y,z\n{atlas + 9},1,{b}\n{atlas + 9},2,{a}\n"
        )
        words = f"track movie.tif --atlas {atlas} --labels atlas.tif --spacing {spacing} -o out"
        for run, more in (("first", ""), ("corrected", "--corrections swap.csv --overwrite")):
            before = sum(os.times()[2:4])
            line = f"-m itkcnnreg {words} --threads {options.threads} {more}".split()
            subprocess.run([sys.executable, *line], cwd=folder, check=True)
            seconds, found = sum(os.times()[2:4]) - before, itkcnnreg.load(folder / "out")
            some = range(0, len(made), 10)
            dice = np.mean([mean_dice(pixels(found.labels(k)), made.labels(k)) for k in some])
            rows.append({"run": run, "s": seconds, "s a frame": seconds / len(made), "dice": dice})
    return rows


def main() -> None:
    parts = {part.__name__: part for part in (shaking, memory, activity, identity, command)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=parts)
    parser.add_argument("data", type=Path, help="the public data")
    parser.add_argument("-o", "--output", type=Path, required=True)
    parser.add_argument("--frames", type=int, help="of a shaken movie (200) or the command's (300)")
    parser.add_argument("--threads", type=int, default=1)
    options = parser.parse_args()
    run_part(parts[options.part], options, in_process=options.part == "memory")


if __name__ == "__main__":
    main()
