"""Judging a transform that any tool made, from the two images alone."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import TypeAlias

import SimpleITK as sitk

from .core.displacement import chain
from .errors import InputError
from .io.foreign import read_foreign
from .io.images import ImageLike
from .io.interop import checked_transform
from .io.series import Spacing
from .registration import OpenPair
from .results.pair import Registration
from .stages.learned import Learned

TransformLike: TypeAlias = sitk.Transform | str | os.PathLike[str]


def verify(
    fixed: ImageLike,
    moving: ImageLike,
    transform: TransformLike | Sequence[TransformLike],
    *,
    fixed_mask: ImageLike | None = None,
    moving_mask: ImageLike | None = None,
    spacing: Spacing | None = None,
    channel: int | None = None,
    ignore_marks: bool = True,
) -> Registration:
    """Judge whether `transform` lays `moving` on `fixed` rightly. It is not changed.

    Args:
        fixed, moving: Both 2D or both 3D, as for `register`.
        transform: From physical points of `fixed` to those of `moving`: a SimpleITK or itk
            transform, an ITK transform file, a vector image of displacements, or an elastix
            parameter file. Of a list, the first moves a point first, as ANTs lists them.

    The other arguments are those of `register`.

    Returns:
        A result with its `status`, `confidence` and `reason`, whose `save` also writes the page.

    >>> from skimage.data import camera
    >>> shifts = [sitk.TranslationTransform(2, shift) for shift in ((10, 20), (40, 20))]
    >>> [verify(camera()[20:, 10:], camera(), shift).status for shift in shifts]
    ['ok', 'doubtful']
    """
    opened = OpenPair.of(fixed, moving, fixed_mask, moving_mask, spacing, channel, ignore_marks)
    pair, parts = opened.pair, []
    for each in transform if isinstance(transform, list | tuple) else [transform]:
        name = str(each) if isinstance(each, str | os.PathLike) else None
        given = each if name is None else read_foreign(Path(name))
        parts.append(checked_transform(given, pair.dimension, name or "transform"))
    if not parts:
        raise InputError("transform: give at least one")
    rivals = []
    if not pair.blank:  # whatever made the transform may not have tried other poses
        found = Learned().match(pair.fixed, pair.moving, None, exact=False)
        rivals = [found.matrix, *found.rivals]
    return opened.judged(chain(*parts[::-1]) if len(parts) > 1 else parts[0], rivals, [], {})
