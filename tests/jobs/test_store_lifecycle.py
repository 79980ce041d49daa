"""Random operations on a store, checked against a reference model of its expected content.

`CLICKMILL_LIFECYCLE_RUNS=8 pytest tests/jobs/test_store_lifecycle.py` runs more and longer sequences.
"""

import gzip
import os
import shutil
import tempfile
from datetime import timedelta
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow.parquet as pq
import pytest
from hypothesis import HealthCheck, Phase, note, seed, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, rule
from hypothesis.stateful import run_state_machine_as_test as run_state_machine

from jobs.feature_table.catalog import load_manifest
from jobs.refreshing.steps import DailyRefresh
from jobs.registry.model_registry import ModelRegistry
from schemas.errors import UserError
from tests.jobs.ingestion.daily_log import START_TIME, DailyLog, assert_rows, make_rows

RUN_COUNT = int(os.environ.get("CLICKMILL_LIFECYCLE_RUNS", 0))
ROWS_PER_DAY = 1_200
BASE_OVERRIDES = (
    "tables.ads={path: ads.csv, key: ad, columns: {ad: long, total: double}}",
    "impressions.join=[ads]",
    "features={ad_id: {category: ad}, total_clicks: {number: total}}",
    "model={name: lr}",
    "train={epochs: 1}",
    "refresh={keep_days: 0, keep_versions: 2}",
)
SPEC_VARIANTS = [
    ("tables.ads.columns.rank=double", "tables.log.null_values=none"),
    ("features.ad_ctr={feedback: ad}",),
    ("tables.log.columns.device=string",),
    (),
]
OPERATIONS = [
    "deliver", "overwrite_joined_table", "copy", "rotate", "delete", "deliver_late", "change_spec", "refresh",
    "redeliver", "fail_raw_read", "roll_back", "fail_champion_read",
]  # fmt: skip


