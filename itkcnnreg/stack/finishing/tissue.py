"""A section's tissue: how strong it is at each pixel, and where it ends."""

import numpy as np
import SimpleITK as sitk
from scipy import ndimage as ndi

from ...core.foreground import Foreground
from ...core.grey import to_grey

_FAINTEST = 0.22  # of the tissue's mean contrast
_HOLES = 0.05  # of the tissue: smaller ones are pale tissue


def scanned(found: Foreground) -> np.ndarray:
    """False on padding."""
    x, y = map(np.arange, found.grid.size)
    return found.scan.holds(x, y, margin=1.5) if found.scan else np.ones((len(y), len(x)), bool)


def density(image: sitk.Image, found: Foreground, dark: bool, full: bool = False) -> np.ndarray:
    """Grey, bright on zero. `full` says that no background shows, so the palest tissue is zero."""
    grey, valid = to_grey(image, found.channel), scanned(found)
    if full:
        signal = grey - np.quantile(grey[valid][::7], 0.998 if dark else 0.002)
    else:
        signal = grey - found.background_at(*map(np.arange, found.grid.size))
    return (np.maximum(-signal if dark else signal, 0) * valid).astype(np.float32)


def outline_mask(signal: np.ndarray, found: Foreground) -> np.ndarray:
    """Without specks and fibres, which are much thinner than the tissue."""
    if not found.area:
        return np.zeros(signal.shape, bool)
    side = np.sqrt(found.area / np.prod(found.grid.spacing))
    smooth = ndi.gaussian_filter(signal, max(side / 250, 0.6))
    rough = smooth > _FAINTEST * found.mass / found.area
    thin = int(max(side / 40, 3)) | 1
    core = ndi.maximum_filter(ndi.minimum_filter(rough, thin), thin + 2)
    holes, _ = ndi.label(~(mask := rough & core))
    small = np.bincount(holes.ravel()) < _HOLES * mask.sum()
    small[np.concatenate([holes[0], holes[-1], holes[:, 0], holes[:, -1]])] = False
    return mask | small[holes]
