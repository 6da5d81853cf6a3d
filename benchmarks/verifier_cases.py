"""Pairs with a known truth, from generated and training images, and right and wrong answers."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import SimpleITK as sitk
import torch
from scipy import ndimage as ndi
from scipy.spatial.transform import Rotation

from itkcnnreg.core.displacement import chain, to_transform
from itkcnnreg.core.geometry import Grid, affine, move, rigid, to_image
from itkcnnreg.core.grey import to_grey
from itkcnnreg.core.image import MaskedImage
from itkcnnreg.core.models import TransformModel
from itkcnnreg.io.opening import open_series
from itkcnnreg.stages import Deformable, Learned
from itkcnnreg.stages.evidence import Measures, measure
from itkcnnreg.stages.pipeline import run_stages
from itkcnnreg.stages.stage import Pair
from itkcnnreg.synthetic import phantoms, scenes
from itkcnnreg.synthetic.draws import Draws
from itkcnnreg.synthetic.sectioning import bend
from itkcnnreg.training.appearance import damage, dust

RIGHT = 0.03  # the mean error of a right answer, over the width of the tissue that both show
FAULTS = {"none": 0.63, "scale": 0.1, "unrelated": 0.1, "mirror": 0.04, "pieces": 0.05}
FAULTS |= {"repeats": 0.04, "spacing": 0.04}
ANSWERS = {"search": 0.5, "near": 0.17, "turned": 0.1, "field": 0.13, "invented": 0.1}
Rng = np.random.Generator
Views = Callable[[Rng, int], tuple[np.ndarray, np.ndarray]]


@dataclass
class Case:
    """`posed` takes points of the fixed image to the moving one, but for a slight distortion."""

    fixed: sitk.Image
    moving: sitk.Image
    posed: np.ndarray
    truth: sitk.Transform  # with that distortion
    fault: str
    sided: bool  # false if it may be mirrored and still be right

    @property
    def pair(self) -> Pair:
        return Pair(MaskedImage.read(self.fixed), MaskedImage.read(self.moving))

    def points(self) -> np.ndarray:
        """On the tissue that both show."""
        values, grid = sitk.GetArrayViewFromImage(self.fixed), Grid.of(self.fixed)
        tissue = ndi.binary_fill_holes(ndi.uniform_filter(values, 3) > 0.6 * values.mean())
        points, other = grid.points[tissue], Grid.of(self.moving)
        points = points[other.holds(other.to_index(move(self.posed, points)))]
        return points[:: len(points) // 300 + 1]

    def error(self, transform: sitk.Transform) -> float:
        """Above `RIGHT` if it is wrong. A linear answer is not blamed for a smooth distortion."""
        if len(points := self.points()) < 10 or self.fault in ("unrelated", "repeats"):
            return np.inf
        found, wanted = (
            np.array([each.TransformPoint(p) for p in points.tolist()])
            for each in (transform, self.truth)
        )
        if transform.IsLinear() and self.fault != "pieces":
            wanted = move(TransformModel.affine.fit(points, wanted), points)
        errors = np.linalg.norm(found - wanted, axis=1) / _width(wanted)
        scale = np.log(np.linalg.det(np.cov(found.T)) / np.linalg.det(np.cov(wanted.T)))
        scale = abs(scale) / (2 * points.shape[1])
        worst = np.quantile(errors, 0.8 if transform.IsLinear() else 0.98)
        return max(errors.mean(), worst / 2, RIGHT * scale / np.log(1.1))


def examples(views: Views, counts: list[int], seed: int) -> Iterator[tuple[Measures, bool, Case]]:
    """The measures of so many answers in 2D and in 3D, whether each is right, and its case."""
    for dimension, count in enumerate(counts, 2):
        for index in range(count):
            rng = np.random.default_rng([seed, dimension, index])
            if not (pair := (case := draw(rng, views, dimension)).pair).blank:
                transform, rivals, _ = answer(rng, case)
                if measures := measure(pair, transform, rivals):
                    yield measures, case.error(transform) < RIGHT, case


def load(folder: Path) -> list[np.ndarray]:
    """Each file as an image or a volume from 0 to 1."""
    stacks = (open_series(path) for path in sorted(folder.iterdir()))
    return [scaled(np.stack([to_grey(each) for each in stack]).squeeze()) for stack in stacks]


def draw(rng: Rng, views: Views, dimension: int) -> Case:
    """Two `views` that lie on one another are moved apart, and some are given a fault."""
    fault, sided = _choice(rng, FAULTS), True
    first, second = _lattice(rng, dimension) if fault == "repeats" else views(rng, dimension)
    # The other side of a symmetric animal is as like it as another animal is.
    for axis in range(dimension if fault != "mirror" and rng.random() < 0.4 else 0):
        if np.corrcoef(first.ravel(), np.flip(first, axis).ravel())[0, 1] > 0.88:
            second, sided = np.flip(second, axis), False
            break
    if fault == "unrelated":
        other = views(rng, dimension)[1]
        second = _zoomed(other, max(first.shape) / max(other.shape) * between(rng, 0.85, 1.15))
    grid = Grid.plain(first.shape[::-1])
    width = max(grid.size)

    # Two animals, or neighbouring sections, differ a little in size and shape.
    axes, scale = _rotation(rng, dimension), np.exp(rng.normal(0, 0.02))
    scale *= between(rng, 1.1, 1.7) ** rng.choice([-1, 1]) if fault == "scale" else 1
    stretch = axes * np.exp(rng.normal(0, 0.035 * rng.random(), dimension)) @ axes.T * scale
    linear = _rotation(rng, dimension) @ stretch
    linear[0] *= -1 if fault == "mirror" else 1
    linear[-1] *= between(rng, 1.1, 1.5) ** rng.choice([-1, 1]) if fault == "spacing" else 1
    own = Grid.plain(second.shape[::-1])
    size = np.ptp(own.corners @ linear.T, axis=0) if rng.random() < 0.6 else own.extent * scale
    frame = Grid.plain(tuple(np.ceil(size).astype(int).tolist()))
    shift = rng.normal(0, 0.04 * width, dimension)
    posed = affine(linear, frame.centre + shift - linear @ own.centre)
    moving = ndi.map_coordinates(
        second, move(np.linalg.inv(posed), frame.points).T[::-1], order=1
    ).T

    parts = [_itk(posed), bend(grid, 0.04 * width * rng.random() ** 1.5, rng)]
    if fault == "pieces":
        across = (grid.points - grid.centre) @ axes[0] > rng.uniform(-0.1, 0.1) * width
        step = _rotation(rng, dimension)[0] * width * rng.uniform(0.07, 0.2)
        parts.append(to_transform(np.moveaxis(across[..., None] * step, -1, 0), grid))
    fixed = sitk.Resample(to_image(first, grid), chain(*parts[1:]))
    if rng.random() < 0.25:  # only a part is shown
        size = np.maximum(grid.extent * between(rng, 0.2, 0.8), np.minimum(grid.size, 14))
        start = (grid.size - size) * rng.beta(2, 2, dimension)
        fixed = fixed[[slice(int(a), int(a + n)) for a, n in zip(start, size, strict=True)]]
    noise = between(rng, 0.01, 0.7)
    fixed = to_image(_scanned(rng, sitk.GetArrayFromImage(fixed), noise), Grid.of(fixed))
    scanned = to_image(_scanned(rng, moving, noise), frame)
    return Case(fixed, scanned, posed, chain(*parts), fault, sided)


def answer(rng: Rng, case: Case) -> tuple[sitk.Transform, list[np.ndarray], str]:
    """What a search finds, or a user might: a transform, its rivals, and how it was made."""
    kind, pair, dimension = _choice(rng, ANSWERS), case.pair, case.fixed.GetDimension()
    points = case.points() if len(case.points()) > 9 else pair.fixed.grid.corners
    centre, width, model = points.mean(0), _width(points), TransformModel.rigid
    if case.fault != "none" and kind in ("near", "invented"):
        kind = "search"
    start = model.fit(points, move(case.posed, points))
    axes = _rotation(rng, dimension)
    if kind == "near":
        linear = np.eye(dimension) + rng.normal(0, between(rng, 0.003, 0.12), axes.shape)
        shift = axes[0] * width * between(rng, 0.003, 0.15)
        return _itk(start @ affine(linear, centre + shift - linear @ centre)), [], kind
    if kind == "invented" and rng.random() < 0.5:  # in one place
        grid, size = pair.fixed.grid, width * between(rng, 0.06, 0.16)
        bump = np.exp(-0.5 * np.square((grid.points - rng.choice(points)) / size).sum(-1))
        field = np.multiply.outer(axes[0] * size * between(rng, 0.15, 1.5), bump)
        return chain(case.truth, to_transform(field, grid)), [], kind
    if kind == "invented":
        invented = bend(pair.fixed.grid, width * between(rng, 0.005, 0.1), rng)
        return chain(case.truth, invented), [], kind
    stages: list = [Learned("similarity" if rng.random() < 0.1 else "rigid")]
    initial = None
    if kind == "turned" or (kind == "field" and rng.random() < 0.3):
        principal = np.linalg.eigh(np.cov(points.T))[1][:, rng.permutation(dimension)]
        half = principal * [-1, -1, 1][:dimension] @ principal.T
        linear = half if rng.random() < 0.6 else axes
        initial = model.to_itk(start @ affine(linear, centre - linear @ centre), centre)
        stages = [Learned(search=False)]
    found = run_stages(pair, stages + [Deformable()] * (kind == "field"), initial)
    return found.stages[-1].transform, found.rivals, kind


def varied(sources: list[np.ndarray], rng: Rng, dimension: int) -> tuple[np.ndarray, np.ndarray]:
    """One place as two sections, stains, scans or animals show it."""
    sources = [each for each in sources if each.ndim >= dimension]
    source, side = (
        sources[rng.integers(len(sources))],
        between(rng, *[(90, 260), (36, 64)][dimension - 2]),
    )
    if rng.random() < 0.2:
        draws = Draws(rng, 1, (round(side),) * dimension, torch.device("cpu"))
        ring = draws.points().norm(dim=1, keepdim=True) / draws.uniform(2, side / 5)
        views = scenes.generate(draws, draws.uniform(0.01, 2), draws.chance(0.25), ring)[0][
            0
        ].numpy()
    elif dimension == 2 and rng.random() < 0.35:
        views = phantoms.generate(rng, rng.random() < 0.25).numpy()[[0, rng.integers(4)]]
    elif source.ndim > dimension:
        axis = rng.integers(3) if min(source.shape) > 100 else 0
        planes = np.moveaxis(source, axis, 0)
        masses = np.sort(np.argsort(planes.sum((1, 2)))[len(planes) // 2 :])
        index = rng.choice(masses)
        views = planes[[index, min(index + rng.integers(5), len(planes) - 1)]]
    else:
        views = np.stack([source, source])
    views = [scaled(_zoomed(each, side / max(each.shape))) for each in views]
    if rng.random() < 0.06 * dimension:  # without its outer layers, as a brain is without the skull
        solid = ndi.binary_fill_holes(ndi.gaussian_filter(views[1], 1) > 0.5 * views[1].mean())
        depth = ndi.distance_transform_edt(np.pad(solid, 1))[(slice(1, -1),) * dimension]
        views[1] = views[1] * (depth > depth.max() * rng.uniform(0.1, 0.3))
    if rng.random() < 0.15:  # at a far lower resolution
        views[1] = ndi.gaussian_filter(views[1], side * rng.uniform(0.005, 0.025))
    first, second = (torch.tensor(each.copy()) for each in views)
    if rng.random() < 0.35:
        levels = np.r_[0, rng.uniform(0.05, 1, rng.integers(2, 5))]  # of another stain
        second = torch.tensor(np.interp(second, np.linspace(0, 1, len(levels)), levels)).float()
    if rng.random() < 0.4:  # detail of its own
        detail = Draws(rng, 1, second.shape, second.device).noise(1, 4)[0, 0]
        second = second * (1 + detail * rng.uniform(0, 0.35))
    if dimension == 2 and rng.random() < 0.25:
        side, (height, width) = max(second.shape), second.shape
        square = torch.nn.functional.pad(second, (0, side - width, 0, side - height))
        second = torch.maximum(damage(square, rng), dust(side, rng))[:height, :width]
    return first.numpy(), second.numpy()


def _lattice(rng: Rng, dimension: int) -> tuple[np.ndarray, np.ndarray]:
    """Stripes, a lattice or rings, which fit in many places."""
    side = 160 if dimension == 2 else 44
    offsets, period = np.indices((side,) * dimension).T - side / 2, side / between(rng, 4, 14)
    if rng.random() < 0.25:
        radii = np.linalg.norm(offsets, axis=-1)
        waves = np.cos(2 * np.pi * radii / period) * (radii < 0.4 * side)
    else:
        waves = np.sin(2 * np.pi * offsets / period)[..., : rng.integers(1, dimension + 1)].prod(-1)
    pattern = scaled(waves.astype(np.float32).clip(rng.uniform(-1, 0.3)))
    return pattern, pattern


def _scanned(rng: Rng, values: np.ndarray, noise: float) -> np.ndarray:
    values = ndi.gaussian_filter(values, 1.6 * rng.random() ** 3)
    return values + rng.normal(0, noise * rng.random() * values.std() + 1e-4, values.shape).astype(
        "f"
    )


def _zoomed(values: np.ndarray, factor: float) -> np.ndarray:
    return ndi.zoom(ndi.gaussian_filter(values, max(0.4 / factor - 0.4, 0)), factor, order=1)


def scaled(values: np.ndarray) -> np.ndarray:
    low, high = np.quantile(values, [0.02, 0.999])
    return ((values - low) / (high - low + 1e-9)).clip(0, 1).astype(np.float32)


def _width(points: np.ndarray) -> float:
    """Along the longest axis."""
    return float(np.ptp(points @ np.linalg.eigh(np.cov(points.T))[1][:, -1]))


def _rotation(rng: Rng, dimension: int) -> np.ndarray:
    if dimension == 2:
        return rigid(rng.uniform(-np.pi, np.pi))[:2, :2]
    return Rotation.from_quat(rng.normal(size=4)).as_matrix()


def _itk(matrix: np.ndarray) -> sitk.Transform:
    return TransformModel.affine.to_itk(matrix, np.zeros(len(matrix) - 1))


def between(rng: Rng, low: float, high: float) -> float:
    """A draw that is even on a log scale."""
    return float(np.exp(rng.uniform(np.log(low), np.log(high))))


def _choice(rng: Rng, shares: dict[str, float]) -> str:
    return str(rng.choice(list(shares), p=list(shares.values())))
