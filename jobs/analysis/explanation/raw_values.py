"""Recovers the raw values behind one impression's hashes and item versions.

The features' sources are evaluated on the ingested row, joined with its day's snapshots. A value is used only if it has
the stored hash, so a duplicate row or a later delivery cannot give a wrong one.
"""

from collections.abc import Iterable, Mapping
from contextlib import suppress
from functools import partial
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from ctr_models.common.hashing import hash_strings
from ctr_models.data.row_filter import scan_items
from jobs.analysis.explanation.lookup import match_key
from jobs.analysis.hash_lookup import format_hash
from jobs.engines.selection import use_engine
from jobs.feature_table.catalog import load_build_record
from jobs.feature_table.inputs.reader import ImpressionReader
from jobs.feature_table.snapshots import SnapshotResolver
from jobs.ingestion.history.catalog import load_ingested_tables
from jobs.kernels.ids import hash_composite_key, hash_ids
from jobs.kernels.tags import extract_tags
from jobs.kernels.text import extract_words
from jobs.storage.store import Store
from schemas.errors import UserError
from schemas.features import CalendarFeature, CategoryFeature, CrossFeature, FeatureConfig, TagsFeature, TextFeature
from schemas.manifest import ITEM_COLUMN, VERSION_COLUMN, Manifest, get_context_column
from schemas.spec import Spec


def find_raw_values(spec: Spec, store: Store, row: Mapping[str, Any], day: int) -> dict[str, Any]:
    """Return the raw value of each hashed column of `row`. A hash whose value is not found becomes its hex digits."""
    features = {column.name: spec.features[column.feature] for column in spec.columns if column.has_ids}
    sources = dict.fromkeys(source for feature in features.values() for source in feature.sources)
    source_rows, raw_values = _evaluate_sources(spec, store, row, day, sources), {}
    for name, feature in features.items():
        get_value = partial(_get_raw_value, _map_hashes_to_values(feature, source_rows))
        raw_values[name] = list(map(get_value, row[name])) if isinstance(row[name], list) else get_value(row[name])
    return raw_values


def find_context_items(spec: Spec, manifest: Manifest, row: Mapping[str, Any]) -> dict[str, list[int | str | None]]:
    """Return the raw item ids of each context. They are stored as strings, and converted back for an integer column."""
    names = ("page", "clicked", "unclicked", *manifest.contexts)
    contexts = {name: row.get(get_context_column(name), []) for name in names}
    versions = [version for versions in contexts.values() for version in versions]
    item_ids: dict[int, Any] = {}
    if versions and (item_column := spec.resolve_column(spec.impressions.item or "")):
        alias, name = item_column
        table = spec.tables[spec.tables_by_alias[alias]]
        id_type = table.columns.get(table.explode.get(name, name), "").removeprefix("array<").rstrip(">")
        parse_id = int if id_type in ("int", "long") else str
        for items in select_items(manifest, [ITEM_COLUMN], versions):
            for item in items.to_pylist():
                item_ids[item[VERSION_COLUMN]] = None if item[ITEM_COLUMN] is None else parse_id(item[ITEM_COLUMN])
    return {name: [item_ids[version] for version in versions] for name, versions in contexts.items()}


def select_items(manifest: Manifest, columns: Iterable[str], versions: Iterable[int]) -> list[pa.Table]:
    """Return the version column and `columns` of the item `versions`."""
    version_set = pa.array(versions, pa.int64())
    return [items.filter(pc.is_in(items[VERSION_COLUMN], version_set)) for items in scan_items(manifest, columns)]


def _evaluate_sources(spec: Spec, store: Store, row: Mapping[str, Any], day: int, sources: Iterable[str]) -> pa.Table:
    """Return a column for each source that needs no Spark, or no columns if the ingested tables are missing."""
    key = {name: row[name] for name in spec.impressions.key}
    with suppress(UserError), use_engine("embedded"):
        day_record = load_build_record(spec, store)[1].days[day]
        tables = SnapshotResolver(spec, store, load_ingested_tables(spec, store)).load_tables(day_record)
        return ImpressionReader(spec, tables).evaluate_sources(sources, day, partial(match_key, key=key))
    return pa.table({})


def _map_hashes_to_values(feature: FeatureConfig, source_rows: pa.Table) -> dict[int, Any]:
    if not set(feature.sources) <= set(source_rows.column_names):
        return {}
    columns = [source_rows[source] for source in feature.sources]
    match feature:
        case CalendarFeature():
            return dict(zip(hash_ids(pa.array(range(24))).to_pylist(), range(24), strict=True))
        case CategoryFeature():
            return dict(zip(hash_ids(columns[0]).to_pylist(), columns[0].to_pylist(), strict=True))
        case CrossFeature():
            parts = map(list, zip(*(column.to_pylist() for column in columns), strict=True))
            return dict(zip(hash_composite_key(columns, required_count=0).to_pylist(), parts, strict=True))
        case TagsFeature():
            strings = extract_tags(columns[0], feature.separator)
        case TextFeature():
            strings = extract_words(columns[0])
        case _:
            return {}
    return dict(zip(hash_strings(strings).to_pylist(), strings.to_pylist(), strict=True))


def _get_raw_value(values_by_hash: Mapping[int, Any], value_hash: int | None) -> Any:
    return None if value_hash is None else values_by_hash.get(value_hash, format_hash(value_hash))
