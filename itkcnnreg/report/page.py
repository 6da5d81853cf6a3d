"""One offline HTML page that shows whether a result is right."""

import base64
from collections.abc import Sequence
from importlib.resources import files
from pathlib import Path
from typing import Any

import jinja2
import numpy as np

from ..core.displacement import linear_part
from ..core.geometry import Grid, angle_of, move, rigid
from ..io.record import Record
from ..io.rulings import fingerprint
from .previews import Previews
from .wording import length, notes, tissue_extent

_EDITOR = "page", "history", "sections", "overlay", "editor"
_SCRIPTS = {"pair": _EDITOR, "stack": _EDITOR, "movie": ("page", "history", "tracks", "traces")}
_CARD = 160  # pixels across a picture of the contact sheet
PAGES = jinja2.Environment(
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
    editable = record.kind == "movie" or record.dimension == 2
    page = PAGES.get_template(f"{record.kind}.html").render(
        values,
        record=record,
        rows=rows,
        flagged=sum(section.flagged for section in record.sections),
        notes=notes(record),
        voxel=" × ".join(length(size, record.calibrated) for size in record.output.spacing),
        viewer=viewer | {"rows": rows, "kind": record.kind, "result": fingerprint(record)},
        scripts={name: _module(name) for name in (*_SCRIPTS[record.kind], record.kind) if editable},
    )
    path.write_text(page, encoding="utf-8", errors="replace")


def _module(name: str) -> str:
    """A script as an address, by which the others can import it from within the one file."""
    source = (files(__package__) / "scripts" / f"{name}.js").read_bytes()
    return f"data:text/javascript;base64,{base64.b64encode(source).decode()}"


def write_page(
    path: Path, record: Record, previews: Previews, rivals: Sequence[Sequence[np.ndarray]]
) -> None:
    """Of a pair or a stack. `rivals` has the matrices of each section's runner-up poses."""
    stack, middle, rows = record.kind == "stack", np.array(record.focus[:-1]), []
    view, poses = previews.grid, [*map(linear_part, record.transforms)]
    for section, matrix in zip(record.sections, poses, strict=True):
        x, y, *_ = (move(matrix, middle) - (section.grid.centre if stack else middle)).tolist()
        pose = {"angle": float(np.degrees(angle_of(matrix))), "x": x, "y": y}
        rows.append(pose | {"confidence": section.confidence, "kept": section.kept_motion})
    for k, frame in enumerate(previews.frames):
        grid = record.sections[k].grid
        laid = rigid(angle_of(grid.matrix) - angle_of(view.matrix), grid.centre)
        matrices = {"pose": poses[k], "frame": _edges(frame), "laid": laid @ rigid(0, -view.centre)}
        rows[k] |= {name: matrix[:2].tolist() for name, matrix in matrices.items()}
        rows[k]["rivals"] = [matrix[:2].tolist() for matrix in rivals[k]]
        rows[k]["fill"] = "#" + bytes((previews.fills[k] * 3)[:3]).hex()
        rows[k]["plane"] = record.sections[k].plane
    for row, (moved, least, most) in zip(rows, previews.fields, strict=False):
        row["moved"] = moved
        row["field"] = (
            f"In these pictures the field moves points by up to {length(moved, record.calibrated)}"
            f", and its Jacobian runs from {least:.2f} to {most:.2f}."
        )
    (width, height), pictures = previews.size, previews.pictures
    # A stack's script fills its figures in, section by section.
    figures = {name: None if stack else each[0] for name, each in pictures.items()}
    viewer: dict[str, Any] = {
        name: each for name, each in pictures.items() if stack or name in ("own", "after")
    }
    viewer |= {"fixed": previews.fixed, "size": previews.size, "fill": record.fill}
    viewer |= {"view": _edges(view)[:2].tolist()} if previews.frames else {}
    values = {"stack": stack, "bar": scale_bar(width * view.spacing[0], record.calibrated)}
    if stack:
        values |= {"extent": tissue_extent(record), "card": (_CARD, -(-_CARD * height // width))}
        values |= {"cuts": _cuts(record, view)}
        values |= {"plots": _plots(rows, "mm" if record.calibrated else "px")}
    render(path, record, rows, viewer, figures=figures, **values)


def _edges(grid: Grid) -> np.ndarray:
    """To physical points from a canvas's, which count from the corner of its first pixel."""
    return grid.matrix @ rigid(0, (-0.5, -0.5))


def _cuts(record: Record, view: Grid) -> list[dict[str, Any]]:
    depth, known = record.output.extent[2], record.thickness_known and record.calibrated
    middle = np.rint(view.to_index(record.focus[:-1])).astype(int)
    return [
        {
            "axis": "xy"[axis],
            "across": "yx"[axis],
            "count": view.size[1 - axis],
            "at": int(middle[1 - axis]),
            # Without a thickness there is no true aspect, and a sliver would show nothing.
            "aspect": float(width / depth if known else np.clip(width / depth, 0.7, 2)),
            "to_scale": known,
            "bar": scale_bar(width, record.calibrated),
        }
        for axis, width in enumerate(view.extent)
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
