import h5py
import nibabel
import numpy as np
import pytest
import SimpleITK as sitk
import tifffile
from support import refused

import itkcnnreg
from itkcnnreg.core.geometry import Grid
from itkcnnreg.io.movies import open_movie
from itkcnnreg.io.regions import draw_regions, read_labelling
from itkcnnreg.io.volume import write_movie

MOVIE = np.random.default_rng(0).integers(0, 4000, (11, 3, 9, 12, 2), np.uint16)  # t, z, y, x, c
LABELS = (MOVIE[..., 0] % 5).astype(np.uint8)


def whole(movie):
    return np.stack([movie.read(index) for index in range(len(movie))])


def lab_file(path, masks=(), points=None):
    with h5py.File(path, "w") as file:
        file["net/weights"] = [1.0]
        for index, frame in enumerate(MOVIE):
            file[f"{index}/frame"] = frame.T
        for index in masks:
            file[f"{index}/mask"] = LABELS[index].T
        if points is not None:
            file["pointdat"] = points
    return path


@pytest.mark.parametrize("axes", ["TZCYX", "TCZYX", "ZTCYX", "CZTYX"])
@pytest.mark.parametrize("compression", [None, "zlib"])
def test_ome_hyperstacks_in_any_order(tmp_path, axes, compression):
    sizes = {"PhysicalSizeX": 0.3, "PhysicalSizeY": 0.4, "PhysicalSizeZ": 1.5}
    data = MOVIE.transpose(["TZYXC".index(axis) for axis in axes])
    options = {"photometric": "minisblack", "compression": compression}
    tifffile.imwrite(tmp_path / "a.ome.tif", data, metadata={"axes": axes} | sizes, **options)
    movie = open_movie(tmp_path / "a.ome.tif")
    np.testing.assert_array_equal(whole(movie), MOVIE)
    assert movie.grid.spacing == pytest.approx((0.0003, 0.0004, 0.0015))


@pytest.mark.parametrize("flat", [False, True])
def test_imagej_hyperstacks(tmp_path, flat):
    data = MOVIE[:, 0] if flat else MOVIE
    metadata = {"axes": "TCYX" if flat else "TZCYX", "unit": "um", "spacing": 2}
    path = tmp_path / "a.TIF"
    tifffile.imwrite(
        path, np.moveaxis(data, -1, -3), imagej=True, resolution=(2, 4), metadata=metadata
    )
    np.testing.assert_array_equal(whole(open_movie(path)), data)
    assert open_movie(path).grid.spacing == pytest.approx((0.0005, 0.00025, 0.002)[: 3 - flat])


def test_a_4d_nifti_keeps_its_geometry_and_is_no_stack(tmp_path):
    image = sitk.GetImageFromArray(MOVIE[..., 0], isVector=False)
    image.SetSpacing((0.5, 0.25, 2, 0.2))
    image.SetOrigin((3, -4, 5, 0))
    sitk.WriteImage(image, tmp_path / "a.nii.gz")
    for source in (tmp_path / "a.nii.gz", image):
        movie = open_movie(source)
        np.testing.assert_array_equal(whole(movie), MOVIE[..., :1])
        assert (movie.grid.spacing, movie.grid.origin) == ((0.5, 0.25, 2), (3, -4, 5))
    with refused("give the movie to track"):
        itkcnnreg.align_stack(tmp_path / "a.nii.gz")


@pytest.mark.parametrize("name", ["a.nii.gz", "a.ome.tif"])
@pytest.mark.parametrize("data", [MOVIE, MOVIE[:, 0], MOVIE[..., :1]], ids=["3D", "2D", "grey"])
def test_written_movies_read_back(tmp_path, name, data):
    grid = Grid.plain(data.shape[-2:0:-1], (0.5, 0.25, 2.0)[: data.ndim - 2])
    write_movie(tmp_path / name, data, len(data), grid, data.dtype, data.shape[-1], True)
    np.testing.assert_array_equal(whole(open_movie(tmp_path / name)), data)
    assert open_movie(tmp_path / name).grid == grid
    if name == "a.nii.gz":
        assert (
            nibabel.load(tmp_path / name).shape[3] == sitk.ReadImage(tmp_path / name).GetSize()[3]
        )


