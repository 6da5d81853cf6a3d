"""What a result needs its user to know, in words, for the page and the terminal alike."""

from ..io.record import Record

_ADVICE = {
    "stack": {
        "blank": "holds little or no tissue, so it was left as it lay",
        "unmatched": "matches no neighbour, so it was left as it lay",
        "doubtful": "another placement fits nearly as well; check it against the section before",
    },
    "pair": {
        "blank": "one of the images is blank, so nothing was moved",
        "doubtful": "the images are little alike, or another placement fits nearly as well",
    },
    "movie": {
        "empty": "shows little or no marker, so nothing was measured in it",
        "smeared": "is much less sharp than the other frames; its values may mix neighbours",
        "doubtful": "fits the atlas poorly, or in more than one way, so nothing was measured in it",
    },
}


def advice(record: Record, status: str) -> str:
    return _ADVICE[record.kind][status]


def length(value: float, calibrated: bool) -> str:
    """A physical length with its unit."""
    if not calibrated:
        return f"{value:.3g} px"
    if value >= 1:
        return f"{value:.3g} mm"
    return f"{value * 1e3:.3g} µm" if value >= 1e-3 or value == 0 else f"{value * 1e6:.3g} nm"


def notes(record: Record) -> list[str]:
    """Facts about the whole run."""
    lines = []
    if record.missing and record.kind == "movie":
        lines.append(f"Missing from the numbering: {_some(record.missing)} (frames count on).")
    elif record.missing:
        kept = record.output.size[2] > len(record.sections)
        fate = "kept as a gap in z" if kept else "z is not spaced by the numbers, which are uneven"
        lines.append(f"Missing from the numbering: {_some(record.missing)} ({fate}).")
    if record.skipped:
        lines.append(f"Skipped, as they are not images: {_some(record.skipped)}.")
    if record.kind == "stack" and not (record.calibrated and record.thickness_known):
        unknown = "section thickness" if record.calibrated else "pixel size"
        example = "--spacing 5um,5um,20um"
        lines.append(f"The {unknown} is unknown, so the volume is not to scale; give {example}.")
    if untracked := record.settings.get("untracked"):
        lines.append(f"Labels that the atlas lacks stay in their own frames: {_some(untracked)}.")
    slow = max(section.kept_motion for section in record.sections)
    if slow > 2 * min(record.canvas.spacing):
        lines.append(
            f"Slow motion of up to {length(slow, record.calibrated)} was kept as the specimen's "
            "shape; for a time lapse, give --drift remove."
        )
    return lines


def _some(items: list[float] | list[str]) -> str:
    rest = f" and {len(items) - 8} more" if len(items) > 8 else ""
    return ", ".join(map(str, items[:8])) + rest
