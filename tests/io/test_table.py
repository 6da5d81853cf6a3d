import csv
import random

import numpy as np
import pytest
from support import refused

from itkcnnreg.io.table import Table, read_table, write_table


@pytest.fixture
def read(tmp_path):
    def read(text):
        (tmp_path / "points.csv").write_bytes(text.encode())
        return read_table(tmp_path / "points.csv")

    return read


@pytest.mark.parametrize(
    "text",
    [
        "name,x,y\né,1234.5,-2\n",
        "\ufeffName , X , Y \r\né, 1234.5, -2\r\n,,\r\n",
        "Landmarks, day 1;;\n\nname;x;y;\n\né;1.234,5;-2,0;\n",
        "name,x,y\né,1234.5,-2\nMean,1,1\nSD,0,0\nMin,1,1\nMax,1,1\n",
        "sep=;\nname;x;y\né;1234,5;−2",
        "name\tx\ty\ré\t1.2345E+03\t-2\r",
        'name,x,y\né,"1,234.5",-2\n',
    ],
)
def test_spreadsheet_forms(read, text):
    table = read(text)
    assert len(table.columns) == 3
    assert (table.text("name"), *table.numbers("x"), *table.numbers("y")) == (["é"], 1234.5, -2)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("title\nx,y\n1,2\n\nn/a,3\n", r"points\.csv, line 5: x is 'n/a'"),
        ("x,y\nnan,1\n", "not a number"),
        ("x,y\n,1\n", "not a number"),
        ("x;y\n1.234;2,5\n", "thousands"),
        ('x,y\n"1,234",2\n', "thousands"),
        ("x,y\n1,5,2,5\n", "line 2: has 4 cells"),
        ("x,y,X\n1,2,3\n", "more than one x"),
        ('x,y,note\n1,2,"open\n3,4,b\n', "never closed"),
        ("a,b\n1,2\n", "no header"),
        ("name,x,y\na,1,2\nTotal,1,2\n", "line 3: looks like a row of totals"),
    ],
)
def test_refusals(read, text, message):
    with refused(message):
        read(text).numbers("x")


def test_new_columns_follow_the_input(read, tmp_path):
    table = read("X;y;note\n1,5;2;=A1\n").with_columns({"x": np.array([-0.25]), "z": [3]})
    write_table(tmp_path / "out.csv", table)
    assert (tmp_path / "out.csv").read_text() == "X;y;note;z\n-0,25;2;'=A1;3\n"


@pytest.mark.parametrize("suffix", [".csv", ".tsv"])
def test_any_text_survives_and_none_is_a_formula(tmp_path, suffix):
    rng, path = random.Random(0), tmp_path / f"out{suffix}"
    rows = [["-1.5", "2", "".join(rng.choices("=+-@'\",;\t\r\n aµ", k=4))] for _ in range(500)]
    write_table(path, Table(["x", "y", "=note"], rows))
    assert (read_table(path).columns, read_table(path).rows) == (["x", "y", "=note"], rows)
    with path.open(encoding="utf-8-sig", newline="") as file:
        header, *written = csv.reader(file, delimiter="," if suffix == ".csv" else "\t")
    assert {row[0] for row in written} == {"-1.5"}
    assert not any(row[2].lstrip().startswith(tuple("=+-@")) for row in [header, *written])


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize("word", ["é", "Größe ±5°", "µ€…"])
def test_encodings_need_no_option(tmp_path, encoding, word):
    (tmp_path / "a.txt").write_bytes(f"{word}\tx (µm)\ty\r\n{word}\t1\t2\r\n".encode(encoding))
    table = read_table(tmp_path / "a.txt")
    assert (table.columns, table.rows) == ([word, "x (µm)", "y"], [[word, "1", "2"]])
