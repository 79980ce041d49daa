"""MLflow loads each registered version, and the champion's export follows its feature table."""

import shutil
from pathlib import Path

import mlflow
import numpy as np
import pandas as pd
import pytest
from mlflow.exceptions import MlflowException

from jobs.feature_table.builder import build_features
from jobs.feature_table.catalog import load_manifest
from jobs.refreshing.gate import GateReason
from jobs.refreshing.steps import DailyRefresh
from jobs.registry.tracking import get_default_database
from jobs.training.runs import train_model
from schemas.errors import UserError
from tests.commands import run_clickmill
from tests.jobs.refreshing.helpers import get_champion, run_store_command
from tests.release.archive import unpack_release
from tests.shop import get_date, make_impressions


def load_model(store, uri):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{get_default_database(store)}")
        return mlflow.pyfunc.load_model(uri)


def assert_champion_scores_day(shop, day_index):
    """The champion's MLflow model accepts pages of the given day, and agrees with `clickmill score`."""
    rows, input_file, output_file = make_impressions(day_index, 10), shop.directory / "in.csv", shop.directory / "out"
    rows.to_csv(input_file, index=False)
    actual = load_model(shop.store, "models:/shop@champion").predict(rows)
    assert run_clickmill("score", *shop.cli_arguments, "--input", input_file, "--output", output_file).text
    np.testing.assert_allclose(actual, rows.merge(pd.read_parquet(output_file))["score"], rtol=0, atol=1e-5)


def test_export_is_renewed_after_rejection_quarantine_promotion_and_rollback(shop):
    shop.write_day(3)
    weak_model = ["model={name: lr, features: [position]}"]
    assert shop.run_refresh(3, *weak_model).reason == GateReason.WORSE_LOGLOSS
    assert_champion_scores_day(shop, 4)

    shop.write_day(4, make_impressions(4).assign(click=0))
    assert shop.run_refresh(4).is_quarantined
    assert_champion_scores_day(shop, 5)

    spec = shop.load_spec("name=other", *weak_model)
    bundle = train_model(spec, shop.store, load_manifest(spec, shop.store))
    assert run_store_command(shop, "promote", "--bundle", bundle, "--force", "--json").json["champion"] == 2
    assert_champion_scores_day(shop, 5)

    shop.write_day(5)
    # Only the new spec's table has that day.
    new_table = "tables.shown.path=shown-?.csv"
    build_features(shop.load_spec(new_table), shop.data_directory, shop.store)
    assert run_store_command(shop, "rollback", "--set", new_table, "--json").json["champion"] == 1
    assert_champion_scores_day(shop, 6)


def test_export_is_stale_if_the_champion_cannot_read_the_new_day(shop):
    for day_index in range(4):
        make_impressions(day_index).to_csv(f"{shop.data_directory}/moved-{day_index}.csv", index=False)
    refresh = DailyRefresh(shop.load_spec("tables.shown.path=moved-*.csv"), shop.store, get_date(3), full=False)
    assert refresh.run_features_step(shop.data_directory).should_continue
    with pytest.raises(MlflowException, match="allow_stale"):
        load_model(shop.store, "models:/shop@champion").predict(make_impressions(4, 1))


def test_disabled_export_is_the_reason_until_it_is_enabled(shop):
    shop.write_day(3)
    assert shop.run_refresh(3, "refresh.export=false").is_promoted
    assert not Path(get_champion(shop).bundle, "export").exists()
    with pytest.raises(UserError, match=r"refresh\.export is false"):
        load_model(shop.store, "models:/shop@champion")
    assert run_store_command(shop, "rebind", "--registry").text
    assert_champion_scores_day(shop, 4)


def test_failed_export_blocks_neither_promotion_nor_rollback(shop):
    spec = shop.load_spec("model={name: lr}")
    bundle = train_model(spec, shop.store, load_manifest(spec, shop.store))
    shutil.rmtree(shop.store.get_feature_table_path(spec.definition_hash))
    assert run_store_command(shop, "promote", "--bundle", bundle, "--force", "--json").json["champion"] == 2
    with pytest.raises(UserError, match=r"cannot be served.*no feature table"):
        load_model(shop.store, "models:/shop@champion")

    result = run_store_command(shop, "rollback", "--json")
    assert (result.json["champion"], "Cannot renew the export" in result.stderr) == (1, True)
    assert np.isfinite(load_model(shop.store, "models:/shop@champion").predict(make_impressions(3, 1))).all()


def test_rebind_makes_the_versions_of_a_moved_release_store_loadable(tmp_path):
    release = unpack_release(tmp_path)
    assert run_clickmill("rebind", *release.store_arguments, "--registry").text
    rows = pd.read_csv(release.root / "requests.csv")
    for version in (1, 2):
        expected = rows.merge(release.read_expected(f"scores_version_{version}").to_pandas())["score"]
        actual = load_model(release.store, f"models:/shop/{version}").predict(rows)
        np.testing.assert_allclose(actual, expected, rtol=0, atol=1e-5)


def test_run_is_the_source_in_a_registry_that_is_not_updated_with_sql(shop, monkeypatch):
    assert run_store_command(shop, "rebind", "--registry").text
    monkeypatch.setenv("MLFLOW_REGISTRY_URI", f"sqlite:///{get_default_database(shop.store)}")
    first_bundle = get_champion(shop).bundle
    bundle = shutil.copytree(first_bundle, Path(first_bundle).with_name("second"))
    assert run_store_command(shop, "promote", "--bundle", bundle, "--force", "--json").json["champion"] == 2
    shutil.rmtree(first_bundle)
    assert load_model(shop.store, "models:/shop@champion").model_config == {"bundle": str(bundle)}
    assert_champion_scores_day(shop, 3)
