"""Reading and writing the files of a table version that is not committed yet."""

import math
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ctr_models.common.buffers import make_contiguous
from jobs.engines.projection import add_expressions, plan_expression
from jobs.engines.relation import Relation
from jobs.engines.scans import ParquetInput, materialize_rows, scan_parquet
from jobs.ingestion.records import NO_TIME, REJECTION_COLUMNS, SourceFileRecord
from jobs.ingestion.table_plans import TablePlan
from jobs.ingestion.transforms.columns import add_key_hash, get_column, set_column
from jobs.ingestion.writer import BOOKKEEPING_COLUMNS, PartitionWriter, WriteResult
from jobs.kernels.casts import cast_values, try_cast_values
from jobs.kernels.hashing import hash_columns, hash_key_columns
from jobs.kernels.json_rows import parse_json_rows
from jobs.kernels.types import is_numeric
from schemas.errors import UserError

_SOURCE_FIELD = pa.field("_source", pa.int32())
_REJECTION_FIELDS = [pa.field(name, pa.string()) for name in REJECTION_COLUMNS]


@dataclass
class StagingArea:
    """The files of a table's next version. Existing files are never modified: a rewrite updates the source records.

    In each method that takes `sources`, the column `_source` is the index of a row's source in that sequence. If `days`
    is None, it means all days.
    """

    table_plan: TablePlan
    table_path: str
    version_directory: str
    """The directory of the new files, relative to the table."""
    schema: pa.Schema

    def read_rows(self, sources: Sequence[SourceFileRecord], days: Collection[int] | None = None) -> Relation:
        """Read the stored rows of `days`, with the columns that `write_rows` expects."""
        return self._scan_data_files(sources, days, [*self.schema, *_REJECTION_FIELDS, pa.field("_row", pa.int64())])

    def read_columns(
        self, sources: Sequence[SourceFileRecord], days: Collection[int] | None, names: Sequence[str]
    ) -> Relation:
        """Read the stored columns `names` and `_source` of the rows of `days`."""
        return self._scan_data_files(sources, days, [self.schema.field(name) for name in dict.fromkeys(names)])

    def read_key_hashes(
        self, sources: Sequence[SourceFileRecord], key: Sequence[str], days: Collection[int] | None = None
    ) -> Relation:
        """Read `_source`, `_hash` as `add_key_hash` computes it and, if `days` is given, `_day`."""
        day_columns = [] if days is None else ["_day"]
        rows = self.read_columns(sources, days, [*key, *day_columns])
        return rows.map(partial(add_key_hash, key)).select(["_source", "_hash", *day_columns])

    def read_untimed_keys(self, sources: Sequence[SourceFileRecord]) -> Relation:
        """Read `_source` and `key`, the hash of the time-join key, of the rows rejected as `NO_TIME`."""
        rows = self._scan_rejected_files(sources, [pa.field("reason", pa.string()), pa.field("key", pa.int64())])
        return rows.filter(lambda table: pc.equal(table["reason"], NO_TIME)).select(["_source", "key"])

    def read_rejected_rows(self, sources: Sequence[SourceFileRecord]) -> Relation:
        """Read the rejected rows with the columns of `read_rows`. `NO_TIME` rows are restored, and not rejected."""
        fields = [field.with_name(field.name.removeprefix("_")) for field in _REJECTION_FIELDS]
        return self._scan_rejected_files(sources, fields).map(partial(_restore_untimed_rows, self.schema))

    def materialize(self, rows: Relation) -> Relation:
        """Compute `rows` once. No record lists their files, so they are deleted when staging ends."""
        return materialize_rows(rows, f"{self.table_path}/{self.version_directory}")

    def write_rows(self, rows: Relation, sources: Sequence[SourceFileRecord]) -> list[WriteResult]:
        """Write `rows` to new files, and add the files to `sources`. Returns what was added to each source."""
        table_plan = self.table_plan
        writer = PartitionWriter(
            self.table_path,
            self.version_directory,
            self.schema,
            [source.name for source in sources],
            table_plan.is_partitioned,
            table_plan.unique_key,
        )
        rows = _add_click_flags(rows, table_plan).map(partial(_make_writer_input, table_plan, self.schema))
        results = [WriteResult() for _ in sources]
        for source_index, result in rows.execute(writer):
            results[source_index].merge_result(result)
        for source, result in zip(sources, results, strict=True):
            source.merge(result)
        return results

    def rewrite_rows(
        self,
        sources: Sequence[SourceFileRecord],
        days: Collection[int] | None,
        transform: Callable[[Relation], Relation],
    ) -> None:
        """Replace the stored rows of `days` with the result of `transform` on them."""
        rows = transform(self.read_rows(sources, days))
        for source in sources:
            source.drop_rows(days)
        self.write_rows(rows, sources)

    def drop_days(self, source: SourceFileRecord, days: Collection[int]) -> None:
        def is_retained(rows: pa.Table) -> np.ndarray:
            return ~np.isin(rows["_day"].to_numpy(), list(days))

        if self.table_plan.is_partitioned:
            source.drop_rows(days)
        else:
            self.rewrite_rows([source], None, lambda rows: rows.filter(is_retained))

    def _scan_data_files(
        self, sources: Sequence[SourceFileRecord], days: Collection[int] | None, fields: list[pa.Field]
    ) -> Relation:
        inputs = [
            ParquetInput(f"{self.table_path}/{file.path}", file.rows, {"_source": index, "_row": 0})
            for index, source in enumerate(sources)
            for file in source.files
            if days is None or file.day in days
        ]
        return scan_parquet(pa.schema([*fields, _SOURCE_FIELD]), inputs)

    def _scan_rejected_files(self, sources: Sequence[SourceFileRecord], fields: list[pa.Field]) -> Relation:
        inputs = []
        for index, source in enumerate(sources):
            for path in source.set_aside_files:
                mean_row_count = math.ceil(sum(source.set_aside.values()) / len(source.set_aside_files))
                inputs.append(ParquetInput(f"{self.table_path}/{path}", mean_row_count, {"_source": index}))
        return scan_parquet(pa.schema([*fields, _SOURCE_FIELD]), inputs)


