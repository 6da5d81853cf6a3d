"""What the dialects of TIFF say of their pixels: OME, ImageJ and those of slide scanners."""

import json
import math
import re
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import numpy as np
import tifffile

from ..errors import InputError
from .hyperstack import Metadata
from .stored import MILLIMETRES, seconds

# OME has no field for a direction, so geometry travels in the image's description after this mark.
GEOMETRY_MARK = "ITK geometry: "
SLIDE_EXTRAS = ("label", "macro", "overview", "thumbnail")


def scans(path: Path, tiff: tifffile.TiffFile) -> list[Any]:
    """The series that show the specimen, without a slide's label, macro picture or thumbnail."""
    series: list[Any] = list(tiff.series)
    if not series:
        return []
    first = series[0].keyframe
    if tiff.is_bif and b"SlideStitchInfo" in first.tags.valueof("XMP", b""):
        raise InputError(f"{path}: a Ventana slide's tiles overlap; convert it to OME-TIFF")
    if tiff.is_scn:
        return [each for k, each in enumerate(series) if not _leica(tiff, k)[1]] or series
    if first.is_svs or first.is_ndpi or first.is_qpi:
        return series[:1]
    return series[:1] + [s for s in series[1:] if not s.name.lower().startswith(SLIDE_EXTRAS)]


def metadata(tiff: tifffile.TiffFile, series: Any) -> Metadata:
    page, index = series.keyframe, next((k for k, s in enumerate(tiff.series) if s is series), 0)
    if tiff.is_ome:
        return _ome(ElementTree.fromstring(tiff.ome_metadata or ""), index)
    if imagej := tiff.imagej_metadata:
        return _imagej(imagej, page)
    if tiff.is_scn:
        return _leica(tiff, index)[0]
    if page.is_svs and (stated := re.search(r"\|\s*MPP\s*=\s*([\d.,]+)", page.description)):
        size = float(stated[1].replace(",", ".")) * MILLIMETRES["um"]
        return Metadata((size, size, 0))
    if page.is_ndpi or page.is_qpi:
        unit = {2: 25.4, 3: 10}.get(page.resolutionunit, 0)  # inches or centimetres
        notes = [ElementTree.fromstring(each.description) for each in series if page.is_qpi]
        names = [note.findtext("Biomarker") or note.findtext("Name", "") for note in notes]
        return Metadata((*(unit * size for size in _pixel(page)), 0), channels=names)
    return Metadata()


def _pixel(page: Any) -> list[float]:
    ratios = [page.tags.valueof(f"{axis}Resolution", (0, 0)) for axis in "XY"]
    return [length / dots if dots else 0 for dots, length in ratios]


def _ome(root: Any, index: int) -> Metadata:
    image = [*root.findall("{*}Image")[index:], root][0]
    pixels = next(image.iterfind("{*}Pixels"), root)
    spacing = [
        float(pixels.get(key, 0)) * MILLIMETRES.get(pixels.get(f"{key}Unit", "µm").lower(), 0)
        for key in ("PhysicalSizeX", "PhysicalSizeY", "PhysicalSizeZ")
    ]
    names = [channel.get("Name", "") for channel in pixels.iterfind("{*}Channel")]
    _, ours, geometry = image.findtext("{*}Description", "").partition(GEOMETRY_MARK)
    return Metadata(spacing, _ome_time_step(pixels), names, geometry=ours and json.loads(geometry))


def _ome_time_step(pixels: Any) -> float | None:
    """As stated, or else the usual time between the first planes of successive frames."""
    if stated := seconds(pixels.get("TimeIncrement", 0), pixels.get("TimeIncrementUnit", "s")):
        return stated
    firsts = pixels.findall("{*}Plane[@TheZ='0'][@TheC='0'][@DeltaT]")
    steps = np.diff(sorted(float(plane.get("DeltaT")) for plane in firsts))
    return seconds(np.median(steps), firsts[0].get("DeltaTUnit", "s")) if len(steps) else None


def _imagej(notes: dict[str, Any], page: Any) -> Metadata:
    sizes = [*_pixel(page), abs(float(notes.get("spacing", 1)))]  # ImageJ leaves out a step of 1
    units = [str(notes.get(f"{axis}unit", notes.get("unit"))).lower() for axis in "xyz"]
    spacing = [size * MILLIMETRES.get(unit, 0) for size, unit in zip(sizes, units, strict=True)]
    step = seconds(notes.get("finterval", 0), str(notes.get("tunit", "s")))
    step = step or seconds(1 / (notes.get("fps") or math.inf), "s")
    # Each plane has a label, which names its channel if all that channel's planes share it.
    count, labels = notes.get("channels", 1), notes.get("Labels", [])
    own = [{label.partition("\n")[0] for label in labels[c::count]} - {""} for c in range(count)]
    names = [each.pop() if len(each) == 1 < count else "" for each in own]
    return Metadata(spacing, step, names)


def _leica(tiff: tifffile.TiffFile, index: int) -> tuple[Metadata, bool]:
    """An image's metadata, and whether it is the macro picture, whose view is the whole slide."""
    slide: Any = ElementTree.fromstring(tiff.scn_metadata or "").find("{*}collection")
    image = slide.findall("{*}image")[index]
    view, pixels = image.find("{*}view"), image.find("{*}pixels")
    if view is None:
        return Metadata(), False
    sides = "sizeX", "sizeY"
    spacing = [MILLIMETRES["nm"] * float(view.get(s)) / float(pixels.get(s)) for s in sides]
    names = [each.get("name", "") for each in image.iterfind(".//{*}channelSettings/{*}channel")]
    whole = all(view.get(side) == slide.get(side) for side in sides)
    return Metadata((*spacing, 0), channels=names), whole
