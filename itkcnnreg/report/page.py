"""One offline HTML page that shows whether a result is right."""

from pathlib import Path
from typing import Any

import jinja2
import numpy as np

from ..core.displacement import linear_part
from ..core.geometry import angle_of, move
from ..io.record import Record
from .previews import STAGES, Previews
from .wording import length, notes, tissue_extent

_PAGES = jinja2.Environment(
    loader=jinja2.PackageLoader("itkcnnreg.report"),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)


def render(path: Path, record: Record, rows: list[dict], viewer: dict, **values: Any) -> None:
    """What every page shows, with `values` for its own template and `viewer` for its script.

    `rows` has what it adds to each section's name, status, advice and confidence.
    """
    rows = [
        {"name": each.source.name, "status": each.status, "confidence": each.confidence}
        | {"advice": each.reason or ""}
        | row
        for each, row in zip(record.sections, rows, strict=True)
    ]
    page = _PAGES.get_template("movie.html" if record.kind == "movie" else "report.html").render(
        values,
        record=record,
        rows=rows,
        flagged=sum(section.flagged for section in record.sections),
        notes=notes(record),
        voxel=" × ".join(length(size, record.calibrated) for size in record.output.spacing),
        viewer=viewer | {"rows": rows},
    )
    path.write_text(page, encoding="utf-8", errors="replace")


def write_page(path: Path, record: Record, previews: Previews) -> None:
    """Of a pair or a stack."""
    stack, middle, rows = record.kind == "stack", np.array(record.focus[:-1]), []
    for section, matrix in zip(record.sections, map(linear_part, record.transforms), strict=True):
        x, y, *_ = (move(matrix, middle) - (section.grid.centre if stack else middle)).tolist()
        pose = {"angle": float(np.degrees(angle_of(matrix))), "x": x, "y": y}
        rows.append(pose | {"confidence": section.confidence, "kept": section.kept_motion})
        rows[-1]["plane"] = section.plane
    for row, (moved, least, most) in zip(rows, previews.fields, strict=False):
        row["moved"] = moved
        row["field"] = (
            f"In these pictures the field moves points by up to {length(moved, record.calibrated)}"
            f", and its Jacobian runs from {least:.2f} to {most:.2f}."
        )
    viewer = {"fixed": previews.fixed, "size": previews.size} | previews.pictures
    bar = scale_bar(previews.size[0] * previews.grid.spacing[0], record.calibrated)
    extent, cuts = tissue_extent(record), _cuts(record, previews) if stack else []
    plots = _plots(rows, "mm" if record.calibrated else "px") if stack else []
    render(path, record, rows, viewer, stack=stack, extent=extent, cuts=cuts, bar=bar, plots=plots)


def _cuts(record: Record, previews: Previews) -> list[dict[str, Any]]:
    depth, known = record.output.extent[2], record.thickness_known and record.calibrated
    return [
        {
            "axis": "xy"[axis],
            # Without a thickness there is no true aspect, and a sliver would show nothing.
            "aspect": float(width / depth if known else np.clip(width / depth, 0.7, 2)),
            "to_scale": known,
            "bar": scale_bar(width, record.calibrated),
            "pictures": {stage: previews.cut(stage, axis) for stage in STAGES},
        }
        for axis, width in enumerate(previews.grid.extent)
    ]


def scale_bar(width: float, calibrated: bool) -> dict[str, Any]:
    """A round length of at most a quarter of `width`."""
    power = 10 ** np.floor(np.log10(width / 4))
    size = max(step * power for step in (1, 2, 5) if step * power <= width / 4 * 1.001)
    return {"percent": 100 * size / width, "label": length(size, calibrated)}


def _plots(rows: list[dict[str, Any]], unit: str) -> list[dict[str, Any]]:
    """Each plot's series as heights from 0 at the bottom to 1 at the top."""
    plots = []
    for title, keys in (
        ("Confidence", ["confidence"]),
        ("Turn (degrees)", ["angle"]),
        (f"Offset from the frame's centre ({unit}): x in blue, y in orange", ["x", "y"]),
        (f"Slow motion kept as shape ({unit})", ["kept"]),
        (f"Largest displacement of the field ({unit})", ["moved"]),
    ):
        if keys[0] not in rows[0]:
            continue
        values = np.array([[row[key] for row in rows] for key in keys])
        low, high = min(values.min(), 0), 1 if keys == ["confidence"] else max(values.max(), 0)
        heights = (values - low) / ((high - low) or 1)
        plots.append({"title": title, "low": low, "high": high, "series": heights.tolist()})
    return plots
