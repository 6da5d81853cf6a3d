"""The commands that take a result: finish, apply and score."""

import json
import re
import warnings
from pathlib import Path
from typing import Annotated, Any, get_args

from typer import Argument, Option

import itkcnnreg

from ..errors import InputError
from ..io.staging import check_target
from ..options import Fill, Format
from . import arguments as shared
from .terminal import progress_bar, summarise

_NAMED = "by index from 0 or by file name; 3,7-9 names several."


def finish(
    result: Annotated[Path, Argument(help="The result folder of align, or of a 2D register.")],
    output: shared.OutputFolder,
    source: Annotated[
        Path | None, Option(help="The folder or file that the sections are in now, if they moved.")
    ] = None,
    corrections: Annotated[
        Path | None, Option(help="The corrections.json that the result's report.html saved.")
    ] = None,
    exclude: Annotated[list[str] | None, Option(help=f"Leave out a section, {_NAMED}")] = None,
    include: Annotated[list[str] | None, Option(help="Keep an excluded or blank section.")] = None,
    place: Annotated[
        list[str] | None, Option(help="Give a section your own transform: 12=fixed.tfm.")
    ] = None,
    flip: Annotated[list[str] | None, Option(help="Turn a section over.")] = None,
    order: Annotated[
        list[str] | None, Option(help="Put these sections in this order: 8,7 swaps two.")
    ] = None,
    reorder: Annotated[
        bool, Option("--reorder", help="Move misordered sections to where they fit better.")
    ] = False,
    spacing: shared.Spacing = None,
    rotate: Annotated[float, Option(help="Turn every plane clockwise, in degrees.")] = 0.0,
    crop: Annotated[
        str | None, Option(help="tissue, or voxels along x, y and perhaps z: 10:200,30:180.")
    ] = None,
    orientation: Annotated[
        str | None, Option(help="coronal, sagittal, axial, or where x, y and z point, as in LIP.")
    ] = None,
    fill: Annotated[Fill | None, Option(help="Make up blank, missing and excluded planes.")] = None,
    even: Annotated[bool | None, Option("--even/--no-even", help="Even out the staining.")] = None,
    grey: Annotated[
        bool | None, Option("--grey/--no-grey", help="Also write grey tissue on black, and a mask.")
    ] = None,
    format: Annotated[Format | None, Option("--format", help="By default, the result's.")] = None,
    fields: Annotated[
        bool | None, Option("--fields/--no-fields", help="Write each transform as a vector image.")
    ] = None,
    sections: shared.Sections = None,
    scheduler: shared.Scheduler = None,
    overwrite: shared.Overwrite = False,
) -> bool:
    """Correct an aligned stack and ready it for an atlas tool, without aligning again."""
    options, saving = shared.keywords(locals(), "result", "source", "scheduler")
    options |= {name: _sections(options[name]) for name in ("exclude", "include", "flip", "order")}
    options["place"] = _placements(place or [])
    check_target(output, overwrite=overwrite, inputs=[], folder=True)
    stack = itkcnnreg.load(result, source=source)
    if isinstance(stack, itkcnnreg.Tracking):
        raise InputError(f"{result}: is a movie; finish takes a result of align or register")
    had: list[Format] = [name for name in get_args(Format) if (result / f"aligned.{name}").exists()]
    saving["format"] = format = format or (had[0] if had else "nii.gz")
    saving["fields"] = (result / "fields").is_dir() if fields is None else fields
    saving["sections"] = (result / "sections").is_dir() if sections is None else sections
    options["crop"] = _box(crop)
    with progress_bar() as progress:
        if isinstance(stack, itkcnnreg.AlignedStack):
            stack = stack.finish(**options, progress=progress)
        elif corrections and sum(map(bool, options.values())) == 1:
            stack = stack.finish(corrections=corrections)
            saving["inverses"] = (result / "inverses").is_dir()
        else:
            raise InputError(f"{result}: is a pair, for which finish takes only --corrections")
        stack.save(output, **saving, progress=progress)
    return summarise(stack.record, output, format)


