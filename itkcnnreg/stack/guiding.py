"""Placing an aligned stack in a reference volume, and then each section in its plane.

The volume gives the slow part of the sections' poses, and their neighbours the fast part.
"""

from dataclasses import dataclass, replace
from math import isqrt
from typing import NamedTuple

import numpy as np
import torch
from scipy import ndimage as ndi
from scipy.linalg import expm
from torch import Tensor

from ..core.fields import resampled
from ..core.geometry import TISSUE, Grid, affine, move_back, rigid
from ..core.image import MaskedImage
from ..core.models import RIGID, TransformModel
from ..errors import InputError
from ..io.opening import SeriesLike, open_series
from ..io.series import Series
from ..progress import Progress, counted
from ..stages.agreement import PIXELS
from ..stages.evidence import measure_laid
from ..stages.verifier import Verdict, weigh
from .locating import between, locate, shifted
from .placement import Placement
from .sections import Sections
from .shape import independent_parts
from .slicing import Cuts, Volume, all_turns, refine, shrunk

_KEYS = 9  # sections that place the planes
_SIDES = 48, 96  # of the finest patches, which are as fine as the volume within these limits
_BEND = 0.01  # the usual step between the volume's poses and the neighbours', in half-widths
_CLEAR = 1.1  # times the score of any other rotation in a plane
_BATCH = 24


class Reference(NamedTuple):
    grid: Grid
    calibrated: bool
    name: str
    volume: Volume

    @classmethod
    def read(cls, source: SeriesLike) -> "Reference":
        series = open_series(source)
        name = series.sources[0].path or "the reference volume"
        if len(series) < 4 or series.is_time:
            raise InputError(f"{name}: a reference must be a volume of at least four planes")
        series = series.as_volume()
        series.check(None)
        image = MaskedImage.read(series[0])
        if not image.foreground.area:
            raise InputError(f"{name}: is blank, so it cannot serve as a reference")
        return cls(series.grids[0], series.calibrated, name, Volume(image))


@dataclass
class Guide:
    """Where the aligned space lies in the volume."""

    reference: Reference
    cuts: Cuts  # with a depth, in planes, for every section of the series
    zoom: float  # the volume's length for a unit of the sections'
    mirrored: bool = False  # whether the volume's mirror image fits as well

    def output(self, canvas: Grid, planes: int) -> Grid:
        cuts, zoom = self.cuts, self.zoom
        origin = cuts.origin + cuts.axes[:, :2] @ canvas.origin * zoom
        spacing = (*np.multiply(canvas.spacing, zoom).tolist(), float(cuts.pitch))
        direction = tuple((cuts.axes @ affine(canvas.axes, 0)).ravel().tolist())
        return Grid((*canvas.size, planes), spacing, tuple(origin.tolist()), direction)

    def plane(self, index: int, grid: Grid) -> Tensor:
        """The volume's masked maps where a section lies, on a grid of the aligned space."""
        side = max(grid.size)
        square = grid.window((0, 0), (side, side))
        maps = (np.diag([self.zoom, self.zoom, 1]) @ square.frame)[None]
        cuts = replace(self.cuts, depths=self.cuts.depths[[index]], maps=maps)
        return self.reference.volume.planes(cuts.matrices, side)[
            ..., : grid.size[1], : grid.size[0]
        ]


