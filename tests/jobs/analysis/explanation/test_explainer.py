import shutil
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from scipy.special import logit

from ctr_models.bundle import load_bundle
from ctr_models.data.row_filter import scan_rows
from ctr_models.inference.batch_prediction import predict_batches
from jobs.analysis.explanation.explainer import explain_impression
from jobs.feature_table.builder import build_features
from jobs.registry.model_registry import ModelRegistry
from jobs.registry.model_selection import SelectedModel, select_model
from jobs.training.runs import train_model
from schemas.errors import UserError
from tests.commands import run_clickmill
from tests.shop import ShopProject, make_impressions

OVERRIDES = [
    "tables.ads={path: ads.csv, key: ad, columns: {ad: long, title: string, topics: string, brand: string}}",
    "impressions.join=[ads]",
    "features.title={text: title, max_length: 2}",
    "features.topics={tags: topics}",
    "features.maker={category: upper(brand)}",
    "features.pair={cross: [brand, slot]}",
    "features.hour={calendar: hour}",
    "features.slot_number={number: slot}",
    "train.epochs=1",
]
LINEAR_MODEL = "model={name: lr}"
IMPRESSION = make_impressions(0, page_count=100).iloc[-1]
KEY = {"view": IMPRESSION["view"], "ad": IMPRESSION["ad"]}


def write_ads(shop, brand):
    ads = pd.DataFrame({"ad": range(30)}).assign(title="Red Шина, new", topics="cars, parts", brand=brand)
    ads.to_csv(f"{shop.data_directory}/ads.csv", index=False)


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    """Two days, each joined with its own snapshot of `ads`. The champion is linear, and the last model has contexts."""
    shop = ShopProject(tmp_path_factory.mktemp("shop"))
    spec = shop.load_spec(*OVERRIDES)
    for day_index, brand in enumerate(["acme", "renamed"]):
        shop.write_day(day_index, make_impressions(day_index, page_count=100))
        write_ads(shop, brand)
        manifest = build_features(spec, shop.data_directory, shop.store)
    untrained = explain_impression(spec, shop.store, KEY)
    linear_bundle = train_model(shop.load_spec(*OVERRIDES, LINEAR_MODEL), shop.store, manifest)
    network_bundle = train_model(spec, shop.store, manifest)
    unpromoted = select_model(spec, shop.store)
    for bundle in (network_bundle, linear_bundle):
        ModelRegistry(shop.store, spec.name).promote(bundle, "2024-03-02", {}, "test")
    return SimpleNamespace(**locals())


def test_raw_values_are_those_of_the_days_snapshot_without_a_model(project):
    assert project.untrained.raw_features == {
        "advert": IMPRESSION["ad"],
        "position": 3,
        "ad_ctr_rank": 2,
        "ad_ctr_ratio": pytest.approx(1),
        **{f"ad_ctr_{count}_rank": 2 for count in ("impressions", "clicks")},
        **{f"ad_ctr_{count}_ratio": None for count in ("impressions", "clicks")},
        "title": ["red", "шина"],
        "topics": ["cars", "parts"],
        "maker": "ACME",
        "pair": ["acme", 3],
        "hour": IMPRESSION["at"].hour,
        "slot_number": 3,
    }
    assert project.untrained.features["title"][1] == 3735109232002650224  # The manual's hash of the word.
    assert project.untrained.score is None
    assert "Run `clickmill train` first" in project.untrained.to_text()


def test_linear_models_contributions_are_its_centered_terms(project):
    prediction = explain_impression(project.spec, project.shop.store, KEY).prediction
    scorer = load_bundle(project.linear_bundle)
    training_rows = pa.concat_tables(
        scan_rows(project.manifest, scorer.info.splits.train, [*KEY, *scorer.model.columns])
    )
    (row,) = [row for row in training_rows.to_pylist() if (row["view"], row["ad"]) == tuple(KEY.values())]
    base_logits, expected = logit(scorer.score(training_rows)), {}
    for name, feature in project.spec.features.items():
        columns = {column.name: row[column.name] for column in feature.get_columns(name)}
        changed_rows = pa.Table.from_pylist(
            [other | columns for other in training_rows.to_pylist()], training_rows.schema
        )
        expected[name] = np.mean(logit(scorer.score(changed_rows)) - base_logits)
    assert (prediction.model, prediction.version, prediction.is_champion) == ("lr", 2, True)
    assert prediction.base_logit == pytest.approx(base_logits.mean(), abs=1e-5)
    assert {entry.name: entry.logit for entry in prediction.contributions} == pytest.approx(expected, abs=1e-5)
    assert max(map(abs, expected.values())) > 1e-3


