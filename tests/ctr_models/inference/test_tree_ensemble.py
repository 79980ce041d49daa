import lightgbm
import numpy as np
import pytest

from ctr_models.inference.tree_ensemble import TreeEnsemble


def make_matrix(rng, row_count):
    """Three numeric columns, the first without NaN, and two categorical ones."""
    numbers = rng.normal(size=(row_count, 3)).round(1)
    matrix = np.column_stack([numbers, rng.integers(0, 5, row_count), rng.integers(0, 70, row_count)])
    matrix[:, 1:][rng.random((row_count, 4)) < 0.2] = np.nan
    return matrix


@pytest.mark.parametrize(
    "parameters",
    [
        pytest.param({"max_cat_to_onehot": 100}, id="one category per split"),
        pytest.param({"min_data_per_group": 5, "num_leaves": 200}, id="category subsets"),
        pytest.param({"min_gain_to_split": 1e9}, id="single leaf"),
    ],
)
@pytest.mark.parametrize("categorical_indices", [[3, 4], []])
def test_logits_and_leaves_equal_lightgbm(parameters, categorical_indices):
    rng = np.random.default_rng(0)
    matrix = make_matrix(rng, 3000)
    labels = np.sin(np.nan_to_num(matrix, nan=7) * 2).sum(1) + rng.normal(size=len(matrix)) > 0
    parameters = {"objective": "binary", "min_data_in_leaf": 3, "num_threads": 1, "verbosity": -1} | parameters
    booster = lightgbm.train(parameters, lightgbm.Dataset(matrix, labels, categorical_feature=categorical_indices), 15)
    trees, matrix = TreeEnsemble(booster.model_to_string()), make_matrix(rng, 1001)
    matrix[:300, :3] = rng.choice([np.nan, np.inf, -np.inf, 0, 1e-36, -np.float32(1e-35), -1e-34], (300, 3))
    matrix[300:320, 3:] = 500

    np.testing.assert_array_equal(trees.predict_logits(matrix), booster.predict(matrix, raw_score=True))
    expected_leaves = booster.predict(matrix, pred_leaf=True).reshape(len(matrix), -1)
    np.testing.assert_array_equal(trees.predict_leaves(matrix).T, expected_leaves)
    assert trees.predict_logits(matrix[:0]).shape == (0,)


def test_matrix_without_a_split_column_is_rejected():
    matrix = make_matrix(np.random.default_rng(0), 300)
    booster = lightgbm.train({"num_threads": 1, "verbosity": -1}, lightgbm.Dataset(matrix, matrix[:, 4] > 30), 1)
    with pytest.raises(ValueError, match="column 4"):
        TreeEnsemble(booster.model_to_string()).predict_logits(matrix[:, :4])
