"""`export.json`, which describes an export and names its current generation: the subdirectory with all other files."""

from datetime import datetime
from typing import Any

import pyarrow as pa
from pydantic import BaseModel

from ctr_models.common.records import load_record
from jobs.engines.projection import PlannedExpression
from jobs.kernels.types import format_schema, parse_schema
from schemas.base import VersionedRecord
from schemas.errors import UserError
from schemas.lineage import ColumnRef

RECORD_FILE = "export.json"
# The names of the mapped tables, other than the indexes of the history.
ITEMS_TABLE, SAMPLES_TABLE = "_items", "_samples"


def get_joined_table_name(alias: str) -> str:
    return f"_join_{alias}"


class InputColumn(BaseModel, frozen=True):
    """A column that a request may have."""

    name: str
    type: str  # A type of a spec, such as `long` or `array<string>`.
    is_required: bool
    table: str  # The main table or a join's alias. A joined table's column replaces the lookup.


class StoredExpression(BaseModel):
    """A planned expression. The Ranker plans none, because that may need Spark."""

    value: str
    failure: str | None
    value_schema: str  # One field, as StructType JSON.
    column_names: tuple[str, ...]
    spark_reason: str | None

    @classmethod
    def from_planned(cls, planned: PlannedExpression) -> StoredExpression:
        value_schema = format_schema(pa.schema({"value": planned.data_type}))
        return cls(value_schema=value_schema, **vars(planned))

    def to_planned(self) -> PlannedExpression:
        data_type = parse_schema(self.value_schema).types[0]
        return PlannedExpression(self.value, self.failure, data_type, self.column_names, self.spark_reason)


class GraphDefinition(BaseModel):
    """The arguments of a `RequestGraph`."""

    spec: dict[str, Any]  # With the constants of `serve_as` in its features.
    schemas: dict[str, str]  # The ingested columns of each alias, as StructType JSON.
    columns: list[str]  # The feature-table columns that the model reads.
    item_columns: list[str]  # The item-table columns that it reads.
    expressions: dict[str, StoredExpression] = {}  # By source.
    derivations: dict[str, StoredExpression] = {}  # By the spec key of a `derive` entry.


class HistoryRange(BaseModel):
    """The requests for which the exported history is exact."""

    first_day: int  # A request before this day would see its own future. Without timestamps, every request's day.
    last_day: int  # The last day that has priors.
    end: int | None  # The latest complete cutoff. None if the model reads no history, or the log has no times.


class ExportRecord(VersionedRecord):
    generation: str
    fingerprint: str  # The hash of the bundle, the spec and the records of the tables.
    created: datetime
    bundle: str  # Relative to the directory of this file.
    graph: GraphDefinition
    history: HistoryRange
    input_columns: list[InputColumn]
    slate_dependencies: dict[str, str]  # The reason for each column of the model that depends on the slate.
    tables: dict[str, list[str]] = {}  # The files of each mapped table.
    sample_columns: list[ColumnRef] = []  # What the columns of the sample requests are.
    sample_scores: list[float | None] = []  # From the batch job's features. None outside `impressions.predict`.


def load_export_record(directory: str) -> ExportRecord:
    """Raises UserError if `directory` has no export."""
    try:
        return load_record(ExportRecord, f"{directory}/{RECORD_FILE}")
    except FileNotFoundError, NotADirectoryError:
        raise UserError(
            f"There is no export at {directory}: {RECORD_FILE} is missing. Run `clickmill export --output DIR`."
        ) from None
    except ValueError as error:
        raise make_damage_error(directory, f"{RECORD_FILE}: {error}") from None


def make_damage_error(directory: str, reason: object) -> UserError:
    return UserError(f"The export at {directory} is damaged ({reason}). Copy all of it, or delete it and export again.")
