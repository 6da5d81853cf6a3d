"""Other programs' linear registration: from two float images to the matrix between their spaces."""

import contextlib
import io
from collections.abc import Callable
from typing import Any

import numpy as np
import SimpleITK as sitk

from ..core.geometry import TISSUE, Grid
from ..core.models import RIGID, TransformModel, to_matrix

Match = Callable[[sitk.Image, sitk.Image], np.ndarray]
_SAMPLES = 10_000  # on each level


def stackreg(affine: bool, threads: int) -> Match:
    """For 2D images of one size on plain grids."""
    from pystackreg import StackReg

    program = StackReg(StackReg.AFFINE if affine else StackReg.RIGID_BODY)
    return lambda *images: program.register(*map(sitk.GetArrayFromImage, images))


def elastix(affine: bool, threads: int, alike: bool = False) -> Match:
    """Its own maps take four levels of mutual information. Images that are `alike` in contrast get
    three of NCC, which is quicker and more exact."""
    import itk

    itk.ParameterObject.New()  # which loads its classes

    def match(fixed: sitk.Image, moving: sitk.Image) -> np.ndarray:
        settings, n = itk.ParameterObject.New(), fixed.GetDimension()
        for kind in ["rigid", *["affine"] * affine]:
            values = settings.GetDefaultParameterMap(kind, 3 if alike else 4)
            if alike:
                values["Metric"] = ["AdvancedNormalizedCorrelation"]
            if n == 3 and kind == "rigid":  # pictures come with a start
                values["AutomaticTransformInitialization"] = ["true"]
            values["WriteResultImage"] = ["false"]
            settings.AddParameterMap(values)
        _, found = itk.elastix_registration_method(
            *map(_for_itk, (fixed, moving)),
            parameter_object=settings,
            number_of_threads=threads,
            log_to_console=False,
        )
        matrix, steps = np.eye(n + 1), [getattr(sitk, f"Euler{n}DTransform")()]
        for k, step in enumerate(steps + [sitk.AffineTransform(n)] * affine):
            step.SetCenter([*map(float, found.GetParameter(k, "CenterOfRotationPoint"))])
            step.SetParameters([*map(float, found.GetParameter(k, "TransformParameters"))])
            matrix = to_matrix(step) @ matrix
        return matrix

    return match


def itk_mattes(affine: bool, threads: int) -> Match:
    """SimpleITK's Mattes mutual information, by gradient descent on four levels."""

    def match(fixed: sitk.Image, moving: sitk.Image) -> np.ndarray:
        # ITK measures a step across all parameters alike, so lengths are in radii of the tissue.
        n, shrinks = fixed.GetDimension(), np.array([8, 4, 2, 1])
        units = np.diag([*[1 / (TISSUE * Grid.of(fixed).half_width)] * n, 1])
        fixed, moving = (
            Grid.of(each).moved(units).place(sitk.Image(each)) for each in (fixed, moving)
        )
        grid, pixel = Grid.of(fixed), min(fixed.GetSpacing())
        shares = (_SAMPLES * shrinks**n / fixed.GetNumberOfPixels()).clip(max=1)
        program, matrix = sitk.ImageRegistrationMethod(), np.eye(n + 1)
        program.SetNumberOfThreads(threads)
        program.SetShrinkFactorsPerLevel(shrinks.tolist())
        program.SetSmoothingSigmasPerLevel((shrinks // 2 * pixel).tolist())
        program.SetMetricAsMattesMutualInformation(16)
        program.SetMetricSamplingStrategy(program.REGULAR)
        program.SetMetricSamplingPercentagePerLevel(shares.tolist(), seed=1)
        program.SetOptimizerAsRegularStepGradientDescent(2 * pixel, pixel / 100, 100, 0.5, 1e-8)
        program.SetOptimizerScalesFromPhysicalShift()
        if n == 3:  # pictures come with a start
            matrix[:3, 3] = Grid.of(moving).centre - grid.centre
        for model in [RIGID, *[TransformModel.affine] * affine]:
            program.SetInitialTransform(model.to_itk(matrix, grid.centre))
            matrix = to_matrix(program.Execute(fixed, moving))
        return np.linalg.solve(units, matrix @ units)

    return match


def sift(affine: bool, threads: int) -> Match:
    """OpenCV's, with RANSAC, for 2D images from 0 to 1 on plain grids."""
    import cv2
    from skimage.transform import AffineTransform, EuclideanTransform

    cv2.setNumThreads(threads)
    cv2.setRNGSeed(0)
    # Without precise upscaling every keypoint is a quarter of a pixel off, which shows in a turn.
    detector = cv2.SIFT.create(contrastThreshold=0.01, enable_precise_upscale=True)
    matcher = cv2.BFMatcher()
    consensus: Any = cv2.estimateAffine2D if affine else cv2.estimateAffinePartial2D
    latest: dict[bytes, tuple] = {}

    def features(image: sitk.Image) -> tuple:
        """Each section of a stack is described once, though it is in two pairs."""
        pixels = (sitk.GetArrayViewFromImage(image) * 255).astype(np.uint8)
        if (key := pixels.tobytes()) not in latest:
            keypoints, descriptors = detector.detectAndCompute(pixels, None)
            latest.clear()
            latest[key] = np.array([point.pt for point in keypoints]), descriptors
        return latest[key]

    def match(fixed: sitk.Image, moving: sitk.Image) -> np.ndarray:
        (here, ours), (there, theirs) = features(fixed), features(moving)
        if min(len(here), len(there)) < 3:
            return np.eye(3)
        good = [a for a, b in matcher.knnMatch(ours, theirs, 2) if a.distance < 0.85 * b.distance]
        if len(good) < 3:
            return np.eye(3)
        here, there = here[[m.queryIdx for m in good]], there[[m.trainIdx for m in good]]
        kept = consensus(here, there, None, cv2.RANSAC, 3.0, 5000)[1].ravel() > 0
        model = AffineTransform if affine else EuclideanTransform
        fit = kept.sum() >= 3 and model.from_estimate(here[kept], there[kept])
        return fit.params if fit else np.eye(3)

    return match


def greedy_search(affine: bool, threads: int) -> Match:
    """For volumes: with NCC, from 10,000 random starts."""
    import picsl_greedy

    def match(fixed: sitk.Image, moving: sitk.Image) -> np.ndarray:
        program, ras = picsl_greedy.Greedy3D(), np.diag([-1, -1, 1, 1])
        words = f"-threads {threads} -a -dof {12 if affine else 6} -i fixed moving -m NCC 2x2x2 "
        words += "-ia-image-centers -search 10000 any 10 -n 100x50x10 -V 0 -o matrix"
        with contextlib.redirect_stdout(io.StringIO()):
            program.execute(words, fixed=fixed, moving=moving, matrix=None)
        return ras @ program["matrix"] @ ras

    return match


def _for_itk(image: sitk.Image) -> Any:
    import itk

    copy, grid = itk.image_from_array(sitk.GetArrayFromImage(image)), Grid.of(image)
    copy.SetSpacing(grid.spacing)
    copy.SetOrigin(grid.origin)
    copy.SetDirection(itk.matrix_from_array(grid.axes))
    return copy
