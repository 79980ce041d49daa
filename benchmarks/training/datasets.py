"""Generated rows, written in each system's fastest input format and cached.

Ids follow Zipf's law. Clicks depend on every field, on pairs of fields, and on the title and the clicked items where
the workload has them.
"""

import zlib
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa

from benchmarks.measurement import CORES
from benchmarks.training.workloads import (
    CONTEXTS,
    FIELDS,
    ITEM_FIELDS,
    TITLE_LENGTH,
    WORD_COUNT,
    Trial,
    compute_vocabulary_sizes,
)
from ctr_models.common.files import create_atomically, write_parquet
from ctr_models.common.hashing import hash_splitmix64, hash_to_unit_interval
from ctr_models.common.ragged import make_list_array
from schemas.manifest import LABEL_COLUMN, TIME_COLUMN, VERSION_COLUMN, get_context_column
from schemas.timing import MICROSECONDS_PER_DAY

# Each split is a day of the feature table. The catalogue lists every id, so that the table gets all its rows.
DAYS = {"catalogue": 0, "warm-up": 1, "train": 2, "test": 3}
_ROW_GROUP_SIZE = 32_768  # As the feature job writes them.


def _sample_zipf(draws: np.ndarray, count: int) -> np.ndarray:
    return ((count + 1) ** draws).astype(np.int32) - 1


def _compute_effect(ids: np.ndarray, seed: int) -> np.ndarray:
    return 2 * hash_to_unit_interval(ids, seed) - 1


def _hash_ids(ids: np.ndarray) -> np.ndarray:
    return hash_splitmix64(ids).view(np.int64)


def _pad_ids(ids: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    return np.where(np.arange(ids.shape[1]) < lengths[:, None], ids, -1)


def _compute_mean_effect(padded: np.ndarray, seed: int) -> np.ndarray:
    return (_compute_effect(padded, seed) * (padded >= 0)).sum(1) / np.maximum((padded >= 0).sum(1), 1)


def _make_item_fields(items: np.ndarray, sizes: list[int]) -> dict[str, np.ndarray]:
    other_fields = {
        FIELDS[index]: _sample_zipf(hash_to_unit_interval(items, index), sizes[index]) for index in ITEM_FIELDS[1:]
    }
    return {FIELDS[ITEM_FIELDS[0]]: items, **other_fields}


def _make_titles(items: np.ndarray) -> np.ndarray:
    words = _sample_zipf(
        hash_to_unit_interval(items[:, None].astype(np.int64) * TITLE_LENGTH + np.arange(TITLE_LENGTH), 100), WORD_COUNT
    )
    return _pad_ids(words, 2 + (hash_to_unit_interval(items, 101) * (TITLE_LENGTH - 1)).astype(int))


def _generate_split(trial: Trial, split: str) -> dict[str, np.ndarray]:
    """Lists are matrices, padded with -1. About 60% of the contexts are full."""
    random, rows = np.random.default_rng(zlib.crc32(split.encode())), trial.split_sizes[split]
    sizes = compute_vocabulary_sizes(trial.table_rows)
    columns = {name: _sample_zipf(random.random(rows), size) for name, size in zip(FIELDS, sizes, strict=True)}
    items = columns[FIELDS[ITEM_FIELDS[0]]]
    columns |= _make_item_fields(items, sizes)
    effects = [_compute_effect(columns[name], 200 + index) for index, name in enumerate(FIELDS)]
    logit = 0.4 * sum(effects) + sum(effects[index] * effects[index + 1] for index in range(0, 12, 2))
    if "title" in trial.workload.extras:
        columns["title"] = _make_titles(items)
        logit += _compute_mean_effect(columns["title"], 300)
    if "contexts" in trial.workload.extras:
        for name, max_length in CONTEXTS.items():
            context_items = _sample_zipf(random.random((rows, max_length)), sizes[ITEM_FIELDS[0]])
            columns[get_context_column(name)] = _pad_ids(
                context_items, random.exponential(2 * max_length, rows).round()
            )
        logit += 2 * _compute_mean_effect(columns[get_context_column("clicked")], 301)
    probability = 1 / (1 + np.exp(logit.mean() + 1.5 - logit))
    return columns | {LABEL_COLUMN: (random.random(rows) < probability).astype(np.int8)}


def _make_catalogue(trial: Trial) -> dict[str, np.ndarray]:
    sizes = compute_vocabulary_sizes(trial.table_rows)
    rows = np.arange(max(*sizes, WORD_COUNT))
    columns = {name: rows % size for name, size in zip(FIELDS, sizes, strict=True)}
    if "title" in trial.workload.extras:
        columns["title"] = rows[:, None] % WORD_COUNT
    if "contexts" in trial.workload.extras:
        columns |= {get_context_column(name): np.empty((len(rows), 0), np.int32) for name in CONTEXTS}
    return columns | {LABEL_COLUMN: np.zeros(len(rows), np.int8)}


def _to_feature_table(columns: dict[str, np.ndarray], day: int) -> pa.Table:
    stored = {
        LABEL_COLUMN: columns[LABEL_COLUMN],
        TIME_COLUMN: pa.array(
            np.full(len(columns[LABEL_COLUMN]), day * MICROSECONDS_PER_DAY), pa.timestamp("us", "UTC")
        ),
    }
    for name, ids in columns.items():
        if ids.ndim == 2:
            stored[name] = make_list_array(_hash_ids(ids[ids >= 0]), (ids >= 0).sum(1))
        elif name != LABEL_COLUMN:
            stored[name] = _hash_ids(ids)
    return pa.table(stored)


def _write_npz(path: str, columns: dict[str, np.ndarray]) -> None:
    with create_atomically(path) as temporary_path, open(temporary_path, "wb") as file:
        np.savez(file, **columns)


def _write_shared_files(trial: Trial) -> None:
    sizes = compute_vocabulary_sizes(trial.table_rows)
    items = _make_item_fields(np.arange(sizes[ITEM_FIELDS[0]], dtype=np.int32), sizes)
    stored = {name: _hash_ids(ids) for name, ids in items.items()}
    write_parquet(
        f"{trial.directory}/items.parquet", pa.table(stored | {VERSION_COLUMN: stored[FIELDS[ITEM_FIELDS[0]]]})
    )
    _write_npz(f"{trial.directory}/items.npz", items)
    catalogue = _to_feature_table(_make_catalogue(trial), DAYS["catalogue"])
    write_parquet(f"{trial.directory}/catalogue.parquet", catalogue, row_group_size=_ROW_GROUP_SIZE)


def get_split_day(split: str) -> int:
    return DAYS[split.partition(".")[0]]


def _write_split(trial: Trial, split: str) -> None:
    if not Path(trial.get_file_path(split, "stored.parquet")).exists():
        columns = _generate_split(trial, split)
        if split in DAYS:
            _write_npz(trial.get_file_path(split, "ids.npz"), columns)
            write_parquet(
                trial.get_file_path(split, "ids.parquet"),
                pa.table({name: columns[name] for name in [*FIELDS, LABEL_COLUMN]}),
            )
        write_parquet(
            trial.get_file_path(split, "stored.parquet"),
            _to_feature_table(columns, get_split_day(split)),
            row_group_size=_ROW_GROUP_SIZE,
        )


def generate_dataset(trial: Trial) -> None:
    if not (trial.directory / "catalogue.parquet").exists():
        _write_shared_files(trial)
    with ThreadPoolExecutor(len(CORES)) as pool:
        list(pool.map(partial(_write_split, trial), trial.split_sizes))
