"""Start from a classical result, and let the network improve on it without searching again.

python chamfer_then_learned.py FIXED MOVING TRANSFORM.tfm
"""

import sys

import SimpleITK as sitk

import itkcnnreg

fixed, moving, output = sys.argv[1:]
start = itkcnnreg.register(fixed, moving, method="chamfer", refine=False).transform
result = itkcnnreg.register(fixed, moving, initial=start, search=False)
sitk.WriteTransform(result.transform, output)  # it includes the start
