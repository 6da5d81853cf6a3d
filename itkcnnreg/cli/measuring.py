"""The commands that measure against known truth: evaluate and benchmark."""

import json
import math
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import itkcnnreg

from . import arguments as shared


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
        each = {"landmark_errors": found.landmark_errors.tolist(), "labels": labels}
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
    print("Lengths are in mm, or in pixels if the images have no pixel size.")
