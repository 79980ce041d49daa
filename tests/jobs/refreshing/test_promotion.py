"""`clickmill promote`, and refreshes and retention after it."""

import shutil
from pathlib import Path

import pytest

from ctr_models.bundle import read_bundle_info
from jobs.feature_table.catalog import load_manifest
from jobs.refreshing.gate import GateReason
from jobs.refreshing.lineage import get_fitted_end
from jobs.refreshing.promotion import promote_bundle
from jobs.refreshing.retention import apply_retention
from jobs.registry.model_registry import ModelRegistry
from jobs.storage.table_usage import record_table_usage
from jobs.training.runs import get_latest_bundle, train_model
from schemas.timing import MICROSECONDS_PER_DAY, to_epoch_day
from tests.jobs.refreshing.helpers import get_champion, run_store_command, update_bundle_record
from tests.shop import get_date

RANDOM_SPLIT = ["split={method: random}", "model={name: lr, features: [advert]}"]


def train_bundle(shop, *overrides, warm_start=None):
    spec = shop.load_spec(*overrides)
    return train_model(spec, shop.store, load_manifest(spec, shop.store), warm_start=warm_start)


def run_promote(shop, bundle, *options):
    return run_store_command(shop, "promote", "--bundle", bundle, "--json", *options)


def test_gate_compares_on_rows_that_neither_model_was_fitted_on(shop):
    untrained = train_bundle(shop, "train={epochs: 1, learning_rate: 1.0e-9, embedding_learning_rate: 1.0e-9}")
    assert run_promote(shop, untrained).exit_status == 2
    assert promote_bundle(shop.load_spec(), shop.store, untrained, force=False).reason == GateReason.WORSE_LOGLOSS

    # Its test split has 540 rows, and the champion was fitted on all but 360 of them.
    bundle = train_bundle(shop, "split={fractions: [0.8, 0.1, 0.1]}")
    result = run_promote(shop, bundle).json
    assert (result["promoted"], result["champion"], result["forced"]) == (True, 2, False)
    assert run_store_command(shop, "status", "--json").json["versions"][1]["metrics"]["rows"] == 360

    assert run_store_command(shop, "rollback", "--hold").text
    assert get_latest_bundle(shop.load_spec(), shop.store) == get_champion(shop).bundle != bundle
    assert "rollback --release" in run_promote(shop, bundle).error_message


def test_warm_start_inherits_the_fitted_end_of_its_parent(shop):
    champion = get_champion(shop)
    bundle = train_bundle(shop, "split={fractions: [0.2, 0.1, 0.7]}", warm_start=champion.bundle)
    assert (
        get_fitted_end(shop.store, bundle) == champion.info.splits.valid.end > read_bundle_info(bundle).splits.valid.end
    )


def test_random_split_requires_force_and_the_next_refresh_uses_only_later_rows(shop):
    bundle = train_bundle(shop, *RANDOM_SPLIT)
    assert "Only 0 labelled rows" in run_promote(shop, bundle).error_message
    assert run_promote(shop, bundle, "--force").json["forced"]
    assert "(forced)" in run_store_command(shop, "status").text

    shop.write_day(3)
    assert shop.run_refresh(3, *RANDOM_SPLIT).is_promoted
    champion = get_champion(shop)
    assert (champion.version, champion.replaced, champion.info.warm_start) == (3, 2, bundle)
    assert champion.info.splits.train.start == to_epoch_day(get_date(3)) * MICROSECONDS_PER_DAY
    assert run_store_command(shop, "rollback", "--json").json["champion"] == 2


def test_force_replaces_a_lost_champion_without_a_feature_table(shop):
    bundle = train_bundle(shop, "name=other", "model={name: lr}")
    shutil.rmtree(get_champion(shop).bundle)
    shutil.rmtree(shop.store.get_feature_table_path(shop.load_spec().definition_hash))
    assert "no feature table" in run_promote(shop, bundle).error_message
    assert run_promote(shop, bundle, "--force").json["champion"] == 2
    assert "AUC n/a" in run_store_command(shop, "status").text
    shutil.rmtree(bundle)
    assert get_champion(shop).info.model == "lr"
    assert "no finished model" in run_store_command(shop, "rollback").error_message


def test_force_rejects_a_damaged_bundle_and_one_outside_the_store(shop, tmp_path):
    champion = get_champion(shop)
    outside = shutil.copytree(champion.bundle, tmp_path / "outside")
    assert "not a bundle of this store" in run_promote(shop, outside, "--force").error_message
    damaged = shutil.copytree(outside, Path(shop.store.get_models_directory("shop"), "damaged"))
    shutil.rmtree(damaged / "weights")
    assert str(damaged) in run_promote(shop, damaged, "--force").error_message
    assert list(ModelRegistry(shop.store, "shop").list_versions()) == [1]


@pytest.mark.parametrize("is_table_shared", [False, True])
def test_retention_keeps_a_table_that_another_spec_name_uses(is_table_shared, shop):
    registry, table = (
        ModelRegistry(shop.store, "shop"),
        Path(shop.store.get_feature_table_path(shop.load_spec().definition_hash)),
    )
    first, spec = registry.get_champion(), shop.load_spec("features.person={category: user}", "refresh.keep_versions=2")
    for name in ("second", "third"):
        bundle = shutil.copytree(first.bundle, f"{shop.store.get_models_directory('shop')}/{name}")
        update_bundle_record(bundle, definition=spec.definition_hash)
        registry.promote(bundle, "2024-03-04", {}, "test")
    shutil.rmtree(f"{shop.store.get_refreshes_directory('shop')}/attempts")
    record_table_usage(shop.store, spec)
    if is_table_shared:
        record_table_usage(shop.store, shop.load_spec("name=other"))
    apply_retention(spec, shop.store, registry)
    assert list(registry.list_versions()) == [2, 3]
    assert not Path(first.bundle).exists()
    assert table.exists() == is_table_shared
