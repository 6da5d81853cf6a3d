"""The first reading of a series: its marks, and where each section's tissue lies."""

from collections import deque
from collections.abc import Callable, Iterator, Mapping

import numpy as np

from ..core.foreground import Foreground, Mask, find_foreground
from ..core.overlays import Overlays, find_overlays
from ..io.series import Series
from ..progress import Progress, counted
from ..workers import Workers, here, readers

_SAMPLES = 7  # sections in which marks are looked for


def locate_tissue(
    series: Series,
    channel: int | None,
    ignore_marks: bool,
    masks: Mapping[int, Mask],
    progress: Progress,
) -> tuple[Series, list[Foreground], bool]:
    """The sections without hot pixels or marks, their foregrounds, and whether they had marks."""
    locator = Locator(series, channel, ignore_marks)
    for _ in locator.run(masks, progress, here):
        pass
    return locator.clean, locator.foregrounds, locator.had_marks


class Locator:
    """Finds the tissue of one section after another, so that other work can follow closely."""

    def __init__(self, series: Series, channel: int | None, ignore_marks: bool) -> None:
        self._series, self._channel = series.in_usual_steps(), channel
        chosen = np.unique(np.linspace(0.07, 0.93, _SAMPLES * ignore_marks) * len(series) // 1)
        self._overlays = find_overlays([series[int(index)] for index in chosen], channel)
        self.had_marks = bool(self._overlays.masks)
        self.foregrounds: list[Foreground] = []
        self._changes: list[Callable | None] = []

    @property
    def clean(self) -> Series:
        """All sections without hot pixels or marks, once they have been run through."""
        return self._series.mapped(self._changes)

    def run(
        self, masks: Mapping[int, Mask], progress: Progress, workers: Workers
    ) -> Iterator[tuple[Series, Foreground]]:
        """Each clean section, which need not be read again, and its foreground."""
        count, held = len(self._series), deque[Series]()

        def call(index: int) -> tuple:
            held.append(self._series.handed([index], workers))
            return held[-1], self._overlays, self._channel, masks.get(index)

        answers = readers(workers)(_foreground, map(call, range(count)))
        for found, changed in counted(answers, "Reading", count, progress):
            self.foregrounds.append(found)
            self._changes.append(self._overlays.removed if changed else None)
            yield held.popleft().mapped(self._changes[-1:]), found


def _foreground(
    section: Series, overlays: Overlays, channel: int | None, mask: Mask | None
) -> tuple[Foreground, bool]:
    """Also whether anything had to be removed from it."""
    clean = overlays.removed(image := section[0])
    return find_foreground(clean, channel, mask), clean is not image
