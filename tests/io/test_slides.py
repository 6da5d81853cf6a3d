"""Small files that are laid out as slide scanners and bioformats2raw lay theirs out."""

import io
import re
import struct

import numpy as np
import pytest
import tifffile
from PIL import Image
from support import assert_pixels, noise, pixels, refused

from itkcnnreg import read_image
from itkcnnreg.io.opening import open_series

SCAN, LABEL, MACRO = noise((128, 192, 3)), noise((40, 50, 3), seed=1), noise((30, 90, 3), seed=2)
SMALL = 255 - SCAN[::2, ::2]  # unlike the scan, to show that it is used
PLAIN = {"metadata": None}
TILED = {"tile": (32, 32), **PLAIN}


def aperio(path):
    text = "Aperio Image Library v12\r\n192x128 (32x32) RGB|AppMag = 20|MPP = 0.5020|Left = 3"
    with tifffile.TiffWriter(path) as file:
        file.write(SCAN, description=text, **TILED)
        file.write(SCAN[::4, ::4], description=text, **PLAIN)
        file.write(SMALL, description=text, **TILED)
        file.write(LABEL, description="Aperio Image Library v12\nlabel", subfiletype=1, **PLAIN)
        file.write(MACRO, description="Aperio Image Library v12\nmacro", subfiletype=9, **PLAIN)


def leica(path, scans=1):
    def image(name, width, height, pages):
        sizes = [f'sizeX="{a.shape[1]}" sizeY="{a.shape[0]}"' for a in pages.values()]
        levels = "".join(f'<dimension {sizes[r]} r="{r}" ifd="{k}"/>' for r, k in enumerate(pages))
        view = f'<view sizeX="{width}" sizeY="{height}" offsetX="0" offsetY="0"/>'
        return f'<image name="{name}"><pixels {sizes[0]}>{levels}</pixels>{view}</image>'

    images = image("image_0", 9000000, 3000000, {0: MACRO})
    for k in range(1, scans + 1):
        images += image(f"image_{k}", 192 * 502 * k, 128 * 502 * k, {1: SCAN, 2: SMALL})
    text = f'<scn xmlns="urn:scn"><collection sizeX="9000000" sizeY="3000000">{images}'
    with tifffile.TiffWriter(path, bigtiff=True) as file:
        file.write(MACRO, description=f"{text}</collection></scn>", **TILED)
        file.write(SCAN, **TILED)
        file.write(SMALL, **TILED)


def akoya(path):
    with tifffile.TiffWriter(path) as file:

        def write(array, name, **options):
            root = "PerkinElmer-QPI-ImageDescription"
            text = f'<?xml version="1.0" encoding="utf-16"?><{root}><Name>{name}</Name></{root}>'
            scale = {"resolution": (1e4 / 0.502,) * 2, "resolutionunit": "CENTIMETER"}
            file.write(array, description=text, software="PerkinElmer-QPI", **scale, **options)

        for level in (SCAN, SMALL):
            for c, name in enumerate(("DAPI", "FITC", "Cy5")):
                write(level[..., c], name, **TILED)
            write(SCAN[::4, ::4] if level is SCAN else MACRO, "", **PLAIN)
        write(LABEL, "", **PLAIN)


def hamamatsu(path):
    """Each page is one JPEG, whose restart markers make tiles. Offsets take eight bytes."""
    data, link = bytearray(b"II*\0" + bytes(8)), 4
    for array, power in ((SCAN, 20), (SMALL, 10), (MACRO, -1), (LABEL, -2)):
        options = {"quality": 100, "subsampling": 0, "restart_marker_blocks": 4}
        Image.fromarray(array).save(buffer := io.BytesIO(), "JPEG", **options)
        start, jpeg = len(data), buffer.getvalue()
        tiles = [jpeg.index(b"\xff\xda") + 14]
        tiles += [marker.end() for marker in re.finditer(b"\xff[\xd0-\xd7]", jpeg)]
        data += struct.pack("<4I", 10_000_000, 502, 10_000_000, 502) + jpeg
        height, width, _ = array.shape
        tags = {256: width, 257: height, 258: 8, 259: 7, 262: 6, 271: ord("H"), 273: start + 16}
        tags |= {277: 3, 278: height, 279: len(jpeg), 282: start, 283: start + 8, 296: 3, 65420: 1}
        tags |= {65426: len(data)} if power > 0 else {}
        data += np.array(tiles, "<u4").tobytes()
        kinds = {271: (2, 1), 282: (5, 1), 283: (5, 1), 65426: (4, len(tiles))}
        struct.pack_into("<Q", data, link, len(data))
        data += struct.pack("<H", len(tags) + 1)
        for code, value in tags.items():
            data += struct.pack("<HHII", code, *kinds.get(code, (4, 1)), value)
        data += struct.pack("<HHIf", 65421, 11, 1, power)
        link = len(data)
        data += bytes(8 + 4 * (len(tags) + 1))
    path.write_bytes(data)


