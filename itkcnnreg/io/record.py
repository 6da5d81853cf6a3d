"""What a result folder says about itself: report.json and the transform files."""

import json
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Literal

import SimpleITK as sitk

from ..errors import InputError
from ..geometry import Grid, to_3d
from .series import Source
from .staging import REPORT

FORMAT = 1


@dataclass(frozen=True)
class Section:
    """One moving image. Lengths are physical."""

    source: Source
    grid: Grid  # the geometry that it was read with
    plane: int  # its z index in the volume
    status: str
    confidence: float
    similarity: float
    kept_motion: float
    background: tuple[float, ...]


@dataclass(frozen=True)
class Record:
    """A registration without its pixels."""

    kind: Literal["stack", "pair"]
    settings: dict[str, Any]
    sections: list[Section]
    transforms: list[sitk.Transform]
    canvas: Grid  # one plane of the output, in the space that the transforms map from
    output: Grid  # the written image: 3D for a stack, the canvas for a pair
    focus: tuple[float, float, float]  # the tissue's centre on the canvas, and its reach
    calibrated: bool
    thickness_known: bool
    missing: list[float]
    skipped: list[str]

    def z(self, section: Section) -> float:
        """The distance from the first plane."""
        return section.plane * self.output.spacing[2] if self.kind == "stack" else 0.0


def write_record(folder: Path, record: Record) -> None:
    (folder / "transforms").mkdir()
    if record.kind == "stack":
        (folder / "transforms3d").mkdir()
    digits, rows = max(4, len(str(len(record.sections) - 1))), []
    for index, section in enumerate(record.sections):
        transform = record.transforms[index]
        name = f"transforms/{index:0{digits}}.{'tfm' if transform.IsLinear() else 'h5'}"
        sitk.WriteTransform(transform, folder / name)
        if record.kind == "stack":
            lifted = to_3d(transform, record.canvas, record.output)
            sitk.WriteTransform(lifted, folder / "transforms3d" / Path(name).name)
        source = section.source
        origin = {
            "source": source.path or source.name,
            "page": source.page,
            "file": bool(source.path),
        }
        rows.append(asdict(section) | origin | {"z": record.z(section), "transform": name})
    content = {name: value for name, value in vars(record).items() if name != "transforms"}
    content |= {"canvas": asdict(record.canvas), "output": asdict(record.output), "sections": rows}
    (folder / REPORT).write_text(json.dumps({"format": FORMAT} | content, indent=1))


def read_record(folder: Path) -> Record:
    path = folder / REPORT
    if not path.is_file():
        raise InputError(f"{folder}: is not a finished itkcnnreg result, as it has no {REPORT}")
    try:
        content = json.loads(path.read_bytes())
        if (version := int(content.pop("format"))) <= FORMAT:
            rows = content.pop("sections")
            names = [row["transform"] for row in rows]
            content |= {name: _grid(content[name]) for name in ("canvas", "output")}
            content |= {"focus": tuple(content["focus"]), "sections": [_section(r) for r in rows]}
            record = Record(**content, transforms=[])
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise InputError(f"{path}: is damaged, or was not written by itkcnnreg") from error
    if version > FORMAT:
        raise InputError(f"{path}: result format {version} needs a newer itkcnnreg")
    record.transforms.extend(read_transform(folder / name) for name in names)
    return record


def read_transform(path: Path) -> sitk.Transform:
    if not path.is_file():
        cause = "is a folder, not a transform file" if path.is_dir() else "no such file"
        raise InputError(f"{path}: {cause}")
    try:
        transform = sitk.ReadTransform(path)
    except RuntimeError as error:
        raise InputError(f"{path}: is damaged, or is not an ITK transform file") from error
    return transform.Downcast()


def _grid(fields: dict[str, list[Any]]) -> Grid:
    return Grid(**{name: tuple(values) for name, values in fields.items()})


def _section(row: dict[str, Any]) -> Section:
    plain = ("plane", "status", "confidence", "similarity", "kept_motion")
    return Section(
        source=Source(row["source"] if row["file"] else None, row["page"]),
        grid=_grid(row["grid"]),
        background=tuple(row["background"]),
        **{name: row[name] for name in plain},
    )
