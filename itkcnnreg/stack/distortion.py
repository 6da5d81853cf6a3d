"""Undoing each section's own distortion, and not the change of anatomy along z.

The field from one section to the next holds both. Distortion is independent from section to
section, so its differences lie at high frequencies along z, and it is smooth within the plane.
Anatomy persists along z. Their strengths are fitted to the stack, and only distortion's share is
kept; in an undistorted stack that share is nearly nil.
"""

import itertools
import math
from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

import numpy as np
import scipy
import SimpleITK as sitk
import torch
from scipy.fft import dst, idct
from scipy.ndimage import gaussian_filter1d
from torch import Tensor

from ..core.displacement import chain
from ..core.fields import compose, integrate, sample, warp
from ..core.filters import blur, cosines, gradient, halved, resize
from ..core.foreground import Foreground
from ..core.geometry import Grid
from ..core.image import MaskedImage, points_on
from ..core.models import to_linear
from ..core.resample import resample
from ..io.series import Series
from ..progress import counted
from ..stages.deformable import Deformable, export
from ..workers import batches
from .framing import find_focus
from .guiding import Guide
from .placement import Placement
from .sections import Sections

_SIDE = 192  # the most pixels across the tissue
_WIDEST_GAP = 4  # planes: a wider gap between sections counts as this
FEWEST = 3  # sections: between two, distortion cannot be told from anatomy
_PERSISTENCES = (0.0, 0.6, 0.9)  # of anatomy's step, from one joint to the next
_BENDS = 12  # across the field of view, at a stiffness of 1
_MOST_WAVES = 28  # along an axis
_NOISE = 0.2  # a node's variance beside that of a distortion
_SLOW = 1.0  # sections over which the fields to a reference volume are averaged
_BATCH = 6  # joints that the network sees at once
_FEW = 5  # joints; below this, only one kind of anatomy can be fitted


class Corrections(NamedTuple):
    fields: Tensor  # (n, 2, *nodes), over a grid of the aligned space
    grid: Grid
    poses: np.ndarray  # which follow the fields

    @property
    def reach(self) -> float:
        """The largest displacement along an axis."""
        return float((self.fields.abs().amax((0, 2, 3)).numpy() * self.grid.extent / 2).max())

    def over(self, canvas: Grid) -> list[sitk.DisplacementFieldTransform]:
        return [export(field[None], self.grid, canvas) for field in self.fields]

    def undone(self, sections: Sections) -> Series:
        """Each section where it lies, without its distortion."""
        rows = zip(self.poses, self.fields, sections.foregrounds, strict=True)
        changes = (partial(_undo, p, f.clone(), self.grid, s.background) for p, f, s in rows)
        return sections.series.mapped(changes)

    def before(self, poses: np.ndarray) -> "Corrections":
        """The same corrections of the sections, as fields that other poses follow."""
        nodes, fields = self.grid.resized(self.fields.shape[:1:-1]), []
        for field, change in zip(self.fields, np.linalg.inv(self.poses) @ poses, strict=True):
            back = np.linalg.inv(nodes.seen_from(nodes, change))[:2, :2]
            seen = sample(field[None], points_on(nodes, nodes, change))[0]
            fields.append(torch.tensordot(torch.from_numpy(back).float(), seen, 1))
        return Corrections(torch.stack(fields), self.grid, poses)


