"""Write the release archive: a store, its raw files and expected results, all produced by the code of 3492bc0.

    git worktree add /tmp/clickmill-3492bc0 3492bc0
    PYTHONPATH=/tmp/clickmill-3492bc0 python tests/release/generate.py /tmp/clickmill tests/release/3492bc0.tar.xz

Run it only with that commit on PYTHONPATH. An archive written by later code tests no compatibility.
`tests/release/archive.py` describes the contents.
"""

import argparse
import json
import os
import shutil
import tarfile
from datetime import UTC, date, datetime, timedelta
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

from ctr_models.bundle import load_bundle
from jobs.feature_table.catalog import load_manifest
from jobs.storage.store import Store
from schemas.loading import load_spec
from tests.commands import clickmill

SPEC = """\
tables:
  impressions:
    path: impressions-*.csv
    columns: {request: string, ad: long, slot: int, user: long, at: timestamp, device: string, click: int}
  visits:
    path: visits-*.csv
    time: at
    columns: {user: long, ad: long, at: timestamp}
  ads:
    path: ads.csv
    key: ad
    columns: {ad: long, title: string, topics: string, price: double}
impressions:
  from: impressions
  join: [ads]
  key: [request, ad]
  time: at
  user: user
  item: ad
  page: request
  position: slot
  label: click
history: {refresh: 1d}
events:
  visited: {table: visits, user: user, item: ad, length: 2}
features:
  ad_id: {category: ad}
  slot_id: {category: slot}
  device_slot: {cross: [device, slot]}
  title: {text: title}
  topics: {tags: topics, separator: " "}
  price: {number: price}
  ad_ctr: {feedback: ad, half_life: 3d}
  user_visits: {count: user, of: visited}
contexts: {page: 2, clicked: 3, unclicked: 2, fields: [ad_id, price]}
model: {name: dcin-attention, size: 4, layers: 1, head_size: 4, context_hidden: 8}
train: {epochs: 2, batch_size: 64, learning_rate: 0.01, precision: fp32, device: cpu}
"""
AD_COUNT, USER_COUNT, PAGES_PER_DAY, VISITS_PER_DAY, PAGE_SIZE = 30, 100, 400, 150, 3
AD_CLICK_RATES = np.random.default_rng(0).beta(1, 3, AD_COUNT)
# Each model gets those of these settings that it has.
SMALL_MODEL_SETTINGS = {
    "size": 4,
    "hidden": [16, 8],
    "second_hidden": [8],
    "maps": [4, 4],
    "rank": 4,
    "regions": 3,
    "heads": 2,
    "head_size": 4,
    "context_hidden": 8,
    "word_size": 8,
    "text_size": 4,
    "lstm_layers": 2,
    "filters": 4,
    "trees": 10,
    "leaves": 4,
    "members": [{"name": "gbdt", "trees": 10, "leaves": 4}, {"name": "dcnv2", "size": 4, "hidden": [8], "rank": 4}],
}
# Whole seconds, which tar stores exactly.
RAW_FILE_MTIME = int(datetime(2024, 3, 1, tzinfo=UTC).timestamp())


def get_date(day_index):
    return date(2024, 3, 1) + timedelta(days=day_index)


def make_times(day_index, count, rng):
    return pd.Timestamp(get_date(day_index)) + pd.to_timedelta(np.sort(rng.integers(86_400, size=count)), "s")


def make_impressions(day_index):
    rng = np.random.default_rng([1, day_index])
    ads = np.argsort(rng.random((PAGES_PER_DAY, AD_COUNT)))[:, :PAGE_SIZE].ravel()
    return pd.DataFrame(
        {
            "request": np.repeat([f"r{day_index}-{page}" for page in range(PAGES_PER_DAY)], PAGE_SIZE),
            "ad": ads,
            "slot": np.tile(np.arange(1, PAGE_SIZE + 1), PAGES_PER_DAY),
            "user": np.repeat(rng.integers(USER_COUNT, size=PAGES_PER_DAY), PAGE_SIZE),
            "at": np.repeat(make_times(day_index, PAGES_PER_DAY, rng), PAGE_SIZE),
            "device": np.repeat(rng.choice(["phone", "tablet", "desktop"], PAGES_PER_DAY), PAGE_SIZE),
            "click": (rng.random(len(ads)) < AD_CLICK_RATES[ads]).astype(int),
        }
    )


def make_visits(day_index):
    rng = np.random.default_rng([2, day_index])
    users, ads = rng.integers(USER_COUNT, size=VISITS_PER_DAY), rng.integers(AD_COUNT, size=VISITS_PER_DAY)
    return pd.DataFrame({"user": users, "ad": ads, "at": make_times(day_index, VISITS_PER_DAY, rng)})


