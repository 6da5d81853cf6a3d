"""The deformable stage: a field between two images that have been laid on one another."""

import itertools
from dataclasses import KW_ONLY, dataclass
from typing import Any

import numpy as np
import SimpleITK as sitk
import torch
import torch.nn.functional as F
from torch import Tensor

from ..compute import beside, ready
from ..core.displacement import chain, linear_part, to_transform
from ..core.fields import pixel
from ..core.filters import halved, resize
from ..core.folds import fade, unfold
from ..core.geometry import Grid, move, to_image
from ..core.grey import to_grey
from ..core.image import points_on, working_grid
from ..core.models import RIGID
from ..core.resample import resample
from ..errors import InputError
from ..networks.demons import lost_share, refine_field, stiffen
from ..networks.inputs import Inputs
from ..networks.model import Model, ModelLike, load_model, shipped_deformable, shipped_model
from ..networks.pyramid import Level, build_pyramid
from ..networks.support import Support
from ..networks.unets import Flow
from .stage import Chain, Estimate, Pair, Stage

_STIFFNESS = 0.25, 32  # looser fields fold, and stiffer ones no longer bend
_LOST = 0.25  # the share of two images' difference, in tissue that only one shows, to look into


@dataclass
class Deformable(Stage):
    """Add a displacement field: a network's, improved by a short optimisation on the pair.

    Args:
        model: A model file, a shipped model's name, a loaded model, or your own `torch.nn.Module`.
            That is called as `module(moving, fixed)` like MONAI's `VoxelMorph`, or with the two as
            channels like its `LocalNet`. It sees them from 0 to 1 on the fixed image's own grid,
            and gives a field in voxels with its channels in array order.
        stiffness: Above 1 the field bends less and over longer distances; below 1, more.
        refine: Whether to optimise on the pair after the network.

    >>> Deformable(stiffness=4).name
    'Deformable'
    """

    model: ModelLike | torch.nn.Module = None
    _: KW_ONLY
    stiffness: float = 1.0
    refine: bool = True

    def __post_init__(self) -> None:
        if not _STIFFNESS[0] <= self.stiffness <= _STIFFNESS[1]:
            raise InputError(f"stiffness {self.stiffness}: give {_STIFFNESS[0]} to {_STIFFNESS[1]}")
        self.automatic = not isinstance(self.model, torch.nn.Module)
        if not isinstance(self.model, torch.nn.Module | None):
            self.model = load_model(self.model)

    def check(self, dimension: int) -> None:
        if isinstance(self.model, Model):
            self.model.check("deformable", dimension)

    def network_name(self, dimension: int) -> str:
        return self._weights(dimension).name if self.automatic else type(self.model).__name__

    def unmoved(self, pair: Pair, so_far: Chain) -> Chain:
        nodes = pair.fixed.grid.resized((2,) * pair.dimension).padded(1)
        return so_far.then(to_transform(np.zeros((pair.dimension, *nodes.size)), nodes))

    @torch.inference_mode()
    def estimate(self, pair: Pair, so_far: Chain, exact: bool) -> Estimate:
        work, start = working_grid(pair.fixed.foreground.grid), None
        if isinstance(self.model, torch.nn.Module):
            own = _predict_with(self.model, pair, so_far.transform)
            if not self.refine and self.stiffness <= 1:
                return Estimate(so_far.then(own))
            start = _on_nodes(own, work)
        fixed = pair.fixed.reduced(min(work.spacing)).resampled(work)
        field = self.field(fixed.maps, pair.laid(work, so_far.transform).maps, start=start)
        return Estimate(so_far.then(export(field, work, work)))

    @torch.inference_mode()
    def field(
        self, fixed: Tensor, moving: Tensor, *, alike: bool = False, start: Tensor | None = None
    ) -> Tensor:
        """On half as many nodes a side, between masked maps (1, 2, *shape) on one grid.

        Without `refine` they may be a batch. `alike` says that they have one contrast, and `start`
        stands in for the network's answer.
        """
        settings, counterpart = dict[str, Any](), None
        if start is None:
            model = self._weights(fixed.ndim - 2)
            settings = model.training.get("settings", {})
            levels = build_pyramid(*beside(model.network, (fixed, moving)), model.inputs)
        else:
            levels = build_pyramid(fixed, moving, Inputs())
        # One that has learned from labels sees more than the greys do, and is corrected less. One
        # that has learned from known fields is general: it has never seen images like these.
        trusted, general = bool(settings.get("dice")), settings.get("loss") == "supervised"
        if start is None:
            passes = 2 if general or (self.refine and not trusted) else 1
            flow = _predict(model, levels, passes, sparing=general and self.refine)
            start = resize(flow.field, levels[0].nodes)
            counterpart = flow.counterpart if general else None
        field = stiffen(start, self.stiffness)
        support = Support(levels[0], 0 * field, self.stiffness) if general else None
        field = support.move_towards(field) if support else field
        if self.refine:
            refined = refine_field(levels, field, self.stiffness, counterpart, trusted, alike)
            field = support.move_towards(refined) if support and refined is not field else refined
        return field.cpu()

    def _weights(self, dimension: int) -> Model:
        given = isinstance(self.model, Model)
        model: Any = self.model if given else shipped_model(shipped_deformable(dimension))
        ready(model.network)
        return model


