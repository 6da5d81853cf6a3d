"""What viewers save, through results: outlines, markups, their tables and time series."""

import csv
import json
from itertools import pairwise

import nibabel
import numpy as np
import openpyxl
import pytest
import SimpleITK as sitk
import tifffile
from scipy.spatial import KDTree
from support import carried, pixels, refused

import itkcnnreg
from itkcnnreg.core.geometry import Grid
from itkcnnreg.io.movies import open_movie
from itkcnnreg.io.regions import read_labelling

RING = [[30, 40], [90, 35], [80, 110], [30, 40]]
HOLE = [[55, 50], [70, 50], [65, 70], [55, 50]]
GEOMETRIES = [
    {"type": "Point", "coordinates": [40.5, 50.5]},
    {"type": "MultiPoint", "coordinates": RING[:3]},
    {"type": "LineString", "coordinates": RING[:2]},
    {"type": "MultiLineString", "coordinates": [RING[:2], HOLE]},
    {"type": "Polygon", "coordinates": [RING, HOLE], "isEllipse": True, "bbox": [0, 0, 1, 1]},
    {"type": "MultiPolygon", "coordinates": [[RING, HOLE], [HOLE]]},
    {"type": "GeometryCollection", "geometries": [{"type": "Point", "coordinates": [40, 50]}]},
    None,
]
PROPERTIES = {"classification": {"name": "Tumör", "color": [200, 0, 0]}, "measurements": {"a": 1.5}}


@pytest.fixture
def through(tmp_path):
    """Apply a result to a file of this content, and give what was written."""

    def through(result, name, content, output=None, **options):
        is_json = not isinstance(content, str)
        (tmp_path / name).write_text(json.dumps(content) if is_json else content, "utf-8")
        (tmp_path / "out").mkdir(exist_ok=True)
        output = tmp_path / "out" / (output or name)
        itkcnnreg.apply(result, tmp_path / name, output, overwrite=True, **options)
        text = output.read_text("utf-8-sig")
        return json.loads(text) if "json" in output.suffix else text

    return through


def feature(geometry, **more):
    return {"type": "Feature", "id": "a1", "geometry": geometry, "properties": PROPERTIES, **more}


def lists(node):
    """Each list of positions in a document."""
    if isinstance(node, dict):
        kept = ("features", "geometry", "nucleusGeometry", "geometries", "coordinates")
        return [each for name in kept for each in lists(node.get(name))]
    if node and np.isscalar(node[0][0] if isinstance(node[0], list) else node[0]):
        return [np.reshape(node, (-1, 2))]
    return [each for child in node or [] for each in lists(child)]


def dense(line):
    return np.concatenate([np.linspace(a, b, 2000) for a, b in pairwise(line)])


def row(text):
    return next(csv.DictReader(text.splitlines()))


def voxel(text):
    return [float(row(text)[f"voxel_{axis}"]) for axis in "xyz"]


def test_outlines_follow_a_field_both_ways(through, bent):
    cell = feature(GEOMETRIES[4], nucleusGeometry={"type": "Polygon", "coordinates": [HOLE]})
    given = {"type": "FeatureCollection", "features": [*map(feature, GEOMETRIES), cell]}
    if len(bent.grid.size) == 3:
        with refused("3D transform"):
            through(bent.folder / "out", "a.geojson", given)
        return

    def to_moving(points):
        moved = carried(bent.result.transform, bent.grid.to_physical(points - 0.5))
        return bent.grid.to_index(moved) + 0.5

    for inverse in (False, True):
        found = through(bent.folder / "out", "a.geojson", given, inverse=inverse)
        assert all(f["properties"] == PROPERTIES and f["id"] == "a1" for f in found["features"])
        assert found["features"][4]["geometry"].keys() == {"type", "coordinates"}
        for k, (old, new) in enumerate(zip(lists(given), lists(found), strict=True)):
            if k > 1 and len(old) > 1:
                assert len(old) < len(new) < 30 * len(old)
                assert (new[0] == new[-1]).all() == (old[0] == old[-1]).all()
                old, new = dense(old), dense(new)
            fixed, moving = (old, new) if inverse else (new, old)
            assert KDTree(moving).query(to_moving(fixed[::97]))[0].max() < 0.15


def test_outlines_go_to_their_sections_plane_and_back(through, result, tmp_path):
    there = through(result, "s110.png.geojson", [feature(GEOMETRIES[0]), feature(GEOMETRIES[4])])
    x, y, z = voxel(through(result, "a.csv", "source,x,y\ns110.png,40,50"))
    np.testing.assert_allclose(there[0]["geometry"]["coordinates"], [x + 0.5, y + 0.5], atol=1e-3)
    assert there[0]["geometry"]["plane"]["z"] == z == 10
    assert [*map(len, there[1]["geometry"]["coordinates"])] == [4, 4]

    through(result, "s30.geojson", GEOMETRIES[2])
    files = [tmp_path / "s110.png.geojson", tmp_path / "s30.geojson"]
    itkcnnreg.apply(result, files, tmp_path / "all.geojson")
    both = json.loads((tmp_path / "all.geojson").read_text())
    back = through(result, "all.geojson", both, inverse=True)
    sources = [each["properties"]["metadata"]["source_image"] for each in back["features"]]
    assert sources == ["s110.png", "s110.png", "s30.png"]
    again = through(result, "all.geojson", back)
    np.testing.assert_allclose(np.vstack(lists(again)), np.vstack(lists(both)), atol=0.01)
    (line,) = through(result, "all.geojson", both, "s30.geojson", inverse=True)["features"]
    np.testing.assert_allclose(line["geometry"]["coordinates"], RING[:2], atol=0.01)
    assert line["geometry"]["plane"]["z"] == 0


