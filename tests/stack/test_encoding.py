from dataclasses import replace

import numpy as np
import pytest
import SimpleITK as sitk
import torch

import itkcnnreg
from itkcnnreg.core.foreground import find_foreground
from itkcnnreg.io.raw import RawPlanes
from itkcnnreg.stack.encoding import as_they_come, half_widths
from itkcnnreg.synthetic.sectioning import mount
from itkcnnreg.workers import batches


@pytest.mark.parametrize("count", [1, 4, 19, 20, 21, 41])
def test_views_are_as_wide_as_if_all_sections_were_known(specimen, count):
    rng = np.random.default_rng(count)
    one = find_foreground(sitk.GetImageFromArray(specimen[10]))
    found = [replace(one, radius=rng.uniform(5, 50), area=k % 7 != 3) for k in range(count)]
    shown = list(as_they_come(enumerate(found)))
    assert [each.section for each in shown] == [k for k in range(count) if k % 7 != 3]
    assert [each.half_width for each in shown] == half_widths([f for f in found if f.area])


@pytest.mark.parametrize("count", [0, 1, 7, 8, 25, 49, 200])
def test_batches_hold_each_item_once(count):
    parts = [range(count)[each] for each in batches(count, 24)]
    assert [k for part in parts for k in part] == list(range(count))
    assert all(0 < len(part) <= 24 for part in parts)


def test_threads_change_no_pose_and_read_a_stream_in_order(specimen, tmp_path, monkeypatch):
    slides = np.stack(mount(specimen, angle=180, shift=8).images)
    sitk.WriteImage(sitk.GetImageFromArray(slides), path := tmp_path / "stack.nii.gz")
    asked, read, before = [], RawPlanes.__call__, torch.get_num_threads()
    monkeypatch.setattr(RawPlanes, "__call__", lambda self, k: asked.append(k) or read(self, k))
    poses = []
    try:
        for threads in 1, 3:
            torch.set_num_threads(threads)
            asked.clear()
            stack = itkcnnreg.align_stack(path)
            poses.append([each.GetParameters() for each in stack.transforms])
            assert torch.get_num_threads() == threads
            assert (np.diff(asked) < 0).sum() <= 2
    finally:
        torch.set_num_threads(before)
    assert np.allclose(*poses, atol=1e-3)
