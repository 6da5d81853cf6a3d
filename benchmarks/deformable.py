"""Compare deformable methods on pairs: Dice, landmark error, folding, time and peak memory."""

import argparse
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import SimpleITK as sitk
from field_cases import SETS, Pair
from field_peers import PEERS
from isolation import isolated, peak_megabytes
from tables import write_results

import itkcnnreg
from itkcnnreg.core.displacement import chain, jacobian
from itkcnnreg.core.geometry import Grid
from itkcnnreg.core.grey import to_grey
from itkcnnreg.core.image import MaskedImage, working_grid
from itkcnnreg.stages import Deformable
from itkcnnreg.stages.deformable import export
from itkcnnreg.stages.stage import Pair as Images

OURS = {
    "rigid": {},
    "default": {"deformable": True},
    "network": {"deformable": True, "refine": False},
}
TRAINED = {
    network + suffix: {"network": network, "input": kind}
    for network in ("voxelmorph", "localnet")
    for suffix, kind in (("", "image"), ("-edges", "edges"))
}
METHODS = [*OURS, "network-only", *TRAINED, *PEERS]

Timed = Callable[[Pair], tuple[sitk.Transform, float]]


def measure(method: str, pairs: list[Pair], model: Path | None, threads: int) -> dict:
    register = _peer(method, threads) if method in PEERS else _ours(method, model)
    register = _network_only if method == "network-only" else register
    if pairs[0].images[0].GetNumberOfPixels() < 1e6:  # loading is not timed, where it would count
        register(pairs[0])
    transforms, seconds = zip(*map(register, pairs), strict=True)
    peak = peak_megabytes()
    figures = [_figures(*each) for each in zip(pairs, transforms, strict=True)]
    means = {key: np.mean([each[key] for each in figures]) for key in figures[0]}
    row = {
        key: float(means[key]) if key in means else ""
        for key in ("dice", "mean error", "median error", "folded %")
    }
    return row | {"seconds": float(np.median(seconds)), "peak MB": peak}


def _ours(method: str, model: Path | None) -> Timed:
    """A trained variant runs alone, so that the optimisation does not hide its differences."""
    options = OURS.get(method) or {}
    if method in TRAINED:
        options = OURS["network"] | {"model": itkcnnreg.load_model(model)}

    def register(pair: Pair) -> tuple[sitk.Transform, float]:
        start = time.perf_counter()
        return itkcnnreg.register(*pair.images, **options).transform, time.perf_counter() - start

    return register


def _network_only(pair: Pair) -> tuple[sitk.Transform, float]:
    """Timed as a peer is: from grey images that the rigid result has laid, to an ITK field."""
    rigid = itkcnnreg.register(*pair.images).transform
    images = Images(*map(MaskedImage.read, pair.images))
    work, stage = working_grid(images.fixed.grid), Deformable(refine=False)
    laid = images.fixed.resampled(work).maps, images.laid(work, rigid).maps
    start = time.perf_counter()
    field = export(stage.field(*laid), work, work)
    return chain(rigid, field), time.perf_counter() - start


def _peer(method: str, threads: int) -> Timed:
    """A peer starts from our rigid result, and is not charged for it."""

    def register(pair: Pair) -> tuple[sitk.Transform, float]:
        rigid = itkcnnreg.register(*pair.images).transform
        fixed, moving = (Grid.of(i).place(sitk.GetImageFromArray(to_grey(i))) for i in pair.images)
        laid = sitk.Resample(moving, fixed, rigid, useNearestNeighborExtrapolator=True)
        start = time.perf_counter()
        field = PEERS[method](fixed, laid, threads)
        seconds = time.perf_counter() - start
        return chain(rigid, sitk.DisplacementFieldTransform(field)), seconds

    return register


def _figures(pair: Pair, transform: sitk.Transform) -> dict[str, float]:
    grid = Grid.of(pair.images[0])
    figures = {"folded %": 100 * float((jacobian(transform, grid.padded(-2)) <= 0).mean())}
    if pair.labels:
        carried = sitk.Resample(*pair.labels[::-1], transform, sitk.sitkLabelLinear)
        wanted, found = map(sitk.GetArrayFromImage, (pair.labels[0], carried))
        masks = [(wanted == name, found == name) for name in np.unique(wanted[wanted > 0])]
        figures["dice"] = np.mean([2 * (a & b).sum() / (a.sum() + b.sum()) for a, b in masks])
    if pair.landmarks:
        moved = [transform.TransformPoint(point) for point in pair.landmarks[0].tolist()]
        errors = np.linalg.norm(moved - pair.landmarks[1], axis=1)
        figures |= {"mean error": errors.mean(), "median error": np.median(errors)}
    return figures


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", nargs="?", type=Path, help="the public data; else generated pairs")
    parser.add_argument("-o", "--output", type=Path, required=True)
    parser.add_argument("--sets", nargs="+", choices=SETS)
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=METHODS)
    parser.add_argument("--pairs", type=int, default=20, help="at most this many of a set")
    parser.add_argument("--steps", type=int, default=300, help="of training for each variant")
    parser.add_argument("--threads", type=int, default=1)
    options = parser.parse_args()

    options.output.mkdir(parents=True, exist_ok=True)
    rows = []
    for name in options.sets or (
        ["oasis", "hippocampus", "stains", "skulls"] if options.data else ["generated"]
    ):
        pairs, training = SETS[name](options.data)
        for method in options.methods:
            model = options.output / f"{name}-{method}-{options.steps}.safetensors"
            flat = pairs[0].images[0].GetDimension() == 2
            if (method in TRAINED and not training) or (
                method in ("convexadam", "fireants") and flat
            ):
                continue
            if method in TRAINED and not model.exists():
                settings = TRAINED[method] | {"steps": options.steps, "from_scratch": True}
                itkcnnreg.train_deformable(training, model, **settings, overwrite=True)
            arguments = method, pairs[: options.pairs], model, options.threads
            if row := isolated(f"{name}, {method}", options.threads, measure, *arguments):
                rows.append({"set": name, "method": method} | row)
    write_results(options.output, vars(options), rows)
    print((options.output / "results.md").read_text(encoding="utf-8"))


if __name__ == "__main__":
    main()
