import time

import pytest
import torch
from support import refused

from itkcnnreg import workers
from itkcnnreg.workers import background, workers_of


def test_background_tasks_run_in_order_and_all_end():
    done = []
    with background() as start:
        for k in range(50):
            start(done.append, k)
    assert done == list(range(50))


@pytest.mark.parametrize("texts", [("x", "1"), ("1", "x")])
def test_a_background_task_that_fails_raises(texts):
    with pytest.raises(ValueError, match="'x'"), background() as start:
        for text in texts:
            start(int, text)


def test_tasks_are_retried_and_send_back_only_their_own_data(tmp_path):
    distributed = pytest.importorskip("distributed")

    def flaky(mark):
        if not mark.exists():
            mark.touch()
            raise OSError("a stale file handle")
        return [(torch.arange(10**6)[5:8], "text")]

    options = {"protocol": "tcp", "host": "127.0.0.1", "local_directory": tmp_path}
    with (
        distributed.Client(processes=False, dashboard_address=None, **options) as client,
        workers_of(client) as run,
    ):
        (((part, text),),) = run(flaky, [(tmp_path / "tried",)])
    assert (part.tolist(), text, part.untyped_storage().nbytes()) == ([5, 6, 7], "text", 24)


def test_a_scheduler_without_workers_is_refused(tmp_path, monkeypatch):
    distributed = pytest.importorskip("distributed")
    monkeypatch.setattr(workers, "_PATIENCE", 2)
    options = {"host": "127.0.0.1", "dashboard_address": None, "local_directory": tmp_path}
    with (
        distributed.LocalCluster(
            n_workers=0, processes=False, protocol="tcp", **options
        ) as cluster,
        workers_of(cluster.scheduler_address) as run,
    ):
        with refused("no worker"):
            list(run(abs, [(-1,)]))
        cluster.scale(1)
        assert list(run(time.sleep, [(3,)])) == [None]
