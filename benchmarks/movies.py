"""Measure `track`: beside other programs, on real volumes, by its fit's settings, and at size."""

import argparse
import tempfile
import time
from pathlib import Path

import numpy as np
import SimpleITK as sitk
import tifffile
from isolation import isolated, peak_megabytes, run_part
from movie_cases import PREALIGNED, RAW, worm

import itkcnnreg
from itkcnnreg.benchmarking.field_peers import greedy, syn, syn_default
from itkcnnreg.core.displacement import chain, parts_of
from itkcnnreg.core.geometry import to_image
from itkcnnreg.synthetic.worm import Worm, mean_dice

PEERS = {"syn": syn_default, "greedy": greedy}
SMOOTHNESS = {"mse": (0.01, 0.1, 1.0), "ncc": (0.5, 2.0, 8.0)}
pixels = sitk.GetArrayFromImage


def peers(options: argparse.Namespace) -> list[dict]:
    """All methods are scored on the same few frames. A peer gets our rigid stage for nothing."""
    rows = []
    for neurons, prealigned in ((7, True), (7, False), (60, False)):
        made = worm(options.data, options.frames, neurons, prealigned=prealigned)
        case = {"movie": f"{neurons}, {'pre-aligned' if prealigned else 'raw'}"}
        movie, atlas = made.movie(), len(made) // 2
        some = [k for k in np.linspace(0, len(made) - 1, options.scored, dtype=int) if k != atlas]
        model = _track(made, movie, steps=options.steps).model
        for name, extra in (("no-spots", {"spots": False}), ("default", {})):
            start = time.perf_counter()
            found = _track(made, movie, model=model, **extra)
            middle = time.perf_counter()
            with tempfile.TemporaryDirectory() as folder:
                found.save(folder)
                saved = (time.perf_counter() - start) / len(made)
            figures = {"dice": _dice(made, found, some), "seconds": (middle - start) / len(made)}
            rows.append(case | {"method": name} | figures | {"with saving": saved})

        # The peers work in micrometres, on the marker less its background.
        images = [to_image(np.float32(f[..., 0] - np.median(f[..., 0])), made.grid) for f in movie]
        labels = to_image(made.labels(atlas), made.grid)
        for name, peer in PEERS.items():
            scores, seconds = [], []
            for k in some:
                rigid = sitk.Euler3DTransform(parts_of(found.transforms[k])[0])
                rigid.SetCenter(np.multiply(rigid.GetCenter(), 1000))
                rigid.SetTranslation(np.multiply(rigid.GetTranslation(), 1000))
                start = time.perf_counter()
                back = _through(peer, images[k], images[atlas], rigid.GetInverse(), options.threads)
                seconds.append(time.perf_counter() - start)
                scores.append(
                    made.dice(k, pixels(sitk.Resample(labels, back, sitk.sitkLabelLinear)))
                )
            figures = {"dice": float(np.mean(scores)), "seconds": float(np.median(seconds))}
            rows.append(case | {"method": name} | figures | {"with saving": ""})
    return rows


def nuclei(options: argparse.Namespace) -> list[dict]:
    """Landmark error in voxels, from frame 0 of the real volumes to each of the others."""
    folder = options.data / "worm" / "nuclei"
    tables = [np.loadtxt(folder / f"points_{k}.csv", delimiter=",", skiprows=1) for k in range(6)]
    points = [{int(row[0]): row[1:] for row in table} for table in tables]
    images = [itkcnnreg.read_image(folder / f"frame_{k}.tif") for k in range(6)]
    images = [sitk.VectorIndexSelectionCast(image, 0, sitk.sitkFloat32) for image in images]
    given = {"atlas": 0, "labels": folder / "points_0.csv", "steps": options.steps}
    found = itkcnnreg.track(folder, **given)
    rigid = [parts_of(each)[0] for each in found.transforms]
    methods = {
        "rigid": rigid,
        "default": found.transforms,
        "no-spots": itkcnnreg.track(folder, **given, spots=False).transforms,
    }
    for name, peer in (PEERS | {"syn-only": syn}).items():
        pairs = zip(images[1:], rigid[1:], strict=True)
        methods[name] = [None, *(_through(peer, images[0], *p, options.threads) for p in pairs)]

    def row(name: str, place) -> dict:
        figures = {"method": name}
        for title, frames in (("1, 2", (1, 2)), ("3 to 5", (3, 4, 5))):
            pairs = [(k, n) for k in frames for n in points[0] if n in points[k]]
            errors = np.array([np.linalg.norm(place(k, n) - points[k][n]) for k, n in pairs])
            figures[f"frames {title}: median"] = float(np.nanmedian(errors))
            figures[f"{title}: mean"] = float(np.nanmean(errors))
            figures[f"{title}: % within 4"] = 100 * float(np.mean(errors < 4))
            figures[f"{title}: % empty"] = 100 * float(np.isnan(errors).mean())
        return figures

    return [
        row(name, lambda k, n, t=list(transforms): t[k].TransformPoint(points[0][n].tolist()))
        for name, transforms in methods.items()
    ] + [row("default, traces.csv", lambda k, n: [found.trace(n, axis)[k] for axis in "xyz"])]


