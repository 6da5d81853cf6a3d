"""Label a 2D or 3D image from an atlas, using nothing but SimpleITK on the result.

python carry_atlas_labels.py IMAGE ATLAS ATLAS_LABELS OUTPUT
"""

import sys

import SimpleITK as sitk

import itkcnnreg

image, atlas = (itkcnnreg.read_image(path) for path in sys.argv[1:3])
labels = itkcnnreg.read_image(sys.argv[3], labels=True)
result = itkcnnreg.register(image, atlas, deformable=True)
print(f"{result.status}, with confidence {result.confidence:.2f}")
sitk.WriteImage(sitk.Resample(labels, image, result.transform, sitk.sitkLabelLinear), sys.argv[4])