def test_command_explains_a_context_models_batch_score(project):
    impression, shop = make_impressions(1, page_count=100).iloc[-1], project.shop
    arguments = ["explain", shop.spec_file, "--store", shop.store.root, *(f"--set={value}" for value in OVERRIDES)]
    arguments += [f"view={impression['view']}", f"ad={impression['ad']}", "--version", 1]
    result = run_clickmill(*arguments, "--json").json
    scores = pa.concat_tables(predict_batches(load_bundle(project.network_bundle), project.manifest, None, list(KEY)))
    expected = scores.to_pandas().set_index(list(KEY))["score"][impression["view"], impression["ad"]]
    contributions = {entry["name"]: entry for entry in result["prediction"]["contributions"]}
    assert result["score"] == pytest.approx(expected, abs=1e-6)
    total = result["prediction"]["base_logit"] + sum(entry["logit"] for entry in contributions.values())
    assert total == pytest.approx(logit(result["score"]))
    assert set(contributions) == {*project.spec.features, "page (context)", "clicked (context)"}
    assert contributions["page (context)"]["value"] == make_impressions(1, page_count=100)["ad"].tolist()[-3:-1]
    assert contributions["maker"]["value"] == "RENAMED"
    assert f"{result['score']:.6g}" in run_clickmill(*arguments).text


def test_champion_of_another_feature_table_is_scored_on_its_own(project):
    shop = project.shop
    spec = shop.load_spec(*OVERRIDES, "features.maker={category: user}")
    shop.write_day(2, make_impressions(2, page_count=5))
    build_features(spec, shop.data_directory, shop.store)
    explanation = explain_impression(spec, shop.store, KEY)
    assert explanation.raw_features["maker"] == IMPRESSION["user"]
    assert explanation.prediction == explain_impression(project.spec, shop.store, KEY).prediction

    new_key = make_impressions(2, page_count=5)[list(KEY)].iloc[0].to_dict()
    assert "not in their table" in explain_impression(spec, shop.store, new_key).no_prediction_reason
    with pytest.raises(UserError, match="not in their table"):
        explain_impression(spec, shop.store, new_key, version=2)


def test_hashes_are_shown_without_the_ingested_tables(project, tmp_path):
    shutil.copytree(f"{project.shop.store.root}/features", tmp_path / "store/features")
    explanation = explain_impression(project.spec, ShopProject(tmp_path).store, KEY)
    assert explanation.raw_features["title"][1] == f"#{3735109232002650224:016x}"


def test_model_selection(project):
    spec, store = project.spec, project.shop.store
    assert project.unpromoted == SelectedModel(project.network_bundle, None, is_champion=False)
    assert select_model(spec, store, bundle=project.network_bundle) == project.unpromoted
    assert select_model(spec, store, version=1) == SelectedModel(project.network_bundle, 1, is_champion=False)
    assert select_model(spec, store, version=2) == select_model(spec, store)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"version": 7}, "no version 7 of 'shop'. Choose from: 1, 2"),
        ({"bundle": "missing"}, "no finished model at"),
        ({"bundle": "missing", "version": 1}, "Pass only one"),
        ({"key": {}}, "Specify all of view, ad"),
        ({"key": {"ad": 1.5}}, "not a valid value for ad"),
        ({"key": {"add": 1}}, "Did you mean 'ad'"),
    ],
)
def test_invalid_arguments_are_rejected(project, arguments, message):
    with pytest.raises(UserError, match=message):
        explain_impression(project.spec, project.shop.store, **{"key": KEY} | arguments)
