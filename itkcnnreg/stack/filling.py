"""Which sections each plane of the volume shows."""

from bisect import bisect
from typing import TypeAlias

import numpy as np

from ..io.record import Record

Sources: TypeAlias = list[tuple[int, float]]  # sections, each with its weight


def sources_of(record: Record, labels: bool = False) -> list[Sources]:
    """A plane with no section of its own has no source unless it is filled. Labels never blend."""
    if record.kind != "stack":
        return [[(0, 1.0)]]
    fill = record.fill
    left_out = ("excluded",) if fill in (None, "gaps") else ("excluded", "blank")
    kept = {section.plane for section in record.sections if fill == "gaps"}
    shown = {s.plane: k for k, s in enumerate(record.sections) if s.status not in left_out}
    planes, sources = sorted(shown), list[Sources]()
    for plane in range(record.output.size[2]):
        if plane in shown or plane in kept or not (fill and shown):
            sources.append([(shown[plane], 1.0)] if plane in shown else [])
            continue
        near = planes[max(bisect(planes, plane) - 1, 0) : bisect(planes, plane) + 1]
        gaps = {p: max(abs(p + record.sections[shown[p]].offset - plane), 1e-6) for p in near}
        near = [min(near, key=gaps.__getitem__)] if labels or fill != "linear" else near
        weights = 1 / np.array([gaps[other] for other in near])
        shares = (weights / weights.sum()).tolist()
        sources.append([(shown[other], share) for other, share in zip(near, shares, strict=True)])
    return sources


def made_up(record: Record) -> list[dict]:
    """The planes that were filled, as report.json lists them."""
    return [
        {"plane": plane, "sections": [k for k, _ in each], "weights": [w for _, w in each]}
        for plane, each in enumerate(sources_of(record))
        if each and record.sections[each[0][0]].plane != plane
    ]


def blend(parts: list[tuple[np.ndarray, float]]) -> np.ndarray:
    return parts[0][0] if len(parts) == 1 else np.sum([p * w for p, w in parts], 0)
