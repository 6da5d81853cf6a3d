"""Mix a learned stage, your own SimpleITK method and your own MONAI network, in 2D or 3D.

python mixed_pipeline.py FIXED MOVING OUTPUT_FOLDER [VOXELMORPH.safetensors]
"""

import sys

import SimpleITK as sitk
from monai.networks.nets import VoxelMorph
from safetensors.torch import load_file

import itkcnnreg
from itkcnnreg.stages import Deformable, Learned

fixed = itkcnnreg.read_image(sys.argv[1])
dimension, pixel = fixed.GetDimension(), min(fixed.GetSpacing())

# It starts from its own transform, and finds what the stages before it have left.
affine = sitk.AffineTransform(dimension)
affine.SetCenter(fixed.TransformContinuousIndexToPhysicalPoint([n / 2 for n in fixed.GetSize()]))
method = sitk.ImageRegistrationMethod()
method.SetInitialTransform(affine)
method.SetMetricAsCorrelation()
method.SetOptimizerAsRegularStepGradientDescent(pixel, 0.01 * pixel, 100, 0.5, 1e-9)
method.SetOptimizerScalesFromPhysicalShift()

# Without weights it moves almost nothing, and the optimisation after it does the work.
network = VoxelMorph(spatial_dims=dimension)
if len(sys.argv) > 4:
    network.load_state_dict(load_file(sys.argv[4]))

result = itkcnnreg.register(*sys.argv[1:3], stages=[Learned(), method, Deformable(network)])
result.save(sys.argv[3])
print(result)
