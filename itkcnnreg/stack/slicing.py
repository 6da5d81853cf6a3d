"""Finding parallel planes of a volume that look like some sections, in any contrast.

A section is a square patch of masked maps, whose coordinates run from -1 to 1. Each may lie
anywhere in its plane, so nothing depends on the shape that the stack has.
"""

from dataclasses import dataclass, replace
from functools import cache
from typing import Self

import numpy as np
import torch
import torch.nn.functional as F
from scipy.fft import next_fast_len
from scipy.linalg import expm
from scipy.spatial.transform import Rotation
from torch import Tensor

from ..core.fields import inside, lattice, resampled, sample
from ..core.filters import gradient, smoothed
from ..core.geometry import rigid
from ..core.image import MaskedImage
from ..core.models import TransformModel
from ..networks.descriptors import in_gradients, orientations

_WIDEST = 56  # pixels across a plane of the search
_AT_ONCE = 1_000_000  # correlations that a processor's cache holds


@dataclass(frozen=True)
class Cuts:
    """Point p of patch k lies at `origin + axes @ (*maps[k] @ p, depths[k] * pitch)`."""

    origin: np.ndarray
    axes: np.ndarray  # (3, 3), orthonormal and of either handedness
    pitch: float  # the volume's length for a unit of depth
    depths: np.ndarray  # (n,)
    maps: np.ndarray  # (n, 3, 3)
    score: float = 0.0
    step: np.ndarray | None = None  # the last one that the planes took together

    @property
    def matrices(self) -> np.ndarray:
        """(n, 3, 3): from homogeneous points of each patch to physical ones."""
        within = self.maps.copy()
        within[:, 2, 2] = self.depths * self.pitch
        whole = self.axes @ within
        whole[:, :, 2] += self.origin
        return whole

    @property
    def width(self) -> float:
        """The usual half-width of a patch, in the volume."""
        return float(np.sqrt(np.median(np.linalg.det(self.maps))))

    def take(self, rows: np.ndarray) -> Self:
        return replace(self, depths=self.depths[rows], maps=self.maps[rows])

    def with_pitch(self, pitch: float) -> Self:
        """The middle plane stays."""
        origin = self.origin + self.axes[:, 2] * self.depths.mean() * (self.pitch - pitch)
        return replace(self, origin=origin, pitch=pitch)

    def apart(self, other: Self) -> float:
        """The usual distance between the same points of both, in half-widths."""
        gaps = (self.matrices - other.matrices) * [0.5, 0.5, 1]
        return float(np.median(np.linalg.norm(gaps, axis=(1, 2))) / self.width)


class Volume:
    """The reference, with its tissue bright, blurred to suit each size of patch."""

    def __init__(self, image: MaskedImage) -> None:
        self.found = image.foreground
        self.image = image.negated() if self.found.dark else image
        self._levels = {np.inf: self.image.cropped()}

    def planes(self, matrices: np.ndarray, side: int) -> Tensor:
        """Masked maps (n, 2, side, side) on the patches that have these `Cuts.matrices`."""
        pixel = 2 * np.median(np.linalg.norm(matrices[:, :, :2], axis=1)) / side
        if (key := 2 - round(3 * np.log2(pixel))) not in self._levels:  # interpolation blurs too
            finer = self._levels[min(each for each in self._levels if each > key + 2)]
            self._levels[key] = finer.reduced(2 ** (-key / 3))
        level = self._levels[key]
        back = np.linalg.inv(level.grid.frame)
        within = back[:3, :3] @ matrices
        within[:, :, 2] += back[:3, 3]
        points = (level.maps.new_tensor(within) @ _terms(side)).transpose(0, 1)
        seen = sample(level.maps, points.reshape(1, 3, -1, side, side))
        # Past the crop lies background, and past the volume nothing is known.
        whole = np.linalg.solve(self.image.grid.frame, level.grid.frame)[:3]
        points = level.maps.new_tensor(whole[:, :3].diagonal().copy()).view(3, 1, 1) * points
        points += level.maps.new_tensor(whole[:, 3]).view(3, 1, 1)
        seen[:, 1:] *= inside(points.reshape(1, 3, -1, side, side), self.image.maps)
        return seen[0].transpose(0, 1)


def shrunk(patches: Tensor, side: int) -> Tensor:
    ratio = patches.shape[-1] / side
    return smoothed(patches, (side, side), 0.45 * ratio) if ratio > 1 else patches


def _described(maps: Tensor) -> Tensor:
    return orientations(in_gradients(maps))


def similarity(first: Tensor, second: Tensor, weights: Tensor | float = 1.0) -> float:
    """The cosine between the directions of the edges of masked maps, all taken together."""
    first, second = ((_described(each)[:, :2] * weights).flatten() for each in (first, second))
    return float(F.cosine_similarity(first, second, 0))