def _restore_untimed_rows(schema: pa.Schema, rejected_rows: pa.Table) -> pa.Table:
    is_untimed = pc.equal(rejected_rows["reason"], NO_TIME)
    rows = parse_json_rows(pc.if_else(is_untimed, rejected_rows["text"], None), schema)
    for name in REJECTION_COLUMNS:
        rows = rows.append_column(name, pc.if_else(is_untimed, None, rejected_rows[name.removeprefix("_")]))
    return rows.append_column("_row", pa.repeat(0, len(rows))).append_column("_source", rejected_rows["_source"])


def _make_writer_input(table_plan: TablePlan, schema: pa.Schema, rows: pa.Table) -> pa.Table:
    """Return the columns of `schema`, cast to its types, and then `BOOKKEEPING_COLUMNS`."""
    stored_columns = [cast_values(get_column(rows, field.name), field.type) for field in schema]
    hashes = hash_columns(stored_columns) if table_plan.is_dated else np.zeros(len(rows), np.int64)
    if table_plan.time_join and rows["_reason"].null_count < len(rows):
        rejected_indices = pc.indices_nonzero(make_contiguous(rows["_reason"]).is_valid())
        key_columns = [get_column(rows, name).take(rejected_indices) for name in table_plan.time_join.join_columns]
        hashes[rejected_indices.to_numpy()] = hash_key_columns(key_columns)
    bookkeeping_columns = set_column(rows, "_hash", pa.array(hashes)).select(BOOKKEEPING_COLUMNS).columns
    return pa.table([*stored_columns, *bookkeeping_columns], names=[*schema.names, *BOOKKEEPING_COLUMNS])


def _add_click_flags(rows: Relation, table_plan: TablePlan) -> Relation:
    """Add `_is_click`: 1 for a click, 0 for none, null for a missing label, or -1 if `rows` do not determine it."""
    label_column = table_plan.label
    if (label := table_plan.label) and label not in table_plan.table.column_names:
        try:
            planned = plan_expression(rows.schema, label, "impressions.label", keep_type=True)
        except UserError:
            # The label reads a joined table or is invalid. The feature build handles both cases.
            label_column = None
        else:
            label_column = "_is_click"
            rows = add_expressions(rows, {(label_column, ""): replace(planned, value=label, failure=None)})
    return rows.map(lambda table: set_column(table, "_is_click", _compute_click_flags(table, label_column)))


def _compute_click_flags(rows: pa.Table, label_column: str | None) -> pa.Array:
    labels = get_column(rows, label_column) if label_column else None
    if labels is None or not (is_numeric(labels.type) or labels.type in (pa.bool_(), pa.string(), pa.null())):
        return pa.array(np.full(len(rows), -1, np.int8))
    # NaN is greater than any number in Spark SQL.
    is_click = pc.invert(pc.less_equal(try_cast_values(labels, pa.float64()), 0.0))
    if labels.type == pa.string():
        is_click = pc.coalesce(is_click, try_cast_values(labels, pa.bool_()))
    return is_click.cast(pa.int8())
