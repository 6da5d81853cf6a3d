"""Let the network find the pose, then finish with your own SimpleITK registration.

python learned_then_mattes.py FIXED MOVING TRANSFORM.tfm
"""

import sys

import SimpleITK as sitk

import itkcnnreg

fixed, moving = (sitk.Cast(itkcnnreg.read_image(path), sitk.sitkFloat32) for path in sys.argv[1:3])
transform = itkcnnreg.register(fixed, moving).transform

# The short form of the rest is register(fixed, moving, method="mattes", initial=transform).
pixel = min(fixed.GetSpacing())
method = sitk.ImageRegistrationMethod()
method.SetMetricAsMattesMutualInformation(32)
method.SetOptimizerAsRegularStepGradientDescent(0.2 * pixel, 0.005 * pixel, 100)
method.SetOptimizerScalesFromPhysicalShift()
method.SetInitialTransform(transform, inPlace=True)
method.Execute(fixed, moving)
sitk.WriteTransform(transform, sys.argv[3])
