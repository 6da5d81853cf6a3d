import gzip

import nibabel
import numpy as np
import pytest
import SimpleITK as sitk
import tifffile
from PIL import Image, ImageOps
from support import assert_grid, assert_pixels, awkward_grid, image_on, noise, pixels, refused

from itkcnnreg.core.geometry import Grid
from itkcnnreg.io.images import open_file, open_together
from itkcnnreg.io.opening import open_series
from itkcnnreg.io.whole import read_image

GREY = {"photometric": "minisblack"}


@pytest.mark.parametrize("suffix", [".nii", ".nii.gz", ".mha", ".mhd", ".nrrd", ".nhdr"])
@pytest.mark.parametrize("compress", [False, True])
@pytest.mark.parametrize("shape", [(4, 5, 7), (4, 5, 7, 2)])
def test_reads_what_itk_writes(tmp_path, suffix, compress, shape):
    grid, array = awkward_grid((7, 5, 4)), noise(shape, "i8")
    sitk.WriteImage(image_on(grid, array), tmp_path / f"a{suffix}", compress)
    image = read_image(tmp_path / f"a{suffix}")
    assert_pixels(image, array)
    assert_grid(Grid.of(image), grid)


@pytest.mark.parametrize("suffix", [".png", ".JPG", ".tif"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_orientation_is_applied_and_dpi_is_not(tmp_path, suffix, orientation):
    path, exif = tmp_path / f"a{suffix}", Image.Exif()
    exif[274] = orientation
    picture = Image.fromarray(noise((5, 7, 3)))
    picture.save(path, exif=exif, dpi=(300, 300))
    if suffix == ".JPG":
        picture = Image.open(path)
        picture.load()
    picture.getexif()[274] = orientation
    image = read_image(path)
    assert_pixels(image, np.asarray(ImageOps.exif_transpose(picture)))
    assert image.GetSpacing() == (1, 1)


@pytest.mark.parametrize("suffix", [".png", ".tif", ".bmp"])
def test_palette(tmp_path, suffix):
    indices, colours, path = noise((5, 7)) % 4, noise((4, 3)), tmp_path / f"a{suffix}"
    picture = Image.fromarray(indices)
    picture.putpalette(colours.tobytes())
    picture.save(path)
    assert_pixels(read_image(path), colours[indices])
    assert_pixels(read_image(path, labels=True), indices)


@pytest.mark.parametrize("suffix", [".png", ".tif"])
def test_one_bit_mask(tmp_path, suffix):
    mask = noise((5, 11)) > 128
    Image.fromarray(mask).save(tmp_path / f"a{suffix}")
    assert_pixels(read_image(tmp_path / f"a{suffix}", labels=True), mask.astype(np.uint8))


@pytest.mark.parametrize(
    "options",
    [
        {"tile": (16, 16), "compression": "zstd"},
        {"tile": (16, 16, 16), "volumetric": True},
        {"byteorder": ">"},
        {"imagej": True, "truncate": True, "metadata": {"axes": "ZYX"}},
        {"metadata": None, "compression": "lzw", "bigtiff": True},
    ],
)
def test_tiff_layouts(tmp_path, options):
    array = noise((5, 20, 35), "u2")
    tifffile.imwrite(tmp_path / "a.tif", array, **GREY, **options)
    assert_pixels(read_image(tmp_path / "a.tif"), array)


def first_section(source):
    return open_series(source)[0]


def test_a_fourth_plane_is_not_taken_for_alpha(tmp_path):
    array = noise((4, 5, 7), "u2")
    tifffile.imwrite(tmp_path / "a.tif", array, photometric="rgb", planarconfig="separate")
    assert_pixels(read_image(tmp_path / "a.tif"), np.moveaxis(array, 0, -1))


def test_tiff_written_page_by_page(tmp_path):
    array = noise((3, 5, 7))
    for page in array:
        tifffile.imwrite(tmp_path / "a.tif", page, append=True)
    assert_pixels(read_image(tmp_path / "a.tif"), array)


def test_hyperstacks_keep_channels_and_calibration(tmp_path):
    array = noise((4, 2, 5, 7), "u2")
    imagej = {"axes": "ZCYX", "unit": "um", "spacing": 3}
    ome = {"axes": "CZYX", "PhysicalSizeX": 0.5, "PhysicalSizeZ": 3}
    ome |= {"PhysicalSizeY": 250, "PhysicalSizeYUnit": "nm"}
    tifffile.imwrite(tmp_path / "a.tif", array, imagej=True, resolution=(2, 4), metadata=imagej)
    tifffile.imwrite(tmp_path / "a.ome.tif", array.swapaxes(0, 1), metadata=ome, **GREY)
    for name in ("a.tif", "a.ome.tif"):
        image = read_image(tmp_path / name)
        assert_pixels(image, np.moveaxis(array, 1, -1))
        assert image.GetSpacing() == pytest.approx((0.0005, 0.00025, 0.003))


def test_several_volumes_are_refused(tmp_path):
    array = noise((2, 5, 6, 7))
    tifffile.imwrite(tmp_path / "a.tif", array, imagej=True, metadata={"axes": "TZYX"})
    nibabel.save(nibabel.Nifti1Image(array, np.eye(4)), tmp_path / "a.nii")
    with refused(r"a\.tif: holds several volumes"):
        read_image(tmp_path / "a.tif")
    with refused(r"a\.nii: holds several volumes"):
        read_image(tmp_path / "a.nii")


def test_nifti_scaling_units_and_twin(tmp_path):
    array = noise((7, 5, 4), "i2")
    nifti = nibabel.Nifti1Image(array, np.diag([2, 3, 4, 1]))
    nifti.header.set_xyzt_units("micron")
    nifti.header.set_slope_inter(0.5, 10)
    data = nifti.to_bytes()
    (tmp_path / "a.nii.gz").write_bytes(gzip.compress(data[:400]) + gzip.compress(data[400:]))
    nibabel.save(nibabel.Nifti1Image(array * 0, np.eye(4)), tmp_path / "a.nii")
    image = read_image(tmp_path / "a.nii.gz")
    assert_pixels(image, (array.T * 0.5 + 10).astype(np.float32))
    assert image.GetSpacing() == pytest.approx((0.002, 0.003, 0.004))


@pytest.mark.parametrize(
    ("encoding", "data"), [("ascii", b"1 2 3 4 5 6"), ("raw", np.arange(1, 7, dtype=">u2").data)]
)
def test_nrrd_encodings_and_units(tmp_path, encoding, data):
    header = (
        f"NRRD0004\ntype: ushort\ndimension: 2\nsizes: 3 2\nendian: big\nencoding: {encoding}\n"
        'space dimension: 2\nspace directions: (2,0) (0,4)\nspace units: "um" "um"\n\n'
    )
    (tmp_path / "a.nrrd").write_bytes(header.encode() + data)
    image = read_image(tmp_path / "a.nrrd")
    assert_pixels(image, np.array([[1, 2, 3], [4, 5, 6]], "u2"))
    assert image.GetSpacing() == pytest.approx((0.002, 0.004))


def nrrd(path, lines, encoding="RAW"):
    array = np.arange(3, 27, dtype=">u2").reshape(2, 3, 4)
    data = array.tobytes() if encoding == "RAW" else " ".join(map(str, array.flat)).encode()
    header = "NRRD0004\ntype: USHORT\ndimension: 3\nsizes: 4 3 2\nEndian: BIG\nendian:=little\n"
    header += f"Encoding: {encoding}\n{lines}\n\n"
    path.write_bytes(header.encode(errors="surrogateescape") + data)
    assert_pixels(read_image(path), array.astype("u2"))
    return open_file(path, False)[0]


@pytest.mark.parametrize("encoding", ["RAW", "Text"])
@pytest.mark.parametrize(
    "lines",
    [
        "spacings: 2 2 6\nunits",
        "space: LPS\nspace directions: (2,0,0) (0,2,0) (0,0,6)\nSpace Units",
    ],
)
@pytest.mark.parametrize(
    ("units", "spacing", "calibrated", "thickness_known"),
    [
        ('"Microns" "micrometres" "µm"', (0.002, 0.002, 0.006), True, True),
        ('"\udcb5m" "micro meter" "nanometers"', (0.002, 0.002, 6e-6), True, True),
        ("um um Millimetre", (0.002, 0.002, 6), True, True),
        ('"cm"', (20, 20, 60), True, True),
        ('"um" "um" ""', (0.002, 0.002, 0.002), True, False),
        ('"um" "um"', (0.002, 0.002, 0.002), True, False),
        ('"um" "um" "slice"', (0.002, 0.002, 0.002), True, False),
        ('"" "" ""', (2, 2, 6), True, True),
        ('"pixel" "pixel" "pixel"', (1, 1, 3), False, True),
        ('"cubit" "cubit" "um"', (1, 1, 1), False, False),
    ],
)
def test_nrrd_spellings(tmp_path, encoding, lines, units, spacing, calibrated, thickness_known):
    stored = nrrd(tmp_path / "a.nrrd", f"{lines}: {units}", encoding)
    assert stored.grid.spacing == pytest.approx(spacing)
    assert (stored.calibrated, stored.thickness_known) == (calibrated, thickness_known)


def test_nrrd_units_of_space_follow_its_axes(tmp_path):
    lines = "space: LPS\nspace directions: (0,0,2) (3,0,0) (0,4,0)\nspace origin: (5,6,7)\n"
    grid = nrrd(tmp_path / "a.nrrd", lines + 'space units: "mm" "cm" "um"').grid
    assert (*grid.spacing, *grid.origin) == pytest.approx((0.002, 3, 40, 5, 60, 0.007))


def test_nrrd_time_and_channel_axes(tmp_path):
    stored = nrrd(tmp_path / "a.nrrd", 'spacings: 2 2 50\nunits: "um" "um" "ms"')
    assert (stored.is_time, stored.time_step, stored.thickness_known) == (True, 0.05, False)
    header = "NRRD0004\ntype: uchar\ndimension: 3\nsizes: 3 2 2\nencoding: raw\ndata file: b.raw\n"
    header += 'kinds: RGB-color space space\nspacings: nan 2 3\nunits: "" "um" "nm"\n'
    (tmp_path / "b.nhdr").write_text(header)
    (tmp_path / "b.raw").write_bytes(bytes(12))
    assert read_image(tmp_path / "b.nhdr").GetSpacing() == pytest.approx((0.002, 3e-6))


@pytest.mark.parametrize("suffix", [".nii", ".nii.gz"])
@pytest.mark.parametrize("shape", [(7, 5), (7, 5, 1), (7, 5, 1, 1, 2)])
def test_nifti_slices_state_their_thickness(tmp_path, shape, suffix):
    nifti = nibabel.Nifti1Image(noise(shape), np.diag([5, 5, 20, 1]))
    nifti.header.set_xyzt_units("micron")
    nifti.header.set_intent("vector" if len(shape) == 5 else "none")
    nibabel.save(nifti, tmp_path / f"a{suffix}")
    for (stored,) in open_together([tmp_path / f"a{suffix}"] * 2, False):
        assert stored.thickness_known
        assert stored.grid.spacing == pytest.approx((0.005, 0.005, 0.02))


def test_an_imagej_stack_without_spacing_is_one_unit_thick(tmp_path):
    options = {"imagej": True, "resolution": (4, 4)}
    for name, shape, axes in (("a.tif", (5, 6, 7), "ZYX"), ("b.tif", (6, 7), "YX")):
        metadata = {"axes": axes, "unit": "um"}
        tifffile.imwrite(tmp_path / name, noise(shape), metadata=metadata, **options)
    assert read_image(tmp_path / "a.tif").GetSpacing() == pytest.approx((0.00025, 0.00025, 0.001))
    assert not open_series(tmp_path / "b.tif").thickness_known


@pytest.mark.parametrize(
    "suffix", [".png", ".jpg", ".bmp", ".tif", ".nii", ".nii.gz", ".mha", ".nrrd"]
)
@pytest.mark.parametrize("compress", [False, True])
def test_truncated_files_are_refused_quietly(tmp_path, capfd, suffix, compress):
    path = tmp_path / f"a{suffix}"
    shape = (60, 50) if suffix in (".png", ".jpg", ".bmp") else (6, 30, 50)
    sitk.WriteImage(sitk.GetImageFromArray(noise(shape)), path, compress)
    whole = path.read_bytes()
    for length in [0, 3, 30, *np.random.default_rng(0).integers(len(whole) - 60, size=15)]:
        path.write_bytes(whole[:length])
        with refused(path.name):
            read_image(path)
    assert capfd.readouterr() == ("", "")


def test_damaged_compressed_data_is_refused(tmp_path):
    path = tmp_path / "a.nii.gz"
    sitk.WriteImage(sitk.GetImageFromArray(noise((6, 90, 50))), path)
    data = bytearray(path.read_bytes())
    data[-50] ^= 1
    path.write_bytes(data)
    with refused(path.name):
        read_image(path)


def test_paths_that_are_not_images(tmp_path):
    (tmp_path / "a.txt").write_text("text")
    for name, cause in [("b.png", "no such file"), ("", "is a folder"), ("a.txt", "unknown")]:
        with refused(cause):
            read_image(tmp_path / name)


def test_arrays():
    grey = noise((5, 7), "u2")
    assert_pixels(first_section(grey.astype(">u2")[::-1]), grey[::-1])
    assert_pixels(first_section(grey > 9000), (grey > 9000).astype("u1"))
    assert_pixels(first_section(np.full((5, 7), 0.5, "f2")), np.full((5, 7), 0.5, "f4"))
    assert first_section(noise((5, 7, 3))).GetSize() == (7, 5)
    assert len(open_series(noise((3, 7, 5)))) == 3
    assert first_section(noise((5, 7, 4))).GetNumberOfComponentsPerPixel() == 4
    assert first_section(np.full((5, 7, 4), 255, "u1")).GetNumberOfComponentsPerPixel() == 3
    for bad in (np.zeros(5), np.zeros((0, 5)), np.zeros((2, 2), complex), np.zeros((2,) * 4), None):
        with refused("image"):
            first_section(bad)


@pytest.mark.filterwarnings("ignore:builtin type")
def test_itk_image():
    import itk

    grid, array = awkward_grid((7, 5)), noise((5, 7))
    image = itk.image_from_array(array)
    image.SetSpacing(grid.spacing)
    image.SetOrigin(grid.origin)
    image.SetDirection(itk.matrix_from_array(np.reshape(grid.direction, (2, 2))))
    assert_pixels(first_section(image), array)
    assert_grid(Grid.of(first_section(image)), grid)


@pytest.mark.parametrize(
    ("name", "shape", "dtype", "spacing"),
    [
        ("Bead_Image1_crop.tif", (41, 150, 150), "u1", 2.249e-5),
        ("IXMtest_A02_s9.tif", (395, 695, 3), "u2", 1),
        ("hela-cells.tif", (512, 672, 3), "u2", 5.149e-5),
        ("m51.tif", (510, 320), "u2", 1),
        ("multi-channel-z-series.ome.tif", (5, 167, 439, 3), "i1", 1),
        ("z-series.ome.tif", (5, 167, 439), "i1", 1),
        ("multipage_rgb.tif", (2, 10, 10, 3), "f8", 1),
        ("horse.png", (328, 400, 3), "u1", 1),
        ("imageio_issue246.png", (24, 30, 3), "u1", 1),
        ("scribble_P_RGB.bmp", (600, 800, 3), "u1", 1),
    ],
)
def test_files_from_other_programs(shared, name, shape, dtype, spacing):
    image = read_image(shared / "formats" / name)
    assert (pixels(image).shape, pixels(image).dtype) == (shape, dtype)
    assert image.GetSpacing()[0] == pytest.approx(spacing, rel=1e-3)


def test_medical_files_agree_with_itk(shared):
    for pattern in ("*.mh?", "*.nrrd", "*.nhdr", "*.nii.gz", "fullhead15.png"):
        for path in (shared / "formats").glob(pattern):
            ours, theirs = read_image(path), sitk.ReadImage(path)
            assert_pixels(ours, pixels(theirs))
            assert Grid.of(ours) == Grid.of(theirs)


def test_turned_photograph(shared):
    a, b = (pixels(read_image(shared / "formats" / f"Landscape_{n}.jpg")) for n in (1, 6))
    assert np.abs(a.astype(np.int16) - b).mean() < 5
