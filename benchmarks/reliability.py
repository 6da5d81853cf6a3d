"""How often results of each confidence are right, on real pairs of which half are wrong."""

import argparse
from functools import partial
from itertools import pairwise
from pathlib import Path

import numpy as np
import SimpleITK as sitk
from cases import load_volume
from matplotlib.figure import Figure
from verifier_cases import Rng, examples, scaled

from itkcnnreg import configure, read_image
from itkcnnreg.core.geometry import Grid, to_image
from itkcnnreg.core.grey import to_grey
from itkcnnreg.core.models import TransformModel
from itkcnnreg.stages.verifier import weigh

_EDGES = 0, 0.1, 0.3, 0.5, 0.7, 0.9, 1.001
Kinds = dict[int, list[list[tuple[np.ndarray, np.ndarray]]]]


def real_pairs(data: Path) -> Kinds:
    """For each dimension and each kind of specimen, pairs that lie on one another."""
    names = "embryo", "frog", "zebrafish"
    cuts = [load_volume(data / "volumes" / f"{name}.tif", 100) for name in names]
    people = np.load(data / "oasis2d.npz")["images"][260:]
    flat = [[*pairwise(map(scaled, each))] for each in (*cuts, people)]
    stains = [(p, p.with_suffix(".csv")) for p in sorted((data / "pairs/stains").glob("*.jpg"))]
    skulls = [(p.with_suffix(".nii.gz"), p) for p in sorted((data / "skulls").glob("*.csv"))]
    flat.append([_by_landmarks(a, b, 300**2, dark=True) for a, b in pairwise(stains)])
    t1, pd = (read_image(data / "scans" / f"head_{name}.nii.gz") for name in ("t1", "pd"))
    head = _laid(t1, pd, sitk.ReadTransform(data / "scans/head_pd.tfm"), 56**3)
    return {2: flat, 3: [[head], [_by_landmarks(a, b, 56**3) for a, b in pairwise(skulls[:4])]]}


def _by_landmarks(first: tuple, second: tuple, count: int, dark: bool = False) -> tuple:
    images = [read_image(image) for image, _ in (first, second)]
    points = [np.loadtxt(table, delimiter=",", skiprows=1) for _, table in (first, second)]
    model = TransformModel.rigid
    return _laid(*images, model.to_itk(model.fit(*points), points[0][0]), count, dark)


def _laid(
    fixed: sitk.Image, moving: sitk.Image, transform: sitk.Transform, count: int, dark: bool = False
) -> tuple:
    """Bright on zero, in `count` square pixels."""
    pixel, views = Grid.of(fixed).pixel_for(count), []
    grid = Grid.of(fixed).with_pixel(pixel)
    layout = grid.origin, grid.spacing, grid.direction
    for image, each in (
        (fixed, sitk.Transform(len(grid.size), sitk.sitkIdentity)),
        (moving, transform),
    ):
        grey = to_image(scaled(to_grey(image) * (-1 if dark else 1)), Grid.of(image))
        smooth = sitk.SmoothingRecursiveGaussian(grey, 0.4 * pixel)
        laid = sitk.Resample(smooth, grid.size, each, sitk.sitkLinear, *layout)
        views.append(sitk.GetArrayFromImage(laid))
    return tuple(views)


def _one_of(kinds: Kinds, rng: Rng, dimension: int) -> tuple[np.ndarray, np.ndarray]:
    pairs = kinds[dimension][rng.integers(len(kinds[dimension]))]
    return pairs[rng.integers(len(pairs))]


def report(confidence: np.ndarray, right: np.ndarray, path: Path) -> None:
    figure = Figure((4.6, 4.2), layout="constrained")
    axes = figure.subplots()
    axes.plot([0, 1], [0, 1], ":", color="grey")
    print("| Confidence | Results | Right |\n|---|---|---|")
    for low, high in pairwise(_EDGES):
        if (within := (confidence >= low) & (confidence < high)).any():
            place = confidence[within].mean(), right[within].mean()
            print(f"| {low} to {high:.1f} | {within.sum()} | {place[1]:.1%} |")
            axes.plot(*place, "o", color="#1f6fb2")
            axes.annotate(within.sum(), place, (6, -10), textcoords="offset points")
    axes.set(
        xlabel="Confidence", ylabel="Share that is right", xlim=(-0.05, 1.1), ylim=(-0.08, 1.05)
    )
    axes.set_title(f"{len(right)} real pairs, with the count in each bin", size=10)
    figure.savefig(path, dpi=110)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the evaluation data")
    parser.add_argument("--pairs", type=int, nargs=2, default=[300, 60], help="in 2D and 3D")
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("-o", "--output", type=Path, default=Path("reliability.png"))
    options = parser.parse_args()
    configure(device="cpu", threads=1)
    rows = examples(partial(_one_of, real_pairs(options.data)), options.pairs, options.seed)
    confidence, right = map(
        np.array, zip(*((weigh(m).confidence, r) for m, r, _ in rows), strict=True)
    )
    rng, half = np.random.default_rng(options.seed), min(right.sum(), (~right).sum())
    kept = np.concatenate([rng.permutation(np.flatnonzero(e))[:half] for e in (right, ~right)])
    report(confidence[kept], right[kept], options.output)
