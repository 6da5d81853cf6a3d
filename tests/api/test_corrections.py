"""corrections.json, applied from Python."""

import json

import numpy as np
import pytest
from support import known_pair, refused

import itkcnnreg
from itkcnnreg.core.displacement import linear_part
from itkcnnreg.core.geometry import rigid
from itkcnnreg.io.rulings import fingerprint
from itkcnnreg.synthetic.sectioning import mount


def corrections(result, **fields):
    return {"format": 1, "kind": result.record.kind, "result": fingerprint(result.record)} | fields


def nudged(result, index, shift, **more):
    pose = linear_part(result.transforms[index]) @ rigid(0, shift)
    return corrections(result, sections={index: {"transform": pose[:2].tolist(), **more}})


def shifts(first, second):
    pairs = zip(first.transforms, second.transforms, strict=True)
    return np.array([np.linalg.solve(linear_part(a), linear_part(b))[:2, 2] for a, b in pairs])


@pytest.fixture(scope="module")
def stack(specimen):
    return itkcnnreg.align_stack(mount(specimen[:8], angle=20, shift=4).images)


def test_corrections_add_to_earlier_ones_and_outlast_a_new_solve(stack):
    first = stack.finish(corrections=nudged(stack, 3, (12, 0), locked=True, follow=True))
    second = first.finish(corrections=corrections(first, sections={3: {"accept": True}}))
    assert (first.flagged, second.flagged) == ([3], [])
    with refused("another result"):
        second.finish(corrections=nudged(stack, 3, (12, 0)))
    wanted = np.outer(np.arange(8) >= 3, (12, 0))
    assert shifts(stack, second) == pytest.approx(wanted)
    again = second.finish(exclude=[7])
    assert shifts(stack, again)[:7] == pytest.approx(wanted[:7], abs=1)
    assert again.flagged == []


def test_a_deformable_stack_keeps_the_fields_of_those_that_follow(specimen):
    bent = itkcnnreg.align_stack(
        mount(specimen[:6], angle=20, shift=4).images, deformable=True, refine=False
    )
    done = bent.finish(corrections=nudged(bent, 3, (5, 0), locked=True, follow=True))
    point = bent.transforms[5].TransformPoint((65, 60))
    assert done.transforms[5].TransformPoint((60, 60)) == pytest.approx(point)
    point = (linear_part(bent.transforms[3]) @ (65, 60, 1))[:2]
    assert done.transforms[3].TransformPoint((60, 60)) == pytest.approx(point)


def test_a_pair_is_refined_under_its_mask_and_gets_its_field_again(section):
    fixed, moving, _ = known_pair(section, 30)
    mask = np.ones(fixed.GetSize()[::-1], np.uint8)
    mask[:20] = 0
    found = itkcnnreg.register(fixed, moving, fixed_mask=mask, deformable=True)
    done = found.finish(corrections=nudged(found, 0, (4, -3)))
    assert done.field is not None
    point = found.transform.TransformPoint((80, 70))
    assert done.transform.TransformPoint((80, 70)) == pytest.approx(point, abs=0.3)
    assert found.finish(corrections=nudged(found, 0, (4, -3), locked=True)).field is None


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"format": 2}, "newer itkcnnreg"),
        ({"format": None}, "holds no corrections"),
        ({"kind": "movie"}, "another result"),
        ({"points": []}, "'points' is no correction"),
        ({"order": [0, 0, 1, 2, 3, 4, 5, 6]}, "each of 0 to 7 once"),
        ({"sections": []}, "a ruling for each"),
        ({"sections": {"8": {}}}, "has section 8"),
        ({"sections": {"1": {"excluded": True}}}, "a ruling has only"),
        ({"sections": {"1": {"exclude": "no"}}}, "true or false"),
        ({"sections": {"1": {"transform": [1, 0, 0, 0, 1, 0]}}}, "two rows of three"),
        ({"sections": {"1": {"transform": [[1, 2, 0], [2, 4, 0]]}}}, "no inverse"),
        ({"sections": {"1": {"transform": [[1, 0, 9e3], [0, 1, 0]]}}}, "far off"),
        ({"sections": {k: {"exclude": True} for k in range(8)}}, "leave no section"),
    ],
)
def test_malformed_corrections_are_refused(stack, change, words):
    with refused(words):
        stack.finish(corrections=corrections(stack) | change)


def test_a_file_is_read_as_an_editor_saves_it(stack, tmp_path):
    text, file = (
        json.dumps(corrections(stack, sections={2: {"exclude": True}})),
        tmp_path / "c.json",
    )
    for encoding in ("utf-8-sig", "utf-16"):
        file.write_text(text, encoding)
        assert stack.finish(corrections=file).sections[2].status == "excluded"
    file.write_text(text[:-5])
    with refused("c.json: is not JSON"):
        stack.finish(corrections=file)


def ruled(result, index, pose, **more):
    ruling = {"transform": pose[:2].tolist()} | more
    return result.finish(corrections=corrections(result, sections={index: ruling}))


def test_a_broken_joint_keeps_a_flag_until_the_later_sections_follow(stack):
    broken = stack.finish(corrections=nudged(stack, 4, (14, 0), locked=True, follow=True))
    right = linear_part(stack.transforms[4])
    assert broken.finish(exclude=[0]).flagged == [4]
    alone = ruled(broken, 4, right)
    assert (alone.flagged, abs(shifts(stack, alone)[4]).max() < 1) == ([5], True)
    assert broken.finish(
        corrections=corrections(broken, sections={4: {"exclude": True}})
    ).flagged == [5]
    whole = ruled(broken, 4, right, follow=True)
    assert (whole.flagged, abs(shifts(stack, whole)).max() < 1) == ([], True)


def test_followers_stay_turned_over_through_further_rounds_and_a_new_solve(stack):
    mirror = np.diag([-1.0, 1, 1]) @ rigid(0, (-2 * stack.record.focus[0], 0))
    first = ruled(stack, 4, linear_part(stack.transforms[4]) @ mirror, locked=True, follow=True)
    second = first.finish(corrections=nudged(first, 4, (0.1, 0), locked=True))
    for pair in zip(second.transforms[4:], second.finish(exclude=[0]).transforms[4:], strict=True):
        a, b = (each.TransformPoint((50, 60)) for each in pair)
        assert a == pytest.approx(b, abs=1.5)