@pytest.mark.parametrize("renamed", [False, True])
@pytest.mark.parametrize(
    ("name", "write"),
    [("a.svs", aperio), ("a.scn", leica), ("a.qptiff", akoya), ("a.ndpi", hamamatsu)],
)
def test_only_the_scan_is_read_and_it_is_calibrated(tmp_path, name, write, renamed):
    write(path := tmp_path / ("scan" if renamed else name))
    series = open_series(path)
    assert (len(series), series.calibrated) == (1, True)
    assert series.grids[0].spacing == pytest.approx((0.000502, 0.000502), 1e-5)
    part, small = series.region(0, (20, 9, 101, 77)), series.overview(96)[0]
    for found, wanted in ((series[0], SCAN), (part, SCAN[9:77, 20:101]), (small, SMALL)):
        assert np.abs(pixels(found).astype(int) - wanted).max() <= 4 * (write is hamamatsu)
    assert series.channels == (("DAPI", "FITC", "Cy5") if write is akoya else ())


def test_a_slide_of_several_scans_lists_them(tmp_path):
    leica(tmp_path / "a.scn", scans=2)
    with refused("2 separate image.*0 'image_1', 1 'image_2'.*image="):
        read_image(tmp_path / "a.scn")
    for choice in (1, "image_2"):
        assert read_image(tmp_path / "a.scn", image=choice).GetSpacing()[0] == pytest.approx(
            1004e-6
        )


def test_a_slide_past_the_limit_is_refused(tmp_path):
    aperio(tmp_path / "a.svs")
    with tifffile.TiffFile(tmp_path / "a.svs", mode="r+") as file:
        for name in ("ImageWidth", "ImageLength"):
            file.pages[0].tags[name].overwrite(300_000)
    with refused("the limit is"):
        open_series(tmp_path / "a.svs")


@pytest.mark.parametrize("names", [["scan", "label image", "macro image"], ["left", "right"]])
def test_ome_zarr_of_bioformats2raw(tmp_path, names):
    pytest.importorskip("ome_zarr")
    root = pytest.importorskip("zarr").open_group(tmp_path / "slide", mode="w", zarr_format=2)
    root.attrs["bioformats2raw.layout"] = 3
    root.create_group("OME")
    axes = [{"name": "t", "type": "time"}, {"name": "c", "type": "channel"}]
    axes += [{"name": name, "type": "space", "unit": "micrometer"} for name in "zyx"]
    level = {
        "path": "0",
        "coordinateTransformations": [{"type": "scale", "scale": [1, 1, 3, 2, 4]}],
    }
    for k, name in enumerate(names):
        group = root.create_group(str(k))
        data = noise((1, 2, 3, 5, 7), "u2", k)
        group.create_array("0", shape=data.shape, dtype=">u2")[:] = data
        group.attrs["multiscales"] = [
            {"version": "0.4", "name": name, "axes": axes, "datasets": [level]}
        ]
        group.attrs["omero"] = {"channels": [{"label": "DAPI"}, {"label": "Channel 1"}]}
    if len(names) == 2:
        with refused("0 'left', 1 'right'"):
            read_image(tmp_path / "slide")
    series = open_series(tmp_path / "slide" / "0" if len(names) == 2 else tmp_path / "slide")
    assert_pixels(series.as_volume()[0], np.moveaxis(noise((2, 3, 5, 7), "u2"), 0, -1))
    assert series.frame.spacing == pytest.approx((0.004, 0.002, 0.003))
    assert series.channels == ("DAPI", "")
