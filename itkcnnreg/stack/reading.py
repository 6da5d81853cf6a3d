"""The first reading of a series: what must not steer the matching, and where the tissue lies."""

from itertools import repeat

import numpy as np

from ..io.series import OVERVIEW, Series
from ..preprocess.fixtures import find_fixtures
from ..preprocess.survey import Survey, survey
from ..progress import Progress, counted
from ..workers import Workers, here

_SAMPLES = 7


def for_matching(
    series: Series, channel: int | None, ignore_marks: bool, side: int = OVERVIEW
) -> tuple[Series, bool]:
    """Reduced if it is large, and without hot pixels or marks; and whether it had any marks."""
    series = series.overview(side)
    chosen = np.unique(np.linspace(0.07, 0.93, _SAMPLES * ignore_marks) * len(series) // 1)
    fixtures = find_fixtures([series[int(index)] for index in chosen], channel)
    if not fixtures.masks and series.dtype.itemsize == 1:
        return series, False
    return series.mapped(repeat(fixtures.removed)), bool(fixtures.masks)


def survey_all(
    series: Series, channel: int | None, progress: Progress, workers: Workers = here
) -> list[Survey]:
    calls = ((series.take([index]), channel) for index in range(len(series)))
    return list(counted(workers(_survey, calls), "Reading", len(series), progress))


def _survey(section: Series, channel: int | None) -> Survey:
    return survey(section[0], channel)
