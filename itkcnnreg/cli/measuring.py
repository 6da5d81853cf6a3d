"""The commands that measure against known truth: evaluate and benchmark."""

import json
import math
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

import itkcnnreg

from ..options import Trial
from . import arguments as shared
from .terminal import progress_bar


def evaluate(
    transform: Annotated[
        list[Path],
        Argument(help="A pair's result folder, or the files of an ITK, ANTs or elastix transform."),
    ],
    fixed_points: Annotated[
        Path | None, Option(help="Landmarks of the fixed image: a table, or Slicer's markups.")
    ] = None,
    moving_points: Annotated[Path | None, Option(help="The same in the moving image.")] = None,
    fixed_labels: Annotated[Path | None, Option(help="Labels of the fixed image.")] = None,
    moving_labels: Annotated[Path | None, Option(help="The same in the moving image.")] = None,
    inverse: Annotated[
        list[Path] | None, Option(help="A transform the other way. By default a result's own.")
    ] = None,
    fixed: Annotated[
        Path | None, Option(help="The fixed image, to place tables of pixels. A result knows it.")
    ] = None,
    moving: Annotated[Path | None, Option(help="The moving image, likewise.")] = None,
    units: shared.Units = None,
    as_json: Annotated[bool, Option("--json", help="Print each point and label, as JSON.")] = False,
) -> None:
    """Measure a transform: landmark error, Dice, surface distance, folding, inverse consistency."""
    options = {name: value for name, value in locals().items() if name != "as_json"}
    found = itkcnnreg.evaluate(**options)
    if as_json:
        labels = {
            str(name): {k: v if math.isfinite(v) else None for k, v in each._asdict().items()}
            for name, each in found.labels.items()
        }
        each: dict[str, Any] = {"landmark_errors": found.landmark_errors.tolist(), "labels": labels}
        each["unit"] = found.unit
        print(json.dumps(found.figures() | each))
        return
    if count := len(found.landmark_errors):
        print(
            f"Landmark error: {found.landmark_error:.4g} on average over {count} point(s); "
            f"median {found.median_landmark_error:.4g}, worst {found.landmark_errors.max():.4g}"
        )
    if found.labels:
        name, worst = min(found.labels.items(), key=lambda item: item[1].dice)
        print(
            f"Dice: {found.dice:.3f} on average over {len(found.labels)} label(s); "
            f"worst {worst.dice:.3f}, label {name}"
        )
    if found.surface_distance is not None:
        print(f"Surface distance: {found.surface_distance:.4g}; Hausdorff {found.hausdorff:.4g}")
    if found.lost_labels:
        print(f"Lost, and left out of the distances: {', '.join(map(str, found.lost_labels))}")
    print(f"Folding: {100 * found.folding:.3g}% of the fixed image")
    if found.inverse_consistency is not None:
        print(f"Inverse consistency: {round(found.inverse_consistency, 9):.3g}")
    unknown = "the transform's own space. For tables of pixels, give --fixed and --moving"
    print(f"Lengths are in {found.unit or unknown}.")


def benchmark(
    cases: Annotated[
        list[Path],
        Argument(help="A table of pairs, an aligned volume to cut up, or images with no truth."),
    ],
    output: Annotated[
        Path, Option("--output", "-o", help="The folder to write. Runs that it holds are kept.")
    ],
    methods: Annotated[
        str | None,
        Option(
            help="Such as learned,mattes:affine,learned+deformable,tuned.safetensors,elastix,peers,"
            "mine.py:function. By default, ours."
        ),
    ] = None,
    trial: Annotated[
        Trial, Option(help="Cut a volume into a stack, or move each image whole.")
    ] = "auto",
    kinds: Annotated[
        str | None,
        Option(help="Of aligned,jitter,rough in a stack, or upright,turned,bent in pairs."),
    ] = None,
    repeats: Annotated[int, Option(min=1, help="Random cases of each kind.")] = 3,
    sections: Annotated[int, Option(min=4, help="The most that a volume is cut into.")] = 64,
    both_ways: Annotated[
        bool, Option("--both-ways", help="Register backwards too, for inverse consistency.")
    ] = False,
    timeout: Annotated[float, Option(help="The seconds after which a run is stopped.")] = 600,
    spacing: shared.Spacing = None,
    units: shared.Units = None,
    overwrite: Annotated[bool, Option("--overwrite", help="Forget earlier runs.")] = False,
    device: shared.DeviceChoice = "auto",
    threads: shared.Threads = None,
) -> None:
    """Compare our methods, other programs and your own on your data."""
    options: dict[str, Any] = locals() | {"spacing": shared.parse_spacing(spacing)}
    from ..report.comparison import groups_of, troubles_of

    if trial == "stack":
        options["cases"] = shared.sections_in(cases)
    with progress_bar() as progress:
        rows = itkcnnreg.benchmark(**options, progress=progress)
    for group in (group for group in groups_of(rows) if group.methods):
        table = group.table()
        widths = [max(map(len, column)) for column in zip(*table, strict=True)]
        lines = ("  ".join(map(str.ljust, row, widths)).rstrip() for row in table)
        print(f"{group.name}:", *lines, sep="\n  ")
    for (method, status, message), names in troubles_of(rows).items():
        print(f"{method}, {len(names)} case(s) {status}: {message}")
    print(f"Wrote {output / 'results.csv'}; open {output / 'report.html'}")
