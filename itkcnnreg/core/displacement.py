"""Displacement fields as ITK transforms: building them, taking them apart and inverting them."""

from dataclasses import replace
from functools import reduce
from typing import NamedTuple

import numpy as np
import SimpleITK as sitk
from scipy import ndimage as ndi
from scipy.spatial import KDTree

from .geometry import (
    Grid,
    affine,
    lift,
    move,
    to_3d,
    to_image,
    to_pixels,
    to_vectors,
)
from .models import to_linear, to_matrix

_ROUND_TRIP = 0.07  # pixels; the inverse's grid is refined until it is this exact
_FINEST, _MOST_NODES = 8, 2_000_000  # limits of that refinement: its factor, and the nodes in all
_SOLVED = 1e-4  # nodes


class Warp(NamedTuple):
    """A field and then a matrix, as arrays, which carry many points quicker than ITK does."""

    matrix: np.ndarray
    field: np.ndarray  # (dimension, *shape), in its own pixels
    nodes: Grid

    @classmethod
    def unbent(cls, matrix: np.ndarray, grid: Grid) -> "Warp":
        n = len(grid.size)
        return cls(matrix, np.zeros((n, *[2] * n)), grid.resized((2,) * n))

    @classmethod
    def of(cls, transform: sitk.Transform, grid: Grid) -> "Warp":
        """From a linear transform over `grid`, or one that follows a single field."""
        if transform.IsLinear():
            return cls.unbent(to_matrix(transform), grid)
        linear, field = parts_of(transform)
        return cls(to_matrix(linear), *field_of(field))

    def forward(self, points: np.ndarray) -> np.ndarray:
        indices = self.nodes.to_index(points).T
        return move(self.matrix @ self.nodes.matrix, (indices + _at(self.field, indices)).T)

    def back(self, points: np.ndarray) -> np.ndarray:
        wanted = move(np.linalg.inv(self.matrix @ self.nodes.matrix), points).T
        return self.nodes.to_physical(_solve(self.field, wanted)[0].T)


def rounding_step(nodes: Grid) -> float:
    """A power of two, under a fiftieth of a node. Fields in such steps compress well."""
    return float(2 ** np.floor(np.log2(min(nodes.spacing) / 50)))


def chain(*transforms: sitk.Transform) -> sitk.CompositeTransform:
    """One flat transform that applies the last first."""
    composite = sitk.CompositeTransform(list(transforms))
    composite.FlattenTransform()
    return composite


def parts_of(transform: sitk.Transform) -> list[sitk.Transform]:
    if transform.IsLinear() and not isinstance(
        own := transform.Downcast(), sitk.CompositeTransform
    ):
        return [own]
    flat = chain(transform)
    return [flat.GetNthTransform(k).Downcast() for k in range(flat.GetNumberOfTransforms())]


def last_field(transform: sitk.Transform) -> sitk.Transform | None:
    """The part that is not linear and moves a point first."""
    return next((part for part in parts_of(transform)[::-1] if not part.IsLinear()), None)


