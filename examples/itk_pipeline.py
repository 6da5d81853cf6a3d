"""Register `itk` images, and resample with the result in an `itk` pipeline.

python itk_pipeline.py FIXED MOVING MOVED.mha
"""

import sys

import itk

import itkcnnreg

fixed, moving = (itk.imread(path, itk.F) for path in sys.argv[1:3])
result = itkcnnreg.register(fixed, moving)
moved = itk.resample_image_filter(
    moving,
    transform=itkcnnreg.to_itk(result.transform),
    use_reference_image=True,
    reference_image=fixed,
)
itk.imwrite(moved, sys.argv[3])
