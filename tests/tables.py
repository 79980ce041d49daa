"""Small synthetic feature tables with known ground truth, written with pyarrow only.

    manifest = make_table(tmp_path, row_count=6000, signals=["ad", "clicked"])
    spec = make_spec(model={"name": "dfin"}, train={"epochs": 2})

`signals` lists the features that determine the click probability; all other columns are noise. The passthrough column
`truth` has each row's true probability. `write_table` stores arbitrary rows.
"""

from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import xxhash

from ctr_models.common.ragged import make_list_array
from schemas.manifest import Manifest, ManifestFile
from schemas.spec import Spec
from schemas.timing import MICROSECONDS_PER_DAY

SIGNALS = ("ad", "cross", "price", "tags", "title", "page", "clicked")
FIRST_DAY = 16_560  # 2015-05-05
PAGE_SIZE = 3
AD_COUNT, USER_COUNT, SITE_COUNT, TAG_COUNT, WORD_COUNT = 60, 200, 4, 20, 30

_RAW_COLUMNS = {"id": "long", "page": "long", "time": "timestamp", "click": "int", "truth": "double", "price": "double"}
_RAW_COLUMNS |= dict.fromkeys(["user", "ad", "site", "device", "tags", "weights", "title"], "string")


def make_spec(**sections):
    """Return the spec that describes `make_table`'s tables. Keyword arguments replace its sections."""
    roles = {"key": "id", "time": "time", "user": "user", "item": "ad", "page": "page", "label": "click"}
    raw_spec = {
        "name": "planted",
        "tables": {"log": {"path": "log.csv", "columns": _RAW_COLUMNS}},
        "impressions": {"from": "log", "keep": ["truth"], **roles},
        "history": {"refresh": "1d"},
        "features": {
            **{name: {"category": name} for name in ("ad", "user", "site", "device")},
            "price": {"number": "price"},
            "tags": {"tags": "tags", "weights": "weights"},
            "title": {"text": "title"},
            "ad_ctr": {"feedback": "ad"},
        },
        "contexts": {"page": PAGE_SIZE - 1, "clicked": 5, "fields": ["ad", "title"], "numbers": ["price"]},
    }
    return Spec.from_dict(raw_spec | sections, "the test's spec")


def hash_text(text):
    return int.from_bytes(xxhash.xxh64(text.encode(), seed=42).digest(), "big", signed=True)


def make_hashes(prefix, count):
    """Return the hashes of prefix0, prefix1 and so on. Title words are w0, w1, ..."""
    return np.array([hash_text(f"{prefix}{number}") for number in range(count)])


def _make_lists(values, lengths):
    """Return a list array with the first `lengths[i]` elements of each row i of the matrix `values`."""
    return make_list_array(values[np.arange(values.shape[1]) < lengths[:, None]], lengths)


def _compute_masked_mean(effects, lengths, weights=1.0):
    weights = weights * (np.arange(effects.shape[1]) < lengths[:, None])
    return (effects * weights).sum(1) / np.maximum(weights.sum(1), 1e-9)


