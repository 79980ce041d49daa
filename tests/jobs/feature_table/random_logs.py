"""A random log with nulls, ties and boundary times, and a spec that uses every feature kind on it."""

import math
import random
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from deltalake import DeltaTable

from ctr_models.common import files
from schemas.loading import apply_override, parse_yaml
from schemas.spec import Spec

START = datetime(2024, 2, 26, tzinfo=UTC)
_WORDS = ["Red", "шина", "Диск", "bike", "sofa", "東京", "über", "42"]

SPEC = """
name: shop
tables:
  impressions:
    path: impressions-*.parquet
    columns: {view: long, ad: long, slot: int, viewer: string, at: timestamp, paid: int, query: string, click: int}
  ads:
    path: ads.parquet
    key: ad
    columns: {ad: long, title: string, section: int, topics: string, topic_scores: array<double>}
  prices:
    path: prices.parquet
    key: ad
    valid_from: since
    columns: {ad: long, since: timestamp, price: double, embedding: array<double>}
  visits: {path: visits-*.parquet, time: at, columns: {visitor: string, viewed: long, at: timestamp}}
  clicks: {path: clicks-*.parquet, time: at, columns: {view: long, ad: long, at: timestamp}}
impressions:
  from: impressions
  join: [ads, prices]
  key: [view, ad]
  time: at
  user: viewer
  item: ad
  page: view
  position: slot
  label: click
  predict: paid = 1
history: {refresh: 1d}
events:
  visited: {table: visits, user: visitor, item: viewed, length: 2}
features:
  ad_id: {category: ad}
  position: {number: slot}
  cost: {number: prices.price, in_page: true}
  words: {text: title, max_length: 3}
  topic_tags: {tags: topics, separator: "|"}
  scored_tags: {tags: topics, separator: "|", weights: topic_scores}
  content: {vector: embedding}
  section_viewer: {cross: [section, viewer]}
  hour: {calendar: hour}
  weekday: {calendar: weekday}
  query_overlap: {overlap: [query, title]}
  page_size: {page: size}
  ad_ctr: {feedback: ad, recency: true, in_page: true}
  decayed_ctr: {feedback: ad, half_life: 10h, in_page: true}
  viewer_ctr: {feedback: [viewer, ad], prior_by: section, recency: true}
  visit_count: {count: [viewer, section], of: visited, half_life: 2d, recency: true}
contexts: {page: 2, clicked: 3, unclicked: 4, fields: [ad_id, cost, words, content], numbers: [position, ad_ctr]}
"""
CLICK_TABLE_OVERRIDES = ("impressions.label=null", "impressions.clicks={table: clicks, on: [view, ad], window: 5h}")
# These need `add_values`.
AGGREGATE_OVERRIDES = (
    "tables.impressions.columns.dwell=double",
    "tables.visits.columns.amount=double",
    "impressions.outcomes=dwell",
    "contexts.numbers=[position, ad_ctr, dwell]",
    "features.dwell_sum={sum: dwell, by: ad, window: [2d, 25m, 7h]}",
    "features.dwell_mean={mean: 2 * dwell, by: ad, window: [90m, 1d], refresh: 1h}",
    "features.dwell_max={max: dwell, by: [viewer, section]}",
    "features.dwell_decayed={mean: dwell, by: viewer, half_life: 10h}",
    "features.cost_sum={sum: price, by: ad, half_life: 5h, refresh: 7h, in_page: true}",
    "features.slot_min={min: slot, by: ad, window: 30h}",
    "features.amount_sum={sum: 2 * amount, by: viewer, of: visited, window: [5h, 3d]}",
    "features.amount_total={sum: amount, by: section, of: visited}",
    "features.visited_price={max: price, by: viewer, of: visited, window: 1d}",
    "features.window_ctr={feedback: [viewer, ad], prior_by: section, window: [5h, 2d]}",
    "features.window_visits={count: ad, of: visited, window: [12h, 36h]}",
    "features.hourly_ctr={feedback: ad, refresh: 1h}",
)