def test_outlines_of_a_time_lapse_stay_on_their_frame(through, specimen, tmp_path):
    frames = [np.roll(specimen[0], 6 * k, 1) for k in range(3)]
    itkcnnreg.align_stack(frames, reference=0, drift="remove").save(tmp_path / "stack")
    first = through(tmp_path / "stack", "a.geojson", {"type": "Point", "coordinates": [40, 50]})
    for plane in ({"t": 2}, {"z": 2}):
        point = {"type": "Point", "coordinates": [52, 50], "plane": plane}
        found = through(tmp_path / "stack", "a.geojson", point)
        assert found == point | {"coordinates": pytest.approx(first["coordinates"], abs=0.1)}


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("cells.geojson", GEOMETRIES[0], "name the file after its section"),
        ("s30.geojson", {"type": "Point", "coordinates": [900, 5]}, "outside"),
        ("s30.geojson", {"type": "Point", "coordinates": ["a", 5]}, "not a pair of numbers"),
        ("s30.json", {"shapes": []}, "not GeoJSON"),
        ("s30.json", "{", "not valid JSON"),
        ("a.mrk.json", {"markups": [{"type": "ROI"}]}, "more than points"),
        ("a.fcsv", "1,2,3,4", "one physical space"),
    ],
)
def test_refusals(through, result, name, content, cause):
    with refused(cause):
        through(result, name, content)


def test_text_past_the_limit_is_refused_unread(result, tmp_path):
    for name in ("s30.geojson", "a.csv", "a.fcsv"):
        with (tmp_path / name).open("wb") as file:
            file.truncate(2**31)
        with refused("the limit is"):
            itkcnnreg.apply(result, tmp_path / name, tmp_path / f"moved-{name}")


@pytest.mark.parametrize(
    ("name", "text", "units"),
    [
        ("a.tsv", "Image\tCentroid X µm\tCentroid Y µm\ns30.png - Series 1\t81\t101", None),
        ("s30.png Detections.txt", "Centroid X px\tCentroid Y px\n40.5\t50.5", None),
        ("s30-points.tsv", "x\ty\tclass\tname\tcolor\n40.5\t50.5\t\t\t-1", None),
        ("a.csv", " ,Area,X,Y,Slice\n1,12,81,101,3", "um"),
        ("s30.xls", " \tArea\tX\tY\tSlice\n1\t0\t40\t50\t1", "px"),
        ("s30_mass.csv", " ,XM,YM\n1,40.5,50.5", "px"),
        ("a.csv", "index,axis-0,axis-1,axis-2\n0,2.0,50,40", None),
        ("s30.csv", "index,shape-type,vertex-index,axis-0,axis-1\n0,path,0,50,40", None),
    ],
)
def test_viewers_tables_name_the_same_pixel(through, result, name, text, units):
    wanted = voxel(through(result, "plain.csv", "source,x,y\ns30.png,40,50"))
    np.testing.assert_allclose(voxel(through(result, name, text, "b.csv", units=units)), wanted)


def test_viewers_tables_of_the_volume_go_back(through, result):
    there = through(result, "a.csv", "index,axis-0,axis-1,axis-2,x\n0,2,50,40,mine")
    x, y, z = voxel(there)
    assert [float(row(there)[f"axis-{k}"]) for k in range(3)] == [z, y, x]
    back = row(through(result, "a.csv", there, inverse=True))
    np.testing.assert_allclose([float(back[f"axis-{k}"]) for k in range(3)], [2, 50, 40], atol=1e-4)
    assert back["previous_x"] == "mine"
    for text, units in (
        (f"Centroid X µm,Centroid Y µm,Z index\n{2 * x + 1},{2 * y + 1},{z}", None),
        (f" ,Area,X,Y,Slice\n1,5,{2 * x + 1},{2 * y + 1},{z + 1}", "um"),
    ):
        back = row(through(result, "a.csv", text, inverse=True, units=units))
        back = {name.lower(): cell for name, cell in back.items()}
        np.testing.assert_allclose([float(back[axis]) for axis in "xy"], [40, 50], atol=1e-4)
        assert back["source"] == "s30.png"


def test_track_takes_a_layer_of_napari(tmp_path):
    (tmp_path / "a.csv").write_text("index,axis-0,axis-1,axis-2,axis-3\n0,1,4,12,8")
    labelling = read_labelling(tmp_path / "a.csv", open_movie(np.zeros((3, 6, 20, 20))), None)
    assert labelling.frames[1][1].centre.tolist() == [8, 12, 4]


