"""`serve_as` on a log whose clicks follow the position-based model, and whose slots were sold mostly by bid."""

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit
from scipy.stats import spearmanr

from jobs.feature_table.builder import build_features
from jobs.scoring.batch_scoring import score_file
from jobs.storage.store import Store
from jobs.training.runs import train_model
from schemas.loading import load_spec

SPEC = """
tables:
  log:
    path: log.parquet
    columns: {page: long, ad: long, slot: int, quality: double, bid: double, at: timestamp, click: int}
impressions: {from: log, key: [page, ad], time: at, item: ad, page: page, position: slot, label: click}
history: {refresh: 1d}
features:
  advert: {category: ad}
  ad_quality: {number: quality}
  ad_bid: {number: bid}
  ad_slot: {category: slot}
"""
EXAMINATION_BY_SLOT = np.array([1.0, 0.6, 0.4, 0.25, 0.15])
AD_COUNT = 100


def make_pages(rng, ad_effects, page_count, start, day_count):
    """`relevance` is the click probability in slot 1. The bid does not affect it."""
    shape = page_count, len(EXAMINATION_BY_SLOT)
    ads = np.argsort(rng.random((page_count, AD_COUNT)))[:, : shape[1]]
    quality, bid, noise = rng.normal(size=(3, *shape))
    logits = -1 + 0.6 * quality + ad_effects[ads]
    slots = (-(bid + 0.3 * logits + 0.7 * noise)).argsort().argsort() + 1
    seconds = np.sort(rng.integers(day_count * 86_400, size=page_count))
    columns = {"ad": ads, "slot": slots, "quality": quality, "bid": bid, "relevance": expit(logits)}
    rows = pd.DataFrame({name: values.ravel() for name, values in columns.items()})
    rows["page"] = np.repeat(np.arange(page_count), shape[1])
    rows["at"] = pd.Timestamp(start) + pd.to_timedelta(np.repeat(seconds, shape[1]), "s")
    rows["click"] = (rng.random(len(rows)) < rows["relevance"] * EXAMINATION_BY_SLOT[rows["slot"] - 1]).astype(int)
    return rows


def score_next_day(directory, model, page_count, seed):
    """Return the next day's rows, with a column of scores for each treatment of the position."""
    rng = np.random.default_rng(seed)
    ad_effects = rng.normal(0, 0.3, AD_COUNT)
    (directory / "data").mkdir()
    (directory / "spec.yaml").write_text(SPEC)
    make_pages(rng, ad_effects, page_count, "2024-03-01", day_count=3).to_parquet(directory / "data/log.parquet")
    rows = make_pages(rng, ad_effects, 1_000, "2024-03-04", day_count=1)
    rows.drop(columns="click").to_parquet(directory / "input.parquet")
    data_directory, store = str(directory / "data"), Store(str(directory / "store"))

    def make_spec(*overrides):
        return load_spec(str(directory / "spec.yaml"), [f"train.seed={seed}", *overrides], model)

    def score_rows(spec):
        output = str(directory / "scores.parquet")
        score_file(spec, data_directory, store, str(directory / "input.parquet"), output)
        return rows[["page", "ad"]].merge(pd.read_parquet(output), how="left")["score"]

    manifest = build_features(make_spec(), data_directory, store)
    train_model(make_spec("model.features=[advert, ad_quality, ad_bid]"), store, manifest)
    rows["omitted"] = score_rows(make_spec())
    bundle = train_model(make_spec(), store, manifest)
    for slot in (1, 3):
        rows[f"slot_{slot}"] = score_rows(make_spec(f"features.ad_slot.serve_as={slot}"))
    assert train_model(make_spec("features.ad_slot.serve_as=1"), store, manifest) == bundle
    return rows


def test_serve_as_ranks_by_relevance_and_is_calibrated_for_its_slot(tmp_path):
    rows = score_next_day(tmp_path, "lr-owlqn", page_count=12_000, seed=0)
    fixed, omitted = (spearmanr(rows[name], rows["relevance"]).statistic for name in ("slot_1", "omitted"))
    assert fixed > max(omitted + 0.08, 0.9)
    for slot in (1, 3):
        expected_ctr = rows["relevance"].mean() * EXAMINATION_BY_SLOT[slot - 1]
        assert rows[f"slot_{slot}"].mean() == pytest.approx(expected_ctr, rel=0.08)