class StoreStateMachine(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.daily_log = DailyLog(Path(tempfile.mkdtemp()))
        self.overrides, self.rng, self.name_count = BASE_OVERRIDES, np.random.default_rng(0), 0
        self.remaining_operations, self.choice_index = [], 0
        # The reference model.
        self.deliveries = []  # The rows that each delivery must contribute.
        self.paths = {}  # The delivery at each path that a correction may overwrite.
        self.day_count = 0
        self.totals = None  # The joined table's current values, by ad.
        self.totals_by_day = {}  # The values that each built day was first joined with.
        self.champion = None

    def teardown(self):
        shutil.rmtree(self.daily_log.root)

    @property
    def registry(self):
        return ModelRegistry(self.daily_log.store, "shop")

    def make_name(self, suffix=".csv"):
        self.name_count += 1
        return f"log/{self.name_count}{suffix}"

    def list_files(self):
        return sorted(f"log/{path.name}" for path in self.daily_log.get_path("log").iterdir())

    def choose(self, options):
        return options[self.choice_index % len(options)]

    def choose_file(self):
        if not self.list_files():
            self.deliver()
            self.check_rows_and_champion()
        return self.choose(self.list_files())

    def add_delivery(self, rows):
        rows = rows.assign(click=(self.rng.random(len(rows)) < 0.1 + rows["ad"] / 15).astype(int), device="ios")
        self.paths[name := self.make_name()] = len(self.deliveries)
        self.deliveries.append(rows)
        self.daily_log.deliver(name, rows)

    def run_refresh(self):
        """Return whether a model was promoted."""
        day = (START_TIME + timedelta(days=self.day_count - 1)).date()
        refresh = DailyRefresh(self.daily_log.load_spec(*self.overrides), self.daily_log.store, day, full=False)
        for step in (
            lambda: refresh.run_features_step(self.daily_log.data_directory, accept=True),
            refresh.run_train_step,
            refresh.run_gate_step,
        ):
            if not (result := step()).should_continue:
                break
        self.totals_by_day = dict.fromkeys(range(self.day_count), self.totals) | self.totals_by_day
        self.check_features()
        return result.is_promoted

    def check_features(self):
        manifest = load_manifest(self.daily_log.load_spec(*self.overrides), self.daily_log.store)
        built = pd.concat([pq.ParquetFile(file.path).read().to_pandas() for file in manifest.files]).sort_values("id")
        expected = pd.concat(self.deliveries).sort_values("id")
        assert list(built["id"]) == list(expected["id"])
        days = (expected["at"] - START_TIME).dt.days
        totals = [self.totals_by_day[day][ad] for day, ad in zip(days, expected["ad"], strict=True)]
        assert list(built["total_clicks"]) == totals

    @initialize()
    def start(self):
        self.overwrite_joined_table()
        self.deliver()
        self.deliver()
        self.refresh()
        assert self.champion == 1

    @rule(choice=st.integers(0, 99), index=st.integers(0, 99))
    def run_operation(self, choice, index):
        """Each round runs every operation once. With a rule for each, Hypothesis would often repeat only a few."""
        self.remaining_operations = self.remaining_operations or list(OPERATIONS)
        operation, self.choice_index = self.remaining_operations.pop(choice % len(self.remaining_operations)), index
        note(operation)
        getattr(self, operation)()

    def deliver(self):
        self.add_delivery(make_rows(self.day_count, ROWS_PER_DAY))
        self.day_count += 1

    def deliver_late(self):
        self.add_delivery(make_rows(self.choose(range(self.day_count)), 3, seed=len(self.deliveries)))

    def redeliver(self):
        if not self.paths:
            return
        name, delivery = self.choose(sorted(self.paths.items()))
        rows = self.deliveries[delivery]
        rows = rows.sample(max(1, len(rows) * 19 // 20), random_state=self.rng).sort_index()
        self.deliveries[delivery] = rows.assign(ad=rows["ad"].mask(rows.index % 50 == 0, (rows["ad"] + 1) % 10))
        self.daily_log.deliver(name, self.deliveries[delivery])

    def rotate(self):
        name, compress = self.choose_file(), self.choose([True, False, False])
        content = self.daily_log.get_path(name).read_bytes()
        content = gzip.decompress(content) if name.endswith(".gz") else content
        new_name = self.make_name(".csv.gz" if compress else ".csv.1")
        self.daily_log.get_path(new_name).write_bytes(gzip.compress(content) if compress else content)
        self.daily_log.delete(name)
        if name in self.paths and not self.has_copy(new_name):
            self.paths[new_name] = self.paths[name]
        self.paths.pop(name, None)

    def has_copy(self, name):
        """With a copy, either path may represent the delivery after a rename."""
        ids = {other: list(pd.read_csv(self.daily_log.get_path(other))["id"]) for other in self.list_files()}
        return list(ids.values()).count(ids[name]) > 1

    def copy(self):
        name = self.choose_file()
        shutil.copy(
            self.daily_log.get_path(name), self.daily_log.get_path(self.make_name("".join(Path(name).suffixes)))
        )

    def delete(self):
        self.daily_log.delete(name := self.choose_file())
        self.paths.pop(name, None)

    def overwrite_joined_table(self):
        self.totals = self.rng.integers(1_000, size=10)
        self.daily_log.deliver("ads.csv", pd.DataFrame({"ad": range(10), "total": self.totals, "rank": 1}))

    def change_spec(self):
        variants = [(*BASE_OVERRIDES, *variant) for variant in SPEC_VARIANTS]
        self.overrides = self.choose([overrides for overrides in variants if overrides != self.overrides])

    def fail_raw_read(self):
        path = self.daily_log.get_path(self.make_name(".csv.gz"))
        path.write_bytes(gzip.compress(make_rows(self.day_count).to_csv().encode())[:-20])
        with pytest.raises(UserError, match="Cannot read"):
            self.run_refresh()
        path.unlink()

    def fail_champion_read(self):
        self.deliver()
        path = Path(self.registry.get_champion().bundle, "encoder.json")
        content = path.read_bytes()
        path.write_bytes(content[: len(content) // 2])
        assert not self.run_refresh()
        path.write_bytes(content)

    def refresh(self):
        if self.run_refresh():
            champion = self.registry.get_champion()
            assert self.champion is None or "logloss_less_champion" in champion.metrics
            self.champion = champion.version

    def roll_back(self):
        if previous := self.registry.get_champion().replaced:
            self.champion = previous
            self.registry.roll_back(self.registry.find_rollback_target(None), hold=False)

    @invariant()
    def check_rows_and_champion(self):
        assert_rows(self.daily_log.ingest(*self.overrides), *self.deliveries)
        assert self.registry.get_champion().version == self.champion


def test_random_operations_lose_no_rows_leak_no_future_values_and_never_skip_the_gate():
    hypothesis_settings = settings(
        max_examples=RUN_COUNT or 1,
        stateful_step_count=len(OPERATIONS) * (3 if RUN_COUNT else 1),
        phases=[Phase.generate],
        derandomize=False,
        suppress_health_check=list(HealthCheck),
    )
    run_state_machine(seed(1)(StoreStateMachine), settings=hypothesis_settings)
