"""Measuring a transform against known landmarks and labels, and against itself. Needs no torch."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import SimpleITK as sitk
from numpy.typing import ArrayLike

from .core.displacement import (
    as_field,
    chain,
    displacements,
    jacobian,
    last_field,
    linear_part,
)
from .core.geometry import Grid
from .core.overlap import Overlap, overlaps
from .errors import InputError
from .io.ants import read_chain
from .io.images import ImageLike
from .io.interop import as_transform, checked_transform
from .io.opening import open_series
from .io.paths import as_items, is_folder
from .io.record import Record, read_record
from .io.staging import PathLike
from .io.truth import read_labels, read_landmarks

FIGURES = (
    *("dice", "landmark_error", "median_landmark_error", "surface_distance", "hausdorff"),
    *("folding", "inverse_consistency"),
)
_MOST_PIXELS, _SLAB = 2**24, 2**21  # at which the Jacobian is taken: in all, and at a time
_PROBES = 2**16  # points that make the round trip


@dataclass(frozen=True, repr=False)
class Evaluation:
    """What `evaluate` measured. Lengths are physical, and a figure that lacks its input is None.

    Attributes:
        landmark_errors: For each point, from where it is taken to where it belongs.
        labels: For each label, its `dice`, `surface_distance` and `hausdorff` distance.
        folding: The share of the fixed image, from 0 to 1, where the transform turns inside out.
        inverse_consistency: How far a point ends from its start, on average, after the transform
            and then the inverse.
        unit: Of the lengths: "mm", "px" where the images have no pixel size, or None if no image
            was given.
    """

    landmark_errors: np.ndarray = field(default_factory=lambda: np.empty(0))
    labels: dict[Any, Overlap] = field(default_factory=dict)
    folding: float = 0.0
    inverse_consistency: float | None = None
    unit: str | None = None

    @property
    def landmark_error(self) -> float | None:
        """The mean over the points."""
        return _mean(self.landmark_errors)

    @property
    def median_landmark_error(self) -> float | None:
        """The median over the points."""
        return float(np.median(self.landmark_errors)) if len(self.landmark_errors) else None

    @property
    def dice(self) -> float | None:
        """The mean over the fixed image's labels."""
        return _mean([each.dice for each in self.labels.values()])

    @property
    def surface_distance(self) -> float | None:
        """The mean over the labels that are not lost."""
        return _mean([each.surface_distance for each in self.labels.values()])

    @property
    def hausdorff(self) -> float | None:
        """The mean over the labels that are not lost."""
        return _mean([each.hausdorff for each in self.labels.values()])

    @property
    def lost_labels(self) -> list[Any]:
        """Those of the fixed image that nothing is carried to. Their Dice is 0."""
        return [name for name, each in self.labels.items() if np.isinf(each.hausdorff)]

    def figures(self) -> dict[str, float]:
        """The single numbers that were measured, by name."""
        return {name: value for name in FIGURES if (value := getattr(self, name)) is not None}

    def __repr__(self) -> str:
        return f"<Evaluation: {', '.join(f'{k} {v:.3g}' for k, v in self.figures().items())}>"


def evaluate(
    transform: Any,
    *,
    fixed_points: ArrayLike | PathLike | None = None,
    moving_points: ArrayLike | PathLike | None = None,
    fixed_labels: ImageLike | None = None,
    moving_labels: ImageLike | None = None,
    inverse: sitk.Transform | PathLike | Sequence[PathLike] | None = None,
    fixed: ImageLike | None = None,
    moving: ImageLike | None = None,
    units: str | None = None,
) -> Evaluation:
    """Measure any transform by landmarks, labels, folding and its inverse.

    Args:
        transform: From fixed to moving points: a SimpleITK or itk transform, the files of one from
            ITK, ANTs or elastix, or a pair's result or result folder.
        fixed_points, moving_points: Physical points (n, dimension), x first; or tables or Slicer's
            markups.
        fixed_labels, moving_labels: Label images, in which 0 is the background.
        inverse: From moving to fixed points, such as the same method's answer with the images
            exchanged. By default a result's own.
        fixed, moving: The images, which place tables of pixels and labels without a geometry, and
            say where to look for folds. A result knows them.
        units: That of tables whose headers state none: "px", or a length such as "mm".

    Returns:
        The means, and the figures of each point and each label.

    >>> shift = sitk.TranslationTransform(2, (3, 0))
    >>> evaluate(shift, fixed_points=[[0, 0]], moving_points=[[3, 4]]).landmark_error
    4.0
    """
    grids: list[Grid | None] = [_grid_of(fixed), _grid_of(moving)]
    if record := _record_of(transform):
        transform, grids = record.transforms[0], [record.canvas, record.sections[0].grid]
    transform = as_transform(read_chain(transform))
    dimension = next((len(grid.size) for grid in grids if grid), transform.GetDimension())
    transform = checked_transform(transform, dimension, "transform")
    if inverse is not None:
        inverse = checked_transform(read_chain(inverse), dimension, "inverse")
    elif record:
        inverse = _own_inverse(record)

    points, labels = (fixed_points, moving_points), (fixed_labels, moving_labels)
    respaced = bool(record and record.settings["spacing"])
    truth = Truth.read(points, labels, grids, dimension, units, respaced)
    found, grid = truth.evaluate(transform, inverse), truth.grid
    calibrated = record.calibrated if record else grid and {*grid.spacing} != {1}
    return replace(found, unit=("mm" if calibrated else "px") if grid else None)