@torch.inference_mode()
def follow_reference(
    sections: Sections,
    plain: Placement,
    series: Series,
    reference: Reference,
    model: TransformModel,
) -> tuple[Placement, Guide] | None:
    """None if the volume does not match. `series` has the sections' true depths."""
    order, volume = sections.indices, reference.volume
    if not len(order):
        return None
    depths = np.array(series.depths)
    depths[order] = np.sort(depths[order])
    centres = move_back(plain.poses, np.array([each.centre for each in sections.foregrounds]))
    sizes = np.sqrt(abs(np.linalg.det(plain.poses[order])))
    radii = np.array([sections.foregrounds[k].half_width for k in order]) / sizes
    width = float(ndi.median_filter(np.pad(radii, 1, "reflect"), 3)[1:-1].max())
    frames = rigid(0, centres[order]) @ np.diag([width, width, 1])
    stated = series.calibrated and reference.calibrated
    guess = 1.0 if stated else volume.found.half_width / width
    side = int(np.clip(2 * width * guess / min(reference.grid.spacing), *_SIDES)) // 8 * 8
    patches = _patches(sections, plain.poses[order] @ frames, width, side)

    sure = plain.confidence[order] >= 0.5
    ample = radii > 0.45 * width
    usable = next(np.flatnonzero(each) for each in (sure & ample, ample, radii > 0) if each.any())
    keys = np.unique(
        usable[np.rint(np.linspace(0.02, 0.98, _KEYS) * (len(usable) - 1)).astype(int)]
    )
    thickness = series.thickness if series.thickness_known and series.calibrated else None
    found = locate(
        volume, patches[keys].float(), depths[order[keys]], width, thickness, stated, model
    )
    if not found:
        return None
    cuts, zoom = found.cuts, found.cuts.width / width
    zoom = 1.0 if abs(zoom - 1) < 1e-6 else zoom
    if len(keys) == 1:
        cuts = cuts.with_pitch((thickness or 0) * zoom or min(reference.grid.spacing))
    # Changes lead from the plain alignment to the volume's planes, in the sections' units.
    scale, backs = np.diag([zoom, zoom, 1]), np.linalg.inv(frames)
    changes = between(np.linalg.solve(scale, cuts.maps) @ backs[keys], keys, centres[order], model)
    cuts = replace(cuts, depths=depths[order], maps=scale @ changes @ frames)
    shares = (1.2 * radii / width).clip(0.3, 1)
    maps, ratios = _in_planes(volume, patches, cuts, shares, sections.progress)
    turned = _turned(gains := np.log(ratios.clip(0.1)), sure)
    cuts = replace(cuts, maps=np.where(turned[:, None, None], maps[1], maps[0]))
    maps, scores, verdicts = _refined(volume, patches, cuts, model)
    changes = np.linalg.solve(scale, maps) @ backs

    # The verifier needs more tiles than a small section has, so the score may speak for that too.
    chances = [verdict.chances.get("unrelated", 0) for verdict in verdicts]
    related = np.maximum(chances, (scores / found.cuts.score).clip(0, 0.9))
    fits = related >= 0.5
    if not fits.any():
        return None
    if len(steady := np.flatnonzero(fits & sure)) > 2:
        near = centres[order[steady]]
        changes[steady] = _smoothed(changes[steady], near, np.diff(steady), width, model)
    by_depth = np.argsort(depths)  # those that do not fit follow the nearest that do
    ranks = np.argsort(by_depth)
    changes = between(changes[fits], ranks[order[fits]], centres[by_depth], model)[ranks]
    # The volume must clearly speak for a doubtful section, and not clearly against any other.
    leads = np.where(gains * np.where(turned, 1, -1) > np.log(_CLEAR) * (1 - 2 * sure), 1, 0.4)
    planes = {
        int(order[k]): weigh(verdict.measures, unrelated=related[k], rival=leads[k])
        for k, verdict in enumerate(verdicts)
        if verdict.measures
    }
    placement = plain.guided(plain.poses @ np.linalg.inv(changes), planes, found.lead)
    return placement, Guide(reference, replace(cuts, depths=depths), zoom, found.mirrored)


def _patches(sections: Sections, frames: np.ndarray, width: float, side: int) -> Tensor:
    """Each section's masked maps, bright, where `frames` take the points from -1 to 1."""
    square = Grid.plain((side, side), (2 / side,) * 2).moved(rigid(0, [1 / side - 1] * 2))
    patches = torch.empty(len(frames), 2, side, side, dtype=torch.half)
    for k, index in enumerate(counted(sections.indices, "Reading", len(frames), sections.progress)):
        found = sections.foregrounds[index]
        image = MaskedImage.of(sections.series[index], found, flat=True)
        pixel = 2 * np.sqrt(abs(np.linalg.det(frames[k]))) / side
        maps = image.reduced(pixel).resampled(square, frames[k]).maps[0]
        maps[0] /= maps[0].abs().max().clamp_min(1e-30) * (-1 if found.dark else 1)
        patches[k] = maps
    return patches


