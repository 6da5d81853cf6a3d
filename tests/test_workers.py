import pytest

from itkcnnreg.workers import background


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
