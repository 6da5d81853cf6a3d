"""One offline HTML page that shows whether a result is right."""

from pathlib import Path
from typing import Any

import jinja2
import numpy as np

from ..core.displacement import linear_part
from ..core.geometry import angle_of, move
from ..io.record import Record
from .previews import STAGES, Previews
from .wording import advice, length, notes, tissue_extent

PAGES = jinja2.Environment(
    loader=jinja2.PackageLoader("itkcnnreg.report"),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)


def write_page(path: Path, record: Record, previews: Previews) -> None:
    stack = record.kind == "stack"
    rows, extent = _rows(record), previews.grid.extent
    for row, field in zip(rows, previews.fields, strict=False):
        row["moved"] = field["moved"]
        row["field"] = (
            f"In these pictures the field moves points by up to "
            f"{length(field['moved'], record.calibrated)}, and its Jacobian runs from "
            f"{field['least']:.2f} to {field['most']:.2f}."
        )
    page = PAGES.get_template("report.html").render(
        stack=stack,
        record=record,
        rows=rows,
        notes=notes(record),
        extent=tissue_extent(record),
        voxel=" × ".join(length(size, record.calibrated) for size in record.output.spacing),
        unit="mm" if record.calibrated else "px",
        cuts=_cuts(record, previews, extent) if stack else [],
        bar=scale_bar(previews.size[0] * previews.grid.spacing[0], record.calibrated),
        plots=_plots(rows, "mm" if record.calibrated else "px") if stack else [],
        viewer={"rows": rows, "fixed": previews.fixed, "size": previews.size} | previews.pictures,
    )
    path.write_text(page, encoding="utf-8", errors="replace")


def _rows(record: Record) -> list[dict[str, Any]]:
    rows, middle = [], np.array(record.focus[:-1])
    for section, whole in zip(record.sections, record.transforms, strict=True):
        matrix = linear_part(whole)
        x, y, *_ = move(matrix, middle) - (
            section.grid.centre if record.kind == "stack" else middle
        )
        rows.append(
            {
                "name": section.source.name,
                "status": section.status,
                "advice": advice(record, section.status) if section.flagged else "",
                "confidence": section.confidence,
                "angle": float(np.degrees(angle_of(matrix))),
                "x": float(x),
                "y": float(y),
                "kept": section.kept_motion,
            }
        )
    return rows


def _cuts(record: Record, previews: Previews, extent: np.ndarray) -> list[dict[str, Any]]:
    depth = record.output.size[2] * record.output.spacing[2]
    cuts = []
    for axis, name in enumerate("xy"):
        aspect = float(extent[axis] / depth)
        known = record.thickness_known and record.calibrated
        cuts.append(
            {
                "axis": name,
                # Without a thickness there is no true aspect, and a sliver would show nothing.
                "aspect": aspect if known else min(max(aspect, 0.7), 2.0),
                "to_scale": known,
                "bar": scale_bar(extent[axis], record.calibrated),
                "pictures": {stage: previews.cut(stage, axis) for stage in STAGES},
            }
        )
    return cuts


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
