"""Operations on columns that the transforms share. Names are resolved case-insensitively, as in Spark SQL."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ctr_models.common.buffers import make_contiguous
from ctr_models.common.columns import ArrowColumn, to_int64
from jobs.engines.relation import Relation
from jobs.ingestion.table_plans import TablePlan
from jobs.kernels.hashing import hash_columns
from jobs.kernels.json_rows import format_json_rows

TIME_COLUMNS = ("_at", "_time", "_day")


def get_column(rows: pa.Table, name: str) -> pa.ChunkedArray:
    """Return the column `name`. Raises KeyError if there is none."""
    index = _find_column_index(rows, name)
    return rows[name if index is None else index]


def set_column(rows: pa.Table, name: str, values: ArrowColumn) -> pa.Table:
    """Replace the column `name`, or append it."""
    index = _find_column_index(rows, name)
    return rows.append_column(name, values) if index is None else rows.set_column(index, name, values)


def select_columns(rows: pa.Table, names: Sequence[str]) -> pa.Table:
    return pa.table([get_column(rows, name) for name in names], names=list(names))


def _find_column_index(rows: pa.Table, name: str) -> int | None:
    if (index := rows.schema.get_field_index(name)) >= 0:
        return index
    return next((index for index, other in enumerate(rows.column_names) if other.lower() == name.lower()), None)


def add_key_hash(key: Iterable[str], rows: pa.Table) -> pa.Table:
    """Set `_hash` to the hash of the `key` columns, by which joins and groups then identify the key."""
    return set_column(rows, "_hash", pa.array(hash_columns([get_column(rows, name) for name in key])))


def count_rows_by_key(rows: Relation, key: Sequence[str]) -> Counter[tuple]:
    """Count the rows of each combination of values of the `key` columns. There must be few combinations."""

    def count_groups(tables: Iterator[pa.Table]) -> Iterator[dict]:
        for table in tables:
            yield from table.group_by(key, use_threads=False).aggregate([([], "count_all")]).to_pylist()

    counts: Counter[tuple] = Counter()
    for group in rows.execute(count_groups):
        counts[tuple(group[name] for name in key)] += group["count_all"]
    return counts


def compute_days(times: ArrowColumn, table_plan: TablePlan) -> pa.Array:
    """Return `floor(times / day_length)`, which is null for a null time."""
    days = (to_int64(times) // table_plan.day_length).astype(np.int32)
    return pa.array(days, mask=times.is_null().to_numpy(zero_copy_only=False) if times.null_count else None)


def concatenate_strings(*parts: ArrowColumn | str) -> ArrowColumn:
    """Concatenate `parts` row by row. A null part gives null."""
    return pc.binary_join_element_wise(*parts, "")


def reject_rows(
    rows: pa.Table,
    table_plan: TablePlan,
    condition: ArrowColumn,
    reason: str,
    detail: str | Callable[[pa.Table], ArrowColumn],
) -> pa.Table:
    """Set `_reason`, `_detail` and `_text` on the rows that satisfy `condition` and are not rejected already.

    Args:
        condition: Must have no nulls.
        detail: The explanation, or a function that computes it from the newly rejected rows.
    """
    is_newly_rejected = make_contiguous(pc.and_(condition, rows["_reason"].is_null()))
    if not (rejected_count := is_newly_rejected.true_count):
        return rows
    rejected_rows = rows.filter(is_newly_rejected)
    replacements = {
        "_reason": pa.repeat(reason, rejected_count),
        "_detail": pa.repeat(detail, rejected_count) if isinstance(detail, str) else detail(rejected_rows),
        "_text": format_json_rows(select_columns(rejected_rows, table_plan.table.column_names)),
    }
    for name, values in replacements.items():
        column = pc.replace_with_mask(make_contiguous(rows[name]), is_newly_rejected, make_contiguous(values))
        rows = set_column(rows, name, column)
    return rows
