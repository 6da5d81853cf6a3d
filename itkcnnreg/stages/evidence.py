"""What the images say of a finished transform, as the measures that the verifier weighs."""

import itertools
from collections.abc import Sequence

import numpy as np
import SimpleITK as sitk
import torch
from scipy import ndimage as ndi
from torch import Tensor

from ..core.displacement import displacements, linear_part
from ..core.geometry import TISSUE, Grid, affine, gap, move, to_image
from ..core.image import MaskedImage, points_on
from ..core.models import RIGID, TransformModel
from ..core.optimiser import match_maps
from .agreement import (
    PIXELS,
    Tiles,
    correlate,
    described,
    feature_correlation,
    match_tiles,
    peak,
    second_piece,
    shared,
)
from .matcher import RIVAL, to_physical
from .stage import Pair

Measures = dict[str, float]

_COARSER = 1.6  # the pixel on which poses are compared, which forgives a rival for being rough
_NARROW = 0.3  # a lead that is worth a closer look
_FEWEST = 16  # pixels of tissue in an overlap that can be judged


@torch.inference_mode()
def measure(pair: Pair, transform: sitk.Transform, rivals: Sequence[np.ndarray]) -> Measures:
    """Empty where the two hardly overlap. `rivals` are matrices of other poses to compare."""
    poses = _poses(pair, transform)
    if (grid := _window(pair, poses[0], PIXELS[pair.dimension])) is None:
        return {}
    pair = _reduced(pair, poses[0], pixel := min(grid.spacing))
    # A field makes even unrelated images alike, so the pose under it is judged too.
    fixed, laid = _laid(pair, grid, poses if transform.IsLinear() else [transform, *poses])
    first, second = shared(fixed, laid)
    if not (width := float(_tissue_widths(first[:1])[0]) * pixel):
        return {}
    outline = pair.fixed.foreground.outline
    width = min(width, float(_widths(outline, np.ones((1, len(outline)), bool))[0]) + pixel)
    tiles = match_tiles(first, second, followed=1)
    found = _of_tiles(tiles, width / pixel)[0]
    found["pieces"] = second_piece(fixed, laid[:1])
    best = int(tiles.fitted[-len(poses) :].argmax())
    if not transform.IsLinear():
        found["related"] = float(_damped(tiles.fitted[best + 1]))
        moves = points_on(grid, grid, transform) - points_on(grid, grid, poses[best])
        lengths = np.linalg.norm(moves[0].movedim(0, -1).numpy() * grid.extent / 2, axis=-1) / width
        found |= _of_field(first[[0, best + 1]], second[[0, best + 1]], lengths)
    leads, mirror = _leads(pair, grid.with_pixel(_COARSER * pixel), poses[best], rivals, width)
    if leads["lead"] < _NARROW:  # An outline fits both ways round, and only its detail decides.
        leads, mirror = _leads(pair, grid, poses[best], rivals, width)
    own = poses[best] @ _physical(tiles, best + (not transform.IsLinear()), grid)
    ahead = max(_lead_of_mirror(pair, grid, fixed, own, mirror), 0)
    return found | leads | {"sure_mirror": ahead * max(found["fitted"], 0)}


def _lead_of_mirror(
    pair: Pair, grid: Grid, fixed: Tensor, pose: np.ndarray, mirror: np.ndarray
) -> float:
    """One side of an animal fits the other, so the mirror image is first made exact."""
    seen = described(pair.moving.resampled(grid, mirror).maps)
    first, second = (torch.cat([m[:, : -1 - pair.dimension], m[:, -1:]], 1) for m in (fixed, seen))
    step = match_maps(first, second, torch.eye(pair.dimension + 1)[None], 5, tolerance=0.1)
    mirror = mirror @ to_physical(step.matrices, [(grid, grid)], RIGID)[0]
    maps = torch.cat([pair.moving.resampled(grid, each).maps for each in (pose, mirror)])
    first, second = shared(fixed, described(maps))
    heights = torch.cosine_similarity(first.flatten(1), (second * fixed[:, -1:]).flatten(1))
    return float(np.diff(_strength(heights.numpy()))[0])


def _of_field(first: Tensor, second: Tensor, lengths: np.ndarray) -> Measures:
    """From shared features under a field and under its pose, and how far the two lie apart."""
    (after, before), (weights, _) = feature_correlation(first, second)
    weights, guesses = (weights * first[0].any(0)).numpy(), (1 - _support(after)).numpy() * lengths
    return {
        "astray": float((weights * guesses).max()),
        "spoilt": float(np.average((before - after).relu(), weights=weights + 1e-9)),
    }


