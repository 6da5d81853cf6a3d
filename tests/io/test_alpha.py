import pickle

import imagecodecs
import nibabel
import numpy as np
import pytest
import tifffile
from PIL import Image
from scipy import ndimage
from support import assert_pixels, noise

from itkcnnreg.io.images import open_together
from itkcnnreg.io.movies import open_movie
from itkcnnreg.io.planes import Recent, StoredPlane
from itkcnnreg.io.whole import read_image

Y, X = np.indices((90, 120))
DISC = 1.0 * (np.hypot(Y - 45, X - 60) < 30)
TEXTURE = ndimage.gaussian_filter(np.random.default_rng(0).normal(size=X.shape), 2) * 7
SPOTS = 1.0 * ((Y % 30 < 3) & (X % 40 < 3))
RESIZED = Image.fromarray(DISC[::2, ::2].astype("f4")).resize((120, 90), Image.Resampling.LANCZOS)
MASKS = {
    "opaque": np.ones(X.shape),
    "cut out": DISC,
    "soft": ndimage.gaussian_filter(DISC, 4),
    "resized": np.clip(RESIZED, 0, 1),
    "holed": DISC * (1 - np.roll(SPOTS, 10, 0)),
    "half": np.clip((X - 50) / 10, 0, 1),
}
DATA = {
    "texture": np.clip(0.4 + TEXTURE / 8, 0, 1),
    "saturated": np.clip(0.2 + TEXTURE, 0, 1),
    "bright field": np.where(DISC, np.clip(0.5 + TEXTURE / 8, 0, 1), 1),
    "faint": DISC / 50,
    "sparse": SPOTS,
    "sparse beside a blot": np.maximum(DISC, SPOTS / 100),
    "blank": np.zeros(X.shape),
}


def picture(alpha, dtype="u1", colours=3):
    top = 1 if dtype == "f4" else np.iinfo(dtype).max
    return (np.dstack([noise((*X.shape, colours)) / 255, alpha]) * top).astype(dtype)


def save(path, array):
    if path.suffix == ".png":
        imagecodecs.imwrite(path, array)
    elif path.suffix == ".nii":
        packed = array.view([(colour, "u1") for colour in "RGBA"])[..., 0]
        nibabel.save(nibabel.Nifti1Image(packed.T, np.eye(4)), path)
    elif path.suffix == ".nrrd":
        header = "NRRD0004\ntype: uchar\ndimension: 3\nsizes: 4 120 90\nencoding: raw\n"
        path.write_bytes(f"{header}kinds: RGBA-color space space\n\n".encode() + array.tobytes())
    else:
        options = {"bare": {"metadata": None}, "tiled": {"tile": (32, 32)}}.get(path.stem, {})
        kind = "rgb" if array.shape[-1] > 2 else "minisblack"
        extras = ["unassalpha", "unspecified"][: 1 + (array.shape[-1] == 5)]
        tifffile.imwrite(path, array, photometric=kind, extrasamples=extras, **options)
    return path


@pytest.mark.parametrize(
    ("name", "dtype", "colours"),
    [
        *[(name, "u1", 3) for name in ("a.tif", "tiled.tif", "a.png", "a.nii", "a.nrrd")],
        *[("bare.tif", "u2", 3), ("a.tif", "f4", 3), ("a.png", "u2", 3)],
        *[("a.tif", "u2", 1), ("a.png", "u1", 1)],
    ],
)
def test_only_a_mask_is_dropped(tmp_path, name, dtype, colours):
    for kind, alpha in (MASKS | DATA).items():
        array = picture(alpha, dtype, colours)
        image = read_image(save(tmp_path / name, array))
        count = colours + (kind in DATA)
        assert image.GetNumberOfComponentsPerPixel() == count, kind
        assert_pixels(image, array[..., :count].squeeze())


def test_a_small_cut_out_of_an_empty_canvas(tmp_path):
    array = picture(SPOTS) * (SPOTS > 0)[..., None]
    assert_pixels(read_image(save(tmp_path / "a.tif", array)), array[..., :3])


def test_five_channels_and_stacks(tmp_path):
    five = picture(DATA["texture"], colours=4)
    stack = np.stack([picture(alpha) for alpha in (MASKS["opaque"], DATA["blank"], SPOTS)])
    for array in (five, stack):
        assert_pixels(read_image(save(tmp_path / "a.tif", array)), array)


@pytest.mark.parametrize(
    ("kinds", "count"),
    [
        (["opaque", "blank", "cut out", "sparse"], 4),
        (["blank", "blank"], 4),
        (["blank", "opaque", "soft"], 3),
    ],
)
def test_files_that_belong_together_are_judged_together(tmp_path, kinds, count):
    arrays = [picture((MASKS | DATA)[kind]) for kind in kinds]
    files = [save(tmp_path / f"s{k}.tif", array) for k, array in enumerate(arrays)]
    movie = open_movie(tmp_path)
    for k, (stored,) in enumerate(open_together(files, False)):
        sent = pickle.dumps(StoredPlane(stored, 0, Recent(), (str(files[k]), False, 0)))
        for found in (movie.read(k), pickle.loads(sent).whole()):
            np.testing.assert_array_equal(found, arrays[k][..., :count])


def test_a_saturated_channel_in_one_array_of_several_is_kept():
    arrays = [picture(MASKS["opaque"]), picture(SPOTS)]
    np.testing.assert_array_equal(open_movie(arrays).read(0), arrays[0])
