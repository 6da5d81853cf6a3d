"""Other programs, chained from neighbour to neighbour as their users run them.

Each gets every help that is reasonable: grey images with the background taken off, no blank slide,
and, if it only optimises locally, a start from the tissue's centre and the best coarse turn.
"""

from collections.abc import Callable

import numpy as np
import SimpleITK as sitk
from scipy import ndimage as ndi

from itkcnnreg.core.foreground import find_foreground
from itkcnnreg.core.geometry import Grid, rigid
from itkcnnreg.core.grey import resize, to_grey
from itkcnnreg.core.models import RIGID

Pairwise = Callable[[np.ndarray, np.ndarray], np.ndarray]
"""From a fixed and a moving image to the matrix between their pixels."""


def chain(
    match: Pairwise, images: np.ndarray, blank: list[int], *, rotations: int
) -> list[sitk.Transform]:
    """`turns` is how many angles the start is chosen from; 0 is for a peer that needs no start."""
    poses, previous = [], None
    for index, pixels in enumerate(images):
        pose = poses[-1] if poses else np.eye(3)
        if index not in blank:
            image = _cleaned(pixels)
            if previous is not None:
                start = _start(previous, image, rotations) if rotations else np.eye(3)
                pose = start @ match(previous, _moved(image, start) if rotations else image) @ pose
            previous = image
        poses.append(pose)
    return [RIGID.to_itk(pose, (0, 0)) for pose in poses]


def stackreg(threads: int) -> Pairwise:
    from pystackreg import StackReg

    return StackReg(StackReg.RIGID_BODY).register


def elastix(threads: int, tuned: bool = True) -> Pairwise:
    """Its own rigid map takes four levels of mutual information; three of NCC are quicker."""
    import itk

    settings = itk.ParameterObject.New()
    rigid_map = settings.GetDefaultParameterMap("rigid", 3 if tuned else 4)
    if tuned:
        rigid_map["Metric"] = ["AdvancedNormalizedCorrelation"]
    rigid_map["WriteResultImage"] = ["false"]
    settings.AddParameterMap(rigid_map)

    def match(fixed: np.ndarray, moving: np.ndarray) -> np.ndarray:
        images = [itk.image_from_array(image) for image in (fixed, moving)]
        _, found = itk.elastix_registration_method(
            *images, parameter_object=settings, number_of_threads=threads, log_to_console=False
        )
        angle, *shift = map(float, found.GetParameter(0, "TransformParameters"))
        centre = np.array(found.GetParameter(0, "CenterOfRotationPoint"), float)
        return rigid(angle, centre + shift) @ rigid(0, -centre)

    return match


def sift(threads: int) -> Pairwise:
    import cv2
    from skimage.transform import EuclideanTransform

    cv2.setNumThreads(threads)
    cv2.setRNGSeed(0)
    # Without precise upscaling every keypoint is a quarter of a pixel off, which shows in a turn.
    detector = cv2.SIFT_create(contrastThreshold=0.01, enable_precise_upscale=True)
    matcher = cv2.BFMatcher()
    latest: dict[bytes, tuple] = {}

    def features(image: np.ndarray) -> tuple:
        """Each image is described once, though it is in two pairs."""
        key = image.tobytes()
        if key not in latest:
            keypoints, descriptors = detector.detectAndCompute(np.uint8(image * 255), None)
            latest.clear()
            latest[key] = np.array([point.pt for point in keypoints]), descriptors
        return latest[key]

    def match(fixed: np.ndarray, moving: np.ndarray) -> np.ndarray:
        (here, ours), (there, theirs) = features(fixed), features(moving)
        if min(len(here), len(there)) < 3:
            return np.eye(3)
        good = [a for a, b in matcher.knnMatch(ours, theirs, 2) if a.distance < 0.85 * b.distance]
        if len(good) < 3:
            return np.eye(3)
        here, there = here[[m.queryIdx for m in good]], there[[m.trainIdx for m in good]]
        _, inliers = cv2.estimateAffinePartial2D(here, there, None, cv2.RANSAC, 3.0, 5000)
        kept = inliers.ravel() > 0
        fit = kept.sum() >= 3 and EuclideanTransform.from_estimate(here[kept], there[kept])
        return fit.params if fit else np.eye(3)

    return match


def _cleaned(pixels: np.ndarray) -> np.ndarray:
    image = sitk.GetImageFromArray(pixels, isVector=pixels.ndim == 3)
    background = find_foreground(image).background_at(*map(np.arange, Grid.of(image).size))
    signal = to_grey(image) - background
    signal *= np.sign((signal**3).sum())
    return (signal / np.quantile(signal, 0.999)).clip(0, 1).astype(np.float32)


def _moved(image: np.ndarray, matrix: np.ndarray) -> np.ndarray:
    return ndi.affine_transform(image, matrix[[1, 0, 2]][:, [1, 0, 2]], order=1)


def _start(fixed: np.ndarray, moving: np.ndarray, rotations: int) -> np.ndarray:
    """Centre on centre, at the turn with the best correlation on copies of a quarter the size."""
    here, there = (np.flip(ndi.center_of_mass(image > 0.15)) for image in (fixed, moving))
    starts = rigid(np.arange(rotations) * 2 * np.pi / rotations, there) @ rigid(0, -here)
    small = [resize(image, tuple(n // 4 for n in image.shape[::-1])) for image in (fixed, moving)]
    up = Grid.plain(fixed.shape[::-1]).resized(small[0].shape[::-1]).matrix
    fits = [(small[0] * _moved(small[1], np.linalg.inv(up) @ s @ up)).sum() for s in starts]
    return starts[np.argmax(fits)]
