"""Fingerprints and statistics of each day's ingested rows."""

import math
import zlib
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from functools import cached_property

import numpy as np
import pyarrow as pa

from ctr_models.common import files
from jobs.feature_table.attribution import get_attribution_days
from jobs.ingestion.records import TableSnapshot
from jobs.storage.quarantine import InputFingerprint
from schemas.base import compute_config_hash
from schemas.spec import Spec
from schemas.timing import MICROSECONDS_PER_DAY, MICROSECONDS_PER_SECOND

_HOURS_PER_DAY = 24
_MAX_SAMPLED_CLICKS = 20_000
_BATCH_ROW_COUNT = 1 << 20


class IngestedDays:
    """A view by epoch day of the ingested `tables` that have a time column."""

    def __init__(self, spec: Spec, tables: Mapping[str, TableSnapshot]) -> None:
        self._spec, self._tables = spec, tables
        self._dated_tables = {name for name in spec.tables_by_alias.values() if spec.get_time_column(name)}
        self._dated_tables.add(spec.impressions.table)
        if spec.impressions.clicks:
            self._dated_tables.add(spec.impressions.clicks.table)

    @cached_property
    def _paths(self) -> dict[tuple[str, int | None], list[str]]:
        """The data files of each (table, day), relative to the table's directory."""
        paths = defaultdict(list)
        for name in self._dated_tables:
            for file in self._tables[name].files:
                paths[name, file.day].append(file.path)
        return paths

    def get_row_count(self, table: str, day: int) -> int:
        summary = self._tables[table].days.get(day)
        return summary.row_count if summary else 0

    def get_fingerprint(self, day: int) -> InputFingerprint:
        """Return a fingerprint that changes with the day's rows in any dated table."""
        tables = {name: self._tables[name] for name in self._dated_tables}
        summaries = {name: table.days[day] for name, table in tables.items() if day in table.days}
        return InputFingerprint(
            tables=compute_config_hash(sorted(table.path.rpartition("/")[2] for table in tables.values())),
            content=compute_config_hash({name: summary.digest for name, summary in summaries.items()}),
            row_counts={name: summary.row_count for name, summary in summaries.items()},
            file_hashes=sorted(zlib.crc32(path.encode()) for name in tables for path in self._paths[name, day]),
        )

    def count_rows_by_hour(self, table: str, day: int) -> list[int]:
        counts = np.zeros(_HOURS_PER_DAY, np.int64)
        for batch in self._read_batches(table, [day], ["_at"]):
            # A page belongs to the day of its first row, so its other rows may be after midnight.
            hours = (batch["_at"].to_numpy() - day * MICROSECONDS_PER_DAY) // (3_600 * MICROSECONDS_PER_SECOND)
            counts += np.bincount(hours.clip(0, _HOURS_PER_DAY - 1), minlength=_HOURS_PER_DAY)
        return counts.tolist()

    def estimate_unmatched_click_rate(self, day: int) -> float | None:
        """Return the fraction of a sample of the day's clicks that match no impression in the attribution window.

        Returns None if there is no click table, no click on `day`, or no key among the impressions' raw columns.
        """
        impressions, clicks = self._spec.impressions, self._spec.impressions.clicks
        if not clicks:
            return None
        keys = [name for name in clicks.on if name in self._spec.tables[impressions.table].column_names]
        click_count = self.get_row_count(clicks.table, day)
        if not keys or not click_count:
            return None
        stride = math.ceil(click_count / _MAX_SAMPLED_CLICKS)
        batches = self._read_batches(clicks.table, [day], keys)
        sample = pa.concat_tables(batch.take(np.arange(0, len(batch), stride)) for batch in batches)
        unmatched = sample
        window_days = range(day, day - get_attribution_days(self._spec) - 1, -1)
        for batch in self._read_batches(impressions.table, window_days, keys):
            if batch.schema.types != unmatched.schema.types:
                string_schema = pa.schema(dict.fromkeys(keys, pa.string()))
                batch, unmatched = batch.cast(string_schema), unmatched.cast(string_schema)
            unmatched = batch.join(unmatched, keys, join_type="right anti").select(keys)
            if not len(unmatched):
                break
        return len(unmatched) / len(sample)

    def _read_batches(self, table: str, days: Iterable[int], columns: list[str]) -> Iterator[pa.Table]:
        for path in (path for day in days for path in self._paths[table, day]):
            file = files.open_parquet(f"{self._tables[table].path}/{path}")
            for batch in file.iter_batches(_BATCH_ROW_COUNT, columns=columns):
                yield pa.table(batch).select(columns)
