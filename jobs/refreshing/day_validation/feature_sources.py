"""Traces a feature to the raw columns and tables that it reads."""

from schemas.lineage import ColumnLineage
from schemas.spec import Spec


def find_source_columns(spec: Spec, feature_name: str) -> list[tuple[str, str]]:
    """Return (table, column) for each column that the feature references, directly or through derived columns."""
    lineage = ColumnLineage(spec)
    sources = spec.features[feature_name].sources
    references = {column for source in sources for column in lineage.find_references(source)}
    columns = references | lineage.find_raw_columns(references)
    return sorted({(spec.tables_by_alias[column.alias], column.name) for column in columns})


def is_time_dependent(spec: Spec, feature_name: str) -> bool:
    return any(
        spec.tables[table].columns.get(column) == "timestamp" or column == spec.get_time_column(table)
        for table, column in find_source_columns(spec, feature_name)
    )


def describe_feature(spec: Spec, feature_name: str) -> str:
    sources = ", ".join(f"{table}.{column}" for table, column in find_source_columns(spec, feature_name))
    return f"feature '{feature_name}'" + (f" (from {sources})" if sources else "")


def is_undated_join(spec: Spec, table: str) -> bool:
    """Whether days stay bound to the snapshot of `table` that they were first built with."""
    return table != spec.impressions.table and not spec.get_time_column(table) and not spec.tables[table].valid_from