@torch.inference_mode()
def find_corrections(
    sections: Sections,
    placement: Placement,
    canvas: Grid,
    stage: Deformable,
    reference: int | None,
    guide: Guide | None = None,
) -> Corrections:
    """Match neighbours with the network; to refine, match them again, corrected and reversed.

    Optimising on each pair would only follow the anatomy more closely. Sections that were not
    placed get no field of their own. A `guide` adds the slow part, which neighbours cannot tell.
    """
    series, foregrounds = sections.series, sections.foregrounds
    grid = _tissue_grid(canvas, find_focus(foregrounds, placement.poses))
    fields = torch.zeros(len(series), 2, *halved(grid.size[::-1], 2))
    order = [index for index in placement.order if placement.placed[index]]

    def laid(k: int) -> _Laid:
        handed = series.handed([k], sections.workers)
        return _Laid(handed, foregrounds[k], placement.poses[k], fields[[k]], grid)

    def runs() -> Iterator[Tensor]:
        """Views of neighbours. Each run begins with the last of the one before."""
        views = sections.workers(_Laid.view, ((laid(k),) for k in order))
        run = next(views)
        for part in batches(len(order) - 1, _BATCH):
            yield (run := torch.cat([run[-1:], *itertools.islice(views, part.stop - part.start)]))

    # Across a gap anatomy changes more, so share that step among the sections that are missing.
    spans = torch.from_numpy(np.diff(np.sort(np.take(series.planes, order))).clip(1, _WIDEST_GAP))
    present = [0, *spans.cumsum(0).tolist()]
    alone = Deformable(stage.model, refine=False)
    passes = 0 if len(order) < FEWEST else 2 if stage.refine else 1
    for again in range(passes):
        found = sections.workers(_steps, ((alone, run, fields.shape[2:], again) for run in runs()))
        doing = "Refining fields" if again else "Unbending"
        rows = counted(itertools.chain.from_iterable(found), doing, len(spans), sections.progress)
        steps, weights = map(torch.stack, zip(*rows, strict=True))
        whole = (steps + fields[order].diff(dim=0)) / spans.view(-1, 1, 1, 1)
        joints = (each.repeat_interleave(spans, 0) for each in (whole, weights))
        fields[order] = _own_fields(next(joints), next(joints), stage.stiffness)[present]
    if guide and order:
        calls = ((alone if passes else stage, guide.plane(k, grid), laid(k)) for k in order)
        onto = sections.workers(_onto, calls)
        rests = torch.cat(
            [*counted(onto, "Bending onto the volume", len(order), sections.progress)]
        )
        if passes:
            rests = torch.from_numpy(gaussian_filter1d(rests.numpy(), _SLOW, 0, mode="nearest"))
        fields = integrate(fields)
        fields[order] = compose(fields[order], rests)
        return Corrections(fields, grid, placement.poses)
    fields = integrate(fields if reference is None else fields - fields[reference])
    return Corrections(fields, grid, placement.poses)


class _Laid(NamedTuple):
    """A section with its pose and its correction so far."""

    section: Series
    found: Foreground
    pose: np.ndarray
    field: Tensor
    grid: Grid

    def view(self) -> Tensor:
        image = MaskedImage.of(self.section[0], self.found).reduced(min(self.grid.spacing))
        return warp(image.resampled(self.grid, self.pose).maps, self.field)


@torch.inference_mode()
def _steps(
    stage: Deformable, views: Tensor, nodes: tuple[int, ...], reverse: bool
) -> list[tuple[Tensor, Tensor]]:
    """The field from each view to the next, and where both show structure."""
    first, second, structure = views[:-1], views[1:], _structure(views, nodes)
    steps = -stage.field(second, first) if reverse else stage.field(first, second)
    both = torch.minimum(structure[:-1], structure[1:])
    return [*zip(resize(steps, nodes, 0.8), both, strict=True)]


@torch.inference_mode()
def _onto(stage: Deformable, plane: Tensor, laid: _Laid) -> Tensor:
    """The field from a plane of the reference volume to its section."""
    return resize(stage.field(plane, laid.view()), laid.field.shape[2:], 0.8)


def _undo(
    pose: np.ndarray, field: Tensor, grid: Grid, background: tuple[float, ...], image: sitk.Image
) -> sitk.Image:
    linear = to_linear(pose, grid.centre)
    transform = chain(linear, export(field[None], grid, grid), linear.GetInverse())
    return resample(image, Grid.of(image), transform, background=background)


def _tissue_grid(canvas: Grid, focus: tuple[float, ...]) -> Grid:
    """Square pixels over the tissue, along the canvas's axes."""
    half = max(1.1 * focus[2], float(canvas.extent.max()) / 10)
    reach, centre = half / np.array(canvas.spacing), canvas.to_index(focus[:2])
    low, high = (np.clip(np.rint(centre + sign * reach), 0, canvas.size) for sign in (-1, 1))
    part = canvas.window(low, tuple((high - low).clip(1).astype(int).tolist()))
    return part.with_pixel(max(part.extent.max() / _SIDE, np.sqrt(np.prod(part.spacing))))