_TIME = pa.timestamp("us", "UTC")
_LONG, _INT, _STRING = pa.int64(), pa.int32(), pa.string()
_SCHEMAS = {
    "impressions": {
        "view": _LONG,
        "ad": _LONG,
        "slot": _INT,
        "viewer": _STRING,
        "at": _TIME,
        "paid": _INT,
        "query": _STRING,
        "click": _INT,
    },
    "ads": {"ad": _LONG, "title": _STRING, "section": _INT, "topics": _STRING, "topic_scores": pa.list_(pa.float64())},
    "prices": {"ad": _LONG, "since": _TIME, "price": pa.float64(), "embedding": pa.list_(pa.float64())},
    "visits": {"visitor": _STRING, "viewed": _LONG, "at": _TIME},
    "clicks": {"view": _LONG, "ad": _LONG, "at": _TIME},
}


def make_spec(*overrides, text=SPEC):
    raw_spec = parse_yaml(text, "test")
    for assignment in overrides:
        apply_override(raw_spec, assignment)
    return Spec.from_dict(raw_spec, "test")


def get_date(day_index):
    return (START + timedelta(days=day_index)).date()


@dataclass
class RandomLog:
    """The rows of each table of `SPEC`, as dicts."""

    impressions: list
    ads: list
    prices: list
    visits: list
    clicks: list

    def write_files(self, directory, day_indices=None, table_names=_SCHEMAS):
        """Write Parquet files, one per day for a table with times, and return `directory` as a string."""
        directory.mkdir(parents=True, exist_ok=True)
        day_by_view = {}
        for row in sorted(self.impressions, key=lambda row: row["at"]):
            day_by_view.setdefault(row["view"], (row["at"] - START).days)
        for name in table_names:
            rows = getattr(self, name)
            value_types = {column: pa.float64() for column in ("dwell", "amount") if rows and column in rows[0]}
            schema = pa.schema(_SCHEMAS[name] | value_types)
            if "at" not in schema.names:
                pq.write_table(pa.Table.from_pylist(rows, schema), directory / f"{name}.parquet")
                continue
            row_days = [day_by_view[row["view"]] if name == "impressions" else (row["at"] - START).days for row in rows]
            for day_index in set(row_days) if day_indices is None else day_indices:
                day_rows = [row for row, row_day in zip(rows, row_days, strict=True) if row_day == day_index]
                pq.write_table(pa.Table.from_pylist(day_rows, schema), directory / f"{name}-{day_index}.parquet")
        return str(directory)


