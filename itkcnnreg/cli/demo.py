"""The demo: align a generated specimen and compare the result with the truth."""

from pathlib import Path
from typing import Annotated

from typer import Option

import itkcnnreg

from ..io.staging import check_target
from .arguments import OutputFolder, Overwrite
from .terminal import progress_bar, summarise

_PIXEL, _THICKNESS = 0.002, 0.008  # mm


def demo(
    output: OutputFolder = Path("demo"),
    seed: Annotated[int, Option(min=0, help="Another seed gives other slides.")] = 0,
    overwrite: Overwrite = False,
) -> None:
    """Align a generated specimen, offline, and print the error against its known truth."""
    import SimpleITK as sitk

    from ..synthetic.sectioning import mount
    from ..synthetic.specimen import larva

    check_target(output, overwrite=overwrite, inputs=[], folder=True)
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
    summarise(stack.record, output, "nii.gz")
