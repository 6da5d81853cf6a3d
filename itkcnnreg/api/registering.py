"""Registering a pair."""

import SimpleITK as sitk

from ..errors import InputError
from ..io.images import ImageLike
from ..io.interop import as_transform
from ..io.record import Record, Section
from ..io.series import Series, Spacing, open_series, recorded
from ..options import MethodName, check_choices
from ..pairwise.pair import register_pair
from ..stages.pipeline import Models, make_stages
from .checks import check_scales, check_sections
from .registered import Registration


@check_choices
def register(
    fixed: ImageLike,
    moving: ImageLike,
    *,
    method: MethodName = "learned",
    model: Models = None,
    initial: sitk.Transform | None = None,
    deformable: bool = False,
    stiffness: float = 1.0,
    spacing: Spacing | None = None,
    channel: int | None = None,
    search: bool | None = None,
    refine: bool = True,
    ignore_marks: bool = True,
) -> Registration:
    """Find the transform from physical points of `fixed` to those of `moving`.

    Args:
        fixed, moving: Both 2D or both 3D: SimpleITK images, itk images, arrays or files.
        initial: Any SimpleITK or itk transform to start from. The result includes it, and is a
            flat `CompositeTransform` unless it is rigid.
        deformable: Whether to add a displacement field, which ends a flat `CompositeTransform`.
        search: Whether to try all angles. By default a classical method that is given `initial`
            only improves on it, and every other case searches.

    The other arguments are those of `align_stack`.
    """
    pair, slices = _open_pair(fixed, moving, spacing)
    grid = pair[0].grids[0]
    dimension = len(grid.size)
    if initial is not None and (initial := as_transform(initial)).GetDimension() != dimension:
        raise InputError(
            f"initial: is a {initial.GetDimension()}D transform, but the images are {dimension}D"
        )
    files = [series.sources[0].path for series in pair]
    names = [files[0] or "the fixed image", files[1] or "the moving image"]
    _check_calibration(pair, spacing)
    check_scales(names, [series.grids[0] for series in pair])
    # A grey image pairs with any channel of a colour one.
    coloured = any(series.components > 1 for series in pair)
    channels = [None if coloured and series.components == 1 else channel for series in pair]
    for series, chosen in zip(pair, channels, strict=True):
        check_sections(series, chosen)
    stages = make_stages(
        method,
        model,
        dimension=dimension,
        deformable=deformable,
        stiffness=stiffness,
        refine=refine,
    )
    search = method == "learned" or initial is None if search is None else search

    found, background = register_pair(
        pair,
        channels,
        stages,
        initial=initial,
        search=search,
        refine=refine,
        ignore_marks=ignore_marks,
    )
    record = Record(
        kind="pair",
        settings={"fixed": files[0]}
        | stages.settings
        | {
            "initial": initial and initial.GetName(),
            "spacing": recorded(spacing),
            "channel": None if channel is None else int(channel),
            "search": search,
            "refine": refine,
            "ignore_marks": ignore_marks,
            "slices": slices,
        },
        sections=[
            Section(
                pair[1].sources[0],
                pair[1].grids[0],
                0,
                found.status,
                found.confidence,
                found.similarity,
                0.0,
                background,
            )
        ],
        transforms=[found.transform],
        canvas=grid,
        output=grid,
        focus=(*grid.centre.tolist(), float(grid.extent.max()) / 2),
        calibrated=pair[0].calibrated or (dimension == 3 and pair[1].calibrated),
        thickness_known=False,
        missing=[],
        skipped=[],
    )
    return Registration(record, pair[1], pair[0])


def _open_pair(
    fixed: ImageLike, moving: ImageLike, spacing: Spacing | None
) -> tuple[list[Series], dict[str, list[str]]]:
    """Two series of one image each, both 2D or both 3D, and the files of a volume of slices."""
    slices = {}
    pair = [open_series(image, spacing=spacing) for image in (fixed, moving)]
    for series, other, role in zip(pair, pair[::-1], ("fixed", "moving"), strict=True):
        name = series.sources[0].path or f"the {role} image"
        if len(series) > 1 and len(other) == 1:
            raise InputError(
                f"{name}: is a stack of {len(series)} images, but the other is one 2D image"
            )
        if len(series) > 1 and series.is_time:
            raise InputError(f"{name}: is a time series, not a volume; use align")
        if len(paths := [s.path for s in series.sources if s.path and s.page is None]) > 1:
            slices[role] = paths
    return [series.as_volume() for series in pair] if len(pair[0]) > 1 else pair, slices


def _check_calibration(pair: list[Series], spacing: Spacing | None) -> None:
    """Spacing 1 means no calibration, but a volume of about the other's size really has 1 mm."""
    bare, other = sorted(pair, key=lambda series: series.calibrated)
    path, volumes = bare.sources[0].path, len(bare.grids[0].size) == 3
    if volumes and spacing and not bare.calibrated:
        raise InputError(f"{path or 'the volume'}: has no pixel size; give x and y with z")
    ratio = bare.grids[0].extent.max() / other.grids[0].extent.max()
    if path and other.calibrated and not bare.calibrated and not (volumes and 0.5 < ratio < 2):
        raise InputError(f"{path}: has no pixel size, but the other image has one; give --spacing")
