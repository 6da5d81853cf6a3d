import csv

import numpy as np
import pytest
from support import refused

import itkcnnreg
from itkcnnreg.io.movies import open_movie
from itkcnnreg.io.regions import read_labelling

OURS = [
    "Source",
    "SECTION",
    "z",
    *(f"{p}_{a}" for p in ("voxel", "source", "volume") for a in "xyz"),
]


@pytest.fixture
def carry(tmp_path):
    """Apply a result to text or, without any, to the last output; give the first row."""

    def carry(result, text=None, **options):
        source, output = tmp_path / "in.csv", tmp_path / "out.csv"
        source.write_bytes(text.encode() if text else output.read_bytes())
        itkcnnreg.apply(result, source, output, overwrite=True, **options)
        header, row, *_ = csv.reader(output.read_text("utf-8-sig").splitlines())
        assert len({name.lower() for name in header}) == len(header)
        return dict(zip(header, row, strict=True))

    return carry


def table(columns):
    return "\n".join(",".join(map(str, row)) for row in (columns, columns.values()))


def point(row, prefix="", axes="xy"):
    return [float(row[prefix + axis]) for axis in axes]


@pytest.mark.parametrize("form", ["own {}", "7{}.25"])
@pytest.mark.parametrize("names", [*([name] for name in OURS), OURS], ids="+".join)
@pytest.mark.parametrize("inverse", [False, True])
def test_no_column_is_lost_and_none_piles_up(carry, result, names, form, inverse):
    given = {"x": 0.1, "y": 0.12, "z": 0.022} if inverse else {"file": "s30.png", "x": 50, "y": 60}
    own = {name: form.format(k) for k, name in enumerate(names) if name not in given}
    rows = [carry(result, table(given | own), inverse=inverse)]
    rows += [carry(result, inverse=inverse == bool(k % 2)) for k in range(5)]
    assert all({*own.values()} <= {*row.values()} for row in rows)
    assert (rows[2].keys(), rows[3].keys()) == (rows[4].keys(), rows[5].keys())
    assert all(row[name] in own.values() for row in rows for name in row if "previous" in name)
    back = {name.lower(): cell for name, cell in rows[4 if inverse else 5].items()}
    assert (back["source"], back["section"]) == ("s30.png", "2")


def test_pairs_and_movies_keep_columns_too(carry, bent, tracked):
    own = {name: f"own {name}" for name in OURS if name != "z"}
    given = {"x": 20, "y": 21, "z": 8}
    assert {*own.values()} <= {*carry(tracked.out, table(given | own | {"frame": 2})).values()}
    carry(bent.folder / "out", table(given | own))
    row = carry(bent.folder / "out", inverse=True)
    assert {*own.values()} <= {*row.values()}
    np.testing.assert_allclose(point(row, axes="xyz"), [20, 21, 8], atol=0.01)


@pytest.mark.parametrize(
    ("header", "cells", "units"),
    [
        ("x (µm),y (µm)", "80,100", None),
        ("X [um],Y [um]", "80,100", "um"),
        ("x_um,y_um", "80,100", None),
        ("x μm,y microns", "80,100", None),
        ("x..µm.,y..µm.", "80,100", None),
        ("x [nm],y (mm)", "80000,0.1", None),
        ("x (px),y_pixels", "40,50", None),
        ("x_um,y_um,x,y", "1,2,40,50", None),
        ("X,Y", "40,50", None),
        ("x,y", "80,100", "µm"),
    ],
)
def test_units_are_read(carry, result, header, cells, units):
    wanted = carry(result, "source,x,y\ns30.png,40,50")
    row = carry(result, f"source,{header}\ns30.png,{cells}", units=units)
    np.testing.assert_allclose(point(row, "voxel_"), point(wanted, "voxel_"))
    for name, cell in zip(header.split(","), cells.split(","), strict=True):
        assert len(name) == 1 or row.get(name, row.get(f"previous_{name}")) == cell
    back = {name.lower(): cell for name, cell in carry(result, inverse=True).items()}
    np.testing.assert_allclose(point(back), [40, 50])


def test_units_are_read_on_the_way_back(carry, result):
    there = carry(result, "source,x,y\ns30.png,40,50")
    lengths = np.multiply(point(there, axes="xyz"), 1000)
    for unit, values in (("µm", lengths), ("px", point(there, "voxel_", "xyz"))):
        columns = {f"{axis} ({unit})": value for axis, value in zip("xyz", values, strict=True)}
        row = carry(result, table(columns), inverse=True)
        np.testing.assert_allclose(point(row), [40, 50], atol=1e-4)
        assert row["source"] == "s30.png"


@pytest.mark.parametrize(
    "text",
    [
        " ,Label,Area,X,Y,Slice\n1,s30.png:0001-0002,0,80,100,1",
        ",X,Y,Slice\n1,80,100,3",
        "Area,Mean,X,Y,section\n0,3,80,100,2",
    ],
)
def test_fijis_results_need_their_unit(carry, result, text):
    with refused("Fiji's Results.*--units"):
        carry(result, text)
    assert point(carry(result, text, units="px"), "source_") == [80, 100]
    assert point(carry(result, text, units="um"), "source_") == [40, 50]
    assert carry(result, inverse=True)["source"] == "s30.png"


def test_units_that_cannot_be_right_are_refused(carry, result, specimen, tmp_path):
    itkcnnreg.align_stack(specimen[:3]).save(tmp_path / "bare")
    assert point(carry(tmp_path / "bare", " ,X,Y,Slice\n1,8,9,2"), "source_") == [8, 9]
    for folder, header, options, message in (
        (tmp_path / "bare", "x_um,y_um,z_um", {}, "is a length.*--spacing"),
        (tmp_path / "bare", "x,y,z", {"units": "um", "inverse": True}, "is a length.*--spacing"),
        (result, "x_um,y_um,z", {"inverse": True}, "z states no unit"),
        (result, "x_um,y_um,z", {"units": "px"}, "contradicts"),
        (result, "x,y,z", {"units": "inch"}, "give px"),
    ):
        with refused(message):
            carry(folder, f"section,{header}\n1,8,9,1", **options)


def test_a_table_of_no_points_passes(result, tmp_path):
    (tmp_path / "in.csv").write_text("source,x,y\n")
    itkcnnreg.apply(result, tmp_path / "in.csv", tmp_path / "out.csv")
    assert (tmp_path / "out.csv").read_text().startswith("source,x,y,z,voxel_x")


def test_track_reads_units(tmp_path):
    frames, path = np.zeros((3, 6, 20, 20), np.uint8), tmp_path / "points.csv"
    movie = open_movie(frames, spacing=(0.0005, 0.0005, 0.002))
    path.write_text("frame,x (µm),y (µm),z (µm)\n1,4,6,8", "utf-8")
    labelling = read_labelling(path, movie, None)
    np.testing.assert_allclose(labelling.frames[1][1].centre, [8, 12, 4])
    assert labelling.files == {str(path): "µm"}
    with refused("is a length.*--spacing"):
        read_labelling(path, open_movie(frames), None)
    path.write_text(" ,Label,X,Y,Z,Frame\n1,a.tif,4,6,8,2\n2,a.tif,5,6,8,2")
    with refused("Fiji's Results"):
        read_labelling(path, movie, None)
    marks = read_labelling(path, movie, None, units="um").frames[1]
    np.testing.assert_allclose(marks[2].centre, [10, 12, 4])
