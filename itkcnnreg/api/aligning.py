"""Aligning a stack and registering a pair."""

import os

import numpy as np
import SimpleITK as sitk

from ..errors import InputError
from ..geometry import Grid, to_euler
from ..io.images import ImageLike
from ..io.interop import as_transform
from ..io.record import Record, Section
from ..io.series import Series, SeriesLike, Spacing, open_series
from ..networks.model import ModelLike
from ..options import Drift, MethodName, Strategy, check_choices
from ..pairwise.pair import register_pair
from ..pairwise.registry import make_method
from ..preprocess.survey import SMALLEST_SIDE, survey
from ..progress import Progress, counted, silent
from ..stack.canvas import find_focus, output_grids
from ..stack.place import place_sections
from .results import AlignedStack, Registration


@check_choices
def align_stack(
    sections: SeriesLike,
    *,
    method: MethodName = "learned",
    model: ModelLike = None,
    reference: int | None = None,
    drift: Drift = "auto",
    strategy: Strategy = "joint",
    spacing: Spacing | None = None,
    channel: int | None = None,
    search: bool = True,
    refine: bool = True,
    progress: Progress = silent,
) -> AlignedStack:
    """Align serial sections rigidly.

    Args:
        sections: A folder, a list of files or 2D images in order, or a 3D image or file.
        method: How pairs are matched.
        model: For the learned method: a file, a shipped model's name or a loaded model.
        reference: The index, from 0, of a section to hold still.
        drift: "keep" takes slow motion for the specimen's shape; "remove" undoes it too.
            "auto" removes it only where the file says that its axis is time.
        strategy: "joint" solves all sections together; "middle-out" chains neighbours.
        spacing: (x, y, z) in mm, in place of the files'. z, or x and y, may be None.
        channel: The channel to match on, from 0. By default, the mean of all.
        search: Whether to try all angles, or only to improve on how the sections lie.
        refine: Whether to refine matches to a fraction of a pixel.
        progress: Called with a stage's name, how much is done and its total.
    """
    series = open_series(sections, spacing=spacing)
    name = series.sources[0].path or "the input"
    if len(series) < 2:
        hint = f" with {series.components} channels" if series.components > 1 else ""
        raise InputError(f"{name}: is a single image{hint}; a stack needs at least two sections")
    if reference is not None and not 0 <= reference < len(series):
        raise InputError(f"reference {reference}: sections count from 0 to {len(series) - 1}")
    if (strategy, drift) == ("middle-out", "keep"):
        raise InputError("the middle-out strategy always removes drift")
    _check_sections(series, channel)
    _check_scales([source.path or source.name for source in series.sources], series.grids)
    matcher, model_name = make_method(method, model, lone_pair=False)
    keep_shape = strategy == "joint" and (
        drift == "keep" or (drift == "auto" and not series.is_time)
    )

    surveys = [
        survey(image, channel) for image in counted(series, "Reading", len(series), progress)
    ]
    placed = place_sections(
        series,
        surveys,
        matcher,
        strategy=strategy,
        keep_shape=keep_shape,
        reference=reference,
        search=search,
        refine=refine,
        progress=progress,
    )
    canvas, volume = output_grids(series, placed.poses, reference)
    record = Record(
        kind="stack",
        settings={
            "method": method,
            "model": model_name,
            "strategy": strategy,
            "drift": "keep" if keep_shape else "remove",
            "reference": None if reference is None else int(reference),
            "spacing": None if spacing is None else [s and float(s) for s in spacing],
            "channel": None if channel is None else int(channel),
            "search": search,
            "refine": refine,
        },
        sections=[
            Section(
                series.sources[k],
                series.grids[k],
                series.planes[k],
                placed.statuses[k],
                float(placed.confidence[k]),
                float(placed.similarity[k]),
                float(placed.kept_motion[k]),
                surveys[k].background,
            )
            for k in range(len(series))
        ],
        transforms=[to_euler(pose, canvas.centre) for pose in placed.poses],
        canvas=canvas,
        output=volume,
        focus=find_focus(surveys, placed.poses),
        calibrated=series.calibrated,
        thickness_known=series.thickness_known,
        missing=series.missing,
        skipped=series.skipped,
    )
    return AlignedStack(record, series)


