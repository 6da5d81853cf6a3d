"""What a result needs its user to know, in words, for the page and the terminal alike."""

from dataclasses import replace
from itertools import groupby
from operator import itemgetter
from pathlib import Path

import numpy as np

from ..core.displacement import linear_part
from ..io.record import Record, Section

NO_MATCH = (
    "The sections do not match {}, so they were only aligned with one another, and do not lie in "
    "its space; check the file and both pixel sizes."
)
_POOR_DICE = 0.5
_ADVICE = {
    "stack": {
        "blank": "holds little or no tissue, so it was left as it lay",
        "unmatched": "matches no neighbour, so it was left as it lay",
        "doubtful": "another placement fits nearly as well; check it against its neighbours",
        "mirrored": "lay face down, and was turned over",
        "rescaled": "was scanned at another magnification, which was undone",
        "placed": "your transform was kept, but it disagrees with the neighbouring sections",
    },
    "pair": {
        "blank": "one of the images is blank, so nothing was matched; check the channel and mask",
        "doubtful": "the images are little alike, or another placement fits nearly as well",
    },
    "movie": {
        "empty": "shows little or no marker, so nothing was measured in it",
        "smeared": "is much less sharp than the other frames; its values may mix neighbours",
        "jumped": "lies far from the frames before and after it; check that it belongs here",
        "doubtful": "fits the atlas poorly, or in more than one way, so no label was carried to it",
    },
}
_MOTIONS = {
    "shaking": "a field of view that is still or shakes, so each frame has one affine transform",
    "deforming": "tissue that deforms, so each frame has a smooth field",
    "bending": "a body that bends, so each frame has a pose and a field",
    "wandering": "objects that move on their own, so they were linked from frame to frame",
}
_RULINGS = {
    "followed": "The joint before section(s) {} was doubtful, so the later sections followed.",
    "included": "Included on request, with their own pixels: section(s) {}.",
    "never_left_out": "Section(s) {} were not left out, so there was nothing to include; "
    "to move one, give --place.",
}


def with_reasons(record: Record) -> Record:
    """With a reason for each flag. The verifier gives those of doubts, except in old results."""

    def reason(section: Section) -> str | None:
        if section.status in ("doubtful", "misordered") and section.reason and section.flagged:
            return section.reason
        if section.status == "blank" and record.settings.get("fill"):
            return "holds little or no tissue, so its plane was made up from its neighbours"
        return _ADVICE[record.kind][section.status] if section.flagged else None

    return replace(record, sections=[replace(s, reason=reason(s)) for s in record.sections])


def length(value: float, calibrated: bool) -> str:
    """A physical length with its unit."""
    if not calibrated:
        return f"{value:.3g} px"
    if value >= 1:
        return f"{value:.3g} mm"
    return f"{value * 1e3:.3g} µm" if value >= 1e-3 or value == 0 else f"{value * 1e6:.3g} nm"


def tissue_extent(record: Record) -> str:
    """The tissue's size, in which a wrong spacing shows."""
    planes = [section.plane for section in record.sections if section.holds_tissue]
    if not (record.tissue and planes):
        return ""
    (left, top), (right, bottom) = record.tissue
    sides = right - left + 1, bottom - top + 1, max(planes) - min(planes) + 1
    # A reference volume may count in voxels.
    steps = np.multiply(record.output.spacing, record.canvas.spacing[0] / record.output.spacing[0])
    x, y, z = steps * sides
    if not record.calibrated:
        return f"The tissue spans {sides[0]:.0f} × {sides[1]:.0f} pixels."
    depth = f" × {z:.3g}" if record.thickness_known else ""
    return f"The tissue spans {x:.3g} × {y:.3g}{depth} mm."


