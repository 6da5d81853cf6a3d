"""Zeiss CZI, Nikon ND2 and Leica LIF, each through its own library. No file is kept open."""

import math
from dataclasses import replace
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import numpy as np

from ..errors import InputError, extra
from .hyperstack import Choice, Metadata, choose, hyperstack
from .stored import MILLIMETRES, Box, Level, Stored, seconds

_CZI_PIXELS = {
    **{"Gray8": ("u1", 1), "Gray16": ("u2", 1), "Gray32Float": ("f4", 1)},
    **{"Bgr24": ("u1", 3), "Bgr48": ("u2", 3), "Bgr96Float": ("f4", 3)},
}


def open_czi(path: Path, labels: bool, image: Choice) -> list[Stored]:
    """A scene, with its tiles laid together."""
    with extra(f"{path}: CZI", "microscopes", "pylibCZIrw"):
        from pylibCZIrw import czi

    with czi.open_czi(str(path)) as file:
        scenes: dict[Any, Any] = file.scenes_bounding_rectangle_no_pyramid
        scenes = scenes or {None: file.total_bounding_rectangle_no_pyramid}
        sizes = {axis: end - start for axis, (start, end) in file.total_bounding_box.items()}
        kinds, root = set(file.pixel_types.values()), ElementTree.fromstring(file.raw_metadata)
    axes = "Metadata/Information/Image/Dimensions"
    titles = {s.get("Index"): s.get("Name", "") for s in root.iterfind(f"{axes}/S/Scenes/Scene")}
    scene = [*scenes][choose(path, [titles.get(str(key), "") for key in scenes], image)]
    left, top, width, height = scenes[scene]
    if len(kinds) > 1 or not kinds <= _CZI_PIXELS.keys():
        raise InputError(f"{path}: its pixels ({', '.join(sorted(kinds))}) differ or are complex")
    dtype, samples = _CZI_PIXELS[kinds.pop()]

    def read(index: int, box: Box = (0, 0, width, height)) -> np.ndarray:
        at = dict(zip("TZ", divmod(index, sizes["Z"]), strict=True))
        part = left + box[0], top + box[1], box[2] - box[0], box[3] - box[1]
        unscanned = (float(samples > 1),) * 3  # white in a colour scan
        with czi.open_czi(str(path)) as file:
            planes = [
                file.read(part, at | {"C": c}, scene, background_pixel=unscanned)[..., ::-1]
                for c in range(sizes["C"])
            ]
            return np.concatenate(planes, -1)

    steps = (root.findtext(f"Metadata/Scaling/Items/Distance[@Id='{a}']/Value") for a in "XYZ")
    metadata = Metadata(
        [float(step or 0) * MILLIMETRES["m"] for step in steps],
        seconds(float(root.findtext(f"{axes}/T/Positions/Interval/Increment") or 0), "s"),
        [channel.get("Name", "") for channel in root.iterfind(f"{axes}/Channels/Channel")],
    )
    sizes |= {"X": width, "Y": height, "S": samples}
    stored = hyperstack(path, sizes, np.dtype(dtype), read, metadata)
    return [replace(stored, levels=(Level((width, height), read),))]


def open_nd2(path: Path, labels: bool, image: Choice) -> list[Stored]:
    """A stage position."""
    with extra(f"{path}: ND2", "microscopes", "nd2"):
        import nd2

    with nd2.ND2File(path) as file:
        sizes, dtype, planes = dict(file.sizes), file.dtype, file.attributes.sequenceCount
        channels: Any = file.metadata.channels or []
        loops: dict[str, Any] = {loop.type: loop.parameters for loop in file.experiment}
    counts = {axis: size for axis, size in sizes.items() if axis not in "CYXS"}
    places = [point.name or "" for point in getattr(loops.get("XYPosLoop"), "points", [])]
    position = choose(path, places if sizes.pop("P", 1) > 1 else [""], image)
    if planes < math.prod(counts.values()):
        raise InputError(f"{path}: the acquisition ends before its last plane; export what it has")

    def read(index: int) -> np.ndarray:
        at = dict(zip("PTZ", (position, *divmod(index, sizes.get("Z", 1))), strict=True))
        number = np.ravel_multi_index([at[axis] for axis in counts] or [0], [*counts.values()] or 1)
        with file:  # Its frames are views of a memory map, and their colours are BGR.
            frame = np.array(file.read_frame(number))
        frame = frame.reshape([sizes.get(axis, 1) for axis in "CYXS"])
        return np.moveaxis(frame[..., ::-1], 0, 2)

    spacing = np.zeros(3)
    if channels and (volume := channels[0].volume):
        spacing = np.multiply(volume.axesCalibration, volume.axesCalibrated) * MILLIMETRES["um"]
    periods = getattr(loops.get("NETimeLoop"), "periods", [loops.get("TimeLoop")])
    steps = {period.periodMs or period.periodDiff.avg for period in periods if period}
    step = seconds(steps.pop(), "ms") if len(steps) == 1 else None
    names = [each.channel.name for each in channels]
    return [hyperstack(path, sizes, dtype, read, Metadata(spacing.tolist(), step, names))]


def open_lif(path: Path, labels: bool, image: Choice) -> list[Stored]:
    """One image of the project."""
    with extra(f"{path}: LIF", "microscopes", "liffile"):
        import liffile

    with liffile.LifFile(path) as file:
        number = choose(path, [each.path for each in file.images], image)
        chosen: Any = file.images[number]
        sizes, dtype = chosen.sizes, chosen.dtype
        if sizes.get("M", 1) > 1:
            raise InputError(f"{path}: its tiles are not stitched; merge them in LAS X")
        if chosen.is_flim or chosen.frames.frame_dims[:2] != ("Y", "X"):
            raise InputError(f"{path}: {chosen.path} is not stored as planes of x and y")
        axes = chosen.xml_element.findall("Data/Image/ImageDescription/Dimensions/*")

    def read(index: int) -> np.ndarray:
        at = dict(zip("TZ", divmod(index, sizes.get("Z", 1)), strict=True))
        with liffile.LifFile(path) as file:
            own: Any = file.images[number]
            places = (at | {"C": c} for c in range(sizes.get("C", 1)))
            planes = [own.frame(**{a: k for a, k in p.items() if a in sizes}) for p in places]
        return np.stack(planes, 2)

    steps = dict.fromkeys("1234", (0.0, ""))  # x, y, z and time
    for axis in axes:  # whose length runs from the first sample to the last
        gaps = int(axis.get("NumberOfElements")) - 1
        steps[axis.get("DimID")] = (
            abs(float(axis.get("Length"))) / (gaps or np.inf),
            axis.get("Unit"),
        )
    spacing = [step * MILLIMETRES.get(unit, 0) for step, unit in (steps[k] for k in "123")]
    return [hyperstack(path, sizes, dtype, read, Metadata(spacing, seconds(*steps["4"])))]
