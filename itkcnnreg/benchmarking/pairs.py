"""A pair with what is known of it: from the user, or because one image was made from the other."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import SimpleITK as sitk
from scipy.spatial.transform import Rotation

from ..core.foreground import find_foreground
from ..core.geometry import Grid, about, affine, move, rigid, to_image
from ..core.grey import to_grey
from ..core.models import to_linear
from ..core.resample import cast, resample
from ..evaluation import Truth
from ..io.opening import Spacing, open_pair
from ..report.comparison import pair_picture
from ..synthetic.sectioning import bend
from .methods import Answer, Job

# The largest turn in degrees, and the size of a smooth distortion as a share of the side.
KNOWN = {"upright": (15, 0.0), "turned": (180, 0.0), "bent": (15, 0.015)}


@dataclass(frozen=True)
class PairTrial:
    job: Job
    truth: Truth
    unit: str

    @classmethod
    def given(cls, row: dict[str, Any], spacing: Spacing | None, units: str | None) -> Self:
        pair, _ = open_pair(row["fixed"], row["moving"], spacing)
        job = Job([series[0] for series in pair])
        points, labels = (
            [row.get(f"{role}_{kind}") for role in ("fixed", "moving")]
            for kind in ("points", "labels")
        )
        grids: list[Grid | None] = [series.grids[0] for series in pair]
        truth = Truth.read(points, labels, grids, job.dimension, units, spacing is not None)
        return cls(job, truth, "mm" if any(series.calibrated for series in pair) else "px")

    @classmethod
    def known(cls, image: sitk.Image, unit: str, kind: str, seed: int) -> Self:
        """`image` against a moved and noisy copy, with landmarks on its tissue."""
        (degrees, bent), grid = KNOWN[kind], Grid.of(image)
        rng = np.random.default_rng([seed, [*KNOWN].index(kind)])
        moving, matrix = turned(image, degrees, rng)
        points = carried = tissue_points(image)
        if bent:
            field = bend(grid, bent * np.prod(grid.size) ** (1 / len(grid.size)), rng)
            image = resample(image, grid, field, background=find_foreground(image).beyond)
            points = tissue_points(image)
            carried = np.array([field.TransformPoint(point) for point in points.tolist()])
        return cls(Job([image, moving]), Truth(grid, (points, move(matrix, carried))), unit)

    def figures(self, answer: Answer, back: Answer | None) -> dict[str, Any]:
        return self.truth.evaluate(answer.transforms[0], back and back.transforms[0]).figures()

    def picture(self, answer: Answer) -> str:
        return pair_picture(self.job.images[0], self.job.images[1], answer.transforms[0])


def tissue_points(image: sitk.Image) -> np.ndarray:
    """Up to 200 physical points where the image differs from its background."""
    signal = np.abs(to_grey(image) - find_foreground(image).shading.flat[0])
    tissue = np.flatnonzero(signal >= signal.mean())
    chosen = np.random.default_rng(0).choice(tissue, min(len(tissue), 200), replace=False)
    return Grid.of(image).to_physical(np.transpose(np.unravel_index(chosen, signal.shape)[::-1]))


def turned(
    image: sitk.Image, degrees: float, rng: np.random.Generator
) -> tuple[sitk.Image, np.ndarray]:
    """A noisy copy within ±`degrees`, on an upright grid that holds it, and the matrix to it."""
    grid, n = Grid.of(image), image.GetDimension()
    if n == 2:
        rotation = rigid(np.radians(rng.uniform(-degrees, degrees)))[:2, :2]
    else:
        rotation = (Rotation.random(None, rng) ** (degrees / 180)).as_matrix()
    matrix = affine(np.eye(n), rng.uniform(-0.1, 0.1, n) * grid.extent) @ about(
        rotation, grid.centre
    )
    corners = move(matrix, grid.corners)
    # Wider on one side, so that the frame's centre does not give the specimen's away.
    ends = corners + rng.uniform(-0.1, 0.1, n) * grid.extent
    low, extent = np.minimum(corners, ends).min(0), np.ptp(np.r_[corners, ends], axis=0)
    pixel = max(min(grid.spacing), float(extent.prod() / np.prod(grid.size) / 8) ** (1 / n))
    size = tuple(np.ceil(extent / pixel).astype(int).tolist())
    frame = Grid.plain(size, (pixel,) * n).moved(affine(np.eye(n), low))
    back = to_linear(np.linalg.inv(matrix), grid.centre)
    laid = resample(image, frame, back, background=find_foreground(image).beyond)
    pixels = sitk.GetArrayViewFromImage(laid)
    noise = 0.02 * to_grey(image).std() * rng.standard_normal(pixels.shape, np.float32)
    return to_image(cast(pixels + noise, pixels.dtype), frame), matrix
