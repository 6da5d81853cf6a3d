import pytest
import torch
from support import refused

from itkcnnreg import compute, configure


@pytest.fixture(autouse=True)
def broken_card(monkeypatch):
    def fail(*_, **__):
        raise RuntimeError("CUDA error: no kernel image is available\nCompile with more checks")

    monkeypatch.setattr(compute, "_chosen", {})
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch, "ones", fail)


def test_auto_passes_over_a_card_that_cannot_be_used(caplog):
    assert compute.device().type == "cpu"
    assert "no kernel image is available); using the CPU" in caplog.text


def test_asking_for_that_card_is_refused():
    with refused("cannot use it.*no kernel image"):
        configure(device="cuda")


def test_threads_leave_the_device_alone(monkeypatch):
    monkeypatch.setattr(compute.sitk.ProcessObject, "SetGlobalDefaultNumberOfThreads", abs)
    compute._chosen["device"] = torch.device("meta")
    configure(threads=torch.get_num_threads())
    assert compute.device().type == "meta"
