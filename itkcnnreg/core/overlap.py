"""How well a transform lays one label image on another."""

from typing import Any, NamedTuple

import numpy as np
import SimpleITK as sitk
from scipy import ndimage as ndi

from .geometry import Grid, to_image


class Overlap(NamedTuple):
    """Of one label. Distances are physical, and infinite if the label does not arrive."""

    dice: float
    surface_distance: float  # the mean of each surface's mean distance from the other
    hausdorff: float  # the largest such distance


def overlaps(
    fixed: sitk.Image, moving: sitk.Image, transform: sitk.Transform
) -> dict[Any, Overlap]:
    """For each label or colour of `fixed` other than 0, on its grid."""
    names, wanted, given = _numbered(fixed, moving)
    found = sitk.Resample(given, wanted, transform, sitk.sitkLabelLinear)
    shared = sitk.LabelOverlapMeasuresImageFilter()
    shared.Execute(found, wanted)
    arrays, scores = [*map(sitk.GetArrayViewFromImage, (wanted, found))], {}
    boxes = zip(*(ndi.find_objects(each, len(names)) for each in arrays), strict=True)
    for number, (name, (first, second)) in enumerate(zip(names, boxes, strict=True), 1):
        if second is None:
            scores[name] = Overlap(0.0, np.inf, np.inf)
            continue
        box = [
            slice(min(a.start, b.start), max(a.stop, b.stop))
            for a, b in zip(first, second, strict=True)
        ]
        apart = sitk.HausdorffDistanceImageFilter()
        apart.Execute(*(_surface(each[*box] == number, fixed.GetSpacing()) for each in arrays))
        distances = apart.GetAverageHausdorffDistance(), apart.GetHausdorffDistance()
        scores[name] = Overlap(shared.GetDiceCoefficient(number), *distances)
    return scores


def _numbered(fixed: sitk.Image, moving: sitk.Image) -> tuple[list[Any], sitk.Image, sitk.Image]:
    """The labels of `fixed`, and both images with those counted from 1 and any other as 0."""
    runs = []  # which are long, and sorting is slow
    for image in (fixed, moving):
        rows = sitk.GetArrayViewFromImage(image).reshape(image.GetNumberOfPixels(), -1)
        starts = np.flatnonzero(np.r_[True, (rows[1:] != rows[:-1]).any(1)])
        values, which = np.unique(rows[starts], axis=0, return_inverse=True)
        keys = [tuple(map(int, value)) for value in values.tolist()]
        runs.append((keys, which.ravel(), np.diff(starts, append=len(rows)), Grid.of(image)))
    numbers = {key: number for number, key in enumerate(filter(any, runs[0][0]), 1)}
    dtype = np.min_scalar_type(len(numbers))
    first, second = (
        to_image(np.array([numbers.get(key, 0) for key in keys], dtype)[which].repeat(counts), grid)
        for keys, which, counts, grid in runs
    )
    return [key if key[1:] else key[0] for key in numbers], first, second


def _surface(inside: np.ndarray, spacing: tuple[float, ...]) -> sitk.Image:
    surface = np.pad(inside & ~ndi.binary_erosion(inside), 1).view(np.uint8)
    return to_image(surface, Grid.plain(surface.shape[::-1], spacing))
