"""What every result does before it reads its input again: make sure that it is the same."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
from scipy import ndimage as ndi

from ..core.geometry import Grid
from ..errors import InputError
from ..io.record import Record
from ..io.series import Source
from ..io.sources import fingerprinted, found, has_changed


class Result:
    def __init__(self, record: Record, opened: bool) -> None:
        """`opened` says that the input is at hand, as the result has just been made from it."""
        if opened and not record.inputs:
            record = replace(record, inputs=fingerprinted(record.files()))
        self.record, self._opened = record, {"moving", "fixed"} if opened else set()

    def __repr__(self) -> str:
        record, unit = self.record, "frames" if self.record.kind == "movie" else "sections"
        counts = Counter(section.status for section in record.sections).most_common()
        statuses, size = (
            ", ".join(f"{n} {status}" for status, n in counts),
            "×".join(map(str, record.output.size)),
        )
        return f"<{type(self).__name__}: {len(record.sections)} {unit} ({statuses}) on {size}>"

    def _open(self, role: str) -> tuple[Sequence[Source], Sequence[Grid]]:
        """Open the files that the record names, and say what they hold."""
        raise NotImplementedError

    def _beside(self, volume: Path) -> Iterator[tuple[int, np.ndarray, np.ndarray]]:
        """A section's index, and a part of the output as it comes out now and as it was saved."""
        raise NotImplementedError

    def _check_sources(self, role: str = "moving") -> None:
        """Have the moving images, or a pair's fixed one, open from where they lie unchanged."""
        record, errors = self.record, []
        inputs = record.sought(role)
        if role in self._opened:
            found(inputs)
            return
        if role == "moving" and not all(section.source.path for section in record.sections):
            raise InputError(
                "this result was made from images in memory; pass them to resample or apply, "
                "or give a stack's files with --source"
            )
        hashed = all(each.sha256 for each in inputs.values())
        # With no hashes to go by, each set of places is tried against the saved output.
        for k in range(1 if hashed else max(len(each.places) for each in inputs.values())):
            rest = {p: i._replace(places=i.places[k:] or i.places) for p, i in inputs.items()}
            try:
                self.record = record.relocated(places := found(rest))
                wanted = [s.grid for s in record.sections] if role == "moving" else [record.canvas]
                _check_sizes(*self._open(role), wanted)
                if not hashed and role == "moving" and (volume := record.saved_image()):
                    self._check_pixels(volume)
                known = self.record.inputs | fingerprinted(places.values())
                self.record = replace(self.record, inputs=known)
                self._opened.add(role)
                return
            except InputError as error:
                self.record = record
                errors.append(error)
        raise errors[0]

    def _check_pixels(self, volume: Path) -> None:
        for index, *pair in self._beside(volume):
            channels = min(each.shape[-1] for each in pair)
            now, saved = (np.nan_to_num(each[..., :channels].astype(np.float32)) for each in pair)
            slack = 1e-4 * np.ptp(saved) if pair[1].dtype.kind == "f" else 1
            # Rounding may differ between machines: by a level, or along an edge.
            if now.shape != saved.shape or (
                ndi.minimum_filter(abs(now - saved).max(-1) > slack, 2, axes=(-2, -1)).any()
            ):
                path = str(self.record.sections[index].source.path)
                raise has_changed(path, f"it no longer gives {volume}")


def _check_sizes(sources: Sequence[Source], grids: Sequence[Grid], wanted: list[Grid]) -> None:
    if len(grids) != len(wanted):
        raise has_changed(str(sources[0].path), f"{len(grids)} images, and were {len(wanted)}")
    for source, *pair in zip(sources, grids, wanted, strict=True):
        now, before = ("×".join(map(str, grid.size)) for grid in pair)
        if now != before:
            raise has_changed(str(source.path), f"it is {now}, and was {before}")