def _structure(views: Tensor, nodes: tuple[int, ...]) -> Tensor:
    """1 near edges, and 0 on the empty slide and off the scan."""
    scanned = (2 * blur(views[:, 1:], 2.0) - 1).relu() ** 4
    edges = gradient(blur(views[:, :1], 1.0)).square().sum(1, keepdim=True).sqrt()
    edges = resize(edges * scanned, nodes, 4.0)
    return (3 * edges / (edges.amax((2, 3), keepdim=True) + 1e-12)).clamp_max(1).square()


def _own_fields(steps: Tensor, weights: Tensor, stiffness: float) -> Tensor:
    """Fields (n, 2, *nodes) of n sections from the n - 1 `steps` between them.

    `weights` (n - 1, 1, *nodes) is 1 where both sections of a joint show structure.
    """
    waves = _waves(steps, max(steps.shape[2:]) / _BENDS * stiffness)
    shares = _shares(_smooth(steps, weights, waves) * weights)
    spectrum = dst(steps.numpy(), 1, axis=0, norm="ortho")
    spectrum *= (-shares / _differencing(len(steps)))[:, None, None, None]
    own = torch.from_numpy(idct(np.r_[0 * spectrum[:1], spectrum], 2, axis=0, norm="ortho"))

    # Where anatomy changes most, more of it leaks through, so lean on the rest of the section.
    change = _at_sections(blur((steps - own.diff(dim=0)).square().sum(1, keepdim=True), 1.0))
    weights = _at_sections(weights)
    usual = change[weights >= weights.max() / 2].median() + 1e-12
    return _smooth(own, 2 * weights / (1 + change / usual), waves)


def _differencing(joints: int) -> np.ndarray:
    """The gain of a difference along z at each frequency of the joints' sine transform."""
    return 2 * np.sin(np.pi / 2 * np.arange(1, joints + 1) / (joints + 1))


def _shares(steps: Tensor) -> np.ndarray:
    """How much of each frequency along z is distortion."""
    gains = _differencing(len(steps)) ** 2
    kinds = _PERSISTENCES if len(steps) >= _FEW else _PERSISTENCES[:1]
    shapes = np.transpose([gains, *(1 / ((1 - p) ** 2 + p * gains) for p in kinds)])
    power = np.square(dst(steps.numpy(), 1, axis=0)).sum((1, 2, 3), dtype=float)
    fitted = power = power / (power.max() + 1e-30) + 1e-9
    for _ in range(4):  # least squares on relative errors, which tends to maximum likelihood
        strengths = scipy.optimize.nnls(shapes / fitted[:, None], power / fitted)[0]
        fitted = shapes @ strengths
    # Wiener's filter, and again on what it leaves: the network has already erred towards zero.
    return 1 - (1 - strengths[0] * gains / fitted) ** 2


def _waves(like: Tensor, width: float) -> list[Tensor]:
    """(waves, nodes) along y and x: cosines whose random sums are smooth over `width`.

    Those sums have unit variance.
    """
    factors = []
    for side in like.shape[2:]:
        count = min(math.ceil(side / width) + 1, side, _MOST_WAVES)
        heights = torch.exp(-((torch.pi * torch.arange(count) * width / side) ** 2) / 2)
        heights = heights / heights.norm()
        factors.append(cosines(side, like.device)[:count] * heights[:, None] * side**0.5)
    return factors


def _smooth(fields: Tensor, weights: Tensor, waves: list[Tensor]) -> Tensor:
    """The likeliest smooth field behind each, which carries on across places of no weight."""
    (down, across), smooth = waves, torch.empty_like(fields)
    noise = _NOISE * torch.eye(len(down) * len(across))
    rows, columns = (each[:, None] * each for each in waves)  # the product of every two waves
    for index, (field, (weight,)) in enumerate(zip(fields, weights, strict=True)):
        normal = torch.einsum("iky,yx,jlx->ijkl", rows, weight, columns).reshape(noise.shape)
        sums = (down @ (field * weight) @ across.T).flatten(1)
        amounts = torch.linalg.solve(normal + noise, sums.T).T
        smooth[index] = down.T @ amounts.reshape(2, len(down), -1) @ across
    return smooth


def _at_sections(joints: Tensor) -> Tensor:
    return (torch.cat([joints[:1], joints]) + torch.cat([joints, joints[-1:]])) / 2
