from itertools import permutations

import numpy as np
import pyarrow as pa
import pytest

from jobs.analysis.explanation.shapley import estimate_shapley_values

GROUPS = [["a"], ["b", "c"], ["d"], ["unused"]]
ROW = {"a": 1.5, "b": -1.0, "c": 2.0, "d": 1.0, "unused": 3.0}
BACKGROUND = dict(zip(ROW, np.random.default_rng(0).normal(0.5, 1, (len(ROW), 20_000)), strict=True))


def compute_exhaustive_values(function):
    values, orders = np.zeros(len(GROUPS)), list(permutations(range(len(GROUPS))))
    for order in orders:
        columns = dict(BACKGROUND)
        for index in order:
            previous_output = np.mean(function(**columns))
            columns |= {name: ROW[name] for name in GROUPS[index]}
            values[index] += np.mean(function(**columns)) - previous_output
    return values / len(orders)


def estimate_values(function, groups=GROUPS):
    def compute_outputs(rows):
        return function(**{name: rows[name].to_numpy() for name in rows.column_names})

    return estimate_shapley_values(compute_outputs, pa.Table.from_pylist([ROW]), pa.table(BACKGROUND), groups)


def compute_pairwise(a, b, c, d, unused):
    return 2 * a + a * b * c - np.tanh(d * a)


def compute_three_way(a, b, c, d, unused):
    return np.maximum(a + b * c, d) + a * c * d


def test_pairwise_interactions_are_exact():
    assert estimate_values(compute_pairwise).values == pytest.approx(compute_exhaustive_values(compute_pairwise))


def test_higher_order_interactions_converge_and_sum_to_the_output():
    result = estimate_values(compute_three_way)
    errors = np.abs(result.values - compute_exhaustive_values(compute_three_way))
    assert np.all(errors <= 2 * result.standard_errors)
    assert errors.max() < 0.05
    assert result.base + result.values.sum() == pytest.approx(compute_three_way(**ROW))


def test_a_single_group_gets_the_whole_difference():
    result = estimate_values(compute_three_way, [list(ROW)])
    assert result.values == pytest.approx([compute_three_way(**ROW) - compute_three_way(**BACKGROUND).mean()])