def _physical(tiles: Tiles, index: int, grid: Grid) -> np.ndarray:
    """The motion that the tiles ask for, as a matrix of the fixed space."""
    place = affine((grid.axes * grid.spacing)[:, ::-1], grid.centre)
    return place @ tiles.motion[index] @ np.linalg.inv(place)


def _strength(correlations: np.ndarray) -> np.ndarray:
    return np.log(np.arctanh(correlations.clip(0, 0.97)) + 0.02)


@torch.inference_mode()
def measure_laid(fixed: Tensor, moving: Tensor) -> list[Measures]:
    """The tiles' measures alone, of many pairs of masked maps of about `PIXELS` square pixels."""
    first, second = shared(described(fixed), described(moving))
    widths = _tissue_widths(first)
    found = _of_tiles(match_tiles(first, second), widths.clip(1))
    return [each if width else {} for each, width in zip(found, widths, strict=True)]


def _of_tiles(tiles: Tiles, widths: np.ndarray | float) -> list[Measures]:
    """Of each pair, whose tissue is this many pixels wide."""
    strains = np.log(np.linalg.svdvals(tiles.motion[:, :-1, :-1]))
    scale, strain = strains.mean(1), abs(strains).max(1)
    # A tenth of scale moves the tissue by 3% of its width, and along one axis by 2%.
    offset = np.max([tiles.offset / widths, 0.3 * abs(scale), 0.2 * strain], 0).clip(0, 0.08)
    fitted = _damped(tiles.fitted)
    found = {"fitted": fitted, "offset": offset, "sure_offset": offset * fitted.clip(0)}
    found |= {"related": fitted, "evidence": _damped(tiles.evidence)}
    found |= {"growth": scale, "uneven": np.ptp(strains, axis=1)}
    return [dict(zip(found, row, strict=True)) for row in np.transpose([*found.values()]).tolist()]


@torch.inference_mode()
def support_of(pair: Pair, transform: sitk.Transform) -> sitk.Image | None:
    """In the fixed space: 1 where the images bear `transform` out, and 0 where they do not."""
    pose = _poses(pair, transform)[0]
    if (grid := _window(pair, pose, 2 * PIXELS[pair.dimension])) is None:
        return None
    laid = _laid(_reduced(pair, pose, min(grid.spacing)), grid, [transform])
    return to_image(_support(feature_correlation(*shared(*laid))[0]).numpy(), grid)


def _support(correlations: Tensor) -> Tensor:
    return (2 * correlations - 0.2).clamp(0, 1)


def _leads(
    pair: Pair, grid: Grid, pose: np.ndarray, rivals: Sequence[np.ndarray], width: float
) -> tuple[Measures, np.ndarray]:
    """The pose's lead in correlation over shifts and rotations; and the best mirror image."""
    pixel = min(grid.spacing)
    pair = _reduced(pair, pose, pixel)
    # A specimen that is nearly symmetric is so about its principal axes, and so, exactly, is an
    # image together with its mirror image.
    both = torch.cat(_laid(pair, grid, [pose]))
    edges = both[:, :-1].square().sum((0, 1)) * both[:, -1].prod(0) + 1e-9
    points, weights = grid.points.reshape(edges.numel(), -1), edges.flatten().numpy()
    centre, axes = (
        weights @ points / weights.sum(),
        np.linalg.eigh(np.cov(points.T, aweights=weights))[1],
    )
    signs = [s for s in itertools.product((1, -1), repeat=pair.dimension) if s.count(-1) < 3]
    poses = [pose @ affine(m, centre - m @ centre) for m in (axes * s @ axes.T for s in signs)]
    poses += [m for m in rivals if gap(m, pose, centre, TISSUE * width / 2) > RIVAL * width / 2]
    (own, *others), shifts = correlate(*_laid(pair, grid, poses))
    lengths = np.linalg.norm(shifts, axis=-1) * pixel
    summits = (own == ndi.maximum_filter(own, 3)) & (lengths > max(RIVAL * width / 2, 2.5 * pixel))
    mirrored = np.linalg.det(poses[1:]) * np.linalg.det(pose) < 0
    heights = np.array([*map(peak, others)])
    tops = [peak(own, lengths <= max(0.03 * width, pixel)), heights[~mirrored].max()]
    logs = _strength(np.array([*tops, peak(own, summits)]))
    rotations, shifted = (logs[0] - logs[1:]).tolist()
    k = int(np.where(mirrored, heights, -1).argmax())
    step = grid.axes @ (shifts.reshape(own.size, -1)[others[k].argmax(), ::-1] * grid.spacing)
    mirror = poses[k + 1] @ affine(np.eye(pair.dimension), step)
    return {"lead": min(rotations, shifted), "shifts": shifted}, mirror


