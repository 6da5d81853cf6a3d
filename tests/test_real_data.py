import numpy as np
import pytest
import SimpleITK as sitk
import tifffile
from support import pixel_error

import itkcnnreg
from itkcnnreg.core.displacement import jacobian
from itkcnnreg.synthetic.sectioning import mount


@pytest.mark.parametrize("contrast", ["ProtonDensity", "T1"])
@pytest.mark.parametrize("method", ["learned", "mattes", "chamfer"])
def test_itks_published_transform_is_recovered(shared, method, contrast):
    fixed = itkcnnreg.read_image(shared / f"pairs/itk/Brain{contrast}SliceBorder20.png")
    moving = shared / "pairs/itk/BrainProtonDensitySliceR10X13Y17.png"
    published = sitk.Euler2DTransform((111.204, 131.591), 0.174527, (12.4528, 16.0766))
    found = itkcnnreg.register(fixed, moving, method=method)
    assert pixel_error(found.transform, published, fixed) < 0.5
    assert found.status == "ok"


def test_a_raw_nissl_series_comes_out_upright_with_its_blank_and_its_gap(shared):
    stack = itkcnnreg.align_stack(shared / "series/mouse_nissl")
    assert stack.record.missing == [1340]
    assert stack.sections[5].status == "blank"
    assert len(stack.flagged) <= 6
    assert max(abs(transform.GetAngle()) for transform in stack.transforms) < np.radians(30)


def test_a_banana_is_not_straightened(shared):
    banana = tifffile.imread(shared / "volumes/banana.tif")[30:170:2].astype(float)
    slides = mount(np.pad(banana / banana.max(), ((0, 0), (20, 20), (40, 40))), angle=10, shift=6)
    assert slides.errors(itkcnnreg.align_stack(slides.images).transforms).shape < 2


def test_brains_of_two_people_overlap_without_folds(shared):
    stored = np.load(shared / "oasis2d.npz")
    images, labels = (
        [*map(sitk.GetImageFromArray, stored[k][260:268])] for k in ("images", "labels")
    )
    overlap = sitk.LabelOverlapMeasuresImageFilter()
    for k in range(0, 8, 2):
        found = itkcnnreg.register(images[k], images[k + 1], deformable=True)
        overlap.Execute(found.resample(labels[k + 1]), labels[k])
        assert overlap.GetDiceCoefficient() > 0.75
        assert jacobian(found.transform, found.record.canvas).min() > 0


def test_real_nuclei_are_found_again_in_two_other_postures(shared):
    folder = shared / "worm/nuclei"
    frames = [folder / f"frame_{k}.tif" for k in range(3)]
    found = itkcnnreg.track(frames, atlas=0, labels=folder / "points_0.csv", steps=0)
    for k in (1, 2):
        rows = np.loadtxt(folder / f"points_{k}.csv", delimiter=",", skiprows=1)
        rows = rows[np.isin(rows[:, 0], found.traces["label"])]
        places = [[found.trace(label, axis)[k] for axis in "xyz"] for label in rows[:, 0]]
        assert np.mean(np.linalg.norm(places - rows[:, 1:], axis=1) < 4) > 0.8


def test_a_mouse_brain_is_not_placed_in_a_human_head(shared):
    files = sorted((shared / "series/mouse_nissl").iterdir(), key=lambda file: file.name[-8:])
    with pytest.warns(UserWarning, match="match"):
        stack = itkcnnreg.align_stack(files[25:33], reference_volume=shared / "train/head_mri.tif")
    assert not stack.in_reference


def test_an_affine_does_not_stretch_a_padded_slab_to_the_top_of_the_head(shared):
    head, slab = (sitk.ReadImage(shared / f"scans/head_{name}.nii.gz") for name in ("t1", "pd"))
    true = sitk.ReadTransform(shared / "scans/head_pd.tfm")
    padded = sitk.ConstantPad(sitk.Cast(slab, sitk.sitkFloat32), [0, 0, 20], [0, 0, 20])
    noisy = sitk.AdditiveGaussianNoise(padded, 1.0, seed=1)  # so that no padding is recognised
    found = itkcnnreg.register(head, noisy, transform="affine")
    assert pixel_error(found.transform, true, head) < 0.6
    assert found.status == "ok"
