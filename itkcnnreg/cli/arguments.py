"""Options that several commands share, and their way to the Python functions."""

import re
from pathlib import Path
from typing import Annotated, Any

from typer import Option

from ..errors import InputError
from ..options import Device, Format, MethodName

_LENGTH = re.compile(r"(\d+\.?\d*(?:e-?\d+)?|\.\d+)\s*(nm|[uµμ]m|mm|cm)?")
_SAVING = "format", "fields", "inverses", "sections", "transform_files", "overwrite"

OutputFolder = Annotated[Path, Option("--output", "-o", help="The result folder to write.")]
Overwrite = Annotated[bool, Option("--overwrite", help="Replace an earlier result.")]
DeviceChoice = Annotated[
    Device, Option(help="Where the networks run; auto is cuda if there is one.")
]
Threads = Annotated[int | None, Option(min=1, help="By default, one for each core.")]
Method = Annotated[MethodName, Option(help="How two images are matched.")]
Model = Annotated[
    list[str] | None, Option(help="A model file or a shipped model's name; one of each kind.")
]
Deformable = Annotated[bool, Option("--deformable", help="Add a displacement field.")]
Stiffness = Annotated[float, Option(help="Above 1 a field bends less; below 1, more.")]
Fields = Annotated[bool, Option("--fields", help="Also write each transform as a vector image.")]
Sections = Annotated[
    bool | None, Option("--sections/--no-sections", help="Also write a file for each section.")
]
OutputFormat = Annotated[Format, Option("--format", help="Of the aligned image.")]
Spacing = Annotated[
    str | None,
    Option(help="Pixel size and section thickness, with a unit: 5um, or 5,5,20um, or z=20um."),
]
Units = Annotated[
    str | None, Option(help="Of a table's points, if its header states none: px, nm, um or mm.")
]
Channel = Annotated[int | None, Option(help="Match on this channel, from 0, not on the mean.")]
Scheduler = Annotated[
    str | None, Option(help="Run the work on this Dask scheduler, such as tcp://head:8786.")
]
FixedMask = Annotated[Path | None, Option(help="Not zero where the fixed image counts.")]
MovingMask = Annotated[Path | None, Option(help="The same for the moving image.")]
IgnoreMarks = Annotated[
    bool, Option(help="Match without scale bars, lettering and sensor defects.")
]
Refine = Annotated[bool, Option(help="Optimise on each pair, after the networks.")]


def keywords(given: dict[str, Any], *own: str) -> tuple[dict[str, Any], dict[str, Any]]:
    """A command's options as keywords of its Python function, and of the result's `save`.

    `given` is the command's `locals()` on entry. It hands on its `own` and the output itself.
    """
    options = {name: v for name, v in given.items() if name not in (*own, *_SAVING, "output")}
    saving = {name: v for name, v in given.items() if name in (*_SAVING, "scheduler")}
    return options | {"spacing": parse_spacing(given["spacing"])}, saving


def parse_spacing(text: str | None) -> tuple[float | None, float | None, float | None] | None:
    """(x, y, z) in mm. A length without a unit takes that of the last one."""
    from ..io.stored import MILLIMETRES

    if text is None:
        return None
    only_z = text.startswith("z=")
    lengths = re.split("[,x×]", text.removeprefix("z=").lower())
    parts = [_LENGTH.fullmatch(each.strip()) for each in lengths]
    found = [part for part in parts if part]
    if len(found) < len(parts) or not found[-1][2] or len(found) > (1 if only_z else 3):
        raise InputError(
            f"--spacing {text}: give lengths with a unit (nm, um, mm or cm), "
            "such as 5um, 5,5,20um or z=20um"
        )
    sizes = [float(part[1]) * MILLIMETRES[part[2] or found[-1][2]] for part in found]
    if len(sizes) == 2:
        raise InputError(f"--spacing {text}: two lengths are ambiguous; give one, or x,y,z")
    if only_z:
        return None, None, sizes[0]
    return (sizes[0], sizes[0], None) if len(sizes) == 1 else (sizes[0], sizes[1], sizes[2])


def sections_in(inputs: list[Path]) -> Path | list[Path]:
    """One path as it is, or several files in the order of their numbers, whatever the shell's."""
    from ..io.ordering import order_files

    if absent := [path for path in inputs if not path.exists()]:
        raise InputError(f"{absent[0]}: no such file or folder")
    return inputs[0] if len(inputs) == 1 else order_files(inputs)
