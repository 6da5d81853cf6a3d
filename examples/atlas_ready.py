"""From raw colour scans of coronal sections to a volume and a mask that an atlas tool takes.

python atlas_ready.py SECTIONS FOLDER PIXEL_UM THICKNESS_UM
"""

import sys

import nibabel

import itkcnnreg

sections, folder, pixel, thickness = sys.argv[1:]
spacing = float(pixel) / 1000, float(pixel) / 1000, float(thickness) / 1000
stack = itkcnnreg.align_stack(sections, spacing=spacing)
unusable = [k for k in stack.flagged if stack.sections[k].status == "unmatched"]
stack.finish(
    exclude=unusable, crop="tissue", orientation="coronal", fill="linear", even=True, grey=True
).save(folder)

grey, mask = (nibabel.load(f"{folder}/{name}.nii.gz") for name in ("grey", "mask"))
cubic_mm = mask.get_fdata().sum() * spacing[0] * spacing[1] * spacing[2]
print(f"axes {''.join(nibabel.aff2axcodes(grey.affine))}, {cubic_mm:.3g} mm³ of tissue")
