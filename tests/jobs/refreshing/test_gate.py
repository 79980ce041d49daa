"""The gate's decision rule, and that it fails closed until the champion can be compared."""

import json
import shutil
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest

from ctr_models.common.calibration import Calibrator
from ctr_models.metrics.accumulator import Metrics
from ctr_models.metrics.intervals import ConfidenceInterval
from jobs.feature_table.catalog import load_manifest
from jobs.refreshing.gate import GateReason, decide_promotion
from jobs.refreshing.steps import DailyRefresh, StepReason
from schemas.operations import RefreshConfig
from tests.commands import run_clickmill
from tests.jobs.refreshing.helpers import get_champion, run_store_command, update_bundle_record
from tests.shop import ShopProject, get_date, make_impressions

# A different table definition without the predictive feature, so the gate rejects its model.
WEAK_OVERRIDES = ["features={position: {category: slot}}", "contexts={}", "model={name: lr}"]


def make_weak_refresh(shop):
    return DailyRefresh(shop.load_spec(*WEAK_OVERRIDES), shop.store, get_date(3), False)


@pytest.mark.parametrize(
    ("click_count", "calibration", "bounds", "should_promote", "expected_reason"),
    [
        (1000, 1.0, (-0.02, -0.01), True, GateReason.BETTER_LOGLOSS),
        (1000, 1.0, (-0.01, 0.03), True, GateReason.SIMILAR_LOGLOSS),
        (1000, 1.0, (0.001, 0.03), False, GateReason.WORSE_LOGLOSS),
        (1000, 1.3, (-0.02, -0.01), False, GateReason.MISCALIBRATED),
        (1000, 0.7, (-0.02, -0.01), False, GateReason.MISCALIBRATED),
        (20, 1.3, (-0.02, -0.01), True, GateReason.BETTER_LOGLOSS),
        (0, None, (-0.02, -0.01), False, GateReason.UNDEFINED_AUC),
        (1000, 1.0, None, False, GateReason.NOT_COMPARABLE),
    ],
)
def test_decide_promotion(click_count, calibration, bounds, should_promote, expected_reason):
    auc = 0.7 if click_count else None
    metrics = Metrics(rows=10_000, clicks=click_count, auc=auc, logloss=0.3, calibration=calibration)
    logloss_difference = bounds and ConfidenceInterval(value=sum(bounds) / 2, low=bounds[0], high=bounds[1])
    decision = decide_promotion(metrics, True, logloss_difference, RefreshConfig())
    assert (decision.should_promote, decision.reason) == (should_promote, expected_reason)


@pytest.fixture(scope="module")
def trained_template(shop_template, tmp_path_factory):
    shop = ShopProject(shutil.copytree(shop_template.directory, tmp_path_factory.mktemp("trained") / "shop"))
    shop.write_day(3)
    refresh = make_weak_refresh(shop)
    assert refresh.run_features_step(shop.data_directory).should_continue
    assert refresh.run_train_step().should_continue
    return shop


@pytest.fixture
def trained_shop(trained_template, tmp_path):
    """A project whose weak challenger is trained but not yet gated."""
    return ShopProject(shutil.copytree(trained_template.directory, tmp_path / "shop"))


def edit_json(path, edit):
    record = json.loads(path.read_text())
    edit(record)
    path.write_text(json.dumps(record))


def edit_gate_rows(shop, edit):
    for file in load_manifest(shop.load_spec(), shop.store).files:
        pq.write_table(edit(pq.read_table(file.path)), file.path)


def delete_bundle(shop, bundle):
    shutil.rmtree(bundle)


def truncate_weights(shop, bundle):
    for path in bundle.rglob("*.safetensors"):
        path.write_bytes(path.read_bytes()[:50])


def truncate_bundle_record(shop, bundle):
    (bundle / "bundle.json").write_text("{")


def make_scores_nan(shop, bundle):
    # Calibration adds the logarithm of `negative_rate`.
    update_bundle_record(bundle, calibrator=Calibrator(negative_rate=-1))


def delete_table(shop, bundle):
    shutil.rmtree(shop.store.get_feature_table_path(shop.load_spec().definition_hash))


