"""Training pairs: two nearby planes of a specimen, misplaced by a known pose and damaged."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from scipy.spatial.transform import Rotation
from torch import Tensor

from ..core.fields import lattice, moved
from ..networks.inputs import Inputs
from ..networks.poses import as_matrices, rotate
from ..options import Motion
from . import appearance
from .specimens import Specimen


@dataclass(frozen=True)
class Recipe:
    """How pairs are drawn."""

    side: int
    inputs: Inputs
    window: int  # the most sections that lie between a pair; 0 pairs a section with itself
    motion: Motion
    max_angle: float  # in radians; two standard deviations of normal motion
    damage: float  # scales how often pairs differ in stain, are damaged or show only a part

    def unit_motion(self, rng: np.random.Generator, shape: tuple[int, ...]) -> np.ndarray:
        """Values mostly between -1 and 1."""
        return rng.uniform(-1, 1, shape) if self.motion == "uniform" else rng.normal(0, 0.5, shape)


class Pairs(NamedTuple):
    fixed: Tensor  # (n, 2, side, side)
    moving: Tensor
    poses: Tensor  # (n, 3)
    zoom: Tensor  # (n,)


class _Cut(NamedTuple):
    """A plane through a specimen, in voxels and x first."""

    centre: Tensor  # (3,)
    axes: Tensor  # (3, 3): two rows within the plane, then its normal
    radius: float  # of the tissue


def draw_pairs(specimens: list[Specimen], recipe: Recipe, rng: np.random.Generator) -> Pairs:
    """One pair from each specimen."""
    drawn = zip(*(_draw(specimen, recipe, rng) for specimen in specimens), strict=True)
    views, valid, poses, zoom = (torch.stack(part) for part in drawn)
    fixed, moving = (recipe.inputs(views[:, k, None], valid[:, k, None]) for k in range(2))
    return Pairs(fixed, moving, poses, zoom)


def in_four_turns(pairs: Pairs) -> Pairs:
    """Each pair at every quarter turn: cheap new examples for a network that is not symmetric."""
    fixed, moving = (torch.cat([views.rot90(k, (2, 3)) for k in range(4)]) for views in pairs[:2])
    shifts = torch.cat([rotate(torch.tensor(-k * np.pi / 2), pairs.poses[:, 1:]) for k in range(4)])
    poses = torch.cat([pairs.poses[:, :1].repeat(4, 1), shifts], 1)
    return Pairs(fixed, moving, poses, pairs.zoom.repeat(4))


def _draw(specimen: Specimen, recipe: Recipe, rng: np.random.Generator) -> tuple[Tensor, ...]:
    cut, side = _choose_cut(specimen, rng), recipe.side
    close_up = specimen.fills_frame or rng.random() < 0.1 * recipe.damage
    if close_up:
        width = cut.radius * rng.uniform(0.4, 0.8)
        shift = rng.choice([0.1, 0.22, 0.4])
    else:
        width = cut.radius * (0.85 + rng.gamma(3, 0.17))
        shift = rng.choice([0.07, 0.15, 0.32])
    zoom = float(np.exp(rng.normal(0, 0.05) * (rng.random() < 0.5)))

    # Each view's place on the plane, in widths of the fixed view.
    between = recipe.unit_motion(rng, ()) * recipe.max_angle
    if close_up and rng.random() < 0.3:  # frames that line up must not look like a match
        between *= 0.03
    angles = rng.uniform(-np.pi, np.pi) + np.array([0, between])
    places = torch.tensor(np.c_[angles, recipe.unit_motion(rng, (2, 2)) * shift]).float()
    offset = rotate(-places[1, 0], places[0, 1:] - places[1, 1:]) * zoom
    pose = torch.cat([places[:1, 0] - places[1, 0], offset])
    matrices = as_matrices(places, torch.tensor([1, 1 / zoom]))
    grids = moved(lattice((side, side), places), matrices).movedim(1, -1)
    if rng.random() < 0.4:
        grids[1] += _distortion(side, rng)

    gap = min(_gap(specimen, cut, rng), recipe.window)
    depths = gap * torch.tensor([-0.5, 0.5]) * rng.choice([-1, 1])
    views = _sample(specimen, cut, grids * width, depths, reflect=specimen.fills_frame)
    views = views / views.max().clamp_min(0.02)
    if close_up:
        views = (views - views.min()) / (views.max() - views.min() + 1e-3)
    other_stain, damaged, dusty, marked = rng.random(4) / recipe.damage < [0.3, 0.45, 0.55, 0.1]
    overlays = appearance.overlays(side, rng) if marked else torch.zeros(())
    finished, valid = [], []
    for view in views:
        view = appearance.restain(view, rng, other_stain=other_stain and rng.random() < 0.75)
        if close_up and rng.random() < 0.15:
            view = view * appearance.turned_frame(view, rng)
        if damaged and rng.random() < 0.6:
            view = appearance.damage(view, rng)
        view = appearance.scan(torch.maximum(view, overlays), rng, dusty=dusty)
        finished.append(view - view[::4, ::4].median() if close_up else view)
        valid.append(appearance.scanned_area(view, rng, fills_frame=close_up))
    return torch.stack(finished), torch.stack(valid), pose, torch.tensor(zoom)


def _choose_cut(specimen: Specimen, rng: np.random.Generator) -> _Cut:
    """A plane that holds tissue; oblique ones too where the specimen is a solid volume."""
    size = torch.tensor(specimen.planes.shape[::-1]).float()
    reach = float(size.max()) / 2
    points = lattice((32, 32), size)[0].flatten(1).T * reach
    for _ in range(20):
        axes, centre = np.eye(3), (size - 1) / 2
        if _solid(specimen) and not specimen.fills_frame and rng.random() < 0.7:
            oblique = rng.random() < 0.5
            axes = Rotation.random(rng=rng).as_matrix() if oblique else rng.permutation(axes)
        axes[0] *= rng.choice([-1, 1])
        basis = torch.tensor(axes).float()
        if _solid(specimen):
            centre = centre + basis[2] * float(basis[2].abs() @ size) * rng.uniform(-0.45, 0.45)
        elif specimen.aligned:
            centre[2] += max(float(size[2]) - 4, 0) * rng.uniform(-0.5, 0.5)
        else:
            centre[2] = int(rng.integers(len(specimen.planes)))
        cut = _Cut(centre, basis, float(size[:2].min()) / 2)
        glance = _sample(specimen, cut, points.reshape(1, 32, 32, 2), torch.zeros(1), reflect=False)
        tissue = points[glance.flatten() > max(0.08, 0.12 * float(glance.max()))]
        if len(tissue) >= 30:
            if specimen.fills_frame:
                break
            middle = tissue.mean(0)
            radius = float((tissue - middle).norm(dim=1).quantile(0.98)) + reach / 32
            return _Cut(centre + middle @ basis[:2], basis, min(radius, 0.9 * reach))
    return cut


def _solid(specimen: Specimen) -> bool:
    return specimen.aligned and len(specimen.planes) >= 32


def _gap(specimen: Specimen, cut: _Cut, rng: np.random.Generator) -> float:
    """The distance between the two planes, in voxels."""
    if not specimen.aligned or rng.random() < 0.08:
        return 0.0
    if not _solid(specimen):
        return float(rng.choice([1, 1, 2, 3]))
    return float(np.exp(rng.uniform(np.log(0.8), np.log(max(0.11 * cut.radius, 2)))))


def _sample(specimen: Specimen, cut: _Cut, grids: Tensor, depths: Tensor, reflect: bool) -> Tensor:
    """Values in 0 to 1 at in-plane points (n, side, side, 2) on planes `depths` from the cut."""
    planes = specimen.planes
    points = cut.centre + grids @ cut.axes[:2] + depths.view(-1, 1, 1, 1) * cut.axes[2]
    if not _solid(specimen):  # thin stacks give whole planes, never a blend
        first = int(torch.floor(cut.centre[2] + depths.min() + 0.5))
        chosen = (first + (depths - depths.min()).round().long()).clamp(0, len(planes) - 1)
        planes, points = planes[chosen, None], points[..., :2]
        size = torch.tensor(planes.shape[:1:-1])
    else:
        size = torch.tensor(planes.shape[::-1])
        planes, points = planes[None, None], points[None]
    padding = "reflection" if reflect else "zeros"
    values = F.grid_sample(planes.float(), (2 * points + 1) / size - 1, "bilinear", padding, False)
    return values.view(grids.shape[:3])


def _distortion(side: int, rng: np.random.Generator) -> Tensor:
    """Shrinkage, compression along the knife and smooth stretching, with little net motion."""
    points = lattice((side, side), torch.zeros(0))[0].movedim(0, -1)
    strain = rng.normal(0, 0.015, (2, 2))
    bend = appearance.smooth_noise(rng, 2, int(rng.integers(5, 9)), side).permute(1, 2, 0)
    bend = (bend - bend[side // 4 : -side // 4, side // 4 : -side // 4].mean((0, 1))) * 0.025
    return (points @ torch.tensor(strain + strain.T).float() + bend) * rng.random()
