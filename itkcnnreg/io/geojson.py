"""GeoJSON as QuPath saves it, in pixels from the image's corner."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from ..errors import InputError
from .text import read_text

SUFFIXES = (".geojson", ".json")
# How deep each kind nests its lists of positions.
_DEPTHS = {"MultiPoint": 0, "LineString": 0, "MultiLineString": 1, "Polygon": 1, "MultiPolygon": 2}

Json: TypeAlias = dict[str, Any]


class Run(NamedTuple):
    """The document's own list of positions, so that a change to it is a change to the document."""

    positions: list[list[float]]
    joined: bool  # by straight edges


class Feature(NamedTuple):
    content: Json
    geometries: list[Json]  # its own, a cell's nucleus, and those of any children
    runs: list[Run]

    @property
    def plane(self) -> dict[str, int]:
        return {"c": -1, "z": 0, "t": 0} | (self.geometries or [{}])[0].get("plane", {})

    @property
    def source(self) -> str | None:
        """The image that `move_to` had named."""
        notes = (self.content.get("properties") or {}).get("metadata")
        return notes.get("source_image") if isinstance(notes, dict) else None

    @property
    def number(self) -> int:
        """Of its image in a series, which runs along time or else along z."""
        return self.plane["t"] or self.plane["z"]

    def move_to(self, index: int, source: str | None) -> None:
        if index != self.number:
            plane = self.plane | {"t" if self.plane["t"] else "z": index}
            for geometry in self.geometries:
                geometry["plane"] = plane
        if source:
            properties = self.content["properties"] = self.content.get("properties") or {}
            if isinstance(notes := properties.setdefault("metadata", {}), dict):
                notes["source_image"] = source


def read_json(path: Path) -> Any:
    text = read_text(path)
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path}: is not valid JSON ({error})") from error


def write_json(path: Path, document: Any) -> None:
    path.write_text(json.dumps(document), "ascii")


def features_in(document: Any, path: Path) -> list[Feature]:
    """Of a collection, a list, one feature or one geometry, which lose any bounding boxes."""
    try:
        return [_feature(each) for each in _contents(document)]
    except (AttributeError, KeyError, TypeError, ValueError, RecursionError) as error:
        raise InputError(f"{path}: is not GeoJSON, or is damaged ({error})") from error


def collection(features: list[Feature]) -> Json:
    return {"type": "FeatureCollection", "features": [each.content for each in features]}


def _contents(node: Any) -> list[Json]:
    if isinstance(node, list):
        return [content for each in node for content in _contents(each)]
    node.pop("bbox", None)
    if node["type"] == "FeatureCollection":
        return _contents(node["features"])
    return [node if node["type"] == "Feature" else {"type": "Feature", "geometry": node}]


def _feature(content: Json) -> Feature:
    geometries = [content[name] for name in ("geometry", "nucleusGeometry") if content.get(name)]
    runs = [run for each in geometries for run in _runs(each) if run.positions]
    for run in runs:
        points = np.array([position[:2] for position in run.positions])
        if points.dtype.kind not in "if" or points.shape[1] != 2 or not np.isfinite(points).all():
            raise ValueError("a position is not a pair of numbers")
    children = (content.get("properties") or {}).get("childObjects", [])
    for child in map(_feature, _contents(children)):
        geometries, runs = geometries + child.geometries, runs + child.runs
    feature = Feature(content, geometries, runs)
    if not all(isinstance(index, int) for index in feature.plane.values()):
        raise ValueError("a plane is not a whole number")
    return feature


def _runs(geometry: Json) -> Iterator[Run]:
    for stale in ("bbox", "isEllipse"):  # QuPath would redraw an ellipse upright in its box
        geometry.pop(stale, None)
    if (kind := geometry["type"]) == "GeometryCollection":
        yield from (run for part in geometry["geometries"] for run in _runs(part))
    elif kind == "Point":
        yield Run([*filter(None, [geometry["coordinates"]])], False)
    elif kind not in _DEPTHS:
        raise ValueError(f"{kind!r} is no kind of geometry")
    else:
        lists = [geometry["coordinates"]]
        for _ in range(_DEPTHS[kind]):
            lists = [inner for outer in lists for inner in outer]
        yield from (Run(each, kind != "MultiPoint") for each in lists)