@dataclass(frozen=True)
class Truth:
    """What is known of a pair, in physical space."""

    grid: Grid | None  # of the fixed image
    points: tuple[np.ndarray, np.ndarray] | None = None
    labels: tuple[sitk.Image, sitk.Image] | None = None

    @classmethod
    def read(
        cls,
        points: Sequence[Any],
        labels: Sequence[Any],
        grids: list[Grid | None],
        dimension: int,
        units: str | None,
        respaced: bool,
    ) -> "Truth":
        """Each sequence has the fixed image's, and then the moving one's."""
        for kind, (first, second) in (("points", points), ("labels", labels)):
            if (first is None) != (second is None):
                raise InputError(f"give both fixed_{kind} and moving_{kind}, or neither")
        both = None
        if labels[0] is not None:
            roles = zip(labels, grids, ("fixed_labels", "moving_labels"), strict=True)
            first, second = (read_labels(a, b, dimension, role, respaced) for a, b, role in roles)
            if first.GetNumberOfComponentsPerPixel() != second.GetNumberOfComponentsPerPixel():
                raise InputError(
                    "one label image has colours and the other numbers; make them alike"
                )
            both = first, second
            grids = [grid or Grid.of(image) for grid, image in zip(grids, both, strict=True)]
        if points[0] is None:
            return cls(grids[0], None, both)
        return cls(grids[0], read_landmarks(points[0], points[1], grids, dimension, units), both)

    def evaluate(self, transform: sitk.Transform, inverse: sitk.Transform | None) -> Evaluation:
        errors, grid, round_trip = np.empty(0), self.grid or _domain(transform), None
        if self.points:
            carried = np.array([transform.TransformPoint(p) for p in self.points[0].tolist()])
            errors = np.linalg.norm(carried - self.points[1], axis=1)
        if inverse is not None:
            if grid is None:
                raise InputError("inverse: give the fixed image too, to say where to compare them")
            probes = grid.with_pixel(grid.pixel_for(_PROBES))
            missed = sitk.GetArrayFromImage(displacements(chain(inverse, transform), probes))
            round_trip = float(np.linalg.norm(missed, axis=-1).mean())
        labels = overlaps(*self.labels, transform) if self.labels else {}
        folded = _folding(transform, grid) if grid and not transform.IsLinear() else 0.0
        return Evaluation(errors, labels, folded, round_trip)


def _mean(values: ArrayLike) -> float | None:
    finite = np.asarray(values)[np.isfinite(values)]
    return float(finite.mean()) if len(finite) else None


def _grid_of(image: ImageLike | None) -> Grid | None:
    if image is None:
        return None
    series = open_series(image)
    return series.as_image().grids[0]


def _record_of(given: Any) -> Record | None:
    first, *others = as_items(given) or [None]
    is_result = isinstance(first, os.PathLike) and not others and is_folder(Path(first))
    record = read_record(Path(first)) if is_result else getattr(given, "record", None)
    if record and record.kind != "pair":
        raise InputError(
            f"{record.folder or 'the result'}: is a {record.kind}, not a pair; give one of its "
            f"transforms{', or use score' * (record.kind == 'stack')}"
        )
    return record


def _own_inverse(record: Record) -> sitk.Transform | None:
    try:
        return record.inverse(0)
    except InputError:  # It folds, which is measured.
        return None


def _domain(transform: sitk.Transform) -> Grid | None:
    """That of the field which moves a point first."""
    part = last_field(transform)
    return None if part is None else Grid.of(as_field(part).GetDisplacementField())


def _folding(transform: sitk.Transform, grid: Grid) -> float:
    """Without the rim, beyond which a field jumps to zero. A mirror image does not fold."""
    if np.prod(grid.size) > _MOST_PIXELS:
        grid = grid.with_pixel(grid.pixel_for(_MOST_PIXELS))
    inner = grid.padded(-np.minimum((np.array(grid.size) - 1) // 2, 2))
    *across, depth = inner.size
    step, negative = max(_SLAB // int(np.prod(across)), 1), 0
    sign = np.sign(np.linalg.det(linear_part(transform)))
    for start in range(0, depth, step):
        slab = inner.window([*[0] * len(across), start], (*across, min(step, depth - start)))
        negative += int((sign * jacobian(transform, slab) <= 0).sum())
    return negative / int(np.prod(inner.size))