@check_choices
def register(
    fixed: ImageLike,
    moving: ImageLike,
    *,
    method: MethodName = "learned",
    model: ModelLike = None,
    initial: sitk.Transform | None = None,
    deformable: bool = False,
    spacing: Spacing | None = None,
    channel: int | None = None,
    search: bool | None = None,
    refine: bool = True,
) -> Registration:
    """Find the rigid transform from physical points of `fixed` to those of `moving`.

    Args:
        fixed, moving: 2D SimpleITK images, itk images, arrays or files, grey or colour.
        initial: Any 2D SimpleITK or itk transform to start from. The result includes it: an
            `Euler2DTransform` if it is rigid, else a flat `CompositeTransform`.
        deformable: Must be False: this version registers rigidly.
        search: Whether to try all angles. By default a classical method that is given `initial`
            only improves on it, and every other case searches.

    The other arguments are those of `align_stack`.
    """
    if deformable:
        raise InputError("deformable registration is not in this version")
    pair = [_single(image, spacing, role) for image, role in ((fixed, "fixed"), (moving, "moving"))]
    if initial is not None and (initial := as_transform(initial)).GetDimension() != 2:
        raise InputError(
            f"initial: is a {initial.GetDimension()}D transform, but the images are 2D"
        )
    files = [series.sources[0].path for series in pair]
    if pair[0].calibrated != pair[1].calibrated and (bare := files[pair[0].calibrated]):
        raise InputError(f"{bare}: has no pixel size, but the other image has one; give --spacing")
    names = [files[0] or "the fixed image", files[1] or "the moving image"]
    _check_scales(names, [series.grids[0] for series in pair])
    # A grey image pairs with any channel of a colour one.
    coloured = any(series.components > 1 for series in pair)
    channels = [None if coloured and series.components == 1 else channel for series in pair]
    for series, chosen in zip(pair, channels, strict=True):
        _check_sections(series, chosen)
    matcher, model_name = make_method(method, model, lone_pair=True)
    search = method == "learned" or initial is None if search is None else search

    images = pair[0][0], pair[1][0]
    surveys = survey(images[0], channels[0]), survey(images[1], channels[1])
    transform, status, confidence, similarity = register_pair(
        images,
        surveys,
        matcher,
        initial=initial,
        search=search,
        refine=refine,
        polished=method == "learned",
    )
    record = Record(
        kind="pair",
        settings={
            "fixed": files[0],
            "method": method,
            "model": model_name,
            "initial": initial and initial.GetName(),
            "spacing": None if spacing is None else [s and float(s) for s in spacing],
            "channel": None if channel is None else int(channel),
            "search": search,
            "refine": refine,
        },
        sections=[
            Section(
                pair[1].sources[0],
                pair[1].grids[0],
                0,
                status,
                confidence,
                similarity,
                0.0,
                surveys[1].background,
            )
        ],
        transforms=[transform],
        canvas=surveys[0].grid,
        output=surveys[0].grid,
        focus=find_focus([surveys[0]], np.eye(3)[None]),
        calibrated=pair[0].calibrated,
        thickness_known=False,
        missing=[],
        skipped=[],
    )
    return Registration(record, pair[1], pair[0])


def _single(image: ImageLike, spacing: Spacing | None, role: str) -> Series:
    series = open_series(image, spacing=spacing)
    if len(series) > 1:
        name = image if isinstance(image, str | os.PathLike) else f"the {role} image"
        raise InputError(
            f"{name}: is a stack of {len(series)} images where one 2D image is expected"
        )
    return series


def _check_sections(series: Series, channel: int | None) -> None:
    for source, grid in zip(series.sources, series.grids, strict=True):
        name = source.path or source.name
        if min(grid.size) < SMALLEST_SIDE:
            size = "×".join(map(str, grid.size))
            raise InputError(f"{name}: is {size} pixels; each side needs at least {SMALLEST_SIDE}")
        if channel is not None and not 0 <= channel < series.components:
            raise InputError(f"{name}: has no channel {channel}, only 0 to {series.components - 1}")


def _check_scales(names: list[str], grids: list[Grid]) -> None:
    """Fields of very different widths mean that one image's spacing is missing or wrong."""
    widths = np.array([np.multiply(grid.size, grid.spacing).max() for grid in grids])
    wide, narrow = int(widths.argmax()), int(widths.argmin())
    pixels = grids[wide].spacing[0], grids[narrow].spacing[0]
    if widths[wide] > 10 * widths[narrow] and pixels[0] > 3 * pixels[1]:
        raise InputError(
            f"{names[wide]}: has spacing {pixels[0]:.3g} and {names[narrow]} has {pixels[1]:.3g}, "
            "so they cannot show the same tissue; give the spacing"
        )
