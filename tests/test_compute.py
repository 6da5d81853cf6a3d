"""No GPU is needed here: a stand-in device fails wherever a real one would for mixing tensors."""

import numpy as np
import pytest
import SimpleITK as sitk
import torch
from support import bent_pair, flat_worm, oblique_volume, refused, tilted_grid
from threadpoolctl import ThreadpoolController
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

import itkcnnreg
from itkcnnreg import compute
from itkcnnreg.core import fields, filters, optimiser
from itkcnnreg.networks import fourier
from itkcnnreg.synthetic.sectioning import mount

AWAY, aten = torch.device("meta"), torch.ops.aten


class Away(torch.Tensor):
    """Says that it is on another device, and keeps its values on the CPU."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, values):
        layout = values.shape, values.stride(), values.storage_offset()
        tensor = cls._make_wrapper_subclass(cls, *layout, dtype=values.dtype, device=AWAY)
        tensor.held = values
        return tensor

    def tolist(self):
        return self.held.tolist()

    @classmethod
    def __torch_dispatch__(cls, *_):
        raise AssertionError("used after the stand-in device was closed")


class StandIn(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, function, _, arguments=(), options=None):
        options = options or {}
        tensors = [t for t in tree_leaves((arguments, options)) if isinstance(t, torch.Tensor)]
        there, wanted = any(isinstance(t, Away) for t in tensors), options.get("device")
        if not there and wanted != AWAY:
            return function(*arguments, **options)
        self.count += 1
        crossing = function.overloadpacket in (aten.copy_, aten.index, aten.index_put_, aten.to)
        assert crossing or not there or all(isinstance(t, Away) or not t.ndim for t in tensors), (
            function
        )
        plain = tree_map_only(Away, lambda t: t.held, (arguments, options))
        plain = tree_map_only(torch.device, lambda _: torch.device("cpu"), plain)
        result = function(*plain[0], **plain[1])
        if torch.device("cpu") in [d for d in (wanted, *arguments) if isinstance(d, torch.device)]:
            return result
        if tensors and result is getattr(tensors[0], "held", tensors[0]):
            return tensors[0] if there else Away(result)
        return tree_map_only(torch.Tensor, Away, result)


class OnTheProcessor(torch.Generator):
    def __new__(cls, device=None):
        return super().__new__(cls)


@pytest.fixture
def elsewhere(monkeypatch):
    """Run a function there, with its own models, and check that the device had work."""
    monkeypatch.setattr(torch.cpu, "get_capabilities", dict, False)  # full precision on both

    def from_values(values, dtype=None, device=None, make=torch.tensor):
        return make(values, dtype=dtype).to(device)

    def run(function):
        with monkeypatch.context() as patch, StandIn() as mode:
            patch.setitem(compute._chosen, "device", AWAY)
            for stage in ("learned", "deformable"):
                patch.setattr(f"itkcnnreg.stages.{stage}.shipped_model", itkcnnreg.load_model)
            # A wrapper cannot be an inference tensor, so only switch gradients off.
            patch.setattr(torch.inference_mode, "__enter__", torch.no_grad.__enter__)
            patch.setattr(torch.inference_mode, "__exit__", torch.no_grad.__exit__)
            patch.setattr(torch, "tensor", from_values)
            patch.setattr(torch, "Generator", OnTheProcessor)
            patch.setattr(Away, "new_tensor", lambda t, v: from_values(v, t.dtype, AWAY), False)
            result = function()
        assert mode.count > 100
        return result

    yield run
    for cached in (
        fields._lattice,
        filters._blocks,
        filters.cosines,
        fourier._matrices,
        optimiser._layout,
        optimiser._generators,
    ):
        cached.cache_clear()


@pytest.mark.parametrize("options", [{"deformable": True}, {"model": "fcn"}, {"search": False}])
def test_a_stack_on_another_device(elsewhere, specimen, options):
    slides = mount(specimen[:4], angle=10, shift=4)
    found = elsewhere(lambda: itkcnnreg.align_stack(slides.images, **options))
    wanted = itkcnnreg.align_stack(slides.images, **options)
    np.testing.assert_allclose(
        found.to_volume(2, [[50, 60]]), wanted.to_volume(2, [[50, 60]]), atol=0.02
    )


@pytest.mark.parametrize("grid", [tilted_grid((60, 70)), oblique_volume((30, 28, 16))])
def test_a_pair_on_another_device(elsewhere, grid):
    fixed, moving, _ = bent_pair(grid, sitk.TranslationTransform(len(grid.size)), 1.5)
    moving = sitk.Abs(moving - 0.5) if len(grid.size) == 2 else moving
    found = elsewhere(lambda: itkcnnreg.register(fixed, moving, deformable=True)).transform
    wanted = itkcnnreg.register(fixed, moving, deformable=True).transform
    assert found.TransformPoint(grid.centre) == pytest.approx(
        wanted.TransformPoint(grid.centre), abs=0.05
    )


def test_a_movie_and_its_fit_on_another_device(elsewhere):
    worm = flat_worm(4)
    labels = {k: worm.labels(k) for k in range(3)}
    found = elsewhere(lambda: itkcnnreg.track(worm.movie(), labels=labels, steps=1))
    assert found.validation["dice"]["tracked"] > 0.8


@pytest.mark.parametrize(
    ("train", "options"),
    [
        ("train_rigid", {}),
        ("train_rigid", {"network": "fcn"}),
        ("train_deformable", {"loss": "supervised"}),
    ],
)
def test_training_on_another_device(elsewhere, specimen, tmp_path, monkeypatch, train, options):
    for module in ("rigid", "known_fields"):
        monkeypatch.setattr(f"itkcnnreg.training.{module}._VALIDATION_BATCHES", 1)
    given = {"steps": 1, "batch": 2, "generated": 1.0} | options

    def one_step(name):
        model = getattr(itkcnnreg, train)(specimen[:2], tmp_path / f"{name}.safetensors", **given)
        before, after = model.training["curve"]
        return after["loss"], after["error"] - before["error"]

    (loss, change), wanted = elsewhere(lambda: one_step("away")), one_step("here")
    assert loss == pytest.approx(wanted[0], rel=1e-4)
    assert change == pytest.approx(wanted[1], rel=0.1)


def test_threads_are_set_and_an_absent_device_is_refused():
    before = torch.get_num_threads(), sitk.ProcessObject.GetGlobalDefaultNumberOfThreads()
    itkcnnreg.configure(device="cpu", threads=3)
    now = torch.get_num_threads(), sitk.ProcessObject.GetGlobalDefaultNumberOfThreads()
    torch.set_num_threads(before[0])
    sitk.ProcessObject.SetGlobalDefaultNumberOfThreads(before[1])
    assert now == (3, 3)
    with refused("torch finds none"):
        itkcnnreg.configure(device="cuda" if torch.backends.mps.is_available() else "mps")


def test_jobs_leave_numpy_its_threads_whichever_ends_first():
    blas = ThreadpoolController().select(threading_layer="pthreads")
    with blas.limit(limits=2):
        jobs = [compute.one_blas_thread(), compute.one_blas_thread()]
        for job in jobs:
            job.__enter__()
        for job, wanted in zip(jobs, (1, 2), strict=True):
            job.__exit__(None, None, None)
            assert all(each["num_threads"] == wanted for each in blas.info())


def test_a_processor_with_bfloat16_aligns_as_one_without(specimen, monkeypatch):
    slides, joints = mount(specimen[8:14], angle=180, shift=5), []
    for native in (False, True):
        abilities = {"avx512_bf16": native}
        monkeypatch.setattr(torch.cpu, "get_capabilities", abilities.copy, False)
        joints.append(slides.errors(itkcnnreg.align_stack(slides.images).transforms).joints)
    assert 0 < np.abs(np.subtract(*joints)).max() < 0.02