def _in_planes(
    volume: Volume,
    patches: Tensor,
    cuts: Cuts,
    shares: np.ndarray,
    progress: Progress,
) -> tuple[np.ndarray, np.ndarray]:
    """Each section's map (2, n, 3, 3) near its start and at its best other rotation.

    Also the ratio of their scores. `shares` say how much of its patch each section fills.
    """
    maps, ratios, turns = np.array([cuts.maps] * 2), np.zeros(len(patches)), all_turns(32)
    for rows in counted(parts := _batches(len(patches)), "Placing", len(parts), progress):
        zooms = np.array([np.diag([share, share, 1]) for share in shares[rows]])
        some = resampled(patches[rows].float(), torch.from_numpy(zooms).float())
        start = replace(cuts.take(rows), maps=cuts.maps[rows] @ zooms)
        starts = [shifted(volume, some, start, t) for t in (turns[[-2, -1, 0, 1, 2]], turns[4:-3])]
        starts, scores = refine(volume, shrunk(some, 32), [start, *starts], 3, RIGID, None)
        found = np.array([each.maps for each in starts])
        # A shift must be clearly better than where its neighbours have led it.
        found[0] = np.where((scores[1] > _CLEAR * scores[0])[:, None, None], found[1], found[0])
        maps[:, rows] = found[::2] @ np.linalg.inv(zooms)
        ratios[rows] = scores[2] / scores[:2].max(0).clip(0.6 * cuts.score)
    return maps, ratios


def _turned(gains: np.ndarray, sure: np.ndarray) -> np.ndarray:
    """Which take their other rotation. Those that are `sure` of one another turn together."""
    price = 2 * np.log(_CLEAR)
    totals, choices = np.zeros(2), []
    for k, gain in enumerate(gains - price * ~sure):
        options = totals - price * (sure[k] and sure[max(k - 1, 0)]) * (1 - np.eye(2))
        totals = options.max(1) + np.array([0, gain])
        choices.append(options.argmax(1))
    states = [int(totals.argmax())]
    for choice in choices[:0:-1]:
        states.append(choice[states[-1]])
    return np.array(states[::-1], bool)


def _refined(
    volume: Volume, patches: Tensor, cuts: Cuts, model: TransformModel
) -> tuple[np.ndarray, np.ndarray, list[Verdict]]:
    maps, scores, verdicts = [], [], list[Verdict]()
    for rows in _batches(len(patches)):
        some = patches[rows].float()
        (found,), (own,) = refine(
            volume, some, [cuts.take(rows)], 3 + 2 * (model > RIGID), model, None
        )
        maps.append(found.maps)
        scores.append(own)
        side = min(isqrt(PIXELS[2]), some.shape[-1])
        verdicts += map(
            weigh, measure_laid(shrunk(some, side), volume.planes(found.matrices, side))
        )
    return np.concatenate(maps), np.concatenate(scores), verdicts


def _batches(count: int) -> list[np.ndarray]:
    return np.array_split(np.arange(count), -(-count // _BATCH))


def _smoothed(
    changes: np.ndarray, centres: np.ndarray, spans: np.ndarray, width: float, model: TransformModel
) -> np.ndarray:
    """Without what each has to itself, which is the volume's error and not the neighbours'."""
    generators, local = model.generators(2), rigid(0, centres) @ np.diag([width, width, 1])
    steps = np.linalg.solve(changes[:-1] @ local[1:], changes[1:] @ local[1:])
    steps = np.linalg.lstsq(generators.reshape(-1, 9).T, (steps - np.eye(3)).reshape(-1, 9).T)[0].T
    own = np.zeros((len(changes), len(generators)))
    for part, lever in (slice(0, 1), TISSUE), (slice(1, 3), 1), (slice(3, None), TISSUE):
        if steps[:, part].size:
            own[:, part] = independent_parts(steps[:, part] * lever, spans * 1.0, _BEND) / lever
    return changes @ local @ expm(-np.tensordot(own, generators, 1)) @ np.linalg.inv(local)
