import numpy as np
import pytest

import itkcnnreg
from itkcnnreg.core.geometry import rigid
from itkcnnreg.core.models import to_matrix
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


def test_an_excluded_section_has_no_say_in_the_joint_across_it(specimen, tmp_path):
    stack = itkcnnreg.align_stack(mount(specimen[4:11], angle=180, shift=8).images, flip=False)
    clean, book, across = stack.finish(exclude=3), stack._matches, ((2, 0), (4, 0))
    # As if a tear had pulled at one of the joints whose product this is.
    slip, product = rigid(0, (1.5, 0)), book.refined[across]
    book.refined[across] = product._replace(
        start=slip @ product.start, matrix=slip @ product.matrix
    )
    book.proposals[across] = slip @ book.proposals[across][0], book.proposals[across][1]
    book.write(tmp_path / "matches.json")
    stack._matches = book.read(tmp_path / "matches.json")
    ends = [
        (to_matrix(each.transforms[4]) @ np.linalg.inv(to_matrix(each.transforms[2]))) @ (64, 64, 1)
        for each in (clean, stack.finish(exclude=3))
    ]
    assert np.linalg.norm(ends[0] - ends[1]) < 0.2
