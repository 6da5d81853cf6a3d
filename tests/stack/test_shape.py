import numpy as np
import pytest

from itkcnnreg.core.geometry import gap, rigid
from itkcnnreg.stack.shape import Joints, restore_shape, settle

COUNT, WIDTH = 80, 100.0
FRAMES = np.tile(np.eye(3), (COUNT, 1, 1))
Z = np.linspace(-1, 1, COUNT)
ANATOMY = rigid(0.05 * np.sin(2 * Z), np.outer(30 * Z**2, [0.6, 0.8]))


def errors(laid, anatomy=ANATOMY, trusted=True):
    """Of each section, when matching has followed `anatomy` and so flattened it."""
    joints = Joints(np.ones(COUNT - 1), np.ones(COUNT - 1), np.full(COUNT - 1, trusted))
    matched = laid @ anatomy
    found = restore_shape(matched, matched[:, :2, 2], FRAMES, WIDTH, joints)
    return gap(settle(np.linalg.inv(laid) @ found, FRAMES), np.eye(3), np.zeros(2), 50)


def jitter(seed, degrees=8):
    rng = np.random.default_rng(seed)
    return rigid(np.radians(rng.normal(0, degrees, COUNT)), rng.normal(0, 8, (COUNT, 2)))


def test_anatomy_alone_is_kept_whole():
    assert errors(FRAMES).max() < 0.05


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize("degrees", [8, 1000])
def test_placement_is_undone_and_the_curve_kept(seed, degrees):
    assert errors(jitter(seed, degrees)).mean() < 3.6


def test_one_section_upside_down_twists_no_other():
    laid = jitter(0)
    usual = errors(laid).mean()
    laid[40] = rigid(np.pi) @ laid[40]
    assert errors(laid).mean() < usual + 0.3


def test_a_sure_slip_is_undone():
    laid = FRAMES.copy()
    laid[50:] = rigid(0.3, (9, -12))
    assert errors(laid).max() < 1


def test_an_unsure_match_does_not_tear_an_aligned_stack():
    anatomy = ANATOMY.copy()
    anatomy[70:] = rigid(np.pi, (20, 0)) @ anatomy[70:]
    assert errors(FRAMES, anatomy, trusted=False).max() < 0.1
