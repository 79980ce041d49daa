import numpy as np
import pyarrow as pa
import pytest
from scipy import special, stats
from sklearn import metrics

from ctr_models.metrics.alignment import AlignedPredictions
from ctr_models.metrics.functional import compute_auc, compute_logloss
from ctr_models.metrics.intervals import estimate_metrics, estimate_paired_difference, estimate_slice_metrics
from tests.ctr_models.metrics.predictions import add_weights, generate_predictions, set_columns, split_into_batches


def add_logit_noise(table, seed, std=0.5):
    noise = np.random.default_rng(seed).normal(0, std, len(table))
    return set_columns(table, score=special.expit(special.logit(table["score"].to_numpy()) + noise).round(3))


def compute_reference_losses(table):
    labels, scores = table["label"].to_numpy(), table["score"].to_numpy()
    return -np.log(np.where(labels, scores, 1 - scores))


def get_margin(interval):
    return (interval.high - interval.low) / 2


def test_independent_rows_match_delong_and_the_paired_t_test(aggregation_mode):
    first = generate_predictions().drop_columns(["_user", "_page"])
    second = add_logit_noise(first, 1)
    shuffled = second.take(np.random.default_rng(0).permutation(len(second)))
    result = estimate_paired_difference(split_into_batches(first), split_into_batches(shuffled, 333), ["id"])

    def compute_concordance(table):
        labels, scores = table["label"].to_numpy(), table["score"].to_numpy()
        return (np.sign(scores[labels == 1, None] - scores[labels == 0]) + 1) / 2

    differences = compute_concordance(first) - compute_concordance(second)
    variance = (
        differences.mean(1).var(ddof=1) / differences.shape[0] + differences.mean(0).var(ddof=1) / differences.shape[1]
    )
    assert result.auc.value == pytest.approx(differences.mean(), abs=1e-12)
    assert get_margin(result.auc) == pytest.approx(1.96 * np.sqrt(variance), rel=0.01)
    expected = stats.ttest_rel(compute_reference_losses(first), compute_reference_losses(second)).confidence_interval()
    assert result.logloss.value == pytest.approx((expected.low + expected.high) / 2)
    assert get_margin(result.logloss) == pytest.approx(get_margin(expected), rel=0.01)


def test_duplicating_rows_within_a_user_does_not_narrow_the_interval(aggregation_mode):
    original = set_columns(generate_predictions(400), _user=np.arange(400))
    copies = set_columns(pa.concat_tables([original] * 4), id=np.arange(1600))
    single, repeated = (estimate_metrics([[split_into_batches(table)]], [], ["id"]) for table in (original, copies))
    assert get_margin(repeated.auc) == pytest.approx(get_margin(single.auc), rel=0.04)
    assert get_margin(repeated.logloss) == pytest.approx(get_margin(single.logloss), rel=0.04)
    unclustered = estimate_metrics([[[copies.drop_columns(["_user", "_page"])]]], [], ["id"])
    assert get_margin(unclustered.auc) == pytest.approx(get_margin(single.auc) / 2, rel=0.04)


