from operator import attrgetter

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from ctr_models.data import epoch_plan
from ctr_models.data.epoch_plan import EpochPlan, RowGroupCounts, RowGroupIndex
from ctr_models.data.reader import EpochReader
from ctr_models.data.row_filter import RowFilter
from schemas.errors import UserError
from tests.tables import make_rows, make_table, write_table

# A memory pool must outlive any buffer that Arrow has cached from it.
RETAINED_POOLS = []


def read_step_ids(manifest, plan, start_step=0, **reader_options):
    """Return the row ids of each step."""
    return [
        batches.rows["id"].to_numpy()[batches.step_offsets[step] : batches.step_offsets[step + 1]].tolist()
        for batches in EpochReader(manifest, ["id"], **reader_options).read_buffers(plan, start_step)
        for step in range(batches.first_step, batches.buffer.step_count)
    ]


def make_plan(manifest, seed=0, **rates):
    return EpochPlan(RowGroupIndex.build(manifest, RowFilter()), 100, (seed,), **rates)


def make_negatives_index(group_count, block_sizes):
    """Return an index of `group_count` row groups without files or clicks."""
    clicks = [0] * len(block_sizes)
    groups = [RowGroupCounts(path="", index=index, clicks=clicks, others=block_sizes) for index in range(group_count)]
    return RowGroupIndex(selection=RowFilter(), groups=groups)


@pytest.fixture(autouse=True)
def _use_small_buffers(monkeypatch):
    monkeypatch.setattr(epoch_plan, "_BUFFER_ROWS", 1000)


@pytest.fixture(scope="module")
def manifest(tmp_path_factory):
    return make_table(tmp_path_factory.mktemp("table"), 4000, row_group_size=150)


@pytest.mark.parametrize(("row_count", "group_count"), [(2100, 1), (2100, 3), (2100, 7), (20_000, 1)])
def test_epoch_contains_each_labelled_row_once(tmp_path, row_count, group_count):
    rows, items = make_rows(row_count, days=1, unlabelled=0.1)
    manifest = write_table(tmp_path, rows, items, row_group_size=row_count // group_count)
    assert pq.ParquetFile(manifest.files[0].path).num_row_groups == group_count
    steps = read_step_ids(manifest, make_plan(manifest))
    labelled_ids = rows.select(["id", "label"]).drop_null()["id"].to_pylist()
    assert sorted(row_id for step in steps for row_id in step) == labelled_ids
    assert max(map(len, steps)) <= 100


def test_seed_determines_the_order_and_batches_mix_days(manifest):
    steps, same_seed_steps, other_seed_steps = (
        read_step_ids(manifest, make_plan(manifest, seed)) for seed in (0, 0, 1)
    )
    assert steps == same_seed_steps != other_seed_steps
    assert min(np.ptp(step) for step in steps) > 1000


def test_start_step_resumes_the_epoch(manifest):
    plan = make_plan(manifest)
    all_steps = read_step_ids(manifest, plan)
    for start_step in (1, plan.buffers[0].step_count, plan.step_count - 1, plan.step_count):
        assert read_step_ids(manifest, plan, start_step) == all_steps[start_step:]


def test_workers_partition_the_single_worker_batches(manifest):
    plan = make_plan(manifest)
    steps_by_rank = [read_step_ids(manifest, plan, rank=rank, world_size=3) for rank in range(3)]
    merged = [sorted(row_id for shard in shards for row_id in shard) for shards in zip(*steps_by_rank, strict=True)]
    assert merged == [sorted(step) for step in read_step_ids(manifest, plan)]


def test_worker_batch_size_is_constant(tmp_path):
    manifest = make_table(tmp_path, 1000, days=1)
    for rank in range(2):
        assert {len(step) for step in read_step_ids(manifest, make_plan(manifest), rank=rank, world_size=2)} == {50}


def test_negative_downsampling_retains_every_positive(manifest):
    labels = make_rows(4000)[0]["label"].to_numpy()
    sampled_ids = np.concatenate(read_step_ids(manifest, make_plan(manifest, negative_rate=0.25)))
    assert len(set(sampled_ids)) == len(sampled_ids)
    assert labels[sampled_ids].sum() == labels.sum()
    assert (labels[sampled_ids] == 0).sum() == pytest.approx((labels == 0).sum() / 4, abs=15)


@pytest.mark.parametrize("negative_rate", [0.01, 0.03, 0.06, 0.12, 0.3, 1])
def test_open_row_group_count_is_bounded_at_any_sampling_rate(negative_rate):
    block_size = 200
    block = pa.table({"id": range(block_size), "label": [0] * block_size, "_time": range(block_size)})
    plan = EpochPlan(make_negatives_index(100, [block_size] * 3), 100, (0,), negative_rate=negative_rate)
    open_groups, open_counts = set(), []

    def read_blocks(group, _columns):
        open_groups.add(group.index)
        open_counts.append(len(open_groups))
        try:
            yield from [block] * 3
        finally:
            open_groups.remove(group.index)

    assert sum(map(len, read_step_ids(None, plan, block_reader=read_blocks))) == plan.row_count
    assert len(open_counts) > 90
    assert max(open_counts) <= 16


@pytest.mark.parametrize("mix_row_groups", [True, False])
def test_shuffle_does_not_duplicate_the_buffer_in_memory(mix_row_groups, monkeypatch):
    monkeypatch.setattr(epoch_plan, "_BUFFER_ROWS", 16_000)
    block_size, column_names = 1000, [f"column{index}" for index in range(40)]
    plan = EpochPlan(make_negatives_index(64, [block_size]), 100, (0,), mix_row_groups=mix_row_groups)

    def read_blocks(_group, columns):
        yield pa.table({name: [0] * block_size for name in columns})

    default_pool = pa.default_memory_pool()
    tracking_pool = pa.proxy_memory_pool(default_pool)
    RETAINED_POOLS.append(tracking_pool)
    pa.set_memory_pool(tracking_pool)
    try:
        buffers = EpochReader(None, column_names, read_blocks).read_buffers(plan)
        row_count = sum(map(attrgetter("rows.num_rows"), buffers))
    finally:
        pa.set_memory_pool(default_pool)
    assert row_count == 64_000
    buffer_bytes = 8 * len(column_names) * (16_000 if mix_row_groups else 2_000)
    assert buffer_bytes <= tracking_pool.max_memory() < 1.6 * buffer_bytes


def test_steps_are_independent_of_the_thread_count(manifest):
    plan = make_plan(manifest, negative_rate=0.4)
    assert read_step_ids(manifest, plan, thread_count=4) == read_step_ids(manifest, plan)


def test_changed_file_is_rejected(tmp_path):
    manifest = make_table(tmp_path, 600, days=1)
    plan, path = make_plan(manifest), manifest.files[0].path
    pq.write_table(pq.read_table(path).slice(0, 500), path)
    with pytest.raises(UserError, match="has changed"):
        read_step_ids(manifest, plan)
    with pytest.raises(UserError, match="500 rows where 600"):
        make_plan(manifest)