def drop_most_rows(shop, bundle):
    edit_gate_rows(shop, lambda rows: rows.slice(0, len(rows) // 10))


def change_keys(shop, bundle):
    def shift_ads(rows):
        return rows.set_column(rows.column_names.index("ad"), "ad", pc.add(rows["ad"], pa.scalar(1000)))

    edit_gate_rows(shop, shift_ads)


def write_state_in_release_format(shop, bundle):
    def edit(record):
        for key in ("champion_definition", "champion_error", "error"):
            del record[key]
        record["champion_is_served"] = False

    edit_json(Path(shop.store.get_refreshes_directory("shop"), f"attempts/{get_date(3)}-daily.json"), edit)


@pytest.mark.filterwarnings("ignore:invalid value encountered in log")
@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (delete_bundle, "no finished model"),
        (truncate_weights, ".safetensors"),
        (truncate_bundle_record, "bundle.json"),
        (make_scores_nan, "NaN"),
        (delete_table, "no feature table"),
        (drop_most_rows, "of the 360 gate rows match"),
        (change_keys, "Only 0 of the 360"),
        (write_state_in_release_format, "not extended"),
    ],
)
def test_incomparable_champion_blocks_promotion(damage, cause, trained_shop):
    damage(trained_shop, Path(get_champion(trained_shop).bundle))
    options = ["--date", get_date(3), "--step", "gate", "--json", *(f"--set={override}" for override in WEAK_OVERRIDES)]
    result = run_clickmill("refresh", *trained_shop.cli_arguments, *options)
    output = json.loads(result.stdout)
    assert (result.exit_status, output["promoted"], output["champion"]) == (2, False, 1)
    assert cause in result.stderr
    assert "--force" in result.stderr


def test_gate_decides_after_the_champion_bundle_is_restored(trained_shop, tmp_path):
    bundle = get_champion(trained_shop).bundle
    shutil.move(bundle, tmp_path / "moved")
    result = make_weak_refresh(trained_shop).run_gate_step()
    assert (result.reason, result.is_blocked) == (GateReason.NOT_COMPARABLE, True)
    shutil.move(tmp_path / "moved", bundle)
    result = make_weak_refresh(trained_shop).run_gate_step()
    assert (result.reason, result.is_blocked) == (GateReason.WORSE_LOGLOSS, False)


def test_damaged_optimizer_state_prevents_only_the_warm_start(shop):
    (optimizer_file,) = Path(get_champion(shop).bundle).rglob("adam.safetensors")
    optimizer_file.write_bytes(b"")
    shop.write_day(3)
    comparison_reasons = {GateReason.BETTER_LOGLOSS, GateReason.SIMILAR_LOGLOSS, GateReason.WORSE_LOGLOSS}
    assert shop.run_refresh(3).reason in comparison_reasons


def test_moved_log_blocks_the_gate_and_the_champion_table_catches_up_after_rollback(shop):
    def write_day_to_new_path(index):
        make_impressions(index).to_csv(f"{shop.data_directory}/moved-{index}.csv", index=False)

    def run_command(name, *options):
        return run_store_command(shop, name, "--json", *options)

    moved_overrides = [*WEAK_OVERRIDES, "tables.shown.path=moved-*.csv"]
    for index in range(4):
        write_day_to_new_path(index)
    result = shop.run_refresh(3, *moved_overrides)
    assert (result.reason, result.is_blocked) == (GateReason.NOT_COMPARABLE, True)
    assert "shown-*.csv" in result.message
    assert run_command("status").json["refreshes"][-1]["reason"] == result.message

    challenger = result.message.partition("--bundle ")[2].split()[0]
    assert "stale" in run_command("promote", "--bundle", challenger).error_message
    assert run_command("promote", "--bundle", challenger, "--force").json["champion"] == 2
    assert run_command("rollback").json["champion"] == 1

    for index in (3, 4):
        shop.write_day(index)
    write_day_to_new_path(4)
    result = shop.run_refresh(4, *moved_overrides)
    assert (result.reason, result.is_blocked) == (GateReason.WORSE_LOGLOSS, False)
    assert load_manifest(shop.load_spec(), shop.store).row_count == 5 * 1800


def test_log_with_dates_only_gets_its_first_champion_on_the_third_day(tmp_path):
    shop, model = ShopProject(tmp_path), "model={name: lr}"
    for index in range(4):
        shop.write_day(index, make_impressions(index).assign(at=get_date(index)))
    result = shop.run_refresh(1, model)
    assert (result.reason, result.is_blocked) == (StepReason.TOO_FEW_ROWS, True)
    assert "three days" in result.message
    assert shop.run_refresh(2, model).reason == GateReason.FIRST_CHAMPION
    first = get_champion(shop)
    assert shop.run_refresh(3, model).is_promoted
    second = get_champion(shop)
    assert second.info.warm_start == first.bundle
    assert (second.info.train.rows, second.info.valid.rows, second.metrics["rows"]) == (1800, 1800, 1800)
