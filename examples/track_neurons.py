"""Track neurons through a movie from its first frame, and list them by how much they fire.

python track_neurons.py MOVIE LABELS FOLDER [MODEL]
"""

import sys

import numpy as np

import itkcnnreg

movie, labels, folder, *model = sys.argv[1:]
result = itkcnnreg.track(movie, atlas=0, labels=labels, model=model)
result.save(folder)

swings = {}
for label in np.unique(result.traces["label"]):
    ratio = result.trace(label)  # NaN where the neuron was lost
    low, high = np.nanpercentile(ratio, [10, 90])
    swings[label] = (high - low) / low
for label in sorted(swings, key=swings.get, reverse=True):
    print(f"neuron {label}: ΔR/R {swings[label]:.2f}")
print("frames to check:", result.flagged)
