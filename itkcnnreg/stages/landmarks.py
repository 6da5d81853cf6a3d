"""A transform from points that are known to correspond."""

from dataclasses import dataclass
from typing import Literal

import numpy as np
from numpy.typing import ArrayLike
from scipy.interpolate import RBFInterpolator

from ..core.displacement import carry_back, to_transform
from ..core.geometry import move, to_pixels
from ..core.models import TransformModel
from ..errors import InputError
from ..options import TransformName
from .linear import model_named
from .stage import Chain, Estimate, Pair, Stage

_NODES = {2: 256**2, 3: 64**3}  # of a spline's field, which is linear between them


@dataclass(eq=False)
class Landmarks(Stage):
    """Fit what the transform so far leaves between corresponding points.

    Args:
        fixed_points, moving_points: Physical points (n, dimension), x first, row for row.
        transform: "translation", "rigid", "similarity" or "affine", by least squares; or "spline",
            an affine and then a thin-plate spline through the points, as a displacement field.

    >>> Landmarks([[0, 0], [9, 0]], [[2, 1], [2, 10]]).name
    'Landmarks(rigid)'
    """

    fixed_points: ArrayLike
    moving_points: ArrayLike
    transform: TransformName | Literal["spline"] = "rigid"
    automatic = False

    def __post_init__(self) -> None:
        self.kind = model_named(self.transform.replace("spline", "affine"), "Landmarks")
        try:
            self.points = np.array(self.fixed_points, float), np.array(self.moving_points, float)
        except (ValueError, TypeError) as error:
            raise InputError("Landmarks: give points as rows of equally many numbers") from error

    @property
    def name(self) -> str:
        return f"Landmarks({self.transform})"

    def check(self, dimension: int) -> None:
        fixed, moving = self.points
        if fixed.shape != moving.shape or fixed.shape[1:] != (dimension,):
            raise InputError(
                f"has points of shapes {fixed.shape} and {moving.shape}, but {dimension}D images "
                f"need two of shape (n, {dimension})"
            )
        if not np.isfinite(self.points).all():
            raise InputError("has a point that is not finite; leave its row out of both")
        spanned = {TransformModel.translation: 0, TransformModel.affine: dimension}
        needed = spanned.get(self.kind, dimension - 1)
        if len(fixed) <= needed:
            raise InputError(f"needs at least {needed + 1} landmark(s), and has {len(fixed)}")
        for points in self.points:
            if np.linalg.matrix_rank(points - points.mean(0), rtol=1e-6) < needed:
                shape = ("at one point", "on one line", "in one plane")[needed - 1]
                raise InputError(f"its landmarks lie {shape}, which leaves the transform open")
        if self.transform == "spline" and len(np.unique(fixed, axis=0)) < len(fixed):
            raise InputError("has two landmarks at one fixed point")

    def estimate(self, pair: Pair, so_far: Chain, exact: bool) -> Estimate:
        fixed, moving = self.points
        try:
            targets = carry_back(so_far.transform, moving)
        except RuntimeError as error:
            raise InputError("the transform so far has no inverse at the landmarks") from error
        matrix = self.kind.fit(fixed, targets)
        found = so_far.then(matrix, self.kind)
        if self.transform != "spline":
            return Estimate(found)
        grid, dimension = pair.fixed.grid, pair.dimension
        nodes = grid.with_pixel(grid.pixel_for(_NODES[dimension])).padded(2)
        # The kernel that bends least is r² log r in 2D, and r in 3D.
        kernel = "thin_plate_spline" if dimension == 2 else "linear"
        rest = move(np.linalg.inv(matrix), targets) - fixed
        spline = RBFInterpolator(fixed, rest, kernel=kernel, degree=1)
        vectors = spline(nodes.points.reshape(-1, dimension)).reshape(*nodes.size[::-1], -1)
        return Estimate(found.then(to_transform(to_pixels(vectors, nodes), nodes)))
