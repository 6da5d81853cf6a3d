"""Raw sections into a reference volume, and a picture of that volume on some of the slides.

python into_a_reference.py SECTIONS VOLUME FOLDER [X_UM Y_UM Z_UM]

The voxel size is for a volume whose file states none. The sections need no pixel size.
"""

import sys

import numpy as np
import SimpleITK as sitk
from PIL import Image, ImageOps

import itkcnnreg

sections, file, folder, *voxel = sys.argv[1:]
volume = itkcnnreg.read_image(file)
if voxel:
    volume.SetSpacing([float(size) / 1000 for size in voxel])
stack = itkcnnreg.align_stack(sections, reference_volume=volume, transform="affine")
stack.save(folder)
if not stack.in_reference:
    sys.exit(f"{sections} do not match {file}")
x, _, z = stack.record.output.spacing
print(f"{stack}, with pixels of {x * 1000:.0f} µm and planes {z * 1000:.0f} µm apart")

# An atlas's labels would come back onto the slides in the same way.
on_slides = sitk.GetArrayFromImage(stack.resample(volume, inverse=True, labels=False))
columns = []
for index in np.linspace(0, len(on_slides) - 1, 10)[1:-1].round().astype(int):
    slide = Image.open(stack.sections[index].source.path).convert("RGB")
    plane = on_slides[index, : slide.height, : slide.width]
    plane = np.uint8(255 * (plane / (np.quantile(plane, 0.995) or 1)).clip(0, 1))
    grey = np.asarray(slide.convert("L"), float)
    stain = np.abs(grey - np.median(grey[:, 0]))
    stain = np.uint8(255 * (stain / (np.quantile(stain, 0.995) or 1)).clip(0, 1))
    pictures = slide, Image.fromarray(plane), Image.fromarray(np.dstack([stain, plane, stain]))
    columns.append(np.vstack([ImageOps.pad(each.convert("RGB"), (240, 180)) for each in pictures]))
Image.fromarray(np.hstack(columns)).save(f"{folder}/on_slides.png")
