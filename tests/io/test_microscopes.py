"""CZI as Zeiss's library writes it, and the least ND2 and LIF that their libraries read."""

import struct

import numpy as np
import pytest
from support import assert_pixels, noise, pixels, refused

from itkcnnreg import read_image
from itkcnnreg.io.movies import open_movie
from itkcnnreg.io.opening import open_series

DATA = noise((2, 4, 3, 5, 7, 2), "u2")  # image, t, z, y, x, channel
NAMES = "DAPI", "GFP"


def zeiss(path, data, size=None):
    czi = pytest.importorskip("pylibCZIrw.czi")
    with czi.create_czi(str(path)) as file:
        for s, t, z, c in np.ndindex(*data.shape[:3], data.shape[-1]):
            plane, at = data[s, t, z, ..., c], {"T": t, "Z": z, "C": c}
            file.write(plane[:, :4], (100 * s - 9, 3), at, scene=s)
            file.write(plane[:, 4:], (size, size) if size else (100 * s - 5, 3), at, scene=s)
        scales = {"scale_x": 0.5e-6, "scale_y": 0.5e-6, "scale_z": 2e-6}
        file.write_metadata(channel_names=dict(enumerate(NAMES)), **scales)


def nikon(path, data, size=None):
    pytest.importorskip("nd2")

    def xml(name, value):
        if isinstance(value, dict):
            return f"<{name}>{''.join(xml(*item) for item in value.items())}</{name}>"
        kind = {int: "lx_int32", float: "double", str: "CLxStringW", bool: "bool"}[type(value)]
        return f'<{name} runtype="{kind}" value="{str(value).replace("True", "true")}"/>'

    def loop(kind, inner, **parameters):
        return {"eType": kind, "uLoopPars": parameters, "ppNextLevelEx": inner and {"a": inner}}

    count, times, depth, height, width, channels = data.shape
    frames = data.swapaxes(0, 1).reshape(-1, height, width, channels)
    loops = loop(4, {}, uiCount=depth, dZStep=2.0)
    if count > 1:
        place = {"dPosX": 0.0, "dPosY": 0.0, "dPosZ": 0.0, "dPFSOffset": 0.0, "dPosName": "well"}
        loops = loop(2, loops, uiCount=count, Points=dict.fromkeys("ab", place))
    loops = loop(1, loops, uiCount=times, dStart=0.0, dPeriod=250.0, dDuration=0.0)
    sizes = {"uiWidth": size or width, "uiHeight": size or height, "uiComp": channels}
    sizes |= {"uiWidthBytes": 2 * width * channels, "uiSequenceCount": len(frames)}
    dyes = {name: {"sDescription": name, "pFluorescentProbe": {"m_sName": name}} for name in NAMES}
    planes = {"uiCount": channels, "sPlaneNew": dyes}
    notes = {
        "ImageAttributes": sizes | {"uiBpcInMemory": 16, "uiBpcSignificant": 16},
        "ImageMetadata": loops,
        "ImageMetadataSeq|0": {"bCalibrated": True, "dCalibration": 0.5, "sPicturePlanes": planes},
    }
    chunks = {name: xml("variant", value).encode() for name, value in notes.items()}
    chunks |= {f"ImageDataSeq|{k}": bytes(8) + frame.tobytes() for k, frame in enumerate(frames)}

    def chunk(name, content, room=4072):
        return (
            struct.pack("<IIQ", 0x0ABECEDA, room, len(content)) + name.ljust(room, b"\0") + content
        )

    file, index = chunk(b"ND2 FILE SIGNATURE CHUNK NAME01!", b"Ver2.1".ljust(64, b"\0"), 32), b""
    for name, content in chunks.items():
        index += f"{name}!".encode() + struct.pack("<QQ", len(file), len(content))
        file += chunk(f"{name}!".encode(), content)
    index += b"ND2 CHUNK MAP SIGNATURE 0000001!" + struct.pack("<Q", len(file))
    path.write_bytes(file + chunk(b"ND2 FILEMAP SIGNATURE NAME 0001!", index, 32))


