"""Judging a transform that any tool made, from the two images alone."""

from collections.abc import Sequence

import SimpleITK as sitk

from .compute import one_blas_thread
from .io.ants import read_chain
from .io.images import ImageLike
from .io.interop import checked_transform
from .io.opening import Spacing
from .io.staging import PathLike
from .registration import OpenPair
from .results.pair import Registration
from .stages.learned import Learned
from .stages.verifier import judge


@one_blas_thread()
def verify(
    fixed: ImageLike,
    moving: ImageLike,
    transform: sitk.Transform | PathLike | Sequence[PathLike],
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
            transform, or the files of one from ITK, ANTs or elastix.

    The other arguments are those of `register`.

    Returns:
        A result with its `status`, `confidence` and `reason`, whose `save` also writes the page.

    >>> from skimage.data import camera
    >>> shifts = [sitk.TranslationTransform(2, shift) for shift in ((10, 20), (40, 20))]
    >>> [verify(camera()[20:, 10:], camera(), shift).status for shift in shifts]
    ['ok', 'doubtful']
    """
    opened = OpenPair.of(fixed, moving, fixed_mask, moving_mask, spacing, channel, ignore_marks)
    pair = opened.pair
    transform = checked_transform(read_chain(transform), pair.dimension, "transform")
    rivals = []
    if not pair.blank:  # Whatever made the transform may not have tried other poses.
        found = Learned().match(pair.fixed, pair.moving, None, exact=False)
        rivals = [found.matrix, *found.rivals]
    return opened.result(transform, judge(pair, transform, rivals), [], {}, rivals)