@cache
def _terms(side: int) -> Tensor:
    """(3, pixels): x, y and 1."""
    return F.pad(lattice((side, side), torch.zeros(())).view(2, -1), (0, 0, 0, 1), value=1)


def correlate(planes: Tensor, patches: Tensor, turns: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The best shift of each patch under each of `turns` (t, 3, 3) on each plane, as large as it.

    Returns cosines (planes, patches, t), and shifts in pixels from centre to centre.
    """
    side, small, count = planes.shape[-1], patches.shape[-1], len(patches)
    back = patches.new_tensor(np.linalg.inv(turns))
    turned = resampled(patches.repeat_interleave(len(turns), 0), back.repeat(count, 1, 1))
    wanted = _described(turned)[:, :-1]
    wanted = wanted / (wanted.flatten(1).norm(dim=1).view(-1, 1, 1, 1) + 1e-9)
    # A plane counts only as far out as a section's tissue reaches, whatever else it shows.
    radii = _terms(small)[:2].norm(dim=0).view(small, small)
    energies = wanted.square().sum(1).view(count, -1, small, small).mean(1)
    reach = 1.6 * (energies * radii).sum((1, 2)) + 2 / small
    discs = ((reach.view(-1, 1, 1) - radii) * small / 2 + 0.5).clamp(0, 1)
    wanted, discs = (torch.fft.rfft2(each, (side, side)).conj() for each in (wanted, discs))
    wanted, heights, places = wanted.resolve_conj(), [], []
    for some in planes.split(256):
        seen = _described(some)[:, :-1]
        energies = torch.fft.rfft2(seen.square().sum(1, keepdim=True)) * discs
        energies = torch.fft.irfft2(energies, (side, side)).flatten(2).relu()
        scales = (energies + 0.2 * energies.amax(2, keepdim=True) + 1e-3).rsqrt()
        step = _AT_ONCE // (len(wanted) * side**2) + 1
        for spectra, scale in zip(
            torch.fft.rfft2(seen).split(step), scales.split(step), strict=True
        ):
            product = spectra[:, None, 0] * wanted[:, 0]
            for channel in range(1, wanted.shape[1]):
                product.addcmul_(spectra[:, None, channel], wanted[:, channel])
            maps = torch.fft.irfft2(product, (side, side)).view(len(scale), count, -1, side**2)
            values = maps.mul_(scale[:, :, None]).numpy()
            places.append(values.argmax(-1))
            heights.append(np.take_along_axis(values, places[-1][..., None], -1)[..., 0])
    rows, columns = np.divmod(np.concatenate(places), side)
    shifts = (np.stack([columns, rows], -1) + small / 2) % side - side / 2
    return np.concatenate(heights), shifts


def all_turns(count: int) -> np.ndarray:
    return rigid(np.arange(count) * 2 * np.pi / count)


def search(
    volume: Volume,
    patches: Tensor,
    depths: np.ndarray,
    width: float,
    pitches: tuple[float, float],
    count: int,
    thorough: bool,
) -> list[Cuts]:
    """The `count` best different places for patches of this half-width, at any tilt.

    They share one heading, give or take. `pitches` is the range of their `Cuts.pitch`.
    """
    small, normals, angles = (22, 120, 24) if thorough else (16, 48, 16)
    radius, centre = 1.1 * volume.found.radius, volume.found.centre
    small = int(np.clip(_WIDEST * width / radius, 8, small))
    pixel = 2 * width / small
    side = next_fast_len(max(round(2 * radius / pixel), small + 2), real=True)
    offsets = np.arange(-(half := int(radius / pixel)), half + 1) * pixel
    frames = _hemisphere(normals)
    matrices = np.repeat(frames[:, None] * [side * pixel / 2, side * pixel / 2, 0], len(offsets), 1)
    matrices[..., 2] = centre + frames[:, None, :, 2] * offsets[:, None]
    planes = volume.planes(matrices.reshape(-1, 3, 3), side)
    masses = planes[:, 0].abs().sum((1, 2))
    shown = (masses > 0.08 * masses.max()).numpy()
    mirror = np.diag([-1.0, 1, 1])
    turns = np.r_[all_turns(angles), mirror @ all_turns(angles)]
    heights = np.zeros((len(planes), len(patches), len(turns)))
    shifts = np.zeros((*heights.shape, 2))
    heights[shown], shifts[shown] = correlate(planes[shown], shrunk(patches, small), turns)
    layout = normals, len(offsets), len(patches), 2, angles
    heights, shifts = heights.reshape(layout), shifts.reshape(*layout, 2)
    # A section may be turned a step from the others or, at a price, by any amount.
    steps = np.abs(
        (np.arange(angles)[:, None] - np.arange(angles) + angles / 2) % angles - angles / 2
    )
    prices = np.minimum(0.03 * steps**2, 0.2)
    loose = np.maximum(np.roll(heights, 1, -1), np.roll(heights, -1, -1)) - prices[0, 1]
    loose = np.maximum(np.maximum(heights, loose), heights.max(-1, keepdims=True) - prices.max())

    middle, span = depths.mean(), np.ptp(depths)
    tried = np.array([pitches[0]])
    if span:
        low, high = pitches[0], min(pitches[1], max(2 * radius / span, pitches[0]))
        tried = np.linspace(low, high, round((high - low) * span / pixel) + 2)
        tried = np.r_[tried, -tried]
    rows = np.rint(
        np.arange(len(offsets))[:, None] + tried[:, None, None] * (depths - middle) / pixel
    )
    valid, rows = (rows >= 0) & (rows < len(offsets)), rows.clip(0, len(offsets) - 1).astype(int)
    keys = np.arange(len(patches))
    totals = np.stack(
        [(loose[:, r, keys] * v[..., None, None]).mean(2) for r, v in zip(rows, valid, strict=True)]
    )

    found: list[Cuts] = []
    best = np.argpartition(-totals.ravel(), 60 * count)[: 60 * count]
    for flat in best[np.argsort(-totals.ravel()[best])]:
        pitch, normal, offset, face, angle = np.unravel_index(flat, totals.shape)
        at = normal, rows[pitch, offset], keys, face
        own = (heights[at] - prices[angle]).argmax(1)
        maps = rigid(0, shifts[(*at, own)] * pixel) @ turns[face * angles + own]
        common = turns[face * angles + angle]
        axes = frames[normal] @ common * [1, 1, np.sign(tried[pitch])]
        origin = centre + frames[normal, :, 2] * (offsets[offset] - tried[pitch] * middle)
        maps = common.T @ maps @ np.diag([width, width, 1])
        cuts = Cuts(origin, axes, abs(tried[pitch]), depths, maps, totals.flat[flat])
        if all(cuts.apart(other) > 0.3 for other in found):
            found.append(cuts)
            if len(found) == count:
                break
    return found


@cache
def _hemisphere(count: int) -> np.ndarray:
    """Rotations (count, 3, 3) whose last columns are spread evenly over all planes' normals."""
    tilts, headings = np.arccos((np.arange(count) + 0.5) / count), np.arange(count) * 2.39996
    return Rotation.from_euler("ZY", np.c_[headings, tilts]).as_matrix()


def refine(
    volume: Volume,
    patches: Tensor,
    starts: list[Cuts],
    steps: int,
    own: TransformModel,
    shared: TransformModel | None,
) -> tuple[list[Cuts], np.ndarray]:
    """Gauss-Newton from each start. Also the cosine (starts, patches) before the last step.

    Each patch moves in its plane by its `own` model. Unless `shared` is None, the planes tilt and
    slide too. If it is more than rigid, they also part, and all patches stretch together.
    """
    side, wanted, terms = patches.shape[-1], _described(patches), _terms(patches.shape[-1])
    moments = (terms[:, None] * terms).view(9, -1).T
    energies = wanted[:, :-1].square().sum(1, keepdim=True)
    near = F.max_pool2d(energies, 2 * (side // 16) + 1, 1, side // 16)
    window = (near / (0.1 * near.amax((2, 3), keepdim=True) + 1e-9)).clamp_max(1) * wanted[:, -1:]
    wanted, window = (
        wanted[:, :-1].repeat(len(starts), 1, 1, 1),
        window.repeat(len(starts), 1, 1, 1),
    )
    power = (wanted.square() * window).sum((1, 2, 3), True) + 1e-6
    starts = [replace(each, step=None) for each in starts]
    for _ in range(steps):
        matrices = np.concatenate([each.matrices for each in starts])
        if shared is not None:  # two planes, half a pixel apart
            rises = np.zeros_like(matrices)
            rises[:, :, 2] = np.repeat(
                [c.axes[:, 2] * c.width / side for c in starts], len(patches), 0
            )
            matrices = np.r_[matrices - rises / 2, matrices + rises / 2]
        layers = _described(volume.planes(matrices, side)).unflatten(0, (-1, len(wanted)))
        seen, counts = layers[:, :, :-1].mean(0), window * layers[0, :, -1:]
        strength, both = ((each * seen * counts).sum((1, 2, 3), True) for each in (seen, wanted))
        gain = (power / (strength + 1e-6)).sqrt()
        cosines, seen = both * gain / power, seen * gain.clamp_max(2)
        slopes = [*(gradient(wanted + seen) * (side / 4)).chunk(2, 1)]
        slopes += [each * (gain.clamp_max(2) * side) for each in layers[:, :, :-1].diff(dim=0)]
        # Were all of `seen` taken off, a plane that shows less would always fit better.
        columns = [*slopes, wanted - cosines.clamp_min(0) * seen]
        squares = columns[-1].square().sum(1, keepdim=True)
        typical = (squares * counts).sum((2, 3), keepdim=True) / (
            counts.sum((2, 3), keepdim=True) + 1
        )
        weights = counts / (2 * typical + squares + 1e-6)
        sums = torch.zeros(len(wanted), 4, 4, 9)
        for i, slope in enumerate(slopes):
            weighted = slope * weights
            for j, column in enumerate(columns[i:], i):
                j = j if j < len(slopes) else 3
                sums[:, i, j] = sums[:, j, i] = (weighted * column).sum(1).flatten(1) @ moments
        system = sums.view(-1, 4, 4, 3, 3).transpose(2, 3).reshape(len(starts), -1, 12, 12)
        scores = cosines.view(len(starts), -1).numpy()
        rows = zip(starts, system.double().numpy(), scores, strict=True)
        starts = [_stepped(*row, own, shared, 3 / side) for row in rows]
    return starts, scores


def _stepped(
    cuts: Cuts,
    system: np.ndarray,
    scores: np.ndarray,
    own: TransformModel,
    shared: TransformModel | None,
    longest: float,
) -> Cuts:
    """`system` holds each patch's normal equations for an affine motion along x, y and depth."""
    normal, generators, width = system[:, :9, :9], own.generators(2), cuts.width
    # What two contrasts do not share inflates the curvature, so weak matches take longer steps.
    alike = np.clip(scores.mean(), 0.35, 1)
    right = system[:, :9, 11:] * (1 + alike) / (2 * alike)

    def damped(matrices: np.ndarray) -> np.ndarray:
        usual = np.trace(matrices, axis1=-2, axis2=-1).mean() / matrices.shape[-1]
        return matrices + (1e-3 * usual + 1e-9) * np.eye(matrices.shape[-1])

    basis = generators.reshape(-1, 9).T
    inverse = np.linalg.inv(damped(basis.T @ normal @ basis))
    common, stretch = np.zeros((len(normal), 9, 1)), np.zeros((3, 3))
    if shared is not None:
        stretches, middle = shared.generators(2)[3:], cuts.depths.mean()
        span, centre = np.ptp(cuts.depths) or np.inf, cuts.maps[:, :2, 2].mean(0)
        joint = np.zeros((len(normal), 9, 4 + len(stretches)))
        joint[:, 6:, :2] = (rigid(0, -centre) @ cuts.maps)[:, :2].mT / width
        joint[:, 8, 2], joint[:, 8, 3] = 1, 2 * (cuts.depths - middle) / span
        joint[:, 8, 3] *= shared > TransformModel.rigid
        joint[:, :, 4:] = stretches.reshape(-1, 9).T
        # Each patch's own unknowns are eliminated first.
        rest = joint.mT - joint.mT @ normal @ basis @ inverse @ basis.T
        step = np.linalg.solve(damped((rest @ normal @ joint).sum(0)), (rest @ right).sum(0))[:, 0]
        # Detail that the two do not share makes every step too short, so keep going the same way.
        if cuts.step is not None:
            step += (step * cuts.step > 0) * cuts.step
        step /= max(np.abs(step).max() / longest, 1)
        common, stretch = joint @ step[:, None], np.tensordot(step[4:], stretches, 1)
        tilt = Rotation.from_rotvec([step[1], -step[0], 0]).as_matrix()
        pitch = max(cuts.pitch + 2 * step[3] * width / span, cuts.pitch / 2)
        pivot = cuts.origin + cuts.axes @ [*centre, middle * cuts.pitch + step[2] * width]
        axes = cuts.axes @ tilt
        maps = rigid(0, np.outer((cuts.depths - middle) * pitch, step[:2])) @ cuts.maps
        cuts = Cuts(
            pivot - axes @ [*centre, middle * pitch], axes, pitch, cuts.depths, maps, 0, step
        )
    moves = (inverse @ basis.T @ (right - normal @ common))[..., 0]
    moves /= np.maximum(np.abs(moves).max(1, keepdims=True) / longest, 1)
    maps = cuts.maps @ expm(np.tensordot(moves, generators, 1)) @ expm(stretch)
    return replace(cuts, maps=maps, score=float(scores.mean()))
