import numpy as np
import pytest

import itkcnnreg
from itkcnnreg.stack.neighbours import near_pairs
from itkcnnreg.stages.learned import Correlation
from itkcnnreg.synthetic.sectioning import mount


@pytest.fixture
def searched(monkeypatch):
    """The number of pairs in each search."""
    counts, search = [], Correlation._search
    monkeypatch.setattr(Correlation, "_search", lambda s, p: counts.append(len(p)) or search(s, p))
    return counts


def test_clear_joints_spare_most_searches_and_change_nothing(specimen, searched, monkeypatch):
    slides = mount(specimen, angle=180, shift=8)
    quick, few = itkcnnreg.align_stack(slides.images, flip=False), sum(searched)
    monkeypatch.setattr("itkcnnreg.stack.chaining.skip_clear_joints", lambda s: near_pairs(len(s)))
    thorough = itkcnnreg.align_stack(slides.images, flip=False)
    assert few < 0.6 * (sum(searched) - few)
    assert not quick.flagged
    joints = [slides.errors(each.transforms).joints for each in (quick, thorough)]
    assert np.abs(joints[0] - joints[1]).max() < 0.2


def test_a_stranger_among_clear_joints_is_flagged_and_moves_no_other(specimen):
    planes = specimen.copy()
    planes[11] = np.roll(planes[11], 64, 0) * planes[11].T
    slides = mount(planes, angle=180, shift=8)
    stack = itkcnnreg.align_stack(slides.images)
    assert 11 in stack.flagged
    others = np.arange(len(planes)) != 11
    slides.tissue[11] = slides.tissue[11][:0]
    assert slides.errors(stack.transforms).lost == 0
    assert stack.confidence[others].min() > 0.5
