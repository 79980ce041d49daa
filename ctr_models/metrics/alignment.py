"""An inner join of several prediction sets on their key columns, in bounded memory."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from ctr_models.common.hashing import hash_rows
from ctr_models.metrics.accumulator import SCORE_COLUMN, drop_unlabelled_rows, get_weights
from ctr_models.metrics.aggregation import ExternalAggregator
from schemas.manifest import LABEL_COLUMN, PAGE_COLUMN, USER_COLUMN

# One prediction set: tables with the key columns, `label`, `score` and, optionally, `_weight`, `_user` and `_page`.
PredictionBatches = Iterable[pa.Table]


@dataclass
class AlignedBatch:
    labels: np.ndarray
    scores: list[np.ndarray]  # One array per prediction set.
    cluster_ids: np.ndarray
    weights: np.ndarray | None
    slice_ids: dict[str, np.ndarray]  # By slice column.


def find_cluster_column(column_names: Sequence[str]) -> str | None:
    """Return the column of the coarsest group with correlated errors: the user, which contains pages, or the page."""
    return next((name for name in (USER_COLUMN, PAGE_COLUMN) if name in column_names), None)


class AlignedPredictions:
    """The labelled rows whose key occurs exactly once in each of `set_count` prediction sets.

    Labels, weights, clusters and slices come from the first set, which must be the first to add rows.
    """

    def __init__(self, set_count: int, keys: Sequence[str]) -> None:
        self.set_count, self._keys = set_count, keys
        self.row_counts = [0] * set_count  # Of each set, before the join.
        self.slice_counts: dict[str, int] = {}  # By slice column.
        # Each set fills its own columns and writes zeros to the others, so summing by key joins the sets.
        self._aggregator = ExternalAggregator("key")
        self._first_set_dtypes: dict[str, np.dtype] = {}

    def add_batch(self, set_index: int, table: pa.Table, slice_ids: Mapping[str, np.ndarray] | None = None) -> None:
        """Add rows of one set. For the first, `slice_ids` may be the result of `MetricAccumulator.add_batch`."""
        table = drop_unlabelled_rows(table)
        self.row_counts[set_index] += len(table)
        if not (len(table) and self.row_counts[0]):
            return
        key_hashes = hash_rows(table.select(self._keys)).view(np.int64)
        if set_index == 0:
            columns = self._make_first_set_columns(table, key_hashes, slice_ids or {})
            self._first_set_dtypes = {name: column.dtype for name, column in columns.items()}
        else:
            columns = {name: np.zeros(len(table), dtype) for name, dtype in self._first_set_dtypes.items()}
        scores, zeros = table[SCORE_COLUMN].to_numpy().astype(np.float64), np.zeros(len(table))
        for index in range(self.set_count):
            columns[f"score{index}"] = scores if index == set_index else zeros
            columns[f"count{index}"] = np.full(len(table), index == set_index, np.int32)
        self._aggregator.add_batch({"key": key_hashes, **columns})

    def _make_first_set_columns(
        self, table: pa.Table, key_hashes: np.ndarray, slice_ids: Mapping[str, np.ndarray]
    ) -> dict[str, np.ndarray]:
        cluster_ids = key_hashes  # A row without a user or page is its own cluster.
        if name := find_cluster_column(table.column_names):
            cluster_ids = np.where(table[name].is_valid().to_numpy(), table[name].fill_null(0).to_numpy(), key_hashes)
        columns = {"label": table[LABEL_COLUMN].to_numpy().astype(np.int8), "cluster_id": cluster_ids}
        if (weights := get_weights(table)) is not None:
            columns["weight"] = weights
        for name, ids in slice_ids.items():
            columns[f"slice {name}"] = ids
            self.slice_counts[name] = max(self.slice_counts.get(name, 0), int(ids.max()) + 1)
        return columns

    def __iter__(self) -> Iterator[AlignedBatch]:
        for batch in self._aggregator:
            is_matched = np.logical_and.reduce([batch[f"count{index}"] == 1 for index in range(self.set_count)])
            yield AlignedBatch(
                labels=batch["label"][is_matched],
                scores=[batch[f"score{index}"][is_matched] for index in range(self.set_count)],
                cluster_ids=batch["cluster_id"][is_matched],
                weights=batch["weight"][is_matched] if "weight" in batch else None,
                slice_ids={name: batch[f"slice {name}"][is_matched] for name in self.slice_counts},
            )
