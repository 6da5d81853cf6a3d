"""What a result folder says about itself: report.json and the transform files."""

import json
import math
import shutil
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from functools import cache
from pathlib import Path
from typing import Any, Literal, NamedTuple, Self

import SimpleITK as sitk

from ..core.displacement import in_volume, invert, invert_on_nodes
from ..core.geometry import Grid
from ..errors import InputError
from ..progress import Progress, counted, silent
from .motion import read_motion
from .paths import is_folder
from .series import Source
from .sources import Input, recalled, relatives
from .staging import REPORT
from .transforms import Lazy, read_transform, write_transform
from .volume import FORMATS, write_image
from .whole import read_image

FORMAT = 3  # earlier ones lack some of the fields that have defaults below
MODEL = "model.safetensors"
MOTION = "motion.csv"
SUPPORT = "support.mha"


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
    stain: tuple[tuple[float, ...], ...] | None = None  # each channel's gain, and its offset
    reason: str | None = None  # why it is flagged, and what to do next
    offset: float = 0.0  # from its plane to its true z, in planes
    accepted: bool = False  # by the user, whatever its status

    @property
    def flagged(self) -> bool:
        """Whether it needs a look, as one that the user placed does if it fits no neighbour."""
        if self.accepted:
            return False
        if self.status == "placed":
            return self.confidence < 0.5
        return self.status not in ("ok", "excluded")

    @property
    def usable(self) -> bool:
        """Whether its pixels are worth keeping, wherever it lies."""
        return self.status not in ("blank", "excluded")

    @property
    def holds_tissue(self) -> bool:
        return self.status not in ("blank", "unmatched", "excluded")


class StageResult(NamedTuple):
    """What one stage of a registration did."""

    name: str
    transform: sitk.Transform  # the whole of it so far
    score: float  # the correlation of the two images' detail under that
    seconds: float  # which a result folder does not keep, so that the same command repeats it

    def __repr__(self) -> str:
        took = "" if math.isnan(self.seconds) else f" after {self.seconds:.2f} s"
        return f"<{self.name}: score {self.score:.3f}{took}>"


