"""The first reading of a series: what must not steer the matching, and where the tissue lies."""

import numpy as np

from ..io.series import Series
from ..preprocess.fixtures import find_fixtures
from ..preprocess.survey import Survey, survey
from ..progress import Progress, counted

_SAMPLES = 7


def without_fixtures(series: Series, channel: int | None) -> Series:
    chosen = np.unique(np.linspace(0.07, 0.93, _SAMPLES) * len(series) // 1).astype(int)
    fixtures = find_fixtures([series[int(index)] for index in chosen], channel)
    if not fixtures.masks and series.dtype.itemsize == 1:
        return series
    return series.mapped(lambda _, image: fixtures.removed(image))


def survey_all(series: Series, channel: int | None, progress: Progress) -> list[Survey]:
    return [survey(image, channel) for image in counted(series, "Reading", len(series), progress)]
