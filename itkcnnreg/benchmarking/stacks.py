"""The stack trial: an aligned volume is cut into sections, misplaced and aligned again."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import SimpleITK as sitk
from scipy import ndimage as ndi

from ..core.grey import resize, to_grey
from ..core.models import to_matrix
from ..errors import InputError
from ..io.series import Series
from ..report.comparison import stack_picture
from ..synthetic.sectioning import Slides, mount
from .methods import Answer, Job

SIDE = 300
LAYOUTS: dict[str, dict[str, Any]] = {
    "aligned": {"angle": 0, "shift": 0},
    "jitter": {"angle": 15, "shift": 15},
    "rough": {"angle": 180, "shift": 30, "damaged": True},
}
FEWEST = 4  # sections, of which one may be blank
_READ = 512  # the most planes in which the tissue is sought


@dataclass(frozen=True)
class StackTrial:
    job: Job
    slides: Slides
    unit = "px"

    @classmethod
    def of(cls, volume: np.ndarray, layout: str, seed: int) -> Self:
        slides = mount(volume, **LAYOUTS[layout], seed=seed)
        images = [sitk.GetImageFromArray(each, each.ndim == 3) for each in slides.images]
        blank = [index for index, points in enumerate(slides.tissue) if not len(points)]
        return cls(Job(images, True, LAYOUTS[layout]["angle"] > 45, blank), slides)

    def figures(self, answer: Answer, back: Answer | None) -> dict[str, Any]:
        errors = self.slides.errors(answer.transforms)
        counts = {"lost_joints": errors.lost, "sections": len(self.slides.images)}
        return {"shape_error": errors.shape, "joint_error": errors.joint} | counts

    def picture(self, answer: Answer) -> str:
        found = np.array([*map(to_matrix, answer.transforms)])
        return stack_picture(self.slides.images, found, self.slides.poses)


def cut(series: Series, sections: int) -> np.ndarray:
    """At most `sections` evenly spaced planes from 0 to 1, the tissue filling 65% of the frame."""
    name, small = series.sources[0].path or "the volume", series.overview(4 * SIDE)
    if len(series) < FEWEST or len({grid.size for grid in series.grids}) > 1:
        raise InputError(f"{name}: the stack trial needs {FEWEST} or more planes of one size")
    step = -(-len(series) // max(_READ, sections))
    size = small.grids[0].with_pixel(min(small.grids[0].spacing)).size  # in square pixels
    planes = small.take(range(0, len(series), step))
    volume = np.stack([resize(to_grey(image), size) for image in planes])
    volume -= np.median(volume[:, [0, -1]])
    volume *= np.sign(volume.sum())
    volume = (volume / (np.quantile(volume, 0.999) or 1)).clip(0, 1).astype(np.float32)
    tissue = ndi.binary_opening(volume > 0.15)
    areas = tissue.sum((1, 2))
    if len(held := np.flatnonzero(areas > 0.15 * areas.max())) < 2:
        raise InputError(f"{name}: shows no specimen that runs through its planes")
    first, last = held[[0, -1]]
    chosen = np.arange(first, last + 1, -(-(last + 1 - first) // sections))
    rows, columns = np.nonzero(tissue[chosen].any(0))
    half = max(np.ptp(rows), np.ptp(columns)) / 0.65 / 2
    pad = int(half) + 1
    x, y = ((each.min() + each.max() + 1) / 2 + pad for each in (columns, rows))
    box = x - half, y - half, x + half, y + half
    return np.stack(
        [resize(np.pad(volume[k], pad), (SIDE, SIDE), np.reshape(box, (2, 2))) for k in chosen]
    )
