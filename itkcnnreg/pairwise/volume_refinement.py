"""Improving a rigid pose between two volumes, in all six degrees of freedom."""

import numpy as np
import SimpleITK as sitk
import torch
from scipy import ndimage as ndi
from scipy.optimize import least_squares
from scipy.spatial.transform import Rotation

from ..core.fields import lattice
from ..core.filters import gradient
from ..core.geometry import affine, move, to_euler, to_image, to_matrix
from ..core.image import MaskedImage
from ..core.similarity import ncc
from ..networks.greys import match_intensities
from .mattes import mattes_descent, sample_share
from .volume_search import detail

_MOST_POINTS = 4000  # of each volume's edges
_SAMPLES = 30_000  # of mutual information


def on_detail(fixed: MaskedImage, moving: MaskedImage, matrix: np.ndarray) -> np.ndarray:
    """Gauss-Newton on band-passed copies, whose contrast need not be the same."""
    seen, valid = moving.on(fixed.grid, matrix).split(1, 1)
    greys = match_intensities(seen, seen, fixed.maps[:, :1], valid)
    # Filter both on one grid, or unequal spacing would blur them along different axes.
    laid = MaskedImage(torch.cat([greys, valid], 1), fixed.grid)
    return matrix @ descend(detail(fixed, 0.7, 4), detail(laid, 0.7, 4), np.eye(4), 8)[0]


def descend(
    fixed: MaskedImage, moving: MaskedImage, matrix: np.ndarray, steps: int
) -> tuple[np.ndarray, float]:
    """Robust Gauss-Newton steps, and the correlation over all of `fixed` that they reach."""
    grid, target = fixed.grid, fixed.maps[:, :1]
    pixel, spacing = max(grid.spacing), torch.tensor(grid.spacing).view(3, 1)
    levers = lattice(target.shape[2:], target).view(3, -1) * torch.tensor(grid.extent / 2).view(
        3, 1
    )
    levers, spacing = (levers / pixel).float(), (spacing / pixel).float()
    still, reach = gradient(target), float(levers.norm(dim=0).max())
    for _ in range(steps):
        seen, weights = moving.on(grid, matrix).split(1, 1)
        seen = (
            seen
            * ((target.square() * weights).sum() / ((seen.square() * weights).sum() + 1e-12)).sqrt()
        )
        gx, gy, gz = slope = (still + gradient(seen)).view(3, -1) / (2 * spacing)
        misfit, (x, y, z) = (target - seen).flatten(), levers
        edges = slope.square().sum(0) * weights.flatten()
        typical = (misfit.square() * edges).sum() / (edges.sum() + 1e-12) + 1e-9
        rows = torch.stack([y * gz - z * gy, z * gx - x * gz, x * gy - y * gx, gx, gy, gz])
        weighted = rows * (weights.flatten() / (1 + misfit.square() / (2 * typical)))
        normal = (weighted @ rows.T).double().numpy()
        damping = (1e-3 * np.trace(normal[3:, 3:]) + 1e-12) * np.repeat([reach**2 / 4, 1], 3)
        step = 1.3 * np.linalg.solve(
            normal + np.diag(damping), (weighted @ misfit).double().numpy()
        )
        size = np.linalg.norm(step[:3]) * reach / 2 + np.linalg.norm(step[3:])
        step /= max(size / 1.5, 1)
        matrix = matrix @ _motion(grid.axes @ step[:3], grid.axes @ step[3:] * pixel, grid.centre)
        if size < 0.02:
            break
    seen, weights = moving.on(grid, matrix).split(1, 1)
    return matrix, float(ncc(target, seen * weights))


def by_mattes(fixed: MaskedImage, moving: MaskedImage, matrix: np.ndarray) -> np.ndarray:
    # ITK's optimisers have absolute tolerances, so show them pixels and not millimetres.
    units = np.diag([*[1 / max(fixed.grid.spacing)] * 3, 1])
    images = [_image(copy, units[0, 0]) for copy in (fixed, moving)]
    transform = to_euler(units @ matrix @ np.linalg.inv(units), move(units, fixed.grid.centre))
    method = mattes_descent(transform, 32, 0.5, 0.01)
    sample_share(method, min(_SAMPLES / np.prod(fixed.grid.size), 1))
    method.SetOptimizerScales([(0.3 * max(fixed.grid.size)) ** 2] * 3 + [1] * 3)
    try:
        method.Execute(*images)
    except RuntimeError:  # the volumes no longer overlap, or this copy is under 4 pixels thick
        return matrix
    return np.linalg.inv(units) @ to_matrix(transform) @ units


def by_chamfer(fixed: MaskedImage, moving: MaskedImage, matrix: np.ndarray) -> np.ndarray:
    """Bring each volume's edges onto the other's."""
    (first, to_first), (second, to_second) = _edges(fixed), _edges(moving)
    pixel, centre = max(fixed.grid.spacing), fixed.grid.centre

    def moved(step: np.ndarray) -> np.ndarray:
        return matrix @ _motion(step[:3] * 3 / max(fixed.grid.size), step[3:] * pixel, centre)

    def distances(step: np.ndarray) -> np.ndarray:
        there = moving.grid.to_index(move(moved(step), first))
        here = fixed.grid.to_index(move(np.linalg.inv(moved(step)), second))
        pairs = (to_second, there), (to_first, here)
        return (
            np.concatenate(
                [ndi.map_coordinates(d, p.T[::-1], order=1, mode="nearest") for d, p in pairs]
            )
            / pixel
        )

    if not (len(first) and len(second)):
        return matrix
    return moved(least_squares(distances, np.zeros(6), "3-point", loss="cauchy", max_nfev=30).x)


def _edges(copy: MaskedImage) -> tuple[np.ndarray, np.ndarray]:
    """Physical points of strong edges, and each pixel's distance from the nearest."""
    values = copy.maps[0, 0].numpy()
    strong = 0.3 * float(np.quantile(ndi.gaussian_gradient_magnitude(values, 1.0), 0.995)) + 1e-6
    found = sitk.CannyEdgeDetection(sitk.GetImageFromArray(values), strong / 2, strong, [1.0] * 3)
    edges = sitk.GetArrayFromImage(found) > 0
    indices = np.argwhere(edges)[:, ::-1]
    points = copy.grid.to_physical(indices[:: len(indices) // _MOST_POINTS + 1])
    return points, ndi.distance_transform_edt(~edges, copy.grid.spacing[::-1])


def _image(copy: MaskedImage, scale: float) -> sitk.Image:
    image = to_image(copy.maps[0, 0].numpy(), copy.grid)
    image.SetSpacing(np.multiply(copy.grid.spacing, scale).tolist())
    image.SetOrigin(np.multiply(copy.grid.origin, scale).tolist())
    return image


def _motion(turn: np.ndarray, shift: np.ndarray, centre: np.ndarray) -> np.ndarray:
    linear = Rotation.from_rotvec(turn).as_matrix()
    return affine(linear, centre + shift - linear @ centre)
