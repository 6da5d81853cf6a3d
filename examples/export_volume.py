"""Align sections of 5 µm pixels, 20 µm apart, into NIfTI and MHA, and read one back with nibabel.

python export_volume.py SECTIONS FOLDER
"""

import sys
from pathlib import Path

import nibabel

import itkcnnreg

sections, folder = map(Path, sys.argv[1:])
stack = itkcnnreg.align_stack(sections, spacing=(0.005, 0.005, 0.02))
stack.save(folder)
itkcnnreg.write_image(folder / "volume.mha", stack.resample())

volume = nibabel.load(folder / "aligned.nii.gz")
print("voxels:", volume.shape, "of", *volume.header.get_zooms(), "mm")
print("to check:", [stack.sections[index].source.name for index in stack.flagged])