def notes(record: Record) -> list[str]:
    """Facts about the whole run."""
    lines = [*_of_reference(record), *record.assumptions]
    if record.missing and record.kind == "movie":
        lines.append(f"Missing from the numbering: {_some(record.missing)} (frames count on).")
    elif record.missing:
        kept = np.ptp([section.plane for section in record.sections]) >= len(record.sections)
        fate = "kept as a gap in z" if kept else "z is not spaced by the numbers, which are uneven"
        lines.append(f"Missing from the numbering: {_some(record.missing)} ({fate}).")
    used = {Path(file).name for file in record.settings.get("labels", ())}
    if skipped := [name for name in record.skipped if name not in used]:
        lines.append(f"Skipped, as they are not images: {_some(skipped)}.")
    if motion := record.settings.get("motion"):
        lines.append(f"The motion is {motion}: {_MOTIONS[motion]}. --motion overrides this.")
    if record.kind == "movie" and not record.settings["labelled"]:
        lines.append("With no labels, the movie was only stabilised; --labels auto gives traces.")
    if record.validation and record.validation["dice"]["tracked"] < _POOR_DICE:
        lines.append("Tracking and your held-out labels disagree, so do not trust the traces yet.")
    unscaled = not (record.guided or (record.calibrated and record.thickness_known))
    if record.kind == "stack" and unscaled:
        unknown = "section thickness" if record.calibrated else "pixel size"
        example = "--spacing 5um,5um,20um"
        lines.append(f"The {unknown} is unknown, so the volume is not to scale; give {example}.")
    for status, words in (("excluded", "Excluded"), ("placed", "Placed by your own transform")):
        if chosen := [k for k, section in enumerate(record.sections) if section.status == status]:
            lines.append(f"{words}: section(s) {_some(chosen)}.")
    if accepted := [k for k, section in enumerate(record.sections) if section.accepted]:
        which = f"section(s) {_some(accepted)}" if record.kind == "stack" else "this result"
        lines.append(f"Accepted by you, and so not flagged: {which}.")
    for setting, words in _RULINGS.items():
        if ruled := record.settings.get(setting):
            lines.append(words.format(_some(ruled)))
    parts = enumerate(map(linear_part, record.transforms if record.kind == "stack" else ()))
    if turned := [index for index, matrix in parts if np.linalg.det(matrix) < 0]:
        lines.append(f"Turned over: section(s) {_some(turned)}.")
    if record.settings.get("symmetric"):
        lines.append(
            "The sections are nearly symmetric, so the images cannot tell if one lies face down; "
            "finish --flip turns any that you know of."
        )
    for factor, run in groupby(record.settings.get("rescans", ()), itemgetter(1)):
        lines.append(
            f"Section(s) {runs([index for index, _ in run])} were scanned at {factor:.2f} times "
            "the magnification of the others, and were rescaled; --no-rescale keeps their size."
        )
    if record.settings.get("marks"):
        lines.append("Marks that stay put in the frame, such as a scale bar, were not matched on.")
    if record.filled:
        lines.append(filled_note(record))
    if record.settings.get("even"):
        lines.append("The staining was evened out, so values no longer compare between sections.")
    if record.kind == "movie" and motion in (None, "bending") and not record.settings["spots"]:
        lines.append(
            "Frames were matched as images, not by their spots; check labels that are alike."
        )
    if record.kind == "movie" and record.dimension == 3 and record.calibrated:
        lines += [] if record.thickness_known else ["The z step is unknown; give --spacing z=2um."]
    if astray := record.settings.get("mislabelled"):
        lines.append(f"Labels that miss the marker were ignored, in frame(s) {_some(astray)}.")
    if untracked := record.settings.get("untracked"):
        lines.append(f"Labels that the atlas lacks stay in their own frames: {_some(untracked)}.")
    slow = max(section.kept_motion for section in record.sections)
    if slow > 2 * min(record.canvas.spacing) and not (record.thickness_known or record.split):
        lines.append("If these are time points and not sections, give --drift remove.")
    return lines


def _of_reference(record: Record) -> list[str]:
    if not (volume := record.settings.get("reference_volume")):
        return []
    if not volume["matched"]:
        return [NO_MATCH.format(volume["name"])]
    axes = np.reshape(volume["grid"]["direction"], (3, 3))
    along = np.abs(record.output.axes[:, 2] @ axes)
    tilt, plane = np.degrees(np.arccos(min(along.max(), 1))), ("y-z", "x-z", "x-y")[along.argmax()]
    lines = [
        f"The output lies in the space of {volume['name']}, at {tilt:.0f}° to its {plane} plane."
    ]
    for scale, way in zip(volume.get("scales", ()), ("in their planes", "along z"), strict=False):
        if abs(scale - 1) > 0.02:
            lines.append(f"The sections were scaled by {scale:.2f} {way} to fit it.")
    if volume["mirrored"]:
        lines.append("Its mirror image fits as well, so left and right may be swapped.")
    elif record.output.mirrored:
        lines.append("They fit its mirror image: they run backwards, or were scanned from behind.")
    return lines


def filled_note(record: Record) -> str:
    """Planes and sections count apart where the numbering has gaps."""
    owners = {section.plane: index for index, section in enumerate(record.sections)}
    planes = [each["plane"] for each in record.filled]
    named = [f"{p} (section {owners[p]})" if owners.get(p, p) != p else p for p in planes]
    return f"Made up from their neighbours, and so no data: plane(s) {_some(named)}."


def runs(indices: list[int]) -> str:
    """As the commands take them: 3, 7-9."""
    groups = groupby(enumerate(indices), lambda each: each[1] - each[0])
    parts = ([index for _, index in group] for _, group in groups)
    return _some([f"{part[0]}-{part[-1]}" if len(part) > 1 else part[0] for part in parts])


def _some(items: list) -> str:
    rest = f" and {len(items) - 8} more" if len(items) > 8 else ""
    return ", ".join(map(str, items[:8])) + rest