def losses(options: argparse.Namespace) -> list[dict]:
    """The network alone, after each kind of fit. A third of the frames may lend their labels."""
    made = worm(options.data, options.frames, options.neurons, prealigned=True)
    movie, atlas, rows = made.movie(), len(made) // 2, []
    lent = {k: made.labels(k) for k in {atlas, *range(1, len(made), 3)}}
    unseen = [k for k in range(len(made)) if k not in lent]
    for project in (False, True):
        settings = {"spots": False, "refine": False, "project": project}
        runs = [("shipped", "", {"steps": 0})] + [
            (loss, smoothness, {"steps": options.steps, "loss": loss, "smoothness": smoothness})
            for loss, values in SMOOTHNESS.items()
            for smoothness in values
        ]
        for loss, smoothness, fit in runs:
            row = {"mode": "2D" if project else "3D", "loss": loss, "λ": smoothness}
            for name, labels in (("unsupervised", {}), ("semi-supervised", {"labels": lent})):
                found = _track(made, movie, **settings, **fit, **labels)
                row[f"{name} dice"] = _dice(made, found, unseen)
                row[f"{name} ncc"] = float(np.mean([found.frames[k].similarity for k in unseen]))
                row[f"{name} kept"] = found.record.settings["fitted"]
            rows.append(row)
        rigid = _rigid_dice(made, found, unseen)
        rows.append(
            dict.fromkeys(row, "")
            | {"mode": row["mode"], "loss": "rigid only", "unsupervised dice": rigid}
        )
    return rows


