"""Other programs' deformable registration: from two float images on one grid to a field."""

import contextlib
import io
import tempfile

import numpy as np
import SimpleITK as sitk

from ..core.displacement import chain, displacements
from ..core.geometry import Grid, to_image, to_vectors


def demons(fixed: sitk.Image, moving: sitk.Image, threads: int) -> sitk.Image:
    """Fast symmetric-forces Demons at three resolutions, after histogram matching."""
    moving, field = sitk.HistogramMatching(moving, fixed, 256, 7), None
    for factor in (4, 2, 1):
        images = [_shrunk(image, factor) for image in (fixed, moving)]
        method = sitk.FastSymmetricForcesDemonsRegistrationFilter()
        method.SetNumberOfIterations(50)
        method.SetStandardDeviations(1.0 if fixed.GetDimension() == 2 else 1.2)
        if field is not None:
            images.append(sitk.Resample(field, images[0], useNearestNeighborExtrapolator=True))
        field = method.Execute(*images)
    return field


def bspline(fixed: sitk.Image, moving: sitk.Image, threads: int) -> sitk.Image:
    """Mattes mutual information, with the mesh refined twice to 16 cells or to about 8 pixels."""
    mesh = [int(np.clip(side // 32, 1, 4)) for side in fixed.GetSize()]
    transform = sitk.BSplineTransformInitializer(fixed, mesh)
    method = sitk.ImageRegistrationMethod()
    method.SetMetricAsMattesMutualInformation(32)
    method.SetMetricSamplingStrategy(method.REGULAR)
    shares = [
        min(20_000 * k ** fixed.GetDimension() / fixed.GetNumberOfPixels(), 1) for k in (4, 2, 1)
    ]
    method.SetMetricSamplingPercentagePerLevel(shares, 1)
    method.SetOptimizerAsLBFGS2(numberOfIterations=30, deltaConvergenceTolerance=1e-4)
    method.SetInterpolator(sitk.sitkLinear)
    method.SetShrinkFactorsPerLevel([4, 2, 1])
    method.SetSmoothingSigmasPerLevel([2, 1, 0])
    method.SetInitialTransformAsBSpline(transform, True, [1, 2, 4])
    return displacements(method.Execute(fixed, moving), Grid.of(fixed))


def syn(fixed: sitk.Image, moving: sitk.Image, threads: int, **options: object) -> sitk.Image:
    import ants

    with tempfile.TemporaryDirectory() as folder:
        found = ants.registration(
            *map(_for_ants, (fixed, moving)),
            "SyNOnly",
            "Identity",
            outprefix=f"{folder}/",
            reg_iterations=(40, 20, 10),
            **options,
        )
        return sitk.ReadImage(found["fwdtransforms"][0], sitk.sitkVectorFloat64)


def syn_default(fixed: sitk.Image, moving: sitk.Image, threads: int) -> sitk.Image:
    """ANTsPy's `SyN` as it comes: an affine stage, and then the field."""
    import ants

    with tempfile.TemporaryDirectory() as folder:
        found = ants.registration(*map(_for_ants, (fixed, moving)), "SyN", outprefix=f"{folder}/")
        field, affine = found["fwdtransforms"]
        field = sitk.DisplacementFieldTransform(sitk.ReadImage(field, sitk.sitkVectorFloat64))
        return displacements(chain(sitk.ReadTransform(affine), field), Grid.of(fixed))


def greedy(fixed: sitk.Image, moving: sitk.Image, threads: int) -> sitk.Image:
    import picsl_greedy

    dimension = fixed.GetDimension()
    program = (picsl_greedy.Greedy2D if dimension == 2 else picsl_greedy.Greedy3D)()
    radius = "x".join(["4" if dimension == 2 else "2"] * dimension)
    words = f"-threads {threads} -i fixed moving -m NCC {radius} -n 100x50x20 -wp 0 -V 0 -o field"
    with contextlib.redirect_stdout(io.StringIO()):
        program.execute(words, fixed=fixed, moving=moving, field=None)
    return sitk.Cast(program["field"], sitk.sitkVectorFloat64)


def convexadam(fixed: sitk.Image, moving: sitk.Image, threads: int) -> sitk.Image:
    """On MIND features, for volumes. Its search grid is made finer for small ones."""
    import torch
    from convexAdam.convex_adam_MIND import convex_adam_pt

    step = int(np.clip(min(fixed.GetSize()) // 16, 2, 6))
    voxels = convex_adam_pt(fixed, moving, grid_sp=step, dtype=torch.float32)
    return to_image(to_vectors(np.moveaxis(voxels, -1, 0)[::-1], grid := Grid.of(fixed)), grid)


def fireants(fixed: sitk.Image, moving: sitk.Image, threads: int) -> sitk.Image:
    """For volumes: its greedy method with local NCC, on as many steps as greedy gets."""
    from fireants.io import BatchedImages, Image
    from fireants.registration.greedy import GreedyRegistration

    lacking = [max(32 - side, 0) for side in fixed.GetSize()]  # it takes no smaller image
    padded = (
        sitk.ZeroFluxNeumannPad(each, [0] * len(lacking), lacking) for each in (fixed, moving)
    )
    images = [BatchedImages(Image(image, device="cpu")) for image in padded]
    options = {"cc_kernel_size": 5, "progress_bar": False}
    method = GreedyRegistration([4, 2, 1], [100, 50, 20], *images, **options)
    method.optimize()
    with tempfile.TemporaryDirectory() as folder:
        method.save_as_ants_transforms(f"{folder}/field.nii")
        return sitk.ReadImage(f"{folder}/field.nii", sitk.sitkVectorFloat64)


def _shrunk(image: sitk.Image, factor: int) -> sitk.Image:
    if factor == 1:
        return image
    smooth = sitk.SmoothingRecursiveGaussian(image, np.multiply(image.GetSpacing(), factor / 2))
    return sitk.Shrink(smooth, [factor] * image.GetDimension())


def _for_ants(image: sitk.Image) -> object:
    import ants

    geometry = image.GetOrigin(), image.GetSpacing(), Grid.of(image).axes
    return ants.from_numpy(sitk.GetArrayFromImage(image).T, *geometry)