def as_field(part: sitk.Transform) -> sitk.DisplacementFieldTransform:
    """A field as it is, or a B-spline sampled over its domain, to a thousandth of its height."""
    if _is_field(part):
        return part
    mesh = np.array(part.GetTransformDomainMeshSize())
    cells = np.clip(int((_MOST_NODES / mesh.prod()) ** (1 / len(mesh))), 2, 48 // len(mesh)) * mesh
    # Just inside the domain, at whose edge the displacement jumps to zero.
    steps = (1 - 1e-9) * np.divide(part.GetTransformDomainPhysicalDimensions(), cells)
    layout = part.GetTransformDomainOrigin(), part.GetTransformDomainDirection()
    nodes = Grid(tuple((cells + 1).tolist()), tuple(steps.tolist()), *layout)
    inside = nodes.window([1e-8] * len(mesh), nodes.size)
    return sitk.DisplacementFieldTransform(displacements(part, inside))


def extended(part: sitk.Transform) -> sitk.Transform:
    """The same map, whose edge values go on a little, where ITK's would jump to zero.

    A later step that carries a point off a field's grid would otherwise tear the image there.
    """
    if isinstance(part, sitk.BSplineTransform):
        ring = [1] * part.GetDimension()
        wider = [sitk.ZeroFluxNeumannPad(each, ring, ring) for each in part.GetCoefficientImages()]
        return sitk.BSplineTransform(wider, part.GetOrder())
    if not _is_field(part):
        return part
    vectors = sitk.GetArrayViewFromImage(image := part.GetDisplacementField())
    if not any(vectors.take([0, -1], axis).any() for axis in range(vectors.ndim - 1)):
        return part
    margins = np.array(image.GetSize()) // 16 + 2
    padded = np.pad(vectors, [*zip(margins[::-1], margins[::-1], strict=True), (0, 0)], "edge")
    return sitk.DisplacementFieldTransform(to_image(padded, Grid.of(image).padded(margins)))


def linear_part(transform: sitk.Transform) -> np.ndarray:
    """The matrix of a transform without its fields."""
    if transform.IsLinear():
        return to_matrix(transform)
    parts = [to_matrix(part) for part in parts_of(transform) if part.IsLinear()]
    return reduce(np.matmul, parts, np.eye(transform.GetDimension() + 1))


def recast(
    transform: sitk.Transform, after: np.ndarray, before: np.ndarray, centre: np.ndarray
) -> sitk.Transform:
    """Exactly the map `after` ∘ `transform` ∘ `before`, as a linear one and then the fields."""
    fields = []
    for part in parts_of(transform)[::-1]:
        if part.IsLinear():
            before = to_matrix(part) @ before
        else:
            field, nodes = field_of(part)
            fields.append(to_transform(field, nodes.moved(np.linalg.inv(before))))
    linear = to_linear(after @ before, centre)
    return chain(linear, *fields[::-1]) if fields else linear


def to_transform(field: np.ndarray, grid: Grid) -> sitk.DisplacementFieldTransform:
    """From a field (dimension, *shape) in pixels of its own grid, x first."""
    return sitk.DisplacementFieldTransform(to_image(to_vectors(field.astype(float), grid), grid))


def field_of(transform: sitk.DisplacementFieldTransform) -> tuple[np.ndarray, Grid]:
    """The reverse of `to_transform`."""
    image = transform.GetDisplacementField()
    grid = Grid.of(image)
    return np.ascontiguousarray(to_pixels(sitk.GetArrayViewFromImage(image), grid)), grid


def displacements(transform: sitk.Transform, grid: Grid) -> sitk.Image:
    """Any transform as a vector image on `grid`, in physical units along the world's axes."""
    geometry = grid.size, grid.origin, grid.spacing, grid.direction
    return sitk.TransformToDisplacementField(transform, sitk.sitkVectorFloat64, *geometry)


def jacobian(transform: sitk.Transform, grid: Grid) -> np.ndarray:
    """The change of area or volume at each pixel."""
    return field_and_jacobian(transform, grid)[1]


def field_and_jacobian(transform: sitk.Transform, grid: Grid) -> tuple[np.ndarray, np.ndarray]:
    """The field is in the grid's pixels, since ITK's own filter ignores the grid's direction."""
    field = to_pixels(sitk.GetArrayFromImage(displacements(transform, grid.padded(1))), grid)
    image = to_image(np.moveaxis(field, 0, -1), Grid.plain(field.shape[:0:-1]))
    determinants = sitk.GetArrayFromImage(sitk.DisplacementFieldJacobianDeterminant(image))
    inner = (slice(1, -1),) * len(grid.size)
    return field[:, *inner], determinants[inner]


def in_volume(transform: sitk.Transform, plane: Grid, volume: Grid) -> sitk.Transform:
    """A section's transform as one of the volume, which moves nothing along z."""
    parts: list[sitk.Transform] = []
    for part in parts_of(transform):
        if part.IsLinear():
            parts.append(to_linear(to_3d(to_matrix(part), plane, volume), volume.centre))
            continue
        field, nodes = field_of(part)
        flat = lift(plane, volume) @ nodes.matrix
        # One layer, thicker than the volume.
        normal, depth = volume.axes[:, 2], float(volume.extent[2])
        corner = flat[:3, 2] + normal * (depth - volume.spacing[2]) / 2
        placing = affine(np.c_[flat[:3, :2], 2 * depth * normal], corner)
        slab = Grid.plain((*nodes.size, 1)).moved(placing)
        parts.append(to_transform(np.r_[field, 0 * field[:1]][:, None], slab))
    return chain(*parts) if len(parts) > 1 else parts[0]


def invert(transform: sitk.Transform, canvas: Grid) -> sitk.Transform:
    """The inverse, over all that `canvas` shows. A RuntimeError says that there is none."""
    inverses: list[sitk.Transform] = []
    for part in parts_of(transform)[::-1]:
        if part.IsLinear():
            inverses.append(part.GetInverse().Downcast())
            canvas = canvas.moved(to_matrix(part))
        else:
            inverses.append(_invert_field(as_field(part), canvas))
            canvas = canvas.padded(np.array(canvas.size) // 8)  # for where the field takes it
    return chain(*inverses) if len(inverses) > 1 else inverses[0]


def invert_on_nodes(transform: sitk.Transform) -> sitk.Transform:
    """A small, quick inverse of a linear transform with a field that fades out at its edges."""
    from .folds import roughly_back  # torch is slow to load, and most callers here need none

    rigid, last = parts_of(transform)
    field, grid = field_of(last)
    step = rounding_step(grid)
    inverse, moving = np.zeros_like(field), field.any(0)
    nodes = np.array(np.nonzero(moving)[::-1], float)
    near = step / max(grid.spacing)
    points, rest = roughly_back(field, nodes, near)
    points[:, rest] = _solve(field, nodes[:, rest], near)[0]
    inverse[:, moving] = points - nodes
    vectors = to_image(np.rint(to_vectors(inverse, grid) / step) * step, grid)
    return chain(sitk.DisplacementFieldTransform(vectors), rigid.GetInverse())


def carry_back(transform: sitk.Transform, points: np.ndarray) -> np.ndarray:
    """The physical points that `transform` takes to `points`, solved for and not interpolated."""
    for part in parts_of(transform):
        if not part.IsLinear():
            field, grid = field_of(as_field(part))
            indices, solved = _solve(field, grid.to_index(points).T)
            if not solved:
                raise RuntimeError("the field folds or tears")
            points = grid.to_physical(indices.T)
        else:
            points = move(to_matrix(part.GetInverse()), points)
    return points


def _is_field(transform: sitk.Transform) -> bool:
    return isinstance(transform, sitk.DisplacementFieldTransform)


def _invert_field(transform: sitk.DisplacementFieldTransform, canvas: Grid) -> sitk.Transform:
    """Where tissue is squeezed the inverse is steep, and needs more nodes than the field has."""
    field, grid = field_of(transform)
    dimension, factor = len(field), 1
    pixel = float(np.prod(canvas.spacing) ** (1 / dimension))
    probes = np.random.default_rng(0).uniform(-1, 1, (20_000, dimension))
    probes = grid.to_index(move(canvas.frame, probes)).T
    moved = probes + _at(field, probes)
    low, high = np.floor(np.c_[probes, moved].min(1)) - 2, np.ceil(np.c_[probes, moved].max(1)) + 2
    count = np.prod(canvas.size)
    most = np.clip(_MOST_NODES, 1.5 * count, 27 * count) if dimension == 3 else _MOST_NODES
    density = min(most, 6 * _MOST_NODES) / np.prod(high - low)
    finest = min(int(density ** (1 / dimension)), _FINEST)
    while True:
        size = tuple(((high - low) * factor + 1).astype(int).tolist())
        nodes = np.indices(size[::-1])[::-1].reshape(dimension, -1) / factor + low[:, None]
        parts = np.array_split(nodes, nodes.size // 10**6 + 1, 1)
        inverse = np.hstack([(_solve(field, part)[0] - part) * factor for part in parts])
        inverse = inverse.reshape(dimension, *size[::-1])
        missed = moved + _at(inverse, (moved - low[:, None]) * factor) / factor - probes
        missed = np.linalg.norm(missed.T * grid.spacing, axis=1) / pixel
        excess = missed.max() / _ROUND_TRIP
        if excess <= 1 or factor >= finest:
            if np.quantile(missed, 0.99) > 2:
                raise RuntimeError("the field folds")
            spacing = tuple(step / factor for step in grid.spacing)
            return to_transform(inverse, replace(grid.window(low, size), spacing=spacing))
        factor = min(int(factor * excess) + 1, finest)


def _at(field: np.ndarray, points: np.ndarray) -> np.ndarray:
    """The field at indices (dimension, n), x first. Its edge values go on outward."""
    return np.stack([ndi.map_coordinates(c, points[::-1], order=1, mode="nearest") for c in field])


def _solve(field: np.ndarray, wanted: np.ndarray, near: float = _SOLVED) -> tuple[np.ndarray, bool]:
    """The indices that the field takes to `wanted`, and whether all were found."""
    points, unsolved = _newton(field, wanted, wanted - _at(field, wanted), near)
    if len(unsolved):  # start again from the node that lands nearest
        nodes = np.indices(field.shape[1:])[::-1].reshape(len(field), -1)
        tree = KDTree((nodes + field.reshape(nodes.shape)).T, balanced_tree=False)
        starts = nodes[:, tree.query(wanted[:, unsolved].T)[1]].astype(float)
        points[:, unsolved] = _newton(field, wanted[:, unsolved], starts, near)[0]
    missed = points[:, unsolved] + _at(field, points[:, unsolved]) - wanted[:, unsolved]
    return points, bool(np.abs(missed).max(initial=0) < 0.02)


def _newton(
    field: np.ndarray, wanted: np.ndarray, points: np.ndarray, near: float
) -> tuple[np.ndarray, np.ndarray]:
    """Improve `points` in place, and say which remain unsolved. A step that fails is halved."""
    unit, active = np.eye(len(field)), np.arange(wanted.shape[1])
    there, strides = _at(field, points), np.ones(len(active))
    for _ in range(25):
        misses = points[:, active] + there - wanted[:, active]
        open_ = np.linalg.norm(misses, axis=0) > near
        active, strides = active[open_], strides[open_]
        there, misses = there[:, open_], misses[:, open_]
        if not len(active):
            break
        here = points[:, active]
        gradient = np.stack([(_at(field, here + 1e-3 * e[:, None]) - there).T for e in unit], 2)
        steps = np.linalg.solve(unit * (1 + 1e-9) + gradient * 1e3, misses.T[..., None])[..., 0].T
        tried = here - strides * steps
        found = _at(field, tried)
        better = ((tried + found - wanted[:, active]) ** 2).sum(0) < (misses**2).sum(0)
        points[:, active], there = np.where(better, tried, here), np.where(better, found, there)
        strides = np.where(better, np.minimum(2 * strides, 1), strides / 2)
    return points, active