def transfer(options: argparse.Namespace) -> list[dict]:
    """A model fitted to one movie, on another stretch of the tracks and on a generated animal."""
    source = worm(options.data, options.frames, 60)
    settings, rows = {"spots": False, "refine": False}, []
    model = _track(source, source.movie(), **settings, steps=options.steps).model
    targets = {
        "later, other brightness": worm(options.data, options.frames, 60, first=500, seed=1),
        "generated, 30 neurons": worm(None, options.frames, 30, seed=2),
    }
    for name, made in targets.items():
        movie, others = made.movie(), [k for k in range(len(made)) if k != len(made) // 2]
        runs = {
            "shipped": {"steps": 0},
            "reused": {"model": model},
            "own": {"steps": options.steps},
        }
        scores = {
            k: _dice(made, _track(made, movie, **settings, **v), others) for k, v in runs.items()
        }
        rows.append({"movie": name} | scores)
    return rows


def size(options: argparse.Namespace) -> list[dict]:
    """From a hyperstack on disk to a result folder, each in a process of its own."""
    rows = []
    for grid, count, neurons in ((RAW, options.frames, 7), (PREALIGNED, options.long, 60)):
        made = worm(options.data, count, neurons, grid=grid)
        with tempfile.TemporaryDirectory() as folder:
            planes = (p for k in range(count) for p in np.moveaxis(made.frame(k), -1, 1))
            shape = count, grid.size[2], 2, *grid.size[1::-1]
            path, layout = Path(folder, "movie.ome.tif"), {"axes": "TZCYX"}
            pages = (page for plane in planes for page in plane)
            tifffile.imwrite(path, pages, shape=shape, dtype="u2", metadata=layout, bigtiff=True)
            row = isolated("size", options.threads, _whole, made, path, options.steps)
        rows.append({"frames": count, "size": "×".join(map(str, grid.size))} | row)
    return rows


def _whole(made: Worm, path: Path, steps: int | None) -> dict:
    start, out = time.perf_counter(), path.with_name("out")
    found = _track(made, path, steps=steps)
    found.save(out)
    figures = {"minutes": (time.perf_counter() - start) / 60, "peak MB": peak_megabytes()}
    for name in ("transforms", "inverses"):
        figures[f"{name} MB"] = sum(p.stat().st_size for p in (out / name).iterdir()) / 1e6
    others = [k for k in range(len(made)) if k != found.atlas]
    return figures | {"dice": _dice(made, found, others[:: len(made) // 100 + 1])}


def _track(made: Worm, movie: object, **settings: object) -> itkcnnreg.Tracking:
    atlas = len(made) // 2
    given = {"atlas": atlas, "labels": made.labels(atlas), "spacing": made.spacing}
    return itkcnnreg.track(movie, **given | settings)


def _dice(made: Worm, found: itkcnnreg.Tracking, frames: list[int]) -> float:
    flat = found.record.dimension == 2
    truths = (made.labels(k).max(0) if flat else made.labels(k) for k in frames)
    pairs = zip((pixels(found.labels(int(k))) for k in frames), truths, strict=True)
    return float(np.mean([mean_dice(*pair) for pair in pairs]))


def neurites(options: argparse.Namespace) -> list[dict]:
    """Dice on the two real volumes that have ground-truth masks, from the third."""
    folder = options.data / "worm" / "neurites"
    frames, masks = (sorted(folder.glob(f"{kind}_*.mha")) for kind in ("frame", "mask"))
    found = itkcnnreg.track(frames, atlas=2, labels=masks[2], steps=options.steps)
    rows = []
    for k in (4, 5):
        true, carried = pixels(itkcnnreg.read_image(masks[k])), pixels(found.labels(k))
        bodies = np.isin(true, (6, 7, 8))
        parts = {"cell bodies": true * bodies, "neurites": true * ~bodies}
        dice = {name: mean_dice(carried, part) for name, part in parts.items()}
        rows.append({"frame": frames[k].stem, "status": found.frames[k].status} | dice)
    return rows


def _rigid_dice(made: Worm, found: itkcnnreg.Tracking, frames: list[int]) -> float:
    labels, scores = found.labels(found.atlas), []
    for k in frames:
        back = parts_of(found.transforms[k])[0].GetInverse()
        true = made.labels(k).max(0) if labels.GetDimension() == 2 else made.labels(k)
        scores.append(mean_dice(pixels(sitk.Resample(labels, back, sitk.sitkLabelLinear)), true))
    return float(np.mean(scores))


def _through(peer, fixed, moving, rigid: sitk.Transform, threads: int) -> sitk.Transform:
    field = peer(fixed, sitk.Resample(moving, fixed, rigid), threads)
    return chain(rigid, sitk.DisplacementFieldTransform(field))


def main() -> None:
    parts = {part.__name__: part for part in (peers, nuclei, neurites, losses, transfer, size)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=parts)
    parser.add_argument("data", nargs="?", type=Path, help="the public data; else generated worms")
    parser.add_argument("-o", "--output", type=Path, required=True)
    parser.add_argument("--frames", type=int, default=30, help="of each movie")
    parser.add_argument("--scored", type=int, default=6, help="frames that the peers register")
    parser.add_argument("--long", type=int, default=1715, help="frames of the long movie")
    parser.add_argument("--neurons", type=int, default=7, help="in the table of losses")
    parser.add_argument("--steps", type=int, default=150, help="of each fit")
    parser.add_argument("--threads", type=int, default=1)
    options = parser.parse_args()
    if options.part in ("nuclei", "neurites") and not options.data:
        parser.error(f"{options.part} needs the public data")
    run_part(parts[options.part], options, in_process=options.part == "size")


if __name__ == "__main__":
    main()