def test_a_workbook(through, result, tmp_path):
    book = openpyxl.Workbook()
    sheet = book.create_sheet("cells")
    for cells in (["Day 1"], [], ["source", "x", "y", "note"], ["s30.png", 40.125, 50, "-a"]):
        sheet.append(cells)
    book.save(tmp_path / "a.xlsx")
    itkcnnreg.apply(result, tmp_path / "a.xlsx", tmp_path / "b.csv")
    wanted = through(result, "a.csv", "source,x,y,note\ns30.png,40.125,50,-a")
    assert (tmp_path / "b.csv").read_text() == wanted
    book.copy_worksheet(sheet)
    book.save(tmp_path / "a.xlsx")
    with refused("points on sheets cells, cells Copy"):
        itkcnnreg.apply(result, tmp_path / "a.xlsx", tmp_path / "c.csv")


@pytest.mark.parametrize("system", ["LPS", "RAS"])
@pytest.mark.parametrize("inverse", [False, True])
def test_slicers_markups(through, bent, system, inverse):
    fixed = bent.grid.centre + 2.5
    ends = [np.r_[point, 7][:3] for point in (bent.result.transform.TransformPoint(fixed), fixed)]
    given, wanted = np.multiply(ends, [1, 1, 1] if system == "LPS" else [-1, -1, 1])[
        :: -1 if inverse else 1
    ]
    out, cells = bent.folder / "out", ",".join(map(str, given))

    points = [{"label": "tip", "position": (given * 1000).tolist()}, {"position": ""}]
    markup = {"coordinateSystem": system, "coordinateUnits": "um", "controlPoints": points}
    (found,) = through(out, "a.mrk.json", {"markups": [markup]}, inverse=inverse)["markups"]
    np.testing.assert_allclose(found["controlPoints"][0].pop("position"), wanted * 1000, atol=2)
    assert found == markup | {"controlPoints": [{"label": "tip"}, points[1]]}

    notes, rest = f"# CoordinateSystem = {system}\n# columns = id,x,y,z\n", '0,0,0,1,1,1,0,"a, b",,'
    for name, head, tail in (
        ("a.fcsv", notes, rest),
        ("a.csv", f"label,{','.join(system.lower())},on\n", "1"),
    ):
        text = through(out, name, f"{head}7,{cells},{tail}\n", inverse=inverse)
        first, *moved, last = text.removeprefix(head).strip().split(",", 4)
        assert (first, last) == ("7", tail)
        np.testing.assert_allclose(np.array(moved, float), wanted, atol=0.002)
    assert (
        row(through(out, "a.fcsv", f"{notes}7,{cells},{rest}", "a.csv", inverse=inverse))["label"]
        == "a, b"
    )


def test_markups_through_a_stack_that_was_a_volume(through, specimen, tmp_path):
    grid = Grid((128, 128, 3), (0.5, 0.5, 2), (3, 4, 5), (1, 0, 0, 0, 0, 1, 0, -1, 0))
    rolled = np.array([np.roll(specimen[0], 6 * k, 1) for k in range(3)])
    sitk.WriteImage(grid.place(sitk.GetImageFromArray(rolled)), tmp_path / "a.mha")
    itkcnnreg.align_stack(tmp_path / "a.mha", reference=0, drift="remove").save(tmp_path / "stack")
    given, wanted = grid.to_physical([[52, 50, 2], [40, 50, 2]])
    document = {"markups": [{"controlPoints": [{"position": given.tolist()}]}]}
    for inverse, place in ((False, wanted), (True, given)):
        document = through(tmp_path / "stack", "a.mrk.json", document, inverse=inverse)
        (point,) = document["markups"][0]["controlPoints"]
        np.testing.assert_allclose(point["position"], place, atol=0.05)


def test_a_time_series_through_a_pair(bent, tmp_path):
    inverse = len(bent.grid.size) == 2  # whose inverse field is quick to find
    frames = [(bent.fixed if inverse else bent.moving) * k for k in (1, 2, 3)]
    if len(bent.grid.size) == 3:
        sitk.WriteImage(sitk.JoinSeries(frames, 0, 0.8), source := tmp_path / "a.nii")
    else:
        metadata = {"axes": "TYX", "finterval": 0.8}
        planes = np.array([*map(pixels, frames)])
        tifffile.imwrite(source := tmp_path / "a.tif", planes, imagej=True, metadata=metadata)
    itkcnnreg.apply(bent.folder / "out", source, tmp_path / "b.nii", inverse=inverse)
    found, wanted = (
        nibabel.load(tmp_path / "b.nii"),
        bent.result.resample(frames[2], inverse=inverse),
    )
    np.testing.assert_allclose(found.get_fdata().T[2].squeeze(), pixels(wanted), atol=1e-4)
    assert found.header.get_zooms()[3] == pytest.approx(0.8)
    np.testing.assert_allclose(
        open_movie(tmp_path / "b.nii").grid.matrix, bent.grid.matrix, atol=1e-5
    )
