"""corrections.json, which a report page saves: what its user has changed, and in which result."""

import hashlib
import json
import os
from collections.abc import Mapping
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from ..core.displacement import linear_part
from ..errors import InputError
from .record import Record
from .text import read_text

FORMAT = 1
RulingsLike: TypeAlias = str | os.PathLike[str] | Mapping[str, Any]


class Ruling(NamedTuple):
    """On one section, or on the moving image of a pair."""

    transform: np.ndarray | None = None  # the matrix from the result's plane to the section
    locked: bool = False  # whether to keep that exactly
    follow: bool = False  # whether later sections move with it
    exclude: bool = False
    accept: bool = False


def fingerprint(record: Record) -> str:
    """Names a result by its images' geometry and where it puts them, wherever its folder lies.

    A movie's corrections are in its own voxels, and so hold for any run with the same labels.
    """
    if record.kind == "movie":
        return record.settings.get("tracking", {}).get("id", "")
    rows = [(s.grid.size, s.plane, s.status, s.accepted, s.confidence) for s in record.sections]
    poses = [*map(linear_part, record.transforms)]
    facts = rows, record.canvas.size, (np.round([record.canvas.matrix, *poses], 6) + 0.0).tolist()
    return hashlib.sha256(json.dumps(facts).encode()).hexdigest()[:16]


def read_content(given: RulingsLike, kind: str, result: str, *fields: str) -> tuple[str, list[Any]]:
    """A name for messages, and each of `fields` or None, if the corrections are for this result."""
    name, content = "corrections", given
    if not isinstance(given, Mapping):
        name, text = str(given), read_text(given)
        try:
            content = json.loads(text)
        except (ValueError, RecursionError) as error:
            raise InputError(f"{given}: is not JSON: {error}") from error
    if not (isinstance(content, Mapping) and type(content.get("format")) is int):
        raise InputError(f"{name}: holds no corrections; save them from the result's report.html")
    if content["format"] > FORMAT:
        raise InputError(f"{name}: corrections format {content['format']} needs a newer itkcnnreg")
    if (content.get("kind"), content.get("result")) != (kind, result):
        raise InputError(
            f"{name}: was made for another result, or for this one before it was changed; use "
            "the command that its page shows"
        )
    if unknown := content.keys() - {"format", "kind", "result", *fields}:
        raise InputError(f"{name}: {min(unknown)!r} is no correction of a {kind}")
    return name, [content.get(field) for field in fields]


def read_rulings(given: RulingsLike, record: Record) -> tuple[dict[int, Ruling], list[int]]:
    """Those on a stack's sections or on a pair, and the order that the sections are to have."""
    name, (sections, order) = read_content(
        given, record.kind, fingerprint(record), "sections", "order"
    )
    indices = list(range(len(record.sections)))
    order, sections = record.order if order is None else order, {} if sections is None else sections
    whole = isinstance(order, list) and all(type(index) is int for index in order)
    if not (whole and sorted(order) == indices):
        raise InputError(f"{name}: its order must list each of 0 to {indices[-1]} once")
    if not isinstance(sections, Mapping):
        raise InputError(f'{name}: "sections" must give a ruling for each index')
    if unknown := {*map(str, sections)} - {*map(str, indices)}:
        raise InputError(f"{name}: has section {min(unknown)}; they count from 0 to {indices[-1]}")
    rulings = {int(k): _ruling(each, f"{name}, section {k}") for k, each in sections.items()}
    if record.kind == "pair" and any(each.exclude or each.follow for each in rulings.values()):
        raise InputError(f"{name}: a pair's image can only be placed or accepted")
    return rulings, order


def _ruling(fields: Any, name: str) -> Ruling:
    if not (isinstance(fields, Mapping) and fields.keys() <= {*Ruling._fields}):
        raise InputError(f"{name}: a ruling has only {', '.join(Ruling._fields)}")
    ruling = Ruling(**fields)
    if not all(isinstance(switch, bool) for switch in ruling[1:]):
        raise InputError(f"{name}: {', '.join(Ruling._fields[1:])} must be true or false")
    if ruling.transform is None:
        return ruling
    try:
        matrix = np.array([*ruling.transform, (0, 0, 1)], float).reshape(3, 3)
    except (OverflowError, TypeError, ValueError) as error:
        raise InputError(f"{name}: its transform must be two rows of three numbers") from error
    if not (np.isfinite(matrix).all() and abs(np.linalg.det(matrix)) > 1e-6):
        raise InputError(f"{name}: its transform has no inverse")
    return ruling._replace(transform=matrix)
