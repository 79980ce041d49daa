import threading
from functools import partial

import pytest
import torch

from ctr_models.common.threads import limit_threads, map_between_steps, map_single_threaded, parallel_for


@pytest.fixture(autouse=True)
def _use_three_threads(monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: 3)


def test_parallel_for_runs_concurrently_and_returns_results_in_order():
    barrier = threading.Barrier(3, timeout=30)

    def wait_for_all_threads(start, end):
        barrier.wait()
        return start, end

    assert parallel_for(10, wait_for_all_threads) == [(0, 3), (3, 6), (6, 10)]


def test_parallel_for_propagates_an_exception_from_another_thread():
    with pytest.raises(ZeroDivisionError):
        parallel_for(3, lambda start, end: 1 / (start - 2))


def test_map_between_steps_preserves_task_order():
    tasks = (partial(list, range(2 * index, 2 * index + 2)) for index in range(7))
    assert list(map_between_steps(tasks)) == list(range(14))


def test_map_single_threaded_runs_items_concurrently_and_restores_the_thread_count(monkeypatch):
    monkeypatch.undo()
    barrier = threading.Barrier(3, timeout=30)

    def get_thread_count(item):
        barrier.wait()
        return item, torch.get_num_threads()

    with limit_threads(3):
        assert map_single_threaded(get_thread_count, range(6)) == [(item, 1) for item in range(6)]
        assert parallel_for(3, lambda start, end: torch.get_num_threads()) == [3, 3, 3]
