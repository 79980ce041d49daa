"""The Petastorm block reader, and the shims that Petastorm's last release needs with current pyarrow and NumPy.

Petastorm loads an entire row group into memory, whereas the Arrow reader streams it.
"""

import re
import sys
from collections.abc import Generator, Iterable
from dataclasses import dataclass
from functools import cache
from importlib.util import find_spec
from types import ModuleType, SimpleNamespace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from pyarrow import fs

from ctr_models.common import files
from ctr_models.data.epoch_plan import BLOCK_ROWS, RowGroupCounts
from schemas.errors import UserError

# The removed pyarrow modules that Petastorm imports, each with the attribute that it uses and a substitute for it.
_REMOVED_MODULES = {
    "pyarrow.filesystem": ("LocalFileSystem", fs.LocalFileSystem),
    "pyarrow.hdfs": ("HadoopFileSystem", object),
}


def require_petastorm() -> None:
    """Raise UserError if Petastorm is not installed."""
    if find_spec("petastorm") is None:
        raise UserError(
            "train.reader is petastorm, which is not installed. Set train.reader=arrow, "
            "or run: pip install --no-deps petastorm==0.13.1 dill diskcache future pyzmq"
        )


def read_petastorm_blocks(group: RowGroupCounts, columns: list[str]) -> Generator[pa.Table, None, None]:
    """Yield the `columns` of one row group in blocks of BLOCK_ROWS rows."""
    reader_class, worker_class, pool_class = _import_patched_petastorm()
    with files.open_parquet(group.path) as parquet:
        row_group_count = parquet.num_row_groups
    reader = reader_class(
        None,
        group.path,
        schema_fields=[re.escape(name) for name in columns],
        shuffle_row_groups=False,
        cur_shard=group.index,
        shard_count=row_group_count,
        reader_pool=pool_class(1),
        worker_class=worker_class,
        is_batched_reader=True,
    )
    # The reader's context manager is avoided, because it prints to standard output.
    try:
        tables = list(reader)
    finally:
        reader.stop()
        reader.join()
    for rows in tables:
        for start in range(0, len(rows), BLOCK_ROWS):
            yield rows.slice(start, BLOCK_ROWS).select(columns)


@dataclass
class _LegacyDatasetPiece:
    """A shim for pyarrow's removed `ParquetDatasetPiece`."""

    path: str
    open_file_func: Any = None
    row_group: int | None = None
    partition_keys: tuple[()] = ()

    def get_metadata(self) -> pq.FileMetaData:
        with files.open_parquet(self.path) as parquet:
            return parquet.metadata

    def read(self, columns: Iterable[str], partitions: None) -> pa.Table:
        with files.open_parquet(self.path) as parquet:
            return parquet.read_row_group(self.row_group, list(columns))


def _open_file(location: str) -> pa.NativeFile:
    filesystem, path = files.resolve_location(location)
    return filesystem.open_input_file(path)


def _make_legacy_dataset(
    path: str, filesystem: None, validate_schema: bool, filters: None, metadata_nthreads: int = 1
) -> SimpleNamespace:
    """Emulate pyarrow's legacy `ParquetDataset` for a single file."""
    opener, pieces = SimpleNamespace(open=_open_file), [_LegacyDatasetPiece(path)]
    return SimpleNamespace(paths=path, pieces=pieces, fs=opener, metadata=None, common_metadata=None, partitions=None)


@cache
def _import_patched_petastorm() -> tuple[Any, Any, Any]:
    """Return Petastorm's reader, worker and pool classes. The shims are visible only to Petastorm's modules."""
    require_petastorm()
    for name, (attribute, substitute) in _REMOVED_MODULES.items():
        sys.modules[name] = ModuleType(name)
        setattr(sys.modules[name], attribute, substitute)
    try:
        from petastorm import arrow_reader_worker, reader, unischema
        from petastorm.etl import dataset_metadata
        from petastorm.workers_pool import EmptyResultError, thread_pool
    finally:
        for name in _REMOVED_MODULES:
            del sys.modules[name]
    for module in (arrow_reader_worker, reader, dataset_metadata):
        module.pq = SimpleNamespace(ParquetDataset=_make_legacy_dataset, ParquetDatasetPiece=_LegacyDatasetPiece)
    unischema.np = SimpleNamespace(**vars(np), unicode_=np.str_, string_=np.bytes_)

    class ArrowResultsReader:
        """Returns Arrow tables. Petastorm's NumPy conversion rejects ragged lists and casts nullable ids to float."""

        batched_output = True

        def read_next(self, pool: Any, schema: Any, ngram: None) -> pa.Table:
            try:
                return pool.get_results()
            except EmptyResultError:
                raise StopIteration from None

    class ArrowTableWorker(arrow_reader_worker.ArrowReaderWorker):
        new_results_queue_reader = ArrowResultsReader

    class PatchedThreadPool(thread_pool.ThreadPool):
        def all_workers_done(self) -> bool:
            """Check the ventilator first. Petastorm checks it last, and loses work dispatched between the checks."""
            return self._ventilator.completed() and super().all_workers_done()

    return reader.Reader, ArrowTableWorker, PatchedThreadPool
