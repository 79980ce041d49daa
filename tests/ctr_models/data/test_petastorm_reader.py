import math
import sys
import threading

import numpy as np
import pytest

from ctr_models.bundle import load_bundle
from ctr_models.data import petastorm_reader
from ctr_models.data.epoch_plan import BLOCK_ROWS, EpochPlan, RowGroupCounts, RowGroupIndex
from ctr_models.data.reader import EpochReader, get_block_reader
from ctr_models.data.splits import make_splits
from jobs.storage.store import Store
from jobs.training.runs import train_model, validate_model_config
from schemas.errors import UserError
from tests.tables import make_rows, make_spec, make_table, write_table


@pytest.mark.parametrize("group_count", [1, 3, 7])
@pytest.mark.parametrize("world_size", [1, 2])
def test_arrow_and_petastorm_read_each_row_once_in_the_same_order(tmp_path, group_count, world_size):
    """The rows have ragged lists, nulls and 64-bit ids. With `group_count` 1, the row group exceeds BLOCK_ROWS."""
    row_count = BLOCK_ROWS + 1500
    rows, items = make_rows(row_count, days=1, unlabelled=0.1)
    manifest = write_table(tmp_path, rows, items, row_group_size=math.ceil(row_count / group_count))
    all_rows = make_splits(manifest, make_spec(split={"fractions": [1, 0, 0]}).split, 0).train
    plan, ids = EpochPlan(RowGroupIndex.build(manifest, all_rows), 256, (0,)), []
    assert len(plan.row_group_index.groups) == group_count

    def read_tables(reader_name, rank):
        reader = EpochReader(manifest, rows.column_names, get_block_reader(reader_name), rank, world_size)
        return [batches.rows for batches in reader.read_buffers(plan)]

    for rank in range(world_size):
        tables = read_tables("petastorm", rank)
        assert tables == read_tables("arrow", rank)
        ids += [row_id for table in tables for row_id in table["id"].to_pylist()]
    assert sorted(ids) == rows.filter(rows["label"].is_valid())["id"].to_pylist()


def test_arrow_and_petastorm_train_the_same_model(tmp_path):
    rows, items = make_rows(900)
    manifest, scores = write_table(tmp_path, rows, items, row_group_size=100), []
    for reader_name in ("arrow", "petastorm"):
        spec = make_spec(model={"name": "fm"}, train={"epochs": 1, "reader": reader_name})
        scores.append(load_bundle(train_model(spec, Store(str(tmp_path)), manifest)).score(rows))
    np.testing.assert_array_equal(*scores)


@pytest.mark.parametrize(("is_patched", "expected_row_count"), [(True, 300), (False, 0)])
def test_patched_pool_survives_the_end_of_epoch_race(tmp_path, monkeypatch, is_patched, expected_row_count):
    """Dispatch all work just after the pool finds its workers idle, which makes the unpatched pool end the epoch."""
    reader_class, worker_class, patched_pool_class = petastorm_reader._import_patched_petastorm()
    from petastorm.workers_pool.thread_pool import ThreadPool
    from petastorm.workers_pool.ventilator import ConcurrentVentilator

    dispatch_event = threading.Event()
    ventilate, is_completed = ConcurrentVentilator._ventilate, ConcurrentVentilator.completed

    def dispatch_and_check_completed(ventilator):
        if threading.current_thread() is not ventilator._ventilation_thread:
            dispatch_event.set()
            ventilator._ventilation_thread.join()
        return is_completed(ventilator)

    classes = reader_class, worker_class, patched_pool_class if is_patched else ThreadPool
    monkeypatch.setattr(ConcurrentVentilator, "_ventilate", lambda self: dispatch_event.wait() and ventilate(self))
    monkeypatch.setattr(ConcurrentVentilator, "completed", dispatch_and_check_completed)
    monkeypatch.setattr(petastorm_reader, "_import_patched_petastorm", lambda: classes)
    group = RowGroupCounts(path=make_table(tmp_path, 300, days=1).files[0].path, index=0, clicks=[], others=[])
    assert sum(map(len, petastorm_reader.read_petastorm_blocks(group, ["id"]))) == expected_row_count


def test_missing_petastorm_fails_config_validation(monkeypatch):
    monkeypatch.setitem(sys.modules, "petastorm", None)
    with pytest.raises(UserError, match=r"train\.reader=arrow.*pip install"):
        validate_model_config(make_spec(train={"reader": "petastorm"}))
