import os
import time

import psutil
import torch

from ctr_models.common import contention


def wait_until(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def test_sleeping_team_exists_only_while_the_thread_waits_for_a_core(monkeypatch):
    wait_seconds, wait_per_sample, sample_count = 0.0, 0.0, 0

    def read_wait_seconds(_):
        nonlocal wait_seconds, sample_count
        wait_seconds, sample_count = wait_seconds + wait_per_sample, sample_count + 1
        return wait_seconds

    def get_thread_ids():
        return {thread.id for thread in psutil.Process().threads()}

    def count_new_threads():
        return len(get_thread_ids() - initial_thread_ids)

    monkeypatch.setattr(contention, "_read_wait_seconds", read_wait_seconds)
    monkeypatch.setattr(contention, "_SAMPLE_SECONDS", 0.01)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 2)
    initial_thread_ids = get_thread_ids()
    # The monitor, the team's owner, and one more thread for each core.
    throttled_count = 2 + len(os.sched_getaffinity(0))
    with contention.throttle_spinning():
        wait_until(lambda: sample_count > 3)
        assert count_new_threads() == 1
        wait_per_sample = 0.005
        wait_until(lambda: count_new_threads() == throttled_count)
        wait_per_sample = 0.0
        wait_until(lambda: count_new_threads() == 1)
        wait_per_sample = 0.005
        wait_until(lambda: count_new_threads() == throttled_count)
    wait_until(lambda: count_new_threads() == 0)