def make_rows(row_count=6000, *, days=4, signals=("ad", "cross", "price"), base_logit=-1.0, unlabelled=0.0, seed=0):
    """Return (rows in time order, item versions). `seed` changes the rows, but not the ground-truth effects."""
    effect_rng, rng = np.random.default_rng(99), np.random.default_rng(seed)
    ad_effect, neighbor_effect, history_effect = effect_rng.normal(size=(3, AD_COUNT))
    tag_effect, word_effect = effect_rng.normal(size=TAG_COUNT), effect_rng.normal(size=WORD_COUNT)
    versions = make_hashes("version", AD_COUNT)
    item_words, item_lengths = (
        effect_rng.integers(WORD_COUNT, size=(AD_COUNT, 4)),
        effect_rng.integers(1, 5, size=AD_COUNT),
    )

    page_count = -(-row_count // PAGE_SIZE)
    page, position = np.divmod(np.arange(row_count), PAGE_SIZE)
    time = np.sort(
        rng.integers(FIRST_DAY * MICROSECONDS_PER_DAY, (FIRST_DAY + days) * MICROSECONDS_PER_DAY, size=page_count)
    )[page]
    user = rng.integers(USER_COUNT, size=page_count)[page]
    page_ads, page_prices = (
        rng.integers(AD_COUNT, size=(page_count, PAGE_SIZE)),
        rng.lognormal(3, 1, size=(page_count, PAGE_SIZE)),
    )
    ad, price = page_ads[page, position], page_prices[page, position]
    neighbor_indices = (page[:, None], (position[:, None] + np.arange(1, PAGE_SIZE)) % PAGE_SIZE)
    site, device = rng.integers(SITE_COUNT, size=(2, row_count))
    tags, tag_lengths = rng.integers(TAG_COUNT, size=(row_count, 3)), rng.integers(4, size=row_count)
    tag_weights = rng.uniform(0.1, 1, size=(row_count, 3)).astype("float32")
    words, word_lengths = rng.integers(WORD_COUNT, size=(row_count, 4)), rng.integers(5, size=row_count)
    history_ads, history_lengths = rng.integers(AD_COUNT, size=(row_count, 5)), rng.integers(6, size=row_count)
    history_prices, page_lengths = rng.lognormal(3, 1, size=(row_count, 5)), np.full(row_count, PAGE_SIZE - 1)

    effects = {
        "ad": ad_effect[ad],
        "cross": np.where((site + device) % 2, 1.0, -1.0),
        "price": 3 - np.log(price),
        "tags": 2 * _compute_masked_mean(tag_effect[tags], tag_lengths, tag_weights),
        "title": 2 * _compute_masked_mean(word_effect[words], word_lengths),
        "page": 2 * _compute_masked_mean(neighbor_effect[page_ads[neighbor_indices]], page_lengths),
        "clicked": 2 * _compute_masked_mean(history_effect[history_ads], history_lengths),
    }
    truth = 1 / (1 + np.exp(-base_logit - sum((effects[name] for name in signals), np.zeros(row_count))))
    table = {
        "id": np.arange(row_count),
        "truth": truth,
        "label": pa.array((rng.random(row_count) < truth).astype("int8"), mask=rng.random(row_count) < unlabelled),
        "_time": pa.array(time, pa.timestamp("us", "UTC")),
        "_user": make_hashes("user", USER_COUNT)[user],
        "_page": make_hashes("page", page_count)[page],
        "ad": make_hashes("ad", AD_COUNT)[ad],
        "user": make_hashes("user", USER_COUNT)[user],
        "site": make_hashes("site", SITE_COUNT)[site],
        "device": make_hashes("device", SITE_COUNT)[device],
        "price": pa.array(price, mask=rng.random(row_count) < 0.02),
        "tags": _make_lists(make_hashes("tag", TAG_COUNT)[tags], tag_lengths),
        "tags_weights": _make_lists(tag_weights, tag_lengths),
        "title": _make_lists(make_hashes("w", WORD_COUNT)[words], word_lengths),
        "ad_ctr": rng.random(row_count),
        "ad_ctr_impressions": rng.poisson(20, row_count).astype(float),
        "ad_ctr_clicks": rng.poisson(1, row_count).astype(float),
        "_context_page": _make_lists(versions[page_ads[neighbor_indices]], page_lengths),
        "_context_page_price": _make_lists(page_prices[neighbor_indices].astype("float32"), page_lengths),
        "_context_clicked": _make_lists(versions[history_ads], history_lengths),
        "_context_clicked_price": _make_lists(history_prices.astype("float32"), history_lengths),
    }
    items = {
        "_version": versions,
        "_item": [f"ad{number}" for number in range(AD_COUNT)],
        "ad": make_hashes("ad", AD_COUNT),
        "title": _make_lists(make_hashes("w", WORD_COUNT)[item_words], item_lengths),
    }
    return pa.table(table), pa.table(items)


def replace_columns(rows, **columns):
    return pa.table(dict(zip(rows.column_names, rows.columns, strict=True)) | columns)


def write_table(directory, rows, items=None, *, spec=None, row_group_size=None):
    """Write a file per day, sorted by user, and return the manifest. `spec` defaults to `make_spec()`."""
    directory, spec = Path(directory), spec or make_spec()
    directory.mkdir(parents=True, exist_ok=True)
    days = rows["_time"].cast(pa.int64()).to_numpy() // spec.schedule.day_length
    files = []
    for day in np.unique(days).tolist():
        day_rows, path = rows.filter(days == day), str(directory / f"day-{day}.parquet")
        day_rows = day_rows.sort_by("_user") if "_user" in day_rows.column_names else day_rows
        pq.write_table(day_rows, path, row_group_size=row_group_size)
        labelled, clicks = pc.count(day_rows["label"]).as_py(), pc.sum(day_rows["label"]).as_py() or 0
        files.append(ManifestFile(path=path, day=day, rows=len(day_rows), labelled=labelled, clicks=clicks))
    if items is not None:
        pq.write_table(items, directory / "items.parquet")
    return Manifest(
        table=str(directory),
        version=0,
        definition=spec.definition_hash,
        keys=spec.impressions.key,
        keep=spec.impressions.keep,
        timed=spec.schedule.has_timestamps,
        day_length=spec.schedule.day_length,
        has_users="_user" in rows.column_names,
        has_pages="_page" in rows.column_names,
        outcomes=spec.impressions.outcomes,
        has_weights=spec.impressions.weight is not None,
        columns=spec.columns,
        contexts=spec.context_lengths,
        item_fields=spec.contexts.fields,
        context_numbers=spec.contexts.numbers,
        files=files,
        item_files=[] if items is None else [str(directory / "items.parquet")],
    )


def make_table(directory, row_count=6000, *, row_group_size=None, **row_options):
    """Write the result of `make_rows(row_count, **row_options)`, and return the manifest."""
    return write_table(directory, *make_rows(row_count, **row_options), row_group_size=row_group_size)
