"""The gate's comparison with the baseline, and its test of `refresh.segments`."""

import numpy as np
import pyarrow as pa
import pytest

from ctr_models.bundle import load_bundle
from ctr_models.data.row_filter import RowFilter
from jobs.refreshing.gate import GateCandidate, GateReason, evaluate_gate
from jobs.refreshing.steps import DailyRefresh
from jobs.storage.store import Store
from jobs.training.runs import train_model
from schemas.errors import UserError
from tests.shop import ShopProject, get_date, make_impressions
from tests.tables import hash_text, make_rows, make_spec, replace_columns, write_table

ROW_COUNT = 6000
IDS = np.arange(ROW_COUNT)


@pytest.fixture(scope="module")
def trained_model(tmp_path_factory):
    """A bundle, rows whose labels are drawn from its scores, and those scores."""
    directory = tmp_path_factory.mktemp("segments")
    rows, items = make_rows(ROW_COUNT, signals=["ad"])
    # Site 3 has 60 rows.
    sites = np.where(IDS % 100 == 0, 3, IDS % 3)
    rows = replace_columns(rows, site=[hash_text(str(site)) for site in sites], truth=sites.astype(float))
    spec = make_spec(model={"name": "gbdt", "trees": 50, "shrinkage": 0.3, "features": ["ad"]})
    bundle = train_model(spec, Store(str(directory / "store")), write_table(directory / "table", rows, items))
    scores = load_bundle(bundle).score(rows)
    labels = (np.random.default_rng(1).random(ROW_COUNT) < scores).astype(np.int8)
    return bundle, replace_columns(rows, label=labels), scores


def run_gate(trained_model, directory, baseline, segments=(), weights=None):
    bundle, rows, _ = trained_model
    rows = replace_columns(rows, _baseline=pa.array(baseline, from_pandas=True))
    rows = rows if weights is None else replace_columns(rows, _weight=weights)
    manifest = write_table(directory, rows).model_copy(
        update={"has_baseline": True, "has_weights": weights is not None}
    )
    spec = make_spec(refresh={"segments": segments})
    return evaluate_gate(GateCandidate(bundle, manifest), None, RowFilter(), spec, Store(str(directory)))


def make_baseline(trained_model, is_informed):
    """Return scores that have seen the label where `is_informed`, and are poor elsewhere."""
    return np.where(is_informed, 0.2 + 0.6 * trained_model[1]["label"].to_numpy(), 0.9)


@pytest.mark.parametrize(
    ("site", "segments", "expected_reason", "expected_text"),
    [
        (1, [], GateReason.FIRST_CHAMPION, "better than the baseline's"),
        (1, "site", GateReason.WORSE_IN_SEGMENT, "in site=1 ("),
        (1, ["device", {"site": [0, "1"]}], GateReason.WORSE_IN_SEGMENT, "in site=1 ("),
        (1, {"truth": 1}, GateReason.WORSE_IN_SEGMENT, "in truth=1 ("),
        (1, {"site": [0, 2, "absent"]}, GateReason.FIRST_CHAMPION, "2 tested, 1 too small"),
        (3, "site", GateReason.FIRST_CHAMPION, "3 tested, 1 too small"),
    ],
)
def test_worse_segment_is_named_and_a_tiny_one_is_skipped(
    trained_model, tmp_path, site, segments, expected_reason, expected_text
):
    baseline = make_baseline(trained_model, trained_model[1]["truth"].to_numpy() == site)
    decision = run_gate(trained_model, tmp_path, baseline, segments)
    assert decision.reason == expected_reason
    assert expected_text in decision.message


def test_weights_decide_the_comparison_with_the_baseline(trained_model, tmp_path):
    baseline = make_baseline(trained_model, IDS % 3 == 1)
    decision = run_gate(trained_model, tmp_path, baseline, weights=np.where(IDS % 3 == 1, 1, 0.01))
    assert (decision.reason, decision.should_promote) == (GateReason.WORSE_THAN_BASELINE, False)
    assert decision.metrics["logloss_less_baseline"] > 0


def test_many_segments_do_not_reject_an_equally_good_model(trained_model, tmp_path):
    """The model and the baseline are on opposite sides of the true probability, at an equal expected logloss."""
    bundle, rows, scores = trained_model
    rng = np.random.default_rng(0)
    baseline = scores * rng.choice([0.5, 1.1], ROW_COUNT)
    truth = np.log((1 - baseline) / (1 - scores)) / np.log(scores * (1 - baseline) / (baseline * (1 - scores)))
    rows = replace_columns(rows, label=(rng.random(ROW_COUNT) < truth).astype(np.int8), site=IDS % 59, device=IDS % 58)
    decision = run_gate((bundle, rows, scores), tmp_path, baseline, ["site", "device"])
    assert decision.should_promote
    assert "117 tested" in decision.message


def test_gate_fails_closed_with_too_few_baseline_scores(trained_model, tmp_path):
    with pytest.raises(UserError, match="Only 60 of the 6,000 gate rows have a score"):
        run_gate(trained_model, tmp_path, np.where(IDS % 100 == 0, 0.3, np.nan))


@pytest.mark.parametrize(
    ("segments", "message"),
    [("sight", "Did you mean 'site'"), ("tags", "'tags' is not"), ({"site": []}, "at least one value")],
)
def test_invalid_segments_are_rejected(segments, message, tmp_path):
    with pytest.raises(UserError, match=message):
        DailyRefresh(make_spec(refresh={"segments": segments}), Store(str(tmp_path)), get_date(0), full=False)


def test_first_model_that_is_worse_than_the_baseline_is_not_promoted(tmp_path):
    shop = ShopProject(tmp_path)
    for index in range(2):
        shop.write_day(index, make_impressions(index).eval("logged = 0.1 + 0.8 * click"))
    overrides = ["model={name: lr}", "tables.shown.columns.logged=double", "impressions.baseline=logged"]
    result = shop.run_refresh(1, *overrides)
    assert (result.reason, result.is_blocked) == (GateReason.WORSE_THAN_BASELINE, True)


def test_segments_are_compared_with_the_champion(trained_model, tmp_path):
    bundle, rows, _ = trained_model
    # The challenger's table has lost the predictive feature on site 1.
    degraded_ads = pa.array(rows["ad"].to_numpy(), mask=rows["truth"].to_numpy() == 1)
    challenger = GateCandidate(bundle, write_table(tmp_path / "new", replace_columns(rows, ad=degraded_ads)))
    champion = GateCandidate(bundle, write_table(tmp_path / "old", rows))
    spec = make_spec(refresh={"segments": "site"})
    decision = evaluate_gate(challenger, champion, RowFilter(), spec, Store(str(tmp_path)))
    assert not decision.should_promote
    assert "the champion's in site=1 (" in decision.message
