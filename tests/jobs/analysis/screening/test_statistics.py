import numpy as np
import pyarrow as pa
import pytest
from scipy import special, stats
from sklearn import metrics

from jobs.analysis.screening import statistics
from jobs.analysis.screening.indicators import encode_indicators

ROW_COUNT = 20_000


def screen_values(values, labels):
    indicators = encode_indicators(pa.chunked_array([values]))
    auc = statistics.compute_univariate_auc(
        indicators, statistics.compute_out_of_fold_log_odds(indicators, labels), labels
    )
    return auc, statistics.detect_leak(indicators, labels, auc)


def draw_labels(logits, seed=1):
    return (np.random.default_rng(seed).random(len(logits)) < special.expit(logits)).astype(np.int8)


def test_indicators_mark_distinct_ids_or_the_missing_level():
    indicators = encode_indicators(pa.chunked_array([[[7, 7, -3], None], [[], [7, None]]]))
    assert indicators.ids.tolist() == [-3, 7]
    assert indicators.matrix.toarray().tolist() == [[1, 1, 0], [0, 0, 1], [0, 0, 1], [0, 1, 0]]
    assert indicators.pool_other_levels(np.array([2])).matrix.toarray().tolist() == [[1, 0], [0, 1], [0, 1], [1, 0]]


def test_a_nearly_unique_id_has_chance_auc():
    auc, leak = screen_values(
        np.random.default_rng(0).integers(0, 2 * ROW_COUNT, ROW_COUNT), draw_labels(np.full(ROW_COUNT, -1.0))
    )
    assert auc == pytest.approx(0.5, abs=0.015)
    assert leak is None


def test_categorical_auc_is_close_to_the_oracle_auc():
    ids = np.random.default_rng(0).integers(0, 30, ROW_COUNT)
    logits = np.random.default_rng(2).normal(-2, 1, 30)[ids]
    labels = draw_labels(logits)
    assert screen_values(ids, labels)[0] == pytest.approx(metrics.roc_auc_score(labels, logits), abs=0.01)


def test_numeric_auc_captures_decreasing_and_nonmonotonic_effects():
    numbers = np.random.default_rng(0).normal(size=ROW_COUNT)
    for logits in (-numbers - 2, numbers**2 - 3):
        labels = draw_labels(logits)
        assert screen_values(numbers, labels)[0] == pytest.approx(metrics.roc_auc_score(labels, logits), abs=0.015)


@pytest.mark.parametrize("base_logit", [-5, -1.5])
def test_leaks_are_detected(base_logit):
    rng, labels = np.random.default_rng(0), draw_labels(np.full(3 * ROW_COUNT, float(base_logit)))
    is_conversion = (labels == 1) & (rng.random(len(labels)) < 0.15)
    leaks = {
        "dwell time": labels * 5 + rng.normal(size=len(labels)),
        "revenue of a few clicks": np.where(is_conversion, rng.exponential(size=len(labels)), 0),
        "order id of a few clicks": pa.array(np.arange(len(labels)), mask=~is_conversion),
        "one tag among others": pa.array(
            [[row % 9, *[100] * int(converted)] for row, converted in enumerate(is_conversion)]
        ),
    }
    assert [name for name, values in leaks.items() if not screen_values(values, labels)[1]] == []


@pytest.mark.parametrize("base_logit", [-6, -1.5, 0])
def test_strong_valid_features_are_not_reported_as_leaks(base_logit):
    numbers = np.random.default_rng(0).normal(size=ROW_COUNT)
    labels = draw_labels(base_logit + 2.5 * numbers)
    for values in (numbers, (numbers * 4).round().astype(np.int64)):
        auc, leak = screen_values(values, labels)
        assert auc > 0.87
        assert leak is None


def test_chi_square_matches_scipy():
    ids = np.random.default_rng(0).integers(0, 6, 2000)
    labels = draw_labels(0.1 * ids - 1)
    expected = stats.chi2_contingency(stats.contingency.crosstab(ids, labels).count)
    actual = statistics.compute_chi_square(encode_indicators(pa.chunked_array([ids])), labels)
    assert actual == pytest.approx((expected.statistic, expected.dof, expected.pvalue))


def test_drift_finds_the_shifted_day():
    days = np.repeat([3, 4, 5, 6, 7], [1000, 1000, 10, 990, 1000])
    ids = np.where(days == 4, np.arange(4000) % 4 == 0, np.arange(4000) % 2).astype(np.int64)
    periods = statistics.split_into_periods(days)
    assert [period.start for period in periods] == [0, 1000, 2000, 3000]
    assert statistics.find_max_drift(encode_indicators(pa.chunked_array([ids])), periods) == (0.25, 1000)


def test_l1_weights_of_uninformative_columns_are_zero():
    inputs = np.random.default_rng(0).normal(size=(ROW_COUNT, 8))
    weights = statistics.fit_l1_weights(inputs * 7, draw_labels(inputs[:, 0] + 0.3 * inputs[:, 1] - 1))
    assert weights[:2] == pytest.approx([1, 0.3], abs=0.08)
    assert weights[2:].tolist() == [0] * 6