def apply(
    result: Annotated[Path, Argument(help="A result folder.")],
    inputs: Annotated[
        list[Path],
        Argument(help="Images of the same sections, a table of points, GeoJSON or markups."),
    ],
    output: Annotated[
        Path, Option("--output", "-o", help="The image or table to write, or a folder.")
    ],
    labels: Annotated[
        bool | None,
        Option("--labels/--no-labels", help="Whether values are labels. Recognised by default."),
    ] = None,
    inverse: Annotated[
        bool, Option("--inverse", help="Go from the aligned space back to the inputs.")
    ] = False,
    units: shared.Units = None,
    scheduler: shared.Scheduler = None,
    overwrite: shared.Overwrite = False,
) -> bool:
    """Replay a result on another channel or resolution, on labels, points or outlines."""
    options = {name: value for name, value in locals().items() if name != "inputs"}
    from ..core.labels import LostLabelsWarning
    from ..io.record import read_record
    from ..report.wording import filled_note, runs

    lost = warnings.catch_warnings(record=True, action="always", category=LostLabelsWarning)
    with progress_bar() as progress, lost as caught:
        kind = itkcnnreg.apply(source=shared.sections_in(inputs), **options, progress=progress)
    how = f"from points read in {kind.unit}" if kind.unit else f"as {kind}"
    print(f"Wrote {output}, {how}{' with their values kept' * (kind == 'labels' and not caught)}.")
    for warning in caught:
        print(warning.message)
    if kind.absent:
        print(f"No image was given for section(s) {runs([*kind.absent])}.")
    record = read_record(result, lazy=True)
    if record.filled and kind != "points" and not inverse:
        print(filled_note(record))
    if kind == "points" and not all(map(record.shows, record.sections)):
        fate = "on their planes have no source" if inverse else "on them keep their last placement"
        print(f"Some sections are excluded or cropped away; points {fate}.")
    return any(section.flagged for section in record.sections)


def score(
    stack: Annotated[list[Path], Argument(help="A stack file, a folder of sections or a result.")],
    channel: shared.Channel = None,
    as_json: Annotated[bool, Option("--json", help="Print every figure as JSON.")] = False,
) -> bool:
    """Measure how well a stack is aligned, without ground truth."""
    with progress_bar() as progress:
        found = itkcnnreg.score(shared.sections_in(stack), channel=channel, progress=progress)
    measures = {"mse": found.mse, "ncc": found.ncc}
    flagged = bool(found.unplaced or found.doubtful or found.jumps)
    if as_json:
        plain, figures = ("mean", "mean_without_outliers", "outliers"), {}
        for name, each in measures.items():
            figures[name] = {k: getattr(each, k) for k in plain} | {"values": each.values.tolist()}
        error = found.error if len(found.unplaced) <= len(found.mse.values) else None
        jumps = [jump._asdict() for jump in found.jumps]
        unsure = {"unplaced": found.unplaced, "doubtful": found.doubtful}
        print(json.dumps({"error": error, "jumps": jumps} | unsure | figures))
        return flagged
    for name, each in measures.items():
        print(
            f"Neighbour {name.upper()}: {each.mean:.4g}, or {each.mean_without_outliers:.4g} "
            f"without {len(each.outliers)} outlier(s)"
        )
    if found.unplaced:
        print(f"Not judged, as they match no neighbour: {', '.join(map(str, found.unplaced))}")
    if found.doubtful:
        print(f"Judged from a doubtful match: {', '.join(map(str, found.doubtful))}")
    print(f"Misalignment: {found.error:.2f} px, with {len(found.jumps)} jump(s)")
    for jump in found.jumps:
        print(f"  {jump.pixels:.1f} px between sections {jump.before} and {jump.after}")
    return flagged


def _sections(texts: list[str] | None) -> list[int | str]:
    keys: list[int | str] = []
    for part in (part.strip() for text in texts or [] for part in text.split(",")):
        if ends := re.fullmatch(r"(0|[1-9]\d{0,5})(?:-(\d{1,6}))?", part):
            first, last = int(ends[1]), int(ends[2] or ends[1])
            keys += range(first, last + 1) if first <= last else range(first, last - 1, -1)
        else:
            keys.append(part)
    return keys


def _placements(texts: list[str]) -> dict[int | str, Any]:
    from ..io.transforms import read_transform

    placed: dict[int | str, Any] = {}
    for text in texts:
        section, _, file = text.partition("=")
        if not file:
            raise InputError(f"--place {text}: give a section and a file, as in 12=fixed.tfm")
        placed |= dict.fromkeys(_sections([section]), read_transform(Path(file)))
    return placed


def _box(text: str | None) -> str | tuple[slice, ...] | None:
    if text in (None, "tissue"):
        return text
    parts = [re.fullmatch(r"\s*(-?\d+)?:(-?\d+)?\s*", part) for part in str(text).split(",")]
    if not all(parts):
        raise InputError(f"--crop {text}: give tissue, or ranges of voxels such as 10:200,30:180")
    return tuple(slice(*(end and int(end) for end in part.groups())) for part in parts if part)
