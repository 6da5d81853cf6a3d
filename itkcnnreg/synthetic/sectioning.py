"""Laying a volume's planes on slides at known poses, and measuring an alignment against them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import SimpleITK as sitk
from scipy import ndimage as ndi
from skimage.transform import EuclideanTransform

from ..core.displacement import to_transform
from ..core.geometry import Grid, move, rigid
from ..core.models import to_matrix

LOST = 10.0  # pixels of error at which a joint counts as lost
_STAIN = np.array([1.25, 2.0, 0.85])  # absorption of red, green and blue


class Errors(NamedTuple):
    """In pixels, over the tissue."""

    joints: np.ndarray  # between each section that has tissue and the next
    shape: float  # from the true volume, after one rigid fit of the whole stack

    @property
    def joint(self) -> float:
        return float(np.median(self.joints))

    @property
    def lost(self) -> int:
        return int((self.joints > LOST).sum())


@dataclass(frozen=True)
class Slides:
    images: np.ndarray  # (n, y, x) or (n, y, x, 3) of uint8, with spacing 1
    poses: np.ndarray  # (n, 3, 3): from the true volume to each image
    tissue: list[np.ndarray]  # points of the true volume, on each plane; none on a blank slide

    def errors(self, transforms: Sequence[sitk.Transform], spacing: float = 1.0) -> Errors:
        """Of transforms from an aligned space to the images, whose pixels are `spacing` wide."""
        scale = np.diag([spacing, spacing, 1])
        found = [np.linalg.inv(scale) @ to_matrix(transform) @ scale for transform in transforms]
        kept = [index for index, points in enumerate(self.tissue) if len(points)]
        placed = (np.linalg.inv(found) @ self.poses)[kept]  # from the truth to the aligned space
        points = [self.tissue[index] for index in kept]
        joints = [
            np.linalg.norm(move(a, each) - move(b, each), axis=1).mean()
            for a, b, each in zip(placed, placed[1:], points, strict=False)
        ]
        aligned = np.concatenate([move(*each) for each in zip(placed, points, strict=True)])
        true = np.concatenate(points)
        fit = EuclideanTransform.from_estimate(aligned, true)
        return Errors(np.array(joints), float(np.linalg.norm(fit(aligned) - true, axis=1).mean()))


def mount(
    volume: np.ndarray, *, angle: float, shift: float, damaged: bool = False, seed: int = 0
) -> Slides:
    """Lay each plane of `volume` (bright on zero, up to 1) within ±`angle` degrees and ±`shift` px.

    Damaged slides are stained, dusty bright-field scans; some are torn, and one is blank.
    """
    rng, count = np.random.default_rng(seed), len(volume)
    centre = (np.array(volume.shape[:0:-1]) - 1) / 2
    rotations = np.radians(rng.uniform(-angle, angle, count))
    poses = rigid(rotations, centre + rng.uniform(-shift, shift, (count, 2))) @ rigid(0, -centre)
    blank = count * 2 // 3 if damaged else -1
    images, tissue = [], []
    for index, plane in enumerate(volume):
        plane = plane * (index != blank)
        tissue.append(np.argwhere(plane[::4, ::4] > 0.1)[:, ::-1] * 4.0)
        back = np.linalg.inv(poses[index])[[1, 0, 2]][:, [1, 0, 2]]  # in array order
        image = ndi.affine_transform(plane, back).clip(0, 1)
        image = _scan(image, rng) if damaged else image
        images.append(np.rint(255 * (image + rng.normal(0, 0.008, image.shape)).clip(0, 1)))
    return Slides(np.array(images, np.uint8), poses, tissue)


def bend(grid: Grid, pixels: float, rng: np.random.Generator) -> sitk.DisplacementFieldTransform:
    """A smooth random distortion of about `pixels`, over a sixth of the grid's mean side."""
    dimension = len(grid.size)
    width = np.prod(grid.extent) ** (1 / dimension) / 6
    nodes = grid.with_pixel(width / 4).padded(6)
    noise = rng.normal(size=(dimension, *nodes.size[::-1]))
    field = ndi.gaussian_filter(noise, 4, mode="wrap", axes=range(1, dimension + 1))
    size = pixels * np.prod(np.divide(grid.spacing, nodes.spacing)) ** (1 / dimension)
    return to_transform(field * size / np.sqrt(dimension * np.mean(field**2)), nodes)


def _scan(density: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    rows, columns = (np.arange(n) for n in density.shape)
    if density.any() and rng.random() < 0.1:
        y, x = ndi.center_of_mass(density)
        heading, size = rng.uniform(0, 2 * np.pi), np.sqrt((density > 0.1).sum())
        along = (columns - x) * np.cos(heading) + (rows[:, None] - y) * np.sin(heading)
        density = density * (along + 2 * np.sin(columns / 5) < size * rng.uniform(0.15, 0.3))
    light = np.exp(-density[..., None] * _STAIN * rng.uniform(0.8, 1.2))
    for y, x, radius in rng.uniform([0, 0, 0.6], [*density.shape, 2.2], (rng.integers(4, 16), 3)):
        speck = np.outer(*(np.exp(-((d / radius) ** 2) / 2) for d in (rows - y, columns - x)))
        light *= 1 - 0.7 * speck[..., None]
    down, across = np.linspace(-1, 1, len(rows)), np.linspace(-0.8, 1.2, len(columns))
    dimming = down[:, None] ** 2 + across**2
    return light * (0.95 - 0.025 * dimming)[..., None]
