"""The demo: align or track a generated specimen, and compare the result with the truth."""

from pathlib import Path
from typing import Annotated

from typer import Option

import itkcnnreg

from ..io.staging import check_target
from .arguments import OutputFolder, Overwrite
from .terminal import progress_bar, summarise, summarise_traces

_PIXEL, _THICKNESS = 0.002, 0.008  # mm


def demo(
    output: OutputFolder = Path("demo"),
    worm: Annotated[bool, Option("--worm", help="Track neurons through a movie instead.")] = False,
    seed: Annotated[int, Option(min=0, help="Another seed gives another specimen.")] = 0,
    overwrite: Overwrite = False,
) -> bool:
    """Align a generated specimen, offline, and print the error against its known truth."""
    check_target(output, overwrite=overwrite, inputs=[], folder=True)
    return (_movie if worm else _stack)(output, seed, overwrite)


def _movie(output: Path, seed: int, overwrite: bool) -> bool:
    import numpy as np
    import SimpleITK as sitk

    from ..synthetic.worm import Worm

    with progress_bar() as progress:
        progress("Filming a worm", 0, 1)
        worm = Worm.crawling(seed=seed)
        first = worm.labels(0)
        result = itkcnnreg.track(
            worm.movie(), atlas=0, labels=first, spacing=worm.spacing, progress=progress
        )
        result.save(output, overwrite=overwrite, progress=progress)
    later = range(1, len(worm))
    before = np.mean([worm.dice(k, first) for k in later])
    after = np.mean([worm.dice(k, sitk.GetArrayFromImage(result.labels(k))) for k in later])
    error = np.nanmedian(np.abs(result.traces["ratio"] / worm.activity.ravel() - 1))
    print(f"Dice against the true neurons: {before:.2f} before and {after:.2f} after tracking.")
    print(f"The median error of green over red is {error:.1%}.")
    summarise_traces(result)
    return summarise(result.record, output, "nii.gz")


def _stack(output: Path, seed: int, overwrite: bool) -> bool:
    import SimpleITK as sitk

    from ..synthetic.sectioning import mount
    from ..synthetic.specimen import larva

    with progress_bar() as progress:
        progress("Cutting a specimen", 0, 1)
        slides = mount(larva(seed=seed), angle=180, shift=25, damaged=True, seed=seed)
        spacing = _PIXEL, _PIXEL, _THICKNESS
        stack = itkcnnreg.align_stack(slides.images, spacing=spacing, progress=progress)
        stack.save(output, overwrite=overwrite, progress=progress)
    print("Error in pixels   between neighbours   from the true shape   lost joints")
    as_laid = [sitk.Euler2DTransform()] * len(slides.images)
    for name, transforms in (("before", as_laid), ("after", stack.transforms)):
        errors = slides.errors(transforms, _PIXEL)
        print(f"{name:>15} {errors.joint:20.2f} {errors.shape:21.2f} {errors.lost:13}")
    return summarise(stack.record, output, "nii.gz")