def leica(path, data, size=None):
    pytest.importorskip("liffile")
    elements, blocks = "", b""
    for k, image in enumerate(data):
        stored = np.ascontiguousarray(np.moveaxis(image, -1, 2))  # t, z, c, y, x
        shape = [*stored.shape[:3], *([size] * 2 if size else stored.shape[3:])]
        strides = [2 * int(np.prod(shape[axis + 1 :])) for axis in range(5)]
        axes = "".join(
            f'<DimensionDescription DimID="{number}" NumberOfElements="{shape[axis]}" Origin="0" '
            f'Length="{step * (shape[axis] - 1)}" Unit="{"ms"[number == 4]}" BitInc="0" '
            f'BytesInc="{strides[axis]}"/>'
            for number, axis, step in ((1, 4, 5e-7), (2, 3, 5e-7), (3, 1, -2e-6), (4, 0, 0.25))
        )
        channels = "".join(
            '<ChannelDescription DataType="0" ChannelTag="0" Resolution="16" Min="0" Max="1" '
            'NameOfMeasuredQuantity="" Unit="" LUTName="Red" IsLUTInverted="0" BitInc="0" '
            f'BytesInc="{c * strides[2]}"/>'
            for c in range(shape[2])
        )
        elements += (
            f'<Element Name="Series{k}"><Data><Image><ImageDescription><Channels>{channels}'
            f"</Channels><Dimensions>{axes}</Dimensions></ImageDescription></Image></Data>"
            f'<Memory MemoryBlockID="M{k}"/></Element>'
        )
        blocks += struct.pack("<IIBQBI", 0x70, 0, 42, stored.nbytes, 42, 2)
        blocks += f"M{k}".encode("utf-16-le") + stored.tobytes()
    text = '<LMSDataContainerHeader Version="2"><Element Name="a"><Children>'
    text += f"{elements}</Children></Element></LMSDataContainerHeader>"
    head = struct.pack("<IIBI", 0x70, 2 * len(text) + 5, 42, len(text))
    path.write_bytes(head + text.encode("utf-16-le") + blocks)


pytestmark = pytest.mark.parametrize("write", [zeiss, nikon, leica])


def test_a_movie_of_volumes(tmp_path, write):
    write(tmp_path / "scan", DATA[:1])
    movie = open_movie(tmp_path / "scan")
    np.testing.assert_array_equal([*map(movie.read, range(4))], DATA[0], strict=True)
    assert movie.grid.spacing == pytest.approx((0.0005, 0.0005, 0.002))
    assert movie.channels == (() if write is leica else NAMES)
    assert movie.time_step == (None if write is zeiss else 0.25)  # whose writer has none


def test_one_of_several_images(tmp_path, write):
    write(tmp_path / "scan", DATA[:, :1])
    with refused("holds 2 separate image"):
        open_series(tmp_path / "scan")
    assert_pixels(read_image(tmp_path / "scan", image=1), DATA[1, 0])


def test_one_plane(tmp_path, write):
    write(tmp_path / "scan", DATA[:1, :1, :1])
    part = open_series(tmp_path / "scan").region(0, (2, 1, 6, 4))
    np.testing.assert_array_equal(pixels(part), DATA[0, 0, 0, 1:4, 2:6])


def test_what_is_too_large_or_cut_short_is_refused(tmp_path, write, capfd):
    write(tmp_path / "large", DATA[:1, :1, :1], size=300_000)
    with refused("the limit is"):
        open_series(tmp_path / "large")
    write(path := tmp_path / "scan", DATA[:1, :1])
    whole = path.read_bytes()
    for length in (20, len(whole) // 2, len(whole) - 200):
        path.write_bytes(whole[:length])
        with refused("scan"):
            read_image(path)
    assert capfd.readouterr() == ("", "")