def test_rows_are_matched_by_every_key_column():
    first = set_columns(generate_predictions(300), id=np.arange(300) // 2, site=["x", "y"] * 150)
    second = set_columns(first, id=first["id"].cast(pa.int32())).slice(41)
    result = estimate_paired_difference([first], [second], ["id", "site"])
    assert (result.row_count, result.unmatched_row_count) == (259, 41)
    assert result.logloss.model_dump() == result.auc.model_dump() == {"value": 0, "low": 0, "high": 0}


def test_intervals_are_undefined_without_clicks_matches_or_two_clusters():
    table = generate_predictions(90)
    no_clicks = set_columns(table, label=np.zeros(90, np.int8))
    result = estimate_paired_difference([no_clicks], [add_logit_noise(no_clicks, 1)], ["id"])
    assert result.auc is None
    assert result.logloss.low < result.logloss.value
    assert estimate_paired_difference([table.slice(0, 9)], [table.slice(9)], ["id"]).logloss is None
    assert estimate_metrics([[[set_columns(table, _user=np.ones(90, np.int64))]]], [], ["id"]).auc.low is None


def test_variance_between_seeds_widens_the_interval():
    table = generate_predictions(6000).drop_columns(["_user", "_page"])
    similar_runs = [[[add_logit_noise(table, seed, 1.0)]] for seed in range(3)]
    dissimilar_runs = [[[add_logit_noise(table, seed, std)]] for seed, std in enumerate([0.1, 1.0, 2.5])]
    narrow, wide = (estimate_metrics(runs, [[[table]]], ["id"]).auc for runs in (similar_runs, dissimilar_runs))
    aucs = [metrics.roc_auc_score(table["label"], run[0][0]["score"]) for run in dissimilar_runs]
    assert wide.value == pytest.approx(np.mean(aucs) - metrics.roc_auc_score(table["label"], table["score"]))
    assert get_margin(wide) == pytest.approx(stats.t.ppf(0.975, 2) * stats.sem(aucs), rel=0.05)
    assert narrow.high < 0 < wide.high


def test_folds_are_averaged():
    table = generate_predictions().drop_columns(["_user", "_page"])
    unfolded, folded = (
        estimate_metrics([[[fold] for fold in split_into_batches(table, size)]], [], ["id"]) for size in (1500, 500)
    )
    assert folded.row_count == 1500
    assert folded.logloss.value == pytest.approx(unfolded.logloss.value)
    assert get_margin(folded.logloss) == pytest.approx(get_margin(unfolded.logloss), rel=0.02)


def make_predictions(labels, scores, **columns):
    return pa.table({"id": np.arange(len(labels)), "label": np.asarray(labels, np.int8), "score": scores, **columns})


@pytest.mark.parametrize("rare_label", [0, 1])
def test_auc_has_no_interval_if_the_rare_class_is_in_one_cluster(rare_label):
    scores, users = np.random.default_rng(0).uniform(0.01, 0.02, 300), np.arange(300) // 20
    for rare_count in (1, 20):
        table = make_predictions((np.arange(300) < rare_count) == rare_label, scores, _user=users)
        for result in (
            estimate_metrics([[[table]]], [], ["id"]),
            estimate_paired_difference([table], [add_logit_noise(table, 1)], ["id"]),
        ):
            assert (result.auc.low, result.auc.high) == (None, None)


def test_intervals_stay_in_range_and_do_not_collapse_on_separated_classes():
    labels = np.arange(300) < 3
    result = estimate_metrics([[[make_predictions(labels, np.where(labels, 0.002, 0.001))]]], [], ["id"])
    assert result.auc.low < 0.5 < result.auc.value == result.auc.high == 1
    assert 0 == result.logloss.low < result.logloss.value < result.logloss.high


@pytest.mark.parametrize("expected_click_count", [1, 3, 8])
def test_intervals_cover_the_true_values_with_few_clicks(expected_click_count):
    """The labels are independent of the scores, so AUC is 0.5 and the expected logloss has a closed form."""
    rng, row_count = np.random.default_rng(0), 400
    click_rate = expected_click_count / row_count
    first_scores, second_scores = rng.uniform(0.5, 1.5, (2, row_count)) * [[click_rate], [3 * click_rate]]
    first_loss, second_loss = (
        -np.mean(click_rate * np.log(scores) + (1 - click_rate) * np.log1p(-scores))
        for scores in (first_scores, second_scores)
    )
    misses = np.zeros(4)
    for _ in range(100):
        labels = rng.random(row_count) < click_rate
        first, second = make_predictions(labels, first_scores), make_predictions(labels, second_scores)
        single, paired = (
            estimate_metrics([[[first]]], [], ["id"]),
            estimate_paired_difference([first], [second], ["id"]),
        )
        intervals = [single.auc, paired.auc, single.logloss, paired.logloss]
        for index, truth in enumerate([0.5, 0, first_loss, first_loss - second_loss]):
            interval = intervals[index]
            if interval and interval.low is not None:
                misses[index] += not interval.low <= truth <= interval.high
    assert misses.max() <= 5, misses


def make_weighted_pair():
    first = add_weights(generate_predictions(decimals=3))
    noise = np.random.default_rng(2).normal(0, 0.15, len(first))
    return first, set_columns(first, score=np.clip(first["score"].to_numpy() + noise, 0.01, 0.99))


def test_weighted_differences_match_scikit_learn_and_a_cluster_bootstrap():
    first, second = (table.drop_columns("_user") for table in make_weighted_pair())
    labels, pages, weights = (first[name].to_numpy() for name in ("label", "_page", "_weight"))
    first_scores, second_scores = first["score"].to_numpy(), second["score"].to_numpy()

    def compute_differences(weights, compute_auc, compute_logloss):
        return [
            compute_auc(labels, first_scores, weights) - compute_auc(labels, second_scores, weights),
            compute_logloss(labels, first_scores, weights) - compute_logloss(labels, second_scores, weights),
            weights @ (first_scores - second_scores) / (weights @ labels),
        ]

    expected = compute_differences(
        weights,
        lambda *columns: metrics.roc_auc_score(*columns[:2], sample_weight=columns[2]),
        lambda *columns: metrics.log_loss(*columns[:2], sample_weight=columns[2]),
    )
    page_counts = np.random.default_rng(0).poisson(1, (500, pages.max() + 1))
    samples = [compute_differences(weights * counts[pages], compute_auc, compute_logloss) for counts in page_counts]
    actual = estimate_paired_difference([first], [second], ["id"])
    intervals = [actual.auc, actual.logloss, actual.calibration]
    assert [interval.value for interval in intervals] == pytest.approx(expected)
    widths = [interval.high - interval.low for interval in intervals]
    assert widths == pytest.approx(2 * 1.96 * np.std(samples, axis=0), rel=0.1)


def test_slice_estimates_equal_those_of_each_slice_alone_at_any_weight_scale(aggregation_mode):
    first, second = make_weighted_pair()
    slice_ids = np.arange(len(first), dtype=np.int32) % 2 * 2  # Slice 1 is empty.
    slice_ids[np.flatnonzero(first["label"].to_numpy() == 0)[:30]] = 3  # Slice 3 has no clicks.
    predictions = AlignedPredictions(2, ["id"])
    predictions.add_batch(0, set_columns(first, _weight=first["_weight"].to_numpy() * 1000), {"site": slice_ids})
    predictions.add_batch(1, second)
    actual = estimate_slice_metrics(predictions, "site")
    assert (list(actual), actual[3].auc) == ([0, 2, 3], None)
    for slice_id, estimates in actual.items():
        expected = estimate_paired_difference(
            *([table.filter(slice_ids == slice_id)] for table in (first, second)), ["id"]
        )
        for name, value in expected.model_dump().items():
            assert estimates.model_dump()[name] == pytest.approx(value)