def _predict(model: Model, levels: list[Level], passes: int, sparing: bool) -> Flow:
    """The finest level costs most. In 2D the descent does as well there, if no tissue is lost."""
    if sparing and model.dimension == 2 and len(levels) > 2:
        *_, flow = model.network(levels[1:], passes)
        if lost_share(levels[1], flow) < _LOST:
            return flow
    *_, flow = model.network(levels, passes)
    return flow


def _predict_with(module: torch.nn.Module, pair: Pair, so_far: sitk.Transform) -> sitk.Transform:
    """The field of a user's own network."""
    grid, shown = pair.originals[0].grids[0], list[np.ndarray]()
    for series, image in zip(pair.originals, (pair.fixed, pair.moving), strict=True):
        grey = to_grey(series[0], image.foreground.channel)
        low, span = grey.min(), np.ptp(grey) or 1
        scaled = to_image((grey - low) / span, series.grids[0])
        if shown:
            fill = (np.mean(image.foreground.background) - low) / span
            scaled = resample(scaled, grid, so_far, background=[np.clip(fill, 0, 1)])
        shown.append(sitk.GetArrayFromImage(scaled))
    like = next(module.parameters(), torch.zeros(()))
    both = torch.from_numpy(np.stack(shown[::-1]))[None].to(like)
    shape, modes, faults = both.shape[2:], [(each, each.training) for each in module.modules()], []
    # A U-Net does not say which sizes it can halve, nor a wrapper how many inputs it takes.
    sizes = dict.fromkeys(tuple(-(-n // m) * m for n in shape) for m in (1, 16, 32, 64))
    try:
        module.eval()
        for sides, inputs in itertools.product(sizes, (1, 2)):
            widths = [k for n, s in zip(shape[::-1], sides[::-1], strict=True) for k in (0, s - n)]
            try:
                found = module(*F.pad(both, widths, "replicate").chunk(inputs, 1))
            except (RuntimeError, ValueError, AssertionError, TypeError) as error:
                cause = f"failed on {len(shape)}D images: " + str(error).strip().partition("\n")[0]
                faults.append((isinstance(error, TypeError), cause))
                continue
            field = found[-1] if isinstance(found, tuple | list) else found
            if (given := tuple(np.shape(field))) == (wanted := (1, len(shape), *sides)):
                break
            faults.append((False, f"gave a field of shape {given}, where {wanted} is needed"))
        else:
            raise InputError(f"{type(module).__name__} {min(faults[::-1], key=lambda f: f[0])[1]}")
    finally:
        for each, training in modes:
            each.training = training
    field = field[(..., *map(slice, shape))].as_subclass(Tensor).float().cpu().flip(1)
    if not field.isfinite().all():
        raise InputError(f"{type(module).__name__} gave a field that is not finite")
    return export(field * pixel(field), grid, grid)


def folded_into_field(transform: sitk.Transform, grid: Grid) -> sitk.Transform:
    """An affine and a field over `grid`, as the nearest rigid transform and a field."""
    work, matrix = working_grid(grid), linear_part(transform)
    pose = RIGID.to_itk(RIGID.fit(grid.corners, move(matrix, grid.corners)), grid.centre)
    return chain(pose, export(_on_nodes(chain(pose.GetInverse(), transform), work), work, work))


def _on_nodes(transform: sitk.Transform, work: Grid) -> Tensor:
    """The reverse of `export`."""
    nodes = work.resized(halved(work.size))
    return points_on(nodes, nodes, transform) - points_on(nodes, nodes, None)


def export(field: Tensor, grid: Grid, canvas: Grid) -> sitk.DisplacementFieldTransform:
    """A field over `grid` as an ITK transform."""
    return to_transform(*one_to_one(field, grid, canvas))


@torch.inference_mode()
def one_to_one(
    field: Tensor, grid: Grid, canvas: Grid, room: float = 2.5
) -> tuple[np.ndarray, Grid]:
    """A field over `grid` as one in its own pixels that folds nowhere, with its nodes.

    ITK's displacement jumps to zero off the field's grid, so the grid is made to reach past
    `canvas`, which lies along the same axes, and the field fades out on the way, over `room`
    times its size.
    """
    nodes, field = grid.resized(field.shape[:1:-1]), field / pixel(field)
    indices, margins = nodes.to_index(canvas.corners), []
    for axis, side in enumerate(nodes.size):
        beyond = max(-indices[:, axis].min(), indices[:, axis].max() - side + 1)
        across = field[0, axis].movedim(-1 - axis, 0)[[0, -1]].abs().max()
        margins.append(int(np.ceil(max(beyond + 1, room * float(across) + 3))))
    return unfold(fade(field, margins))[0].numpy(), nodes.padded(margins)
