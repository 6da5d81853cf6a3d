"""The command that corrects and finishes an aligned stack."""

import re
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
    result: Annotated[Path, Argument(help="The result folder of align.")],
    output: shared.OutputFolder,
    source: Annotated[
        Path | None, Option(help="The folder or file that the sections are in now, if they moved.")
    ] = None,
    exclude: Annotated[list[str] | None, Option(help=f"Leave out a section, {_NAMED}")] = None,
    include: Annotated[list[str] | None, Option(help="Keep an excluded or blank section.")] = None,
    place: Annotated[
        list[str] | None, Option(help="Give a section your own transform: 12=fixed.tfm.")
    ] = None,
    flip: Annotated[list[str] | None, Option(help="Turn a section over.")] = None,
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
    scheduler: shared.Scheduler = None,
    overwrite: shared.Overwrite = False,
) -> None:
    """Correct an aligned stack and ready it for an atlas tool, without aligning again."""
    from ..io.transforms import read_transform

    sizes, placed = shared.parse_spacing(spacing), dict[int | str, Any]()
    for text in place or []:
        section, _, file = text.partition("=")
        if not file:
            raise InputError(f"--place {text}: give a section and a file, as in 12=fixed.tfm")
        placed |= dict.fromkeys(_sections([section]), read_transform(Path(file)))
    check_target(output, overwrite=overwrite, inputs=[], folder=True)
    stack = itkcnnreg.load(result, source=source)
    if not isinstance(stack, itkcnnreg.AlignedStack):
        raise InputError(f"{result}: is a {stack.record.kind}; finish takes a result of align")
    had: list[Format] = [name for name in get_args(Format) if (result / f"aligned.{name}").exists()]
    format = format or (had[0] if had else "nii.gz")
    fields = (result / "fields").is_dir() if fields is None else fields
    with progress_bar() as progress:
        stack = stack.finish(
            exclude=_sections(exclude),
            include=_sections(include),
            place=placed,
            flip=_sections(flip),
            spacing=sizes,
            rotate=rotate,
            crop=_box(crop),
            orientation=orientation,
            fill=fill,
            even=even,
            grey=grey,
            progress=progress,
        )
        stack.save(
            output,
            format=format,
            fields=fields,
            overwrite=overwrite,
            scheduler=scheduler,
            progress=progress,
        )
    summarise(stack.record, output, format)


def _sections(texts: list[str] | None) -> list[int | str]:
    keys: list[int | str] = []
    for part in (part.strip() for text in texts or [] for part in text.split(",")):
        if ends := re.fullmatch(r"(0|[1-9]\d{0,5})(?:-(\d{1,6}))?", part):
            first, last = sorted((int(ends[1]), int(ends[2] or ends[1])))
            keys += range(first, last + 1)
        else:
            keys.append(part)
    return keys


def _box(text: str | None) -> str | tuple[slice, ...] | None:
    if text in (None, "tissue"):
        return text
    parts = [re.fullmatch(r"\s*(-?\d+)?:(-?\d+)?\s*", part) for part in str(text).split(",")]
    if not all(parts):
        raise InputError(f"--crop {text}: give tissue, or ranges of voxels such as 10:200,30:180")
    return tuple(slice(*(end and int(end) for end in part.groups())) for part in parts if part)
