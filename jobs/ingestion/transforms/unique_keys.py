"""Key uniqueness in joined tables. Identical copies of a row are rejected, and conflicting rows are an error."""

import re
from collections.abc import Iterable, Sequence
from datetime import datetime
from functools import partial
from itertools import pairwise

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ctr_models.common.ragged import mark_group_starts
from jobs.engines.joins import anti_join, semi_join
from jobs.engines.relation import Relation
from jobs.ingestion.records import DUPLICATE, SourceFileRecord, SourceRows
from jobs.ingestion.table_plans import TablePlan
from jobs.ingestion.transforms.columns import add_key_hash, reject_rows, select_columns, set_column
from jobs.ingestion.transforms.staging import StagingArea
from jobs.kernels.json_rows import format_json_rows
from jobs.kernels.types import TIMESTAMP
from schemas.errors import UserError

_MILLISECOND_TIMESTAMP = pa.timestamp("ms", "UTC")


def has_disjoint_key_ranges(new_sources: Iterable[SourceRows], old_sources: Iterable[SourceRows]) -> bool:
    """Return whether the recorded key ranges prove that every new key is unique, as they do for ascending ids."""
    new_ranges = [key_range for source in new_sources for key_range in source.key_spans]
    old_ranges = [key_range for source in old_sources for key_range in source.key_spans]
    if not new_ranges:
        return True
    if None in new_ranges or None in old_ranges:
        return False
    sorted_ranges: list = sorted(filter(None, new_ranges))
    min_key, max_key = sorted_ranges[0][0], sorted_ranges[-1][1]
    are_disjoint = all(left[1] < right[0] for left, right in pairwise(sorted_ranges))
    return are_disjoint and all(high < min_key or max_key < low for low, high in filter(None, old_ranges))


def reject_duplicates(
    staging: StagingArea, old_sources: Sequence[SourceFileRecord], new_sources: Sequence[SourceFileRecord]
) -> None:
    """Reject each row of `new_sources` that repeats an old row or another new row.

    Raises:
        UserError: If two different rows have the same key.
    """
    if has_disjoint_key_ranges(new_sources, old_sources):
        return
    table_plan, key = staging.table_plan, staging.table_plan.unique_key
    hashes = staging.read_key_hashes([*old_sources, *new_sources], key).select(["_hash"])
    repeated_keys = staging.materialize(hashes.map_groups(["_hash"], _select_repeated_hashes))
    if not repeated_keys.row_count:
        return
    # Old rows get the source index -1, so that they rank first and are not written again.
    old_rows = staging.read_rows(old_sources).map(partial(add_key_hash, key))
    old_rows = old_rows.map(lambda rows: set_column(rows, "_source", pa.array(np.full(len(rows), -1, np.int32))))

    def mark_duplicates(new_rows: Relation) -> Relation:
        new_rows = new_rows.map(partial(add_key_hash, key))
        repeated_rows = semi_join(new_rows.union(old_rows), repeated_keys, ["_hash"])
        marked_rows = repeated_rows.map_groups(["_hash"], partial(_reject_copies, table_plan))
        return anti_join(new_rows, repeated_keys, ["_hash"]).union(marked_rows)

    staging.rewrite_rows(new_sources, None, mark_duplicates)


def _select_repeated_hashes(rows: pa.Table) -> pa.Table:
    hashes = np.sort(rows["_hash"].to_numpy())
    return pa.table({"_hash": np.unique(hashes[~mark_group_starts(hashes)])})


def _reject_copies(table_plan: TablePlan, rows: pa.Table) -> pa.Table:
    """Reject all rows of each key but the one from the first source, and return the new rows."""
    rows = rows.take(np.lexsort([rows["_source"].to_numpy(), rows["_hash"].to_numpy()]))
    is_copy = ~mark_group_starts(rows["_hash"].to_numpy())
    _check_no_conflicts(rows, is_copy, table_plan)
    rows = reject_rows(rows, table_plan, pa.array(is_copy), DUPLICATE, "an identical row is stored")
    return rows.filter(rows["_source"].to_numpy() >= 0)


def _check_no_conflicts(rows: pa.Table, is_copy: np.ndarray, table_plan: TablePlan) -> None:
    """Check that each row with `is_copy` equals the previous row. Timestamps are compared in milliseconds."""
    values = select_columns(rows, table_plan.table.column_names)
    fields = [field.with_type(_MILLISECOND_TIMESTAMP) if field.type == TIMESTAMP else field for field in values.schema]
    texts = format_json_rows(values.cast(pa.schema(fields), safe=False))
    copy_indices = np.flatnonzero(is_copy)
    is_different = pc.not_equal(texts.take(copy_indices), texts.take(copy_indices - 1))
    if not is_different.true_count:
        return
    index = int(copy_indices[pc.index(is_different, True).as_py()])
    text_range = pc.min_max(texts.filter(pc.equal(rows["_hash"], rows["_hash"][index]))).as_py()
    first_text, second_text = (re.sub(r'(:\d\d\.\d{3})000Z"', r'\1Z"', text) for text in text_range.values())
    key = ", ".join(f"{name}={_format_key_value(rows[name][index].as_py())}" for name in table_plan.unique_key)
    raise UserError(
        f"Table '{table_plan.name}' has different rows for the key {key}: {first_text[:200]} and "
        f"{second_text[:200]}. Remove one, or set tables.{table_plan.name}.key or .valid_from to the columns that "
        "distinguish them."
    )


def _format_key_value(value: object) -> str:
    return str(value.replace(tzinfo=None) if isinstance(value, datetime) else value)