def nearest_affine(pair: Pair, transform: sitk.Transform) -> np.ndarray:
    """Over the fixed image's tissue."""
    nodes = pair.fixed.cropped().grid.resized((7,) * pair.dimension)
    points = nodes.points.reshape(-1, pair.dimension)
    moves = sitk.GetArrayFromImage(displacements(transform, nodes)).reshape(points.shape)
    return TransformModel.affine.fit(points, points + moves)


def _poses(pair: Pair, transform: sitk.Transform) -> list[np.ndarray]:
    """A linear transform's matrix; or else the nearest affine, and its own linear part."""
    if transform.IsLinear():
        return [linear_part(transform)]
    fitted = nearest_affine(pair, transform)
    return [fitted] * bool(abs(np.linalg.det(fitted)) > 1e-9) + [linear_part(transform)]


def _window(pair: Pair, pose: np.ndarray, count: int) -> Grid | None:
    """Up to `count` square pixels on the tissue of either image, as far as both reach."""
    grid, tissues, views = pair.fixed.grid, [], []
    for image, back in (pair.fixed, np.eye(len(pose))), (pair.moving, np.linalg.inv(pose)):
        tissues.append(grid.to_index(move(back, image.foreground.outline)))
        views += [grid.to_index(move(back, image.grid.corners))]
        views += [tissues[-1]] * bool(image.foreground.mask)
    tissue = np.concatenate(tissues)
    margin = 0.06 * (np.ptp(tissue, axis=0) * grid.spacing).max() / np.array(grid.spacing)
    low = np.max([tissue.min(0) - margin, *(each.min(0) for each in views)], 0)
    high = np.min([tissue.max(0) + margin, *(each.max(0) for each in views)], 0)
    if (high - low).min() < 0.99:
        return None
    window = grid.window(np.rint(low + 0.5), tuple(np.rint(high - low).astype(int).tolist()))
    finest = (np.prod(pair.moving.grid.spacing) / abs(np.linalg.det(pose))) ** (1 / pair.dimension)
    return window.with_pixel(max(window.pixel_for(count), finest))


def _reduced(pair: Pair, pose: np.ndarray, pixel: float) -> Pair:
    scale = abs(np.linalg.det(pose)) ** (1 / pair.dimension)
    return Pair(pair.fixed.reduced(pixel), pair.moving.reduced(pixel * scale))


def _laid(pair: Pair, grid: Grid, transforms: Sequence) -> tuple[Tensor, Tensor]:
    """The fixed image, and the moving one under each transform, both described."""
    images: list[MaskedImage] = [pair.moving.resampled(grid, each) for each in transforms]
    maps = described(torch.cat([each.maps for each in (pair.fixed.resampled(grid), *images)]))
    return maps[:1], maps[1:]


def _tissue_widths(features: Tensor) -> np.ndarray:
    """In pixels, of where each has edges; 0 if too few."""
    energy = features.square().sum(1).flatten(1).numpy()
    tissue = energy > energy.mean(1, keepdims=True) / 4
    points = np.indices(features.shape[2:], np.float32).reshape(features.ndim - 2, -1).T
    return np.where(tissue.sum(1) >= _FEWEST, _widths(points, tissue), 0)


def _widths(points: np.ndarray, chosen: np.ndarray) -> np.ndarray:
    """Of each choice (n, points) among some points, along its longest axis."""
    points, shares = points - points.mean(0), chosen.astype(points.dtype)
    shares /= shares.sum(1, keepdims=True).clip(1)
    means, squares = shares @ points, (shares[:, None] * points.T) @ points
    along = np.linalg.eigh(squares - means[:, None] * means[..., None])[1][..., -1] @ points.T
    along -= np.vecdot(along, shares)[:, None]
    return np.ptp(along * chosen, axis=1)


def _damped(evidence: np.ndarray) -> np.ndarray:
    """Tiles are not independent, so twice as many are far from twice the proof."""
    return np.arcsinh(evidence / 5)
