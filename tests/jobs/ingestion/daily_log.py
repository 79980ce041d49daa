"""A daily impression log whose raw files a test can deliver, rename, delete and ingest."""

import gzip
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
from deltalake import DeltaTable

from jobs.ingestion.pipeline import ingest_tables
from jobs.storage.store import Store
from tests.jobs.feature_table.random_logs import make_spec

START_TIME = pd.Timestamp("2024-03-01")
SPEC = """
name: shop
tables:
  log: {path: log, columns: {id: long, at: timestamp, ad: long, click: int}}
impressions: {from: log, key: id, time: at, label: click}
history: {refresh: 1d}
features: {ad_id: {category: ad}}
"""
ROW_NUMBER_KEY = ("tables.log.row_number=row", "impressions.key=row")


def make_rows(day, row_count=48, seed=0):
    """Return rows that are spread evenly over one day, with ids that are unique to `day` and `seed`."""
    rng = np.random.default_rng([day, seed])
    seconds = (np.arange(row_count) + rng.random(row_count)) * 86_400 / row_count
    return pd.DataFrame(
        {
            "id": 1_000_000 * seed + 10_000 * day + np.arange(row_count),
            "at": START_TIME + pd.to_timedelta(day * 86_400 + seconds.astype(int), "s"),
            "ad": rng.integers(10, size=row_count),
            "click": rng.integers(2, size=row_count),
        }
    )


@dataclass
class DailyLog:
    root: Path

    @property
    def data_directory(self):
        return str(self.root / "data")

    @property
    def store(self):
        return Store(str(self.root / "store"))

    def get_path(self, name):
        return self.root / "data" / name

    def deliver(self, name, *frames):
        path = self.get_path(name)
        path.parent.mkdir(parents=True, exist_ok=True)
        content = pd.concat(frames).to_csv(index=False).encode()
        path.write_bytes(gzip.compress(content) if name.endswith(".gz") else content)

    def rename(self, name, new_name):
        self.get_path(name).rename(self.get_path(new_name))

    def delete(self, *names):
        for name in names:
            self.get_path(name).unlink()

    def load_spec(self, *overrides):
        return make_spec(*overrides, text=SPEC)

    def ingest(self, *overrides, table="log"):
        return ingest_tables(self.load_spec(*overrides), self.data_directory, self.store)[table]


def read_stored_rows(table):
    """Read an ingested table through its Delta log, independently of its record."""
    return pa.table(DeltaTable(table.path, version=table.version).scan()).to_pandas()


def assert_rows(table, *expected_frames, columns=("id", "ad", "click")):
    """Assert that the ingested `table` has exactly the rows of `expected_frames`, in any order."""

    def to_tuples(frame):
        return sorted(frame[list(columns)].itertuples(index=False, name=None))

    assert to_tuples(read_stored_rows(table)) == to_tuples(pd.concat(expected_frames))
