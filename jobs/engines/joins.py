"""Joins in which each left row has at most one match, so that they never duplicate a row.

A right side that is small enough is indexed once and broadcast. Otherwise both sides are shuffled by the key.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from ctr_models.common.columns import to_int64
from jobs.engines.job import Blocks, Job, StageAbortedError, load_blocks
from jobs.engines.relation import (
    Consumer,
    Relation,
    choose_partition_count,
    concatenate_small_tables,
    create_stage_name,
)
from jobs.kernels.keys import KeyIndex, encode_keys, find_null_keys, unify_key_types

# A task may always return this much for a broadcast, as the row count of a filtered relation is overestimated.
_MIN_BROADCAST_BYTES_PER_TASK = 1 << 18
# The driver computes a right side of this size sooner than Spark would schedule its tasks.
_MAX_DRIVER_ROWS = 5_000
_MATCH_COLUMN = "_at_key0"  # A name that no table can have.


class AsOf(NamedTuple):
    """Matches the right row with the latest time at or before the left row's or, if `is_forward`, the first from it."""

    left_time: str
    right_time: str
    is_forward: bool = False


def left_join(
    left: Relation,
    right: Relation,
    left_key: Sequence[str],
    right_key: Sequence[str],
    columns: Sequence[str],
    *,
    null_safe: bool = False,
    as_of: AsOf | None = None,
    match_column: str | None = None,
    default_row: pa.Table | None = None,
) -> Relation:
    """Append the `columns` of `right` to the rows of `left`. Of several matching rows, any one is taken.

    Keys are compared as strings if either side is a string. Raises UserError if their types cannot be compared.

    Args:
        null_safe: Whether a null key equals a null key.
        match_column: The name of an additional boolean column that is true for the rows that have a match.
        default_row: One row with the values of `columns` for a row without a match. By default they are null.
    """
    key_types = [
        unify_key_types(left.schema.field(left_name), right.schema.field(right_name))
        for left_name, right_name in zip(left_key, right_key, strict=True)
    ]
    right = right.select(dict.fromkeys([*right_key, *columns, *([as_of.right_time] if as_of else [])]))
    fields = [right.schema.field(name) for name in columns]
    if default_row is None:
        default_row = pa.table({field.name: pa.nulls(1, field.type) for field in fields})
    join = _Join(left_key, right_key, key_types, null_safe, as_of, match_column, default_row.select(columns))
    empty_right = right.schema.empty_table()

    def run(job: Job, consume: Consumer) -> list[Any]:
        if (right_rows := _collect_if_small(job, right)) is not None:
            get_lookup = job.broadcast(join.build_lookup(right_rows))
            del right_rows
            return left.run(job, lambda tables: consume(join.probe_rows(rows, get_lookup()) for rows in tables))

        def run_task(_: int, blocks: Blocks) -> Iterable[object]:
            # The left side is streamed, so a frequent key needs no more memory.
            left_tables = concatenate_small_tables(load() for load in blocks.pop("left", []))
            lookup = join.build_lookup(load_blocks(blocks).get("right", empty_right))
            return consume(join.probe_rows(rows, lookup) for rows in left_tables)

        stage = create_stage_name()
        partition_count = choose_partition_count(max(left.row_count, right.row_count), job.parallelism)
        left.shuffle(job, stage, partition_count, "left", lambda rows: join.encode_keys(rows, left_key))
        right.shuffle(job, stage, partition_count, "right", lambda rows: join.encode_keys(rows, right_key))
        return job.run_stage(stage, partition_count, run_task)

    match_fields = [pa.field(match_column, pa.bool_())] if match_column else []
    schema = pa.schema([*left.schema, *fields, *match_fields])
    return Relation(schema, left.row_count, run, left.needs_spark or right.needs_spark)


def semi_join(left: Relation, right: Relation, key: Sequence[str]) -> Relation:
    """Keep the rows of `left` whose `key` columns equal those of a row of `right`. Nulls are equal."""
    return _filter_by_match(left, right, key, is_match=True)


def anti_join(left: Relation, right: Relation, key: Sequence[str]) -> Relation:
    """Keep the rows of `left` that `semi_join` drops."""
    return _filter_by_match(left, right, key, is_match=False)


def _filter_by_match(left: Relation, right: Relation, key: Sequence[str], is_match: bool) -> Relation:
    joined = left_join(left, right, key, key, [], null_safe=True, match_column=_MATCH_COLUMN)
    return joined.filter(lambda rows: rows[_MATCH_COLUMN].to_numpy() == is_match).select(left.schema.names)


def _collect_if_small(job: Job, rows: Relation) -> pa.Table | None:
    """Return `rows`, or None if they are too large to broadcast."""
    if rows.row_count <= _MAX_DRIVER_ROWS:
        return rows.collect_on_driver()
    max_row_bytes = job.max_broadcast_bytes / max(rows.row_count, 1)

    def collect_tables(tables: Iterator[pa.Table]) -> Iterator[pa.Table]:
        byte_count, row_count = 0, 0
        for table in tables:
            byte_count, row_count = byte_count + table.nbytes, row_count + len(table)
            if byte_count > max(_MIN_BROADCAST_BYTES_PER_TASK, max_row_bytes * row_count):
                raise StageAbortedError
            yield table

    try:
        return pa.concat_tables([rows.schema.empty_table(), *rows.run(job, collect_tables)])
    except StageAbortedError:
        return None


class _Lookup(NamedTuple):
    key_index: KeyIndex
    values: pa.Table
    """The right side's output columns. The default row is last."""


@dataclass(frozen=True)
class _Join:
    left_key: Sequence[str]
    right_key: Sequence[str]
    key_types: list[pa.DataType]
    null_safe: bool
    as_of: AsOf | None
    match_column: str | None
    default_row: pa.Table

    def encode_keys(self, rows: pa.Table, key: Sequence[str]) -> np.ndarray:
        return encode_keys([rows[name] for name in key], self.key_types, self.null_safe)

    def build_lookup(self, rows: pa.Table) -> _Lookup:
        if not self.null_safe and (is_null := find_null_keys([rows[name] for name in self.right_key])).any():
            rows = rows.filter(~is_null)
        times = to_int64(rows[self.as_of.right_time]) if self.as_of else None
        values = pa.concat_tables([rows.select(self.default_row.column_names), self.default_row])
        return _Lookup(KeyIndex(self.encode_keys(rows, self.right_key), times), values.combine_chunks())

    def probe_rows(self, rows: pa.Table, lookup: _Lookup) -> pa.Table:
        codes = self.encode_keys(rows, self.left_key)
        if self.as_of:
            indices = lookup.key_index.find_as_of(codes, to_int64(rows[self.as_of.left_time]), self.as_of.is_forward)
        else:
            indices = lookup.key_index.find_rows(codes)
        is_match = indices >= 0
        if not self.null_safe:
            is_match &= ~find_null_keys([rows[name] for name in self.left_key])
        row_indices = pa.array(np.where(is_match, indices, len(lookup.values) - 1))
        for name, values in zip(lookup.values.column_names, lookup.values.columns, strict=True):
            rows = rows.append_column(name, values.take(row_indices))
        return rows.append_column(self.match_column, pa.array(is_match)) if self.match_column else rows
