"""Real volumes at any rotation, and ITK's slices with their published transform."""

from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import SimpleITK as sitk
from field_cases import pair, skulls

import itkcnnreg
from itkcnnreg.benchmarking.pairs import tissue_points, turned
from itkcnnreg.core.geometry import move
from itkcnnreg.core.models import to_matrix

METHODS = {"gradients": "learned", "encoder-3d": "encoder-3d", "greedy": "greedy-search"}


class Case(NamedTuple):
    kind: str
    fixed: sitk.Image
    moving: sitk.Image
    points: np.ndarray  # in the moving image's tissue
    wanted: np.ndarray  # the same in the fixed image
    tolerance: float


def cases(data: Path) -> Iterator[Case]:
    """Before they are turned."""

    def scan(name: str) -> sitk.Image:
        return _small(itkcnnreg.read_image(data / "scans" / f"{name}.nii.gz"))

    own = [_small(itkcnnreg.read_image(path)) for path in sorted(data.glob("volumes/[efz]*.tif"))]
    for volume in (*own, scan("head_t1"), scan("chest_ct")):
        yield _known("itself", volume, volume)
        yield _known("slices four times as thick", volume, sitk.BinShrink(volume, (1, 1, 4)))
        half = np.array(volume.GetSize()) // 2
        yield _known(
            "a padded part, half as wide",
            volume,
            volume[tuple(slice(n // 3, n // 3 + n) for n in half)],
        )
    for name, tolerance in (("head_pd", 1), ("head_asl", 6)):
        truth = to_matrix(sitk.ReadTransform(data / "scans" / f"{name}.tfm"))
        yield _known("other contrast", scan("head_t1"), scan(name), truth, tolerance)
    yield _known("other subject", scan("mni152"), scan("colin"), tolerance=6)
    for each in skulls(data).pairs[:3]:
        images = _small(each["fixed"]), _small(each["moving"])
        yield Case("other subject", *images, each["moving_points"], each["fixed_points"], 1)


def _known(kind, fixed, moving, truth=None, tolerance=None) -> Case:
    points = tissue_points(moving)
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


def rotations(
    data: Path, output: Path, only: list[str] | None, pairs: int | None = None, **options: Any
) -> list[dict]:
    """Each row also says whether the pair was `found`."""
    rng, rows, tolerances = np.random.default_rng(0), [], {}
    for number, case in enumerate(islice(cases(data), pairs), 1):
        moving, matrix = turned(case.moving, 180, rng)
        row = pair((case.fixed, moving), points=(case.wanted, move(matrix, case.points)))
        rows.append(row | {"case": str(number), "group": case.kind})
        tolerances[str(number)] = case.tolerance
    methods = {k: v for k, v in METHODS.items() if not only or k in only}
    return [
        row
        | {"found": row["status"] == "done" and row["landmark_error"] <= tolerances[row["case"]]}
        for row in itkcnnreg.benchmark(rows, output, methods=methods, **options)
    ]


def published(data: Path, output: Path, only: list[str] | None, **options: Any) -> list[dict]:
    folder, rows = data / "pairs" / "itk", []
    truth = to_matrix(sitk.Euler2DTransform((111.204, 131.591), 0.174527, (12.4528, 16.0766)))
    points = np.array([[66, 77], [66, 180], [155, 77], [155, 180]])
    for name, contrast in (
        ("Proton density, both", "ProtonDensity"),
        ("T1 and proton density", "T1"),
    ):
        names = f"Brain{contrast}SliceBorder20.png", "BrainProtonDensitySliceR10X13Y17.png"
        both = pair([folder / each for each in names], points=(points, move(truth, points)))
        rows.append(both | {"case": name})
    methods = {"default": "learned", "mattes": "mattes", "chamfer": "chamfer"}
    methods = {k: v for k, v in methods.items() if not only or k in only}
    return itkcnnreg.benchmark(rows, output, methods=methods, **options)