def test_a_folder_brings_the_masks_that_are_numbered_like_its_frames(tmp_path):
    for index, frame in enumerate(MOVIE):
        sitk.WriteImage(sitk.GetImageFromArray(frame, True), tmp_path / f"t{index + 5}.mha")
    for index in (1, 6):
        sitk.WriteImage(
            sitk.GetImageFromArray(LABELS[index]), tmp_path / f"mask_{index + 5:03}.mha"
        )
    (tmp_path / "notes.txt").write_text("worm 3")
    movie = open_movie(tmp_path)
    np.testing.assert_array_equal(whole(movie), MOVIE)
    frames = read_labelling(None, movie, None).frames
    assert (list(frames), movie.skipped) == ([1, 6], ["notes.txt"])
    np.testing.assert_array_equal(draw_regions(frames[6], movie.grid), LABELS[6])
    assert list(read_labelling(tmp_path / "mask_011.mha", movie, None).frames) == [6]


def test_the_labs_hdf5_is_x_first_with_its_masks(tmp_path):
    movie = open_movie(lab_file(tmp_path / "a.h5", masks=(2, 10)))
    np.testing.assert_array_equal(whole(movie), MOVIE)
    frames = read_labelling(None, movie, None).frames
    assert list(frames) == [2, 10]
    np.testing.assert_array_equal(draw_regions(frames[10], movie.grid), LABELS[10])


def test_the_labs_points_leave_out_row_0_and_absent_neurons(tmp_path):
    points = np.full((11, 3, 3), np.nan)
    points[4, 0], points[4, 2] = 0, (10.5, 3, 1)
    movie = open_movie(lab_file(tmp_path / "a.h5", points=points))
    ((frame, regions),) = read_labelling(None, movie, None).frames.items()
    assert (frame, list(regions), regions[2].centre.tolist()) == (4, [2], [10.5, 3, 1])


def test_a_movie_of_labels_gives_the_frames_that_have_some(tmp_path):
    labels = LABELS * (np.arange(11) % 5 == 1)[:, None, None, None]
    tifffile.imwrite(tmp_path / "labels.tif", labels, imagej=True, metadata={"axes": "TZYX"})
    assert list(read_labelling(tmp_path / "labels.tif", open_movie(MOVIE), None).frames) == [1, 6]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("id,x,y,z\n1,2,3,1\n1,4,4,1", "line 3: '1' is given twice"),
        ("x,y,z\n200,3,1", "lies outside the frame"),
        ("x,y\n2,3", "has no z column"),
        ("frame,x,y,z\n0,2,3,1\n1,2,3,1", "needs a label column"),
        ("frame,id,x,y,z\n11,1,2,3,1", "not one of 0 to 10"),
    ],
)
def test_unusable_points_are_refused(tmp_path, text, message):
    (tmp_path / "points.csv").write_text(text)
    with refused(message):
        read_labelling(tmp_path / "points.csv", open_movie(MOVIE), 0)


def test_broken_movies_are_refused(tmp_path):
    path = lab_file(tmp_path / "a.h5")
    path.write_bytes(path.read_bytes()[:9000])
    with refused("a.h5: cannot be read"):
        open_movie(path)
    with refused("not frames of one movie"):
        open_movie([MOVIE[0, 0, ..., 0], MOVIE[0, 0, 1:, :, 0]])


def test_a_point_keeps_its_label_from_file_to_file(tmp_path):
    (tmp_path / "p_0.csv").write_text("id,x,y,z\n1,2,3,1\n2,5,3,1")
    (tmp_path / "p_5.csv").write_text("id,x,y,z\n0,9,9,1\n2,6,3,1")
    frames, names, _ = read_labelling(tmp_path, open_movie(MOVIE), None)
    assert (names[2], frames[0][2].centre[0], frames[5][2].centre[0]) == ("2", 5, 6)
    tifffile.imwrite(tmp_path / "p_7.tif", LABELS[7], photometric="minisblack")
    with refused("points beside masks"):
        read_labelling(tmp_path, open_movie(MOVIE), None)


def test_a_lone_mask_of_the_movies_own_stays_in_its_frame(tmp_path):
    tifffile.imwrite(tmp_path / "movie.tif", MOVIE[..., 0], imagej=True, metadata={"axes": "TZYX"})
    tifffile.imwrite(tmp_path / "mask_6.tif", LABELS[6], photometric="minisblack")
    (tmp_path / "labels.txt").write_text("ITK-SNAP's names")
    assert list(read_labelling(None, open_movie(tmp_path), 0).frames) == [6]