def make_ads(price_increase):
    rng = np.random.default_rng(3)
    words = ["red", "blue", "used", "new", "bicycle", "lamp", "table", "phone"]
    return pd.DataFrame(
        {
            "ad": np.arange(AD_COUNT),
            "title": [" ".join(rng.choice(words, 3, replace=False)) for _ in range(AD_COUNT)],
            "topics": [" ".join(rng.choice(list("abcde"), 2, replace=False)) for _ in range(AD_COUNT)],
            "price": rng.integers(10, 200, AD_COUNT) + price_increase,
        }
    )


def write_raw_file(path, frame, day_index):
    path.parent.mkdir(parents=True, exist_ok=True)
    frame.to_csv(path, index=False)
    mtime = RAW_FILE_MTIME + 86_400 * (day_index + 1)
    os.utime(path, (mtime, mtime))


def write_day(directory, day_index, without_clicks=False):
    impressions = make_impressions(day_index)
    if without_clicks:
        impressions["click"] = 0
    write_raw_file(directory / f"impressions-{get_date(day_index)}.csv", impressions, day_index)
    write_raw_file(directory / f"visits-{get_date(day_index)}.csv", make_visits(day_index), day_index)


def run_command(root, command, *options, with_data=True):
    data_options = ["--data", root / "data"] if with_data else []
    return clickmill(command, root / "shop.yaml", "--store", root / "store", *data_options, "--json", *options)


def read_feature_table(root):
    """Return the feature rows in key order, and the item versions."""
    manifest = load_manifest(load_spec(str(root / "shop.yaml")), Store(str(root / "store")))
    rows = pa.concat_tables(pq.ParquetFile(file.path).read() for file in manifest.files)
    items = pa.concat_tables(pq.ParquetFile(path).read() for path in manifest.item_files)
    return rows.sort_by([("request", "ascending"), ("ad", "ascending")]), items


def write_store(root):
    data = root / "data"
    write_raw_file(data / "ads.csv", make_ads(price_increase=0), 0)
    for day_index in range(3):
        write_day(data, day_index)
    assert run_command(root, "refresh", "--date", get_date(2)).json["champion"] == 1

    write_raw_file(data / "ads.csv", make_ads(price_increase=0.5), 3)
    write_day(data, 3, without_clicks=True)
    assert "clickless" in run_command(root, "refresh", "--date", get_date(3)).err

    (root / "rotated").mkdir()
    for path in data.glob("*-2024-03-0[12].csv"):
        path.rename(root / "rotated" / path.name)
    write_day(data, 4)
    assert run_command(root, "refresh", "--date", get_date(4)).json["champion"] == 2


def train_all_models(root):
    """Return each model's bundle directory, relative to `root`."""
    bundles = {}
    for name, description in clickmill("models", "--json").json["models"].items():
        settings = {key: value for key, value in SMALL_MODEL_SETTINGS.items() if key in description["settings"]}
        if name in ("dbnlr", "fdnn"):
            settings |= {"hidden": [8, 16, 4], "buckets": 64}
        override = f"model={json.dumps({'name': name, **settings})}"
        bundle = run_command(root, "train", "--set", override, with_data=False).json["bundle"]
        bundles[name] = str(Path(bundle).relative_to(root))
    return bundles


def write_bundle_results(root, bundles):
    rows, items = read_feature_table(root)
    pq.write_table(rows, root / "expected/features.parquet")
    pq.write_table(items, root / "expected/items.parquet")
    sample = rows.slice(len(rows) - 300)
    scores = {name: load_bundle(root / bundle).score(sample, items) for name, bundle in bundles.items()}
    pq.write_table(pa.table(scores), root / "expected/bundle_scores.parquet")
    (root / "expected/bundles.json").write_text(json.dumps(bundles, indent=2))


def write_command_results(root, copy):
    """Run the commands on `copy`, so that the archived store stays as the last refresh left it."""
    shutil.copytree(root, copy)
    for version in (1, 2):
        assert run_command(copy, "rollback", "--to", version, with_data=False).json["champion"] == version
        output = root / f"expected/scores_version_{version}.parquet"
        assert run_command(copy, "score", "--input", root / "requests.csv", "--output", output).json["rows"]
    shutil.copytree(root / "next_day", copy / "data", dirs_exist_ok=True)
    assert run_command(copy, "refresh", "--date", get_date(5)).json["champion"] == 3
    pq.write_table(read_feature_table(copy)[0], root / "expected/features_after_next_day.parquet")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("directory", type=Path, help="A new directory. Its path is recorded in the store.")
    parser.add_argument("archive", type=Path, help="The .tar.xz file to write.")
    arguments = parser.parse_args()
    root = arguments.directory.absolute() / "release"
    (root / "expected").mkdir(parents=True)
    (root / "shop.yaml").write_text(SPEC)
    write_day(root / "next_day", 5)
    make_impressions(5).drop(columns="click").head(300).to_csv(root / "requests.csv", index=False)

    write_store(root)
    write_bundle_results(root, train_all_models(root))
    write_command_results(root, root.with_name("copy"))
    with tarfile.open(arguments.archive, "w:xz") as archive:
        for path in sorted(root.iterdir()):
            archive.add(path, path.name)


if __name__ == "__main__":
    main()
