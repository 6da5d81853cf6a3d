"""The command that measures a stack's alignment."""

import json
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import itkcnnreg

from .arguments import Channel, sections_in
from .terminal import progress_bar


def score(
    stack: Annotated[list[Path], Argument(help="A stack file, a folder of sections or a result.")],
    channel: Channel = None,
    as_json: Annotated[bool, Option("--json", help="Print every figure as JSON.")] = False,
) -> None:
    """Measure how well a stack is aligned, without ground truth."""
    with progress_bar() as progress:
        found = itkcnnreg.score(sections_in(stack), channel=channel, progress=progress)
    measures = {"mse": found.mse, "ncc": found.ncc}
    if as_json:
        figures = {
            name: {
                "mean": each.mean,
                "mean_without_outliers": each.mean_without_outliers,
                "outliers": each.outliers,
                "values": each.values.tolist(),
            }
            for name, each in measures.items()
        }
        error = found.error if len(found.unplaced) <= len(found.mse.values) else None
        jumps = [jump._asdict() for jump in found.jumps]
        unsure = {"unplaced": found.unplaced, "doubtful": found.doubtful}
        print(json.dumps({"error": error, "jumps": jumps} | unsure | figures))
        return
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
