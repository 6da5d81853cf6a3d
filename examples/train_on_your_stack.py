"""Fine-tune the default model on a raw stack, and align the stack with it.

python train_on_your_stack.py SECTIONS FOLDER STEPS
"""

import sys
from pathlib import Path

import itkcnnreg

sections, folder, steps = Path(sys.argv[1]), Path(sys.argv[2]), int(sys.argv[3])

# Training learns most from neighbours whose true pose it knows, so align them first.
aligned = itkcnnreg.align_stack(sections).resample()
model = itkcnnreg.train_rigid(aligned, folder / "tuned.safetensors", steps=steps)
print(model.training["curve"][-1])
itkcnnreg.align_stack(sections, model=model).save(folder / "result")
