"""Filters that select labelled rows by time and by hash, and streaming scans of a feature table."""

from collections.abc import Iterable, Iterator

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from pydantic import BaseModel

from ctr_models.common import files
from ctr_models.common.columns import get_null_mask
from ctr_models.common.hashing import hash_to_unit_interval
from schemas.errors import UserError
from schemas.manifest import LABEL_COLUMN, PAGE_COLUMN, TIME_COLUMN, VERSION_COLUMN, Manifest, ManifestFile


class RowFilter(BaseModel, frozen=True):
    """Selects the labelled rows whose timestamp is in [start, end). Its fields are stored in bundles.

    If `share` is set, each page (or each row without a page) is also hashed with `seed` to a value u in [0, 1), and is
    selected if (u + turn) mod 1 is in the half-open interval `share`.
    """

    # In the unit of the time column: microseconds, or row numbers in a log without times. None is unbounded.
    start: int | None = None
    end: int | None = None
    share: tuple[float, float] | None = None
    turn: float = 0.0  # The offset that distinguishes the folds of a k-fold split.
    seed: int = 0

    def get_files(self, manifest: Manifest) -> list[ManifestFile]:
        """Return the files that may contain selected rows."""
        return [
            file
            for file in manifest.files
            if file.labelled
            and (self.start is None or (file.day + 1) * manifest.day_length > self.start)
            and (self.end is None or file.day * manifest.day_length < self.end)
        ]

    def get_required_columns(self, manifest: Manifest) -> list[str]:
        """Return the columns that `compute_mask` reads."""
        if not self.share:
            return [LABEL_COLUMN, TIME_COLUMN]
        return merge_column_names(
            [LABEL_COLUMN, TIME_COLUMN], [PAGE_COLUMN] if manifest.has_pages else [], manifest.keys
        )

    def compute_mask(self, manifest: Manifest, rows: pa.Table) -> np.ndarray:
        """Return a boolean array that is true for the selected `rows`."""
        mask = rows[LABEL_COLUMN].is_valid().to_numpy()
        if self.start is not None:
            mask = mask & (get_timestamps(rows) >= self.start)
        if self.end is not None:
            mask = mask & (get_timestamps(rows) < self.end)
        if self.share:
            positions = (hash_to_unit_interval(_hash_split_units(manifest, rows), self.seed) + self.turn) % 1
            mask = mask & (positions >= self.share[0]) & (positions < self.share[1])
        return mask


def _hash_split_units(manifest: Manifest, rows: pa.Table) -> np.ndarray:
    """Hash each row's page, or its key if it has no page."""
    if not manifest.has_pages:
        return _hash_split_keys(rows.select(manifest.keys))
    page_hashes = _hash_split_keys(rows.select([PAGE_COLUMN]))
    if not rows[PAGE_COLUMN].null_count:
        return page_hashes
    return np.where(get_null_mask(rows[PAGE_COLUMN]), _hash_split_keys(rows.select(manifest.keys)), page_hashes)


def _hash_split_keys(keys: pa.Table) -> np.ndarray:
    """Hash each row independently. Stored splits depend on pandas' hash values, so `hash_rows` cannot replace this."""
    from pandas.util import hash_pandas_object

    for index, column in enumerate(keys.columns):
        # With a null, pandas would convert integers to floats and booleans to objects, which hash differently.
        if column.null_count and (pa.types.is_integer(column.type) or pa.types.is_boolean(column.type)):
            keys = keys.set_column(index, keys.field(index), column.fill_null(pa.scalar(0).cast(column.type)))
    return hash_pandas_object(keys.to_pandas(), index=False).to_numpy()


def get_timestamps(rows: pa.Table) -> np.ndarray:
    """Return the time column as int64."""
    return rows[TIME_COLUMN].cast(pa.int64()).to_numpy()


def merge_column_names(*lists: Iterable[str]) -> list[str]:
    """Concatenate `lists`, dropping repeated names."""
    return list(dict.fromkeys(name for names in lists for name in names))


def open_parquet_stream(location: str) -> pq.ParquetFile:
    """Open a file for buffered reading, so that memory use is independent of its row group size."""
    filesystem, path = files.resolve_location(location)
    try:
        return pq.ParquetFile(path, filesystem=filesystem, buffer_size=1 << 20, pre_buffer=False)
    except FileNotFoundError:
        raise UserError(f"{location} is missing from the feature table. Run `clickmill features` again.") from None


def scan_rows(
    manifest: Manifest, row_filter: RowFilter | None, columns: Iterable[str], chunk_rows: int = 65_536
) -> Iterator[pa.Table]:
    """Yield `columns` of the selected rows in storage order, as non-empty tables of at most `chunk_rows` rows.

    A `row_filter` of None selects all rows, including unlabelled ones.
    """
    output_columns = merge_column_names(columns)
    input_columns = merge_column_names(output_columns, row_filter.get_required_columns(manifest) if row_filter else ())
    for file in row_filter.get_files(manifest) if row_filter else manifest.files:
        with open_parquet_stream(file.path) as parquet:
            for batch in parquet.iter_batches(chunk_rows, columns=input_columns):
                rows = pa.table(batch)
                if row_filter and not (mask := row_filter.compute_mask(manifest, rows)).all():
                    rows = rows.filter(mask)
                if len(rows):
                    yield rows.select(output_columns)


def scan_items(manifest: Manifest, columns: Iterable[str]) -> Iterator[pa.Table]:
    """Yield the version column and `columns` of the item versions that contexts reference."""
    input_columns = merge_column_names([VERSION_COLUMN], columns)
    for path in manifest.item_files:
        with open_parquet_stream(path) as parquet:
            yield from map(pa.table, parquet.iter_batches(columns=input_columns))
