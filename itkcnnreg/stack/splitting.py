"""Cutting slides that hold several sections into a series, in reading order."""

from collections import Counter

import numpy as np
from scipy import ndimage as ndi

from ..core.foreground import find_foreground
from ..io.series import Series
from ..io.stored import Box
from ..progress import Progress, counted
from .tissue import density

_SIDE = 768  # pixels at most, on which a slide is looked at
_FAINTEST = 0.22  # of the tissue's mean contrast
_JOINED = 0.1  # of a section's width: pieces that lie closer belong together
_SCRAP = 0.1  # of the area of the slide's largest section: smaller pieces are not one themselves
_MARGIN = 0.15  # of a section's width


def split_slides(slides: Series, channel: int | None, progress: Progress) -> Series:
    """A slide with no tissue stays one blank section."""
    indices = counted(range(len(slides)), "Splitting", len(slides), progress)
    boxes = [_sections_on(slides.take([k]), channel) for k in indices]
    series = slides.cut(
        [(k, part, box) for k, own in enumerate(boxes) for part, box in enumerate(own, 1)]
    )
    ((usual, _),) = Counter(map(len, boxes)).most_common(1)
    pairs = zip(slides.sources, boxes, strict=True)
    others = [f"{len(own)} on {source.name}" for source, own in pairs if len(own) != usual]
    but = f", but {', '.join(others[:8])}{' and others' * (len(others) > 8)}" * bool(others)
    series.assumptions.append(
        f"{usual} section(s) were found on each slide{but}; they were taken in reading order, at "
        "equal distances."
    )
    series.skipped = slides.skipped
    return series


def _sections_on(slide: Series, channel: int | None) -> list[Box]:
    image, size = slide.overview(_SIDE)[0], slide.grids[0].size
    found = find_foreground(image, channel)
    if not found.area or found.fills_frame:
        return [(0, 0, size[0], size[1])]
    signal = ndi.gaussian_filter(density(image, found, found.dark), 1)
    tissue = ndi.binary_fill_holes(ndi.binary_opening(signal > _FAINTEST * found.mass / found.area))
    if not tissue.any():
        return [(0, 0, size[0], size[1])]
    width = np.sqrt(np.bincount(ndi.label(tissue)[0][tissue]).max())
    groups, _ = ndi.label(ndi.distance_transform_edt(~tissue) <= _JOINED * width / 2)
    areas, spans = np.bincount(groups[tissue])[1:], ndi.find_objects(groups * tissue)
    boxes = np.array([(x.start, y.start, x.stop, y.stop) for y, x in spans], float)
    whole = areas >= _SCRAP * areas.max()
    boxes, scraps = boxes[whole], boxes[~whole & (areas > areas.max() / 200)]
    for scrap in scraps:  # such as a limb, or a flap that came loose
        if (gaps := _gaps(boxes, scrap).max(1)).min() < width / 3:
            near = boxes[gaps.argmin()]
            near[:] = *np.minimum(near, scrap)[:2], *np.maximum(near, scrap)[2:]
    factors = np.divide(image.GetSpacing(), slide.grids[0].spacing)
    wider = np.array([_with_margin(boxes, k, _MARGIN * width) for k in _reading_order(boxes)])
    corners = np.rint(wider * np.tile(factors, 2)).clip(0, size * 2).astype(int)
    return [*map(tuple, corners.tolist())]


def _gaps(boxes: np.ndarray, box: np.ndarray) -> np.ndarray:
    """(n, 2): along x and y, negative where they overlap."""
    return np.maximum(boxes[:, :2] - box[2:], box[:2] - boxes[:, 2:])


def _with_margin(boxes: np.ndarray, index: int, margin: float) -> np.ndarray:
    """Which takes in no more than half the way to any other."""
    box, margins = boxes[index], np.full(4, margin)
    for other, gaps in zip(boxes, _gaps(boxes, box), strict=True):
        if 0 < gaps.max() < 2 * margin:
            side = (axis := gaps.argmax()) + 2 * (other[axis] > box[axis])
            margins[side] = min(margins[side], gaps.max() / 2)
    return box + margins * [-1, -1, 1, 1]


def _reading_order(boxes: np.ndarray) -> list[int]:
    """A row goes on for as long as the next section, however it climbs, lies beside the last."""
    rows: list[list[int]] = []
    middles = (boxes[:, 1] + boxes[:, 3]) / 2
    for k in np.argsort(boxes[:, 0] + boxes[:, 2]).tolist():
        shares = [-_gaps(boxes[row[-1:]], boxes[k])[0, 1] for row in rows]
        heights = [np.diff(boxes[[row[-1], k], 1::2]).min() for row in rows]
        beside = np.divide(shares, heights)
        if beside.max(initial=0) > 0.4:
            rows[beside.argmax()].append(k)
        else:
            rows.append([k])
    return [k for row in sorted(rows, key=lambda row: middles[row].mean()) for k in row]