def make_random_log(seed, day_count=5, page_count=150):
    rng = random.Random(seed)

    def make_nullable(value):
        return None if rng.random() < 0.1 else value

    def sample_time():
        """There are few distinct times, so that many are tied, and some are on or next to a cutoff."""
        hours = rng.choice([0, 0.5, 7, 7.25, 12, 19, 23.5, 24 - 1 / 3600])
        return START + timedelta(days=rng.randrange(day_count), hours=hours)

    def sample_phrase():
        return ", ".join(rng.choices(_WORDS, k=rng.randint(1, 4)))

    ad_ids = [7, 2**24 + 1, 2**53 + 1, -3, *range(100, 110)]
    users = ["ann", "Борис", "7", *"abcdefg"]
    log = RandomLog([], [], [], [], [])
    # The last ad is missing from the joined tables.
    for ad in ad_ids[:-1]:
        topics = rng.sample("pqrs", rng.randint(1, 3))
        log.ads.append(
            {
                "ad": ad,
                "title": make_nullable(sample_phrase()),
                "section": make_nullable(ad % 2),
                "topics": make_nullable(" | ".join(topics)),
                "topic_scores": [rng.randint(1, 8) / 4 for _ in topics],
            }
        )
        for since in {sample_time() for _ in range(2)} | ({None} if ad % 3 else set()):
            price = make_nullable(rng.choice([-5.0, 0.0, 3.0, 9.5, 1e9]))
            log.prices.append({"ad": ad, "since": since, "price": price})
    # An ad's embedding changes with its price. Some have no direction, and some cancel each other.
    vector_rng = random.Random(seed)
    special_vectors = [None, [], [0, 0, 0], [1, None, 2], [1, math.nan, 2], [1e39, 0, 0], [1, 2, 0], [-2, -4, 0]]
    for row in sorted(log.prices, key=lambda row: (row["ad"], str(row["since"]))):
        vector = [vector_rng.randint(-64, 64) / 8 for _ in range(3)]
        row["embedding"] = vector_rng.choice(special_vectors) if vector_rng.random() < 0.4 else vector
    ctr_by_ad = {ad: rng.betavariate(1, 2) for ad in ad_ids}
    for view in rng.sample(range(10_000), page_count):
        page_time, viewer, query = sample_time(), make_nullable(rng.choice(users)), make_nullable(sample_phrase())
        for slot, ad in zip(rng.sample(range(9), 9), rng.sample(ad_ids, rng.randint(1, 5)), strict=False):
            # Some rows are logged after the start of their page, possibly past midnight.
            time = page_time + timedelta(seconds=rng.choice([0, 0, 0, 2]))
            click = int(rng.random() < ctr_by_ad[ad])
            row = {"view": view, "ad": ad, "slot": slot // 2, "viewer": viewer, "at": time, "query": query}
            log.impressions.append(row | {"paid": int(rng.random() < 0.8), "click": make_nullable(click)})
            for _ in range(click * rng.randint(1, 2)):
                log.clicks.append({"view": view, "ad": ad, "at": time + timedelta(hours=rng.choice([0, 0.5, 3, 5, 6]))})
    log.clicks = [click for click in log.clicks if click["at"] < START + timedelta(days=day_count)]
    for _ in range(page_count):
        visitor = make_nullable(rng.choice(users))
        log.visits.append({"visitor": visitor, "viewed": rng.choice(ad_ids), "at": sample_time()})
    return log


def add_values(log):
    """Add an outcome to the impressions and an amount to the visits. Some are null, huge or infinite, or cancel."""
    rng, values = random.Random(0), [None, 0.1, 0.2, -0.3, 7.5, 1e15, -1e15, float("inf")]
    for rows, name in [(log.impressions, "dwell"), (log.visits, "amount")]:
        for row in rows:
            (row[name],) = rng.choices(values, [9, 20, 20, 20, 20, 4, 4, 1])
    return log


def read_table(manifest):
    """Like `read_files`, after checking that the Delta log lists exactly the manifest's files."""
    table = DeltaTable(manifest.table, version=manifest.version)
    assert {uri.removeprefix("file://") for uri in table.file_uris()} == {file.path for file in manifest.files}
    return read_files(manifest)


def read_files(manifest):
    """Return the rows by key tuple, with each item version in a context replaced by the item's attributes."""
    items = [item for path in manifest.item_files for item in files.open_parquet(path).read().to_pylist()]
    items_by_version = {item.pop("_version"): item for item in items}
    assert len(items_by_version) == len(items)
    rows = [row for file in manifest.files for row in files.open_parquet(file.path).read().to_pylist()]
    for row in rows:
        for context in manifest.contexts:
            row[f"_context_{context}"] = [items_by_version[version] for version in row[f"_context_{context}"]]
    rows_by_key = {tuple(row[name] for name in manifest.keys): row for row in rows}
    assert len(rows_by_key) == len(rows) == manifest.row_count
    return rows_by_key


def assert_same_rows(actual, expected, ignored_columns=()):
    """Compare two results of `read_files`: floats within a relative 1e-6, and other values exactly."""
    assert actual.keys() == expected.keys()
    for key, expected_row in expected.items():
        assert actual[key].keys() == expected_row.keys()
        for name in expected_row.keys() - set(ignored_columns):
            value = expected_row[name]
            if isinstance(value[0] if isinstance(value, list) and value else value, float):
                value = pytest.approx(value, rel=1e-6, nan_ok=True)
            assert actual[key][name] == value, (key, name)