@dataclass(frozen=True)
class Record:
    """A registration without its pixels."""

    kind: Literal["stack", "pair", "movie"]
    settings: dict[str, Any]
    sections: list[Section]
    transforms: Sequence[sitk.Transform]
    canvas: Grid  # one plane of the output, in the space that the transforms map from
    output: Grid  # the written image: 3D for a stack, else the canvas
    focus: tuple[float, ...]  # the tissue's centre on the canvas, and its reach
    calibrated: bool
    thickness_known: bool = False
    missing: list[float] = field(default_factory=list)
    skipped: list[str] = field(default_factory=list)
    stages: list[StageResult] = field(default_factory=list)  # of a pair
    rivals: list[list[list[float]]] = field(default_factory=list)  # a pair's runner-up matrices
    support: sitk.Image | None = None  # of a pair's field: 1 where the images bear it out
    validation: dict[str, Any] = field(default_factory=dict)  # of a movie, on held-out labels
    tissue: list[list[float]] | None = None  # the first and last pixel of its box on the canvas
    filled: list[dict[str, Any]] = field(default_factory=list)  # planes that were made up
    assumptions: list[str] = field(default_factory=list)  # made in reading the input, as sentences
    inputs: dict[str, Input] = field(default_factory=dict)  # by the paths that `files` gives
    folder: Path | None = None  # that it was read from

    @property
    def dimension(self) -> int:
        """Of the transforms."""
        return len(self.canvas.size)

    @property
    def deformable(self) -> bool:
        """Whether each transform ends in a field that was estimated."""
        return "deformable" in self.settings

    @property
    def guided(self) -> bool:
        """Whether the output lies in the physical space of a reference volume."""
        return bool(self.settings.get("reference_volume", {}).get("matched"))

    @property
    def split(self) -> bool:
        """Whether the sections are parts of slides."""
        return self.sections[0].source.box is not None

    @property
    def firsts(self) -> list[int]:
        """The first section of each image that was given, which may have been split."""
        return [k for k, each in enumerate(self.sections) if each.source.part in (None, 1)]

    @property
    def sized(self) -> bool:
        """Whether the user gave the pixel sizes, so that those in the files do not count."""
        return bool((self.settings.get("spacing") or [None])[0] or self.settings.get("own_sizes"))

    @property
    def fill(self) -> str | None:
        """As the user chose. Else "gaps" for a manifest's z: only the planes of no section."""
        return self.settings.get("fill", "gaps" if self.settings.get("own_z") else None)

    @property
    def order(self) -> list[int]:
        """The sections' indices, from the first plane to the last."""
        return sorted(range(len(self.sections)), key=lambda index: self.sections[index].plane)

    def inverse(self, index: int) -> sitk.Transform:
        transform = self.transforms[index]
        if self.kind == "movie" and not transform.IsLinear():
            return invert_on_nodes(transform)
        try:
            return invert(transform, self.canvas)
        except RuntimeError as error:
            name = self.sections[index].source.name
            raise InputError(f"{name}: its transform has no inverse") from error

    def shows(self, section: Section) -> bool:
        """Whether it is in the output, from which it may have been excluded or cropped."""
        return section.status != "excluded" and 0 <= section.plane < (*self.output.size, 1)[2]

    def z(self, section: Section) -> float:
        """The distance from the first plane, or else the z that a manifest gave."""
        if self.kind != "stack":
            return 0.0
        own = self.settings.get("own_z") and not self.guided
        first = float(self.output.origin @ self.output.axes[:, 2]) if own else 0.0
        return first + (section.plane + section.offset) * self.output.spacing[2]

    def files(self, *roles: str) -> list[str]:
        """Those of the "moving" images or a pair's "fixed" one, in order; by default of both."""
        moving, fixed = [s.source.path for s in self.sections], [self.settings.get("fixed")]
        own = {"moving": moving, "fixed": fixed} | self.settings.get("slices", {})
        return list(dict.fromkeys(path for role in roles or own for path in own[role] if path))

    def sought(self, *roles: str) -> dict[str, Input]:
        """What is known of each file, and all places where it may be."""
        return {path: self.inputs.get(path, Input(None, (path,))) for path in self.files(*roles)}

    def relocated(self, places: Mapping[str, str]) -> Self:
        """With some of its files at new paths."""
        folders = {str(Path(a).parent): str(Path(b).parent) for a, b in places.items()}
        moves: dict[Any, str] = folders | dict(places)
        settings = dict(self.settings)
        if settings.get("fixed"):
            settings["fixed"] = moves.get(settings["fixed"], settings["fixed"])
        if slices := settings.get("slices"):
            settings["slices"] = {
                role: [places.get(p, p) for p in each] for role, each in slices.items()
            }
        sections = [
            replace(s, source=replace(s.source, path=moves.get(s.source.path, s.source.path)))
            for s in self.sections
        ]
        inputs = {places.get(path, path): each for path, each in self.sought().items()}
        return replace(self, settings=settings, sections=sections, inputs=inputs)

    def saved_image(self) -> Path | None:
        """The aligned image in the folder that this was read from."""
        names = [f"aligned{suffix}" for suffix in FORMATS.values()]
        return self.folder and next(filter(Path.exists, map(self.folder.joinpath, names)), None)


def numbered(record: Record, index: int) -> str:
    """The stem of a section's files, which sort in order."""
    return f"{index:0{max(4, len(str(len(record.sections) - 1)))}}"


