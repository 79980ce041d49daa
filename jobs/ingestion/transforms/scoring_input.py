"""Parsing the rows to score as rows of the main table. Unlike in ingestion, an invalid row is an error."""

from collections.abc import Iterator, Sequence
from functools import partial

import pyarrow as pa
import pyarrow.compute as pc

from jobs.engines.job import StageAbortedError
from jobs.engines.relation import Relation
from jobs.engines.scans import materialize_rows
from jobs.ingestion.formats.detection import FileSchema
from jobs.ingestion.records import EMPTY_LIST, TableSnapshot
from jobs.ingestion.table_plans import TablePlan
from jobs.ingestion.transforms.columns import select_columns, set_column
from jobs.ingestion.transforms.normalization import assign_times, normalize_rows
from jobs.ingestion.transforms.pages import align_page_times
from jobs.ingestion.transforms.scanning import scan_raw_files
from schemas.errors import UserError


def parse_scoring_files(
    table_plan: TablePlan,
    file_schemas: Sequence[FileSchema],
    time_table: TableSnapshot | None,
    first_day: int,
    scratch_directory: str,
) -> Relation:
    """Write the files' rows to `scratch_directory`, and return a relation with the table's stored columns.

    Args:
        first_day: The day of the first row, if the table is row-ordered.

    Raises:
        UserError: If a row is unreadable or has no time.
    """
    first_row = first_day * table_plan.day_length
    rows = normalize_rows(scan_raw_files(table_plan, file_schemas)[0], table_plan)
    rows = rows.map(lambda table: set_column(table, "_row", pc.add(table["_row"], first_row)))
    rows = assign_times(rows, table_plan, time_table)
    try:
        rows = materialize_rows(rows.map(partial(_select_valid_rows, table_plan)), scratch_directory)
    except StageAbortedError:
        # Tasks finish in any order, so finding the first invalid row takes another pass.
        source_index, _, detail, text = min(rows.execute(_find_first_invalid_rows))
        location = file_schemas[source_index].file.location
        raise UserError(f"Cannot score {location}: {detail}. The row: {text[:200]!r}") from None
    return align_page_times(rows, table_plan, scratch_directory) if table_plan.page_column else rows


def _select_valid_rows(table_plan: TablePlan, rows: pa.Table) -> pa.Table:
    """Drop the rows with an empty list. Raises StageAbortedError if any other row is rejected."""
    if rows["_reason"].null_count < len(rows):
        if len(_select_invalid_rows(rows)):
            raise StageAbortedError
        rows = rows.filter(rows["_reason"].is_null())
    return select_columns(rows, table_plan.stored_columns)


def _select_invalid_rows(rows: pa.Table) -> pa.Table:
    return rows.select(["_source", "_row", "_detail", "_text"]).filter(pc.not_equal(rows["_reason"], EMPTY_LIST))


def _find_first_invalid_rows(tables: Iterator[pa.Table]) -> Iterator[tuple[int, int, str, str]]:
    for rows in filter(len, map(_select_invalid_rows, tables)):
        sorted_rows = rows.sort_by([(name, "ascending") for name in rows.column_names])
        yield tuple(sorted_rows.slice(0, 1).to_pylist()[0].values())
