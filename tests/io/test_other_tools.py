"""Transforms to and from ANTs and elastix, checked against what those tools make of them.

`elastix/` holds what elastix wrote for a `Scene`, and where transformix took some points.
"""

import json
import shutil
from pathlib import Path

import nibabel
import numpy as np
import pytest
import SimpleITK as sitk
from support import Scene, carried, pixels, refused

import itkcnnreg
from itkcnnreg.io.ants import read_chain

ELASTIX = Path(__file__).parent / "elastix"


def started(fixed, moving, initial):
    """The transform of a registration that changes nothing."""
    stages = [lambda fixed, moving, so_far: so_far]
    return itkcnnreg.register(fixed, moving, initial=initial, stages=stages).transform


def assert_alike(found, wanted):
    """Away from the edges, which tools fill in their own ways."""
    inner = (slice(6, -6),) * found.ndim
    np.testing.assert_allclose(found[inner], wanted[inner], atol=2e-3)
    assert np.ptp(wanted[inner]) > 0.5


@pytest.mark.parametrize("run", ["every-kind", "zyx", "toml"])
def test_elastix(run):
    points, wanted = json.loads((ELASTIX / "transformix.json").read_text())[run]
    scene = Scene(len(points[0]))
    transform = started(scene.moving, scene.moving, max((ELASTIX / run).iterdir()))
    np.testing.assert_allclose(carried(transform, points), wanted, atol=1e-5)


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("RecursiveBSpline", "SplineKernel", "SplineKernel has no ITK form"),
        ('"Compose"', '"Add"', "adds its transforms"),
        ('Cosines "true"', 'Cosines "false"', "direction"),
        ("Parameters.0.txt", "Parameters.1.txt", "neither there nor beside"),
        ("GridSize 3 3 3", "GridSize 9999 9999 9999", "damaged"),
    ],
)
def test_what_elastix_alone_can_apply_is_refused(tmp_path, old, new, cause):
    file = shutil.copytree(ELASTIX / "zyx", tmp_path / "run") / "TransformParameters.1.txt"
    file.write_text(file.read_text().replace(old, new))
    with refused(cause):
        read_chain(file)


@pytest.mark.parametrize("composite", [False, True])
def test_what_ants_writes(tmp_path, scene, composite):
    ants = pytest.importorskip("ants")
    images = {"fixed": scene.image(scene.start("composite")), "moving": scene.moving}
    files = [tmp_path / f"{name}.nii.gz" for name in images]
    for file, image in zip(files, images.values(), strict=True):
        sitk.WriteImage(image, file)
    steps = {"aff_iterations": 5, "aff_shrink_factors": 1, "aff_smoothing_sigmas": 0}
    options = {"outprefix": str(tmp_path / "run1"), "write_composite_transform": composite}
    pair = [ants.image_read(str(file)) for file in files]
    found = ants.registration(*pair, "SyN", reg_iterations=(3,), **steps, **options)
    for (fixed, moving), key, warped in (
        (images.values(), "fwdtransforms", "warpedmovout"),
        (reversed(images.values()), "invtransforms", "warpedfixout"),
    ):
        for given in [found[key]] if composite else [found[key], found[key][::-1]]:
            moved = sitk.Resample(moving, fixed, read_chain(given))
            assert_alike(pixels(moved), found[warped].numpy().T)
    if not composite:
        with refused("only the warp; give run10GenericAffine.mat"):
            read_chain(found["fwdtransforms"][0])


def test_ants_applies_what_we_write(bent):
    ants = pytest.importorskip("ants")
    pair = [ants.image_read(str(bent.folder / f"{name}.mha")) for name in ("fixed", "moving")]
    for name in ("transforms/0000.h5", "fields/0000.nii.gz", "stages/1.tfm", "inverses/0000.h5"):
        file, back = bent.folder / "out" / name, name.startswith("inverses")
        ours = {"st": bent.result.stages[0].transform, "in": read_chain(file)}
        transform = ours.get(name[:2], bent.result.transform)
        fixed, moving = (bent.moving, bent.fixed) if back else (bent.fixed, bent.moving)
        theirs = ants.apply_transforms(*pair[:: -1 if back else 1], [str(file)])
        assert_alike(theirs.numpy().T, pixels(sitk.Resample(moving, fixed, transform)))


def test_files_are_listed_as_for_ants(tmp_path, scene, run_command):
    affine, field = scene.linear("affine"), scene.start("field")
    files = [tmp_path / name for name in ("warp.nii", "affine.mat", "image.mha")]
    sitk.WriteImage(field.GetDisplacementField(), files[0])
    sitk.WriteTransform(affine, files[1])
    sitk.WriteImage(scene.moving, files[2])
    starts = "--initial", files[0], "--initial", f"[{files[1]},1]", "--no-search", "--no-refine"
    run_command("register", files[2], files[2], "-o", tmp_path / "out", *starts)
    parts = itkcnnreg.load(tmp_path / "out").transform
    first = sitk.CompositeTransform([parts.GetNthTransform(k) for k in range(2)])
    assert scene.error(first, sitk.CompositeTransform([affine.GetInverse(), field])) < 1e-4
    with refused("not a field"):
        read_chain(files[2])


def test_a_nifti_of_displacements_is_ras(tmp_path):
    image = nibabel.Nifti1Image(np.ones((4, 5, 6, 1, 3), "f4") * np.float32([1, 2, 3]), np.eye(4))
    image.header.set_intent("displacement vector")
    nibabel.save(image, tmp_path / "a.nii")
    assert read_chain(tmp_path / "a.nii").TransformPoint((-1, -1, 1)) == (-2, -3, 4)
