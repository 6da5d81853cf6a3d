"""Registering a pair: open and check the images, run the stages, and record the result."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import numpy as np
import SimpleITK as sitk

from .compute import one_blas_thread
from .errors import InputError
from .io.ants import read_chain
from .io.images import ImageLike
from .io.interop import checked_transform
from .io.masks import read_mask
from .io.opening import Spacing, open_pair, open_series, recorded
from .io.record import Record, Section, StageResult
from .io.staging import PathLike
from .options import MethodName, TransformName, check_choices
from .results.judging import judged
from .results.pair import Registration
from .stages.pipeline import Models, StageLike, make_stages, run_and_judge, settings_of
from .stages.stage import Pair
from .stages.verifier import Verdict

_ROLES = "fixed", "moving"


@check_choices
@one_blas_thread()
def register(
    fixed: ImageLike,
    moving: ImageLike,
    *,
    transform: TransformName = "rigid",
    method: MethodName = "learned",
    deformable: bool = False,
    stages: Sequence[StageLike] | str | None = None,
    initial: sitk.Transform | PathLike | Sequence[PathLike] | None = None,
    fixed_mask: ImageLike | None = None,
    moving_mask: ImageLike | None = None,
    model: Models = None,
    stiffness: float = 1.0,
    spacing: Spacing | None = None,
    channel: int | None = None,
    search: bool | None = None,
    refine: bool = True,
    ignore_marks: bool = True,
) -> Registration:
    """Find the transform from physical points of `fixed` to those of `moving`.

    For several moving images, see `register_many`.

    Args:
        fixed, moving: Both 2D or both 3D: files, arrays, or SimpleITK, itk, nibabel, MONAI images.
        transform, method, deformable: The short form of `stages`: one linear stage of this model
            and method, and perhaps a displacement field.
        stages: What to run, each from the transform so far: those of `itkcnnreg.stages`, their
            names such as "mattes:affine", a configured `sitk.ImageRegistrationMethod`, or a
            function of (fixed, moving, transform so far) that returns the whole transform.
        initial: Any SimpleITK or itk transform to start from, or the files of one from ITK, ANTs
            or elastix. The result includes it, and is a flat `CompositeTransform` unless it is
            rigid.
        fixed_mask, moving_mask: Not zero where that image counts. Pixels that are NaN never do.
        search: Whether to try all rotations. By default a classical method that has a start only
            improves on it, and every other case searches.

    The other arguments are those of `align_stack`. They and `transform` also apply to stages that
    are given by name.

    Returns:
        The transform, with its status, confidence and reason, and what each stage did.

    >>> from skimage.data import camera
    >>> found = register(camera()[20:, 10:], camera(), transform="translation")
    >>> [round(shift) for shift in found.transform.GetOffset()]
    [10, 20]
    """
    opened = OpenPair.of(fixed, moving, fixed_mask, moving_mask, spacing, channel, ignore_marks)
    pair, dimension = opened.pair, opened.pair.dimension
    initial = read_chain(initial)
    initial = None if initial is None else checked_transform(initial, dimension, "initial")
    may_stretch = deformable and transform == "rigid" and initial is None and search is not False
    if stages is None:
        stages = [method, *["deformable"] * deformable]
    elif deformable or method != "learned":
        raise InputError("method and deformable are short forms of stages; give one or the other")
    options = {"transform": transform, "stiffness": stiffness, "search": search, "refine": refine}
    pipeline = make_stages(stages, dimension, models=model, **options)  # type: ignore[arg-type]
    (done, rivals), verdict = run_and_judge(pair, pipeline, initial, may_stretch)
    settings = {"initial": initial and initial.GetName(), "search": search, "refine": refine}
    settings = settings_of(pipeline, dimension) | settings
    return opened.result(done[-1].transform, verdict, done, settings, rivals)


class OpenPair(NamedTuple):
    pair: Pair
    settings: dict[str, Any]  # with which it was read

    @classmethod
    def of(
        cls,
        fixed: ImageLike,
        moving: ImageLike,
        fixed_mask: ImageLike | None,
        moving_mask: ImageLike | None,
        spacing: Spacing | None,
        channel: int | None,
        ignore_marks: bool,
    ) -> Self:
        originals, slices = open_pair(fixed, moving, spacing)
        masks, given = {}, zip((fixed, moving), (fixed_mask, moving_mask), _ROLES, strict=True)
        for series, (source, mask, role) in zip(originals, given, strict=True):
            # A mask fits its image as both are stored, whatever `spacing` says.
            stored = series if mask is None or spacing is None else open_series(source)
            masks[role] = None if mask is None else read_mask(mask, stored, f"{role}_mask")
        pair = Pair.read(originals, channel, [*masks.values()], ignore_marks)
        settings = {
            "fixed": originals[0].sources[0].path,
            "masked": [role for role, mask in masks.items() if mask],
            "masks": masks if pair.dimension == 2 else {},  # to refine a correction under
            "spacing": recorded(spacing),
            "channel": None if channel is None else int(channel),
            "ignore_marks": ignore_marks,
            "slices": slices,
        }
        return cls(pair, settings)

    def result(
        self,
        transform: sitk.Transform,
        verdict: Verdict,
        stages: list[StageResult],
        settings: dict[str, Any],
        rivals: Sequence[np.ndarray],
    ) -> Registration:
        """The result that holds `transform`, with the verifier's verdict on it."""
        pair, (fixed, moving) = self.pair, self.pair.originals
        grid = fixed.grids[0]
        section = Section(
            moving.sources[0], moving.grids[0], 0, "blank", 0, 0, 0.0, pair.moving.foreground.beyond
        )
        record = Record(
            kind="pair",
            settings=self.settings | settings,
            sections=[section],
            transforms=[],
            canvas=grid,
            output=grid,
            focus=(*grid.centre.tolist(), grid.half_width),
            calibrated=fixed.calibrated or (pair.dimension == 3 and moving.calibrated),
            rivals=[each.tolist() for each in rivals],
        )
        return Registration(judged(record, pair, transform, verdict, stages), moving, fixed)
