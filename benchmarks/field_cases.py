"""Pairs for the deformable benchmark, with labels or landmarks, and each set's training part."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import SimpleITK as sitk

import itkcnnreg
from itkcnnreg.core.geometry import Grid
from itkcnnreg.synthetic.sectioning import bend
from itkcnnreg.synthetic.specimen import larva


class Cases(NamedTuple):
    pairs: list[dict]  # as `benchmark` takes them
    training: Sequence[sitk.Image] = ()
    labels: Sequence[sitk.Image] = ()  # of the training images


def pair(images: Sequence, labels: Sequence = (), points: Sequence = ()) -> dict:
    """Each has the fixed image's, and then the moving one's."""
    parts = {"": images, "_labels": labels, "_points": points}
    roles = "fixed", "moving"
    return {r + end: x for end, two in parts.items() for r, x in zip(roles, two, strict=False)}


def generated(data: Path | None) -> Cases:
    """Planes of a generated larva against distorted copies of themselves."""
    planes = [sitk.GetImageFromArray(plane) for plane in larva(24, 128)[6:18]]
    pairs = []
    for seed, moving in enumerate(planes[:4]):
        truth = bend(Grid.of(moving), 3, np.random.default_rng(seed))
        fixed = sitk.Resample(moving, truth, sitk.sitkBSpline)
        points = np.argwhere(sitk.GetArrayViewFromImage(fixed) > 0.2)[::20, ::-1].astype(float)
        wanted = np.array([truth.TransformPoint(point) for point in points.tolist()])
        labels = sitk.Cast(moving > 0.2, sitk.sitkUInt8) + (moving > 0.6)
        both = sitk.Resample(labels, truth, sitk.sitkLabelLinear), labels
        pairs.append(pair((fixed, moving), both, (points, wanted)))
    return Cases(pairs, planes[4:7])


def oasis(data: Path) -> Cases:
    stored = np.load(data / "oasis2d.npz")
    images, labels = ([*map(sitk.GetImageFromArray, stored[key])] for key in ("images", "labels"))
    pairs = [pair(images[k : k + 2], labels[k : k + 2]) for k in range(260, 300, 2)]
    return Cases(pairs, images[:260], labels[:260])


def hippocampus(data: Path) -> Cases:
    paths = sorted((data / "hippocampus" / "images").iterdir())
    images = [itkcnnreg.read_image(path) for path in paths]
    labels = [
        sitk.ReadImage(data / "hippocampus" / "labels" / p.name, sitk.sitkUInt8) for p in paths
    ]
    pairs = [
        pair((images[k], images[k + 20]), (labels[k], labels[k + 20])) for k in range(120, 140)
    ]
    return Cases(pairs, images[:120], labels[:120])


def stains(data: Path) -> Cases:
    """Each stain against the next."""
    paths = sorted((data / "pairs" / "stains").glob("*.jpg"))
    images = [itkcnnreg.read_image(path) for path in paths]
    points = [np.loadtxt(path.with_suffix(".csv"), delimiter=",", skiprows=1) for path in paths]
    pairs = [pair(images[k : k + 2], points=points[k : k + 2]) for k in range(len(paths) - 1)]
    return Cases(pairs)


def skulls(data: Path) -> Cases:
    """Mouse skulls of different strains, with landmarks in millimetres."""
    paths = sorted((data / "skulls").glob("*.csv"))
    images = [itkcnnreg.read_image(path.with_suffix(".nii.gz")) for path in paths]
    points = [np.loadtxt(path, delimiter=",", skiprows=1) for path in paths]
    twos = [slice(k, k + 2) for k in range(0, len(paths) - 1, 2)]
    return Cases([pair(images[k], points=points[k]) for k in twos])


def large(data: Path | None, side: int = 256) -> Cases:
    """One generated pair of cubes, in 16 bits."""
    rng = np.random.default_rng(0)
    coarse = sitk.GetImageFromArray(rng.integers(0, 4000, (side // 8,) * 3, np.uint16))
    moving = sitk.Expand(coarse, [8] * 3)
    moving = Grid.plain(moving.GetSize()).place(moving)
    truth = bend(Grid.of(moving), 3, rng)
    points = rng.uniform(0.2, 0.8, (500, 3)) * moving.GetSize()
    wanted = np.array([truth.TransformPoint(point) for point in points.tolist()])
    return Cases([pair((sitk.Resample(moving, truth), moving), points=(points, wanted))])


SETS = {each.__name__: each for each in (generated, oasis, hippocampus, stains, skulls, large)}
SETS["huge"] = partial(large, side=512)
