"""Infers the joins between sampled tables, and applies them to the samples."""

from dataclasses import dataclass

import pandas as pd

from jobs.ingestion.formats.detection import normalize_column_name
from jobs.spec_inference import naming
from jobs.spec_inference.grouping import DATE_IN_PATH_PATTERN
from jobs.spec_inference.sampling import FILE_COLUMN, TableSample
from schemas.tables import is_string_comparison


@dataclass(frozen=True)
class SampleColumn:
    table: str
    name: str


class JoinedSample:
    """The main table's sample, left-joined with the samples of other tables.

    Attributes:
        tables: The main table's sample and the joined samples, by name.
        values: Each column's values, aligned with the rows of `main`.
        joins: For each joined table, the earlier column that is matched with its key.
    """

    def __init__(self, main: TableSample) -> None:
        self.main = main
        self.tables = {main.name: main}
        self.values = {SampleColumn(main.name, name): main.rows[name] for name in main.column_types}
        self.joins: dict[str, SampleColumn] = {}

    def get_type(self, column: SampleColumn) -> str:
        return self.tables[column.table].column_types[column.name]

    def get_columns_of_type(self, *types: str) -> list[SampleColumn]:
        return [column for column in self.values if self.get_type(column) in types]

    def get_reference(self, column: SampleColumn) -> str:
        """Return the column's name in a spec, which is qualified only if an earlier table has the same name."""
        first_match = next(other for other in self.values if other.name.lower() == column.name.lower())
        return column.name if first_match == column else f"{column.table}.{column.name}"

    def get_sql_reference(self, column: SampleColumn) -> str:
        """Like `get_reference`, but quoted for a Spark SQL expression."""
        quoted_name = naming.quote_identifier(column.name)
        return quoted_name if self.get_reference(column) == column.name else f"{column.table}.{quoted_name}"

    def join_table(self, sample: TableSample, key: str, on: SampleColumn) -> None:
        """Left-join the first row of `sample` for each value of `key`, and set `key` in its config."""
        if self.get_type(on) != sample.column_types[key]:
            self.values[on] = _retype_numeric_id(self.tables[on.table], on.name, self.values[on])
            sample.rows[key] = _retype_numeric_id(sample, key, sample.rows[key])
            if on.table == self.main.name:
                self.main.rows[on.name] = self.values[on]
        sample.config["key"] = key
        self.tables[sample.name], self.joins[sample.name] = sample, on
        unique_rows = sample.rows.dropna(subset=key).drop_duplicates(key)
        left_keys, right_keys = self.align_join_keys(on, sample, key)
        matches = unique_rows.set_index(right_keys[unique_rows.index]).reindex(left_keys).reset_index(drop=True)
        self.values |= {SampleColumn(sample.name, name): matches[name] for name in sample.column_types}

    def align_join_keys(self, column: SampleColumn, sample: TableSample, key: str) -> tuple[pd.Series, pd.Series]:
        """Return the values of `column` and of `key` in `sample`, cast as the feature build compares them."""
        left_keys, right_keys = self.values[column], sample.rows[key]
        if is_string_comparison(self.get_type(column), sample.column_types[key]):
            return left_keys.astype(str), right_keys.astype(str)
        return left_keys, right_keys


def _retype_numeric_id(sample: TableSample, name: str, values: pd.Series) -> pd.Series:
    """Redeclare a string column of digits as `long`, so that a zero-padded id matches an unpadded one."""
    if sample.column_types[name] == "string" and values.dropna().str.fullmatch(r"\d{1,18}").all():
        sample.column_types[name] = sample.config["columns"][name] = "long"
        return values.astype("Int64")
    return values


def join_samples(main: TableSample, other_samples: list[TableSample]) -> JoinedSample:
    """Join every sample whose key matches a column of the main table or of a table that is already joined."""
    joined = JoinedSample(main)
    while join := _find_next_join(joined, other_samples):
        joined.join_table(*join)
    return joined


def _find_next_join(joined: JoinedSample, samples: list[TableSample]) -> tuple[TableSample, str, SampleColumn] | None:
    """Return (sample, its key, the column to join on) for the first sample that can be joined and is not yet."""
    for sample in (sample for sample in samples if sample.name not in joined.tables):
        id_columns = sample.get_columns_of_type("long", "string")
        named_keys = [name for name in id_columns if _get_entity(sample.name, name) == naming.get_stem(sample.name)]
        other_keys = id_columns[:1] + [name for name in id_columns[1:] if naming.is_id_name(name)]
        for key in named_keys or other_keys:
            on = _find_foreign_key(joined, sample, key)
            if on and (sample.is_unique_key([key]) or (key in named_keys and _try_set_valid_from(sample, key))):
                return sample, key, on
    return None


def _get_entity(table: str, column: str) -> str:
    """Return the entity that an id column identifies: `user` for both `users.id` and `log.user_id`."""
    return naming.get_stem(table if normalize_column_name(column) == "id" else column)


def _find_foreign_key(joined: JoinedSample, sample: TableSample, key: str) -> SampleColumn | None:
    """Return the joined column that references `key` of `sample`, matched by name or else by value."""
    entity = _get_entity(sample.name, key)
    primary_keys = {SampleColumn(table, joined.tables[table].config["key"]) for table in joined.joins}
    candidates = [column for column in joined.get_columns_of_type("long", "string") if column not in primary_keys]
    name_matches = [column for column in candidates if _get_entity(column.table, column.name) == entity]
    if name_matches and sample.has_header:
        return name_matches[0]
    key_values = set(sample.rows[key].dropna())
    for column in candidates:
        # Small integers overlap by chance, so for an integer key, matching values alone are not sufficient.
        is_plausible = (
            sample.column_types[key] == "string"
            or column.name == joined.main.exploded_item_column
            or (sample.has_header and entity in normalize_column_name(column.name))
        )
        values = joined.values[column].dropna()
        if is_plausible and values.nunique() > 2 and values.isin(key_values).mean() > 0.8:
            return column
    return None


def _try_set_valid_from(sample: TableSample, key: str) -> bool:
    """Set `valid_from` and return True if `key` is unique per value of a timestamp column or per date in `_file`."""
    rows = sample.rows
    for name in sample.get_columns_of_type("timestamp"):
        is_constant_per_file = rows[FILE_COLUMN].nunique() > 1 and rows.groupby(FILE_COLUMN)[name].nunique().max() == 1
        is_version_time = is_constant_per_file or naming.contains_keyword(name, naming.VALID_FROM_KEYWORDS)
        if is_version_time and not rows.duplicated([key, name]).any():
            sample.config["valid_from"] = name
            return True
    date_fields = rows[FILE_COLUMN].str.extract(DATE_IN_PATH_PATTERN)
    file_dates = date_fields[0] + date_fields[1] + date_fields[2]
    if file_dates.isna().any() or rows.assign(_day=file_dates).duplicated([key, "_day"]).any():
        return False
    digits = f"regexp_replace(regexp_extract(_file, r'{DATE_IN_PATH_PATTERN}', 0), '[^0-9]', '')"
    times = pd.to_datetime(file_dates, format="%Y%m%d", errors="coerce", utc=True)
    sample.config["valid_from"] = sample.derive_column(
        "snapshot", "timestamp", f"to_timestamp({digits}, 'yyyyMMdd')", times
    )
    return True
