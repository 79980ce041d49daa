"""A small project with a daily log in which the ad strongly predicts the click, for tests of refresh and scoring."""

from dataclasses import dataclass
from datetime import date, timedelta
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd

from jobs.refreshing.steps import DailyRefresh
from jobs.storage.store import Store
from schemas.loading import load_spec

SPEC = """
tables:
  shown:
    path: shown-*.csv
    columns: {view: string, ad: long, slot: int, user: long, at: timestamp, click: int}
impressions: {from: shown, key: [view, ad], time: at, user: user, item: ad, page: view, position: slot, label: click}
history: {refresh: 1d}
features:
  advert: {category: ad}
  position: {category: slot}
  ad_ctr: {feedback: ad, in_page: true}
contexts: {page: 2, clicked: 3, fields: [advert]}
model: {name: dcin-pooling, size: 4}
train: {epochs: 2, batch_size: 64, learning_rate: 0.01, precision: fp32}
submission: {id: ID, score: Clicked}
"""
_CTR_BY_AD = np.random.default_rng(0).beta(1, 3, 30)


def get_date(day_index):
    return date(2024, 3, 1) + timedelta(days=day_index)


def make_impressions(day_index, page_count=600):
    """Return one day's pages of three distinct ads. The result depends only on the arguments."""
    rng = np.random.default_rng(day_index + 1)
    ads = np.argsort(rng.random((page_count, len(_CTR_BY_AD))))[:, :3].ravel()
    times = pd.Timestamp(get_date(day_index)) + pd.to_timedelta(np.sort(rng.integers(86_400, size=page_count)), "s")
    return pd.DataFrame(
        {
            "view": np.repeat([f"v{day_index}-{page}" for page in range(page_count)], 3),
            "ad": ads,
            "slot": np.tile([1, 2, 3], page_count),
            "user": np.repeat(rng.integers(100, size=page_count), 3),
            "at": np.repeat(times, 3),
            "click": (rng.random(len(ads)) < _CTR_BY_AD[ads]).astype(int),
        }
    )


@dataclass
class ShopProject:
    """The spec file, raw data and store of a project in `directory`."""

    directory: Path

    @property
    def data_directory(self):
        return str(self.directory / "data")

    @property
    def store(self):
        return Store(str(self.directory / "store"))

    @property
    def spec_file(self):
        path = self.directory / "shop.yaml"
        path.write_text(SPEC)
        return str(path)

    @property
    def cli_arguments(self):
        """The spec, --data and --store arguments of a command."""
        return [self.spec_file, "--data", self.data_directory, "--store", self.store.root]

    def load_spec(self, *overrides):
        return load_spec(self.spec_file, overrides)

    def write_day(self, day_index, rows=None):
        """Write the day's raw file, by default with `make_impressions(day_index)`."""
        rows = make_impressions(day_index) if rows is None else rows
        Path(self.data_directory).mkdir(parents=True, exist_ok=True)
        rows.to_csv(f"{self.data_directory}/shown-{day_index}.csv", index=False)

    def run_refresh(self, day_index, *overrides, full=False, accept=False):
        """Return the result of the last step that runs. Steps are called one by one to keep the Spark session open."""
        refresh = DailyRefresh(self.load_spec(*overrides), self.store, get_date(day_index), full)
        run_features_step = partial(refresh.run_features_step, self.data_directory, accept)
        for run_step in (run_features_step, refresh.run_train_step, refresh.run_gate_step):
            result = run_step()
            if not result.should_continue:
                return result
        raise AssertionError("the gate step returned should_continue=True")

    def get_modification_times(self):
        """Return the mtime of each file in the store, except for locks."""
        paths = (path for path in Path(self.store.root).rglob("*") if path.is_file() and path.suffix != ".lock")
        return {path: path.stat().st_mtime_ns for path in paths}
