import lightgbm
import pyarrow as pa
import torch

from tests.runs import train_job


def get_thread_counts():
    """Return the thread counts of torch, Arrow, and the OpenMP library that LightGBM links."""
    return torch.get_num_threads(), pa.cpu_count(), lightgbm.basic._LIB.omp_get_max_threads()


def test_train_threads_applies_only_during_training(table, tmp_path, monkeypatch):
    counts_before, counts_in_training, update = get_thread_counts(), set(), lightgbm.Booster.update

    def record_and_update(booster):
        counts_in_training.add(get_thread_counts())
        return update(booster)

    monkeypatch.setattr(lightgbm.Booster, "update", record_and_update)
    train_job(table, tmp_path, model={"name": "gbdt", "trees": 2}, train={"threads": 3})
    assert counts_in_training == {(3, 3, 3)}
    assert get_thread_counts() == counts_before
