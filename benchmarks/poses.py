"""Compare ways to find one volume in another at any rotation: the share found, and the time."""

import argparse
import contextlib
import io
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
import SimpleITK as sitk
from field_cases import skulls
from isolation import isolated
from scipy.spatial.transform import Rotation
from tables import write_results

import itkcnnreg
from itkcnnreg.core.geometry import Grid, affine, move
from itkcnnreg.core.models import to_linear, to_matrix
from itkcnnreg.synthetic.specimen import larva

METHODS = "gradients", "encoder-3d", "mattes", "chamfer", "greedy"


class Case(NamedTuple):
    kind: str
    fixed: sitk.Image
    moving: sitk.Image
    points: np.ndarray  # in the moving image's tissue
    wanted: np.ndarray  # the same in the fixed image
    tolerance: float


def cases(data: Path | None) -> Iterator[Case]:
    """Before they are turned. Without data, a generated larva against itself."""
    if data is None:
        yield _known("itself", *[_small(sitk.GetImageFromArray(larva(32, 48)))] * 2)
        return

    def scan(name: str) -> sitk.Image:
        return _small(itkcnnreg.read_image(data / "scans" / f"{name}.nii.gz"))

    own = [_small(itkcnnreg.read_image(path)) for path in sorted(data.glob("volumes/[efz]*.tif"))]
    for volume in (*own, scan("head_t1"), scan("chest_ct")):
        yield _known("itself", volume, volume)
        yield _known("thick slices", volume, sitk.BinShrink(volume, (1, 1, 4)))
        half = np.array(volume.GetSize()) // 2
        yield _known(
            "a padded part", volume, volume[tuple(slice(n // 3, n // 3 + n) for n in half)]
        )
    for name, tolerance in (("head_pd", 1), ("head_asl", 6)):
        truth = to_matrix(sitk.ReadTransform(data / "scans" / f"{name}.tfm"))
        yield _known("other contrast", scan("head_t1"), scan(name), truth, tolerance)
    yield _known("other subject", scan("mni152"), scan("colin"), tolerance=6)
    for pair in skulls(data).pairs[:3]:
        yield Case("other subject", *map(_small, pair.images), *pair.landmarks[::-1], 1)


def _known(kind, fixed, moving, truth=None, tolerance=None) -> Case:
    pixels = sitk.GetArrayViewFromImage(moving)
    tissue = np.argwhere(pixels > pixels.mean())[:, ::-1]
    points = Grid.of(moving).to_physical(tissue[:: len(tissue) // 200 + 1])
    wanted = points if truth is None else move(np.linalg.inv(truth), points)
    return Case(kind, fixed, moving, points, wanted, tolerance or max(fixed.GetSpacing()))


def _small(image: sitk.Image) -> sitk.Image:
    """At most 104 voxels a side, with air at zero."""
    image = sitk.BinShrink(
        sitk.Cast(image, sitk.sitkFloat32), [max(image.GetSize()) // 105 + 1] * 3
    )
    return (
        sitk.Maximum(image + 1000, 0) if sitk.GetArrayViewFromImage(image).min() < -900 else image
    )


def turned(case: Case, rng: np.random.Generator) -> Case:
    """The moving image at a random rotation on an upright grid, with a little noise."""
    grid = Grid.of(case.moving)
    rotation = Rotation.random(rng=rng).as_matrix()
    shift = rng.uniform(-0.1, 0.1, 3) * grid.extent
    matrix = affine(rotation, grid.centre - rotation @ grid.centre + shift)
    corners, pixel = move(matrix, grid.corners), min(grid.spacing)
    size = np.ceil(np.ptp(corners, axis=0) / pixel).astype(int).tolist()
    back = to_linear(np.linalg.inv(matrix), grid.centre)
    moving = sitk.Resample(case.moving, size, back, sitk.sitkLinear, corners.min(0), [pixel] * 3)
    spread = 0.02 * float(sitk.GetArrayViewFromImage(moving).std())
    moving = sitk.AdditiveGaussianNoise(moving, spread, 0, int(rng.integers(1, 2**31)))
    return case._replace(moving=moving, points=move(matrix, case.points))


def greedy(fixed: sitk.Image, moving: sitk.Image, threads: int) -> np.ndarray:
    """From 10,000 random starts."""
    import picsl_greedy

    program = picsl_greedy.Greedy3D()
    words = f"-threads {threads} -a -dof 6 -i fixed moving -m NCC 2x2x2 -ia-image-centers "
    words += "-search 10000 any 10 -n 100x50x10 -V 0 -o matrix"
    with contextlib.redirect_stdout(io.StringIO()):
        program.execute(words, fixed=fixed, moving=moving, matrix=None)
    ras = np.diag([-1, -1, 1, 1])
    return ras @ program["matrix"] @ ras


def measure(method: str, posed: list[Case], threads: int) -> list[tuple[str, bool, float]]:
    def register(case: Case) -> np.ndarray:
        if method == "greedy":
            return greedy(case.fixed, case.moving, threads)
        options = {"gradients": {}, "encoder-3d": {"model": method}}.get(method, {"method": method})
        return to_matrix(itkcnnreg.register(case.fixed, case.moving, **options).transform)

    rows = []
    if method != "greedy":  # loading is not timed
        register(posed[0])
    for case in posed:
        start = time.perf_counter()
        matrix = register(case)
        seconds = time.perf_counter() - start
        error = np.linalg.norm(move(matrix, case.wanted) - case.points, axis=1).mean()
        rows.append((case.kind, bool(error <= case.tolerance), seconds))
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", nargs="?", type=Path, help="the public data; else a generated pair")
    parser.add_argument("-o", "--output", type=Path, required=True)
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=METHODS)
    parser.add_argument("--repeats", type=int, default=1, help="rotations of each pair")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--threads", type=int, default=1)
    options = parser.parse_args()

    rng, rows = np.random.default_rng(options.seed), []
    posed = [turned(case, rng) for case in cases(options.data) for _ in range(options.repeats)]
    for method in options.methods:
        if found := isolated(method, options.threads, measure, method, posed, options.threads):
            row = {"method": method}
            for kind in dict.fromkeys(case.kind for case in posed):
                right = [ok for each, ok, _ in found if each == kind]
                row[kind] = f"{sum(right)} of {len(right)}"
            rows.append(row | {"seconds": float(np.median([each[2] for each in found]))})
    write_results(options.output, vars(options), rows)
    print((options.output / "results.md").read_text(encoding="utf-8"))


if __name__ == "__main__":
    main()
