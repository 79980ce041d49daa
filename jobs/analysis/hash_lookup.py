"""Recovers the raw values behind the feature table's hashes, for display in reports."""

from collections.abc import Collection, Iterator
from contextlib import suppress
from functools import cached_property
from itertools import islice

import pyarrow as pa
import pyarrow.compute as pc

from ctr_models.common import files
from ctr_models.common.hashing import hash_strings
from jobs.ingestion.records import TableSnapshot
from jobs.kernels.ids import to_id_strings
from jobs.kernels.tags import extract_tags
from jobs.kernels.text import extract_words
from jobs.storage.store import Store
from schemas.errors import UserError
from schemas.features import CategoryFeature, TagsFeature, TextFeature
from schemas.spec import Spec
lazy from jobs.ingestion.history.catalog import load_ingested_tables

_MAX_BATCHES = 16  # About a million rows.


def format_hash(value_hash: int) -> str:
    """Return the text that is shown for a hash whose raw value is unknown."""
    return f"#{value_hash % 2**64:016x}"


class ReverseHashLookup:
    """Hashes candidate values, mostly from the ingested tables, until the requested hashes are matched."""

    def __init__(self, spec: Spec, store: Store) -> None:
        self._spec, self._store = spec, store

    def find_values(self, feature: str, hashes: Collection[int]) -> dict[int, str]:
        """Map `hashes`, in their order, to the raw values of `feature`. An unmatched hash maps to its hex digits."""
        values = {value_hash: format_hash(value_hash) for value_hash in hashes}
        unmatched = set(hashes)
        for candidates in self._iter_candidates(feature):
            candidate_hashes = hash_strings(candidates)
            is_match = pc.is_in(candidate_hashes, pa.array(unmatched, pa.int64()))
            matched_hashes = candidate_hashes.filter(is_match).to_pylist()
            values.update(zip(matched_hashes, candidates.filter(is_match).to_pylist(), strict=True))
            unmatched.difference_update(matched_hashes)
            if not unmatched:
                break
        return values

    def _iter_candidates(self, feature: str) -> Iterator[pa.Array]:
        """Yield arrays of distinct strings."""
        yield to_id_strings(pa.array(range(-1, 1_000)))  # Hours, weekdays and the results of most expressions.
        match self._spec.features[feature]:
            case CategoryFeature(category=source):
                yield from (to_id_strings(values.unique()) for values in self._iter_raw_values(source))
            case TagsFeature(tags=source, separator=separator):
                yield from (extract_tags(values, separator).unique() for values in self._iter_raw_values(source))
            case TextFeature(text=source):
                yield from (extract_words(values).unique() for values in self._iter_raw_values(source))

    def _iter_raw_values(self, source: str) -> Iterator[pa.Array]:
        """Yield batches from the start of the ingested column `source`, or nothing if `source` is an expression."""
        if not (column_ref := self._spec.resolve_column(source)):
            return
        alias, column_name = column_ref
        if not (table := self._ingested_tables.get(self._spec.tables_by_alias[alias])):
            return
        parquet_files = (files.open_parquet(f"{table.path}/{file.path}") for file in table.files)
        batches = (batch for parquet in parquet_files for batch in parquet.iter_batches(columns=[column_name]))
        for batch in islice(batches, _MAX_BATCHES):
            yield from batch.columns  # Empty if the file lacks the column.

    @cached_property
    def _ingested_tables(self) -> dict[str, TableSnapshot]:
        with suppress(UserError):
            return load_ingested_tables(self._spec, self._store)
        return {}