def write_record(
    folder: Path,
    record: Record,
    target: Path,
    progress: Progress = silent,
    inverses: bool = True,
    files: bool = True,
    kept: Mapping[int, Path] = {},
) -> None:
    """Into `folder`, which will become `target`. `inverses` adds those of any fields.

    Without `files`, a movie's table of motion holds its transforms. Those that are `kept` are
    copied from an earlier folder.
    """
    rows, count, fields_of = [], len(record.sections), cache(asdict)
    places = ["transforms"] + ["inverses"] * (
        inverses and (record.deformable or record.kind == "pair")
    )
    for index, section in enumerate(counted(record.sections, "Saving transforms", count, progress)):
        stem, name = numbered(record, index), MOTION
        for place in reversed(places) if files else ():
            if index in kept and (old := kept[index] / (name := f"{place}/{stem}.h5")).is_file():
                (folder / place).mkdir(exist_ok=True)
                shutil.copyfile(old, folder / name)
            else:
                transform = (
                    record.inverse(index) if place == "inverses" else record.transforms[index]
                )
                name = _written(folder, place, transform, stem, record.kind == "movie")
        if record.kind == "stack":
            _written(
                folder, "transforms3d", in_volume(transform, record.canvas, record.output), stem
            )
        source = section.source
        row = vars(section) | {"grid": fields_of(section.grid)}
        row |= {"source": source.path or source.name, "page": source.page}
        row |= {"part": source.part, "box": source.box} if source.box else {}
        row |= {"file": bool(source.path), "z": record.z(section), "transform": name}
        rows.append(row | {"flagged": section.flagged})
    content = {name: v for name, v in vars(record).items() if name not in ("transforms", "folder")}
    if support := content.pop("support"):
        write_image(folder / SUPPORT, support)
    content["stages"] = []
    for k, stage in enumerate(record.stages, 1):
        last = k == len(record.stages)  # whose transform is the result's
        file = name if last else _written(folder, "stages", stage.transform, str(k))
        content["stages"].append({"name": stage.name, "score": stage.score, "transform": file})
    content["inputs"] = {
        path: {"sha256": each.sha256, "relative": relatives(path, target)}
        for path, each in record.inputs.items()
    }
    content |= {"canvas": asdict(record.canvas), "output": asdict(record.output), "sections": rows}
    with (folder / REPORT).open("w") as report:
        json.dump({"format": FORMAT} | content, report, indent=1)


def _written(
    folder: Path, place: str, transform: sitk.Transform, stem: str, binary: bool = False
) -> str:
    (folder / place).mkdir(exist_ok=True)
    name = f"{place}/{stem}.{'tfm' if transform.IsLinear() and not binary else 'h5'}"
    write_transform(folder / name, transform)
    return name


def read_record(folder: Path, *, lazy: bool = False, source: Path | None = None) -> Record:
    """Its files get the paths at which they seem to be now, looking first in `source`.

    `lazy` reads each transform only when it is asked for, as is always done for a movie.
    """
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
            noted = {p: (i["sha256"], i["relative"]) for p, i in content.pop("inputs", {}).items()}
            stages = [(s["name"], s["transform"], s["score"]) for s in content.pop("stages", [])]
            record = Record(**content, transforms=[], folder=folder.absolute())
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise InputError(f"{path}: is damaged, or was not written by itkcnnreg") from error
    if version > FORMAT:
        raise InputError(f"{path}: result format {version} needs a newer itkcnnreg")
    files, inputs = record.files(), {}
    for file in files:
        inputs[file] = recalled(file, *noted.get(file, (None, [])), folder, source)
        if source and not is_folder(source) and record.files("moving") == [file] == files:
            inputs[file] = inputs[file]._replace(places=(str(source),))
    record = replace(record, inputs=inputs).relocated({p: i.places[0] for p, i in inputs.items()})
    paths = [(folder / name).absolute() for name in names]
    transforms = Lazy(len(paths), lambda index: read_transform(paths[index]))
    if names[0] == MOTION:
        transforms = read_motion(folder / MOTION, record.canvas, len(names))
    if lazy or record.kind == "movie":
        return replace(record, transforms=transforms)
    done = [
        StageResult(name, read_transform(folder / file), score, math.nan)
        for name, file, score in stages
    ]
    support = read_image(folder / SUPPORT) if (folder / SUPPORT).exists() else None
    return replace(record, transforms=list(transforms), stages=done, support=support)


def _grid(fields: dict[str, list[Any]]) -> Grid:
    return Grid(**{name: tuple(values) for name, values in fields.items()})


def _section(row: dict[str, Any]) -> Section:
    plain = ("plane", "status", "confidence", "similarity", "kept_motion")
    path = row["source"] if row["file"] else None
    return Section(
        source=Source(path, row["page"], row.get("part"), row.get("box") and tuple(row["box"])),
        offset=row.get("offset", 0.0),
        grid=_grid(row["grid"]),
        background=tuple(row["background"]),
        stain=row.get("stain") and tuple(map(tuple, row["stain"])),
        reason=row.get("reason"),
        accepted=row.get("accepted", False),
        **{name: row[name] for name in plain},
    )
