"""`gbdt`: gradient-boosted decision trees, trained by LightGBM."""

import math
from typing import Any

import numpy as np
from pydantic import Field, NonNegativeInt, PositiveInt

from ctr_models.bundle import TREE_INPUTS_FILE, TREES_FILE
from ctr_models.classic.backend import ClassicBackend, SampleConfig, select_features
from ctr_models.classic.sampling import RowSample
from ctr_models.classic.validation import SampleValidator
from ctr_models.common import files
from ctr_models.common.progress import report_progress
from ctr_models.common.records import save_record
from ctr_models.inference.tree_inputs import TreeInputEncoder
from ctr_models.training.job import TrainingJob
from schemas.training import LearningRate, Penalty

# The defaults for a sample of up to _SMALL_SAMPLE_ROWS rows. They scale with larger samples, up to _MAX_SCALE times.
_LEAVES, _SHRINKAGE, _L2, _TREES_PER_VALIDATION = 24, 0.05, 100.0, 25
_SMALL_SAMPLE_ROWS, _MAX_SCALE = 100_000, 10
_MIN_INPUTS_PER_TREE = 24  # With fewer, a tree would miss most interactions.
_MIN_TREES_FOR_SUBSETS = 100  # With fewer, too few trees would see a given input.


class GBDTConfig(SampleConfig):
    trees: PositiveInt = 2_000
    """The maximum number of trees. `train.patience` stops training sooner."""
    leaves: int | None = Field(default=None, ge=2, le=131_072)
    """The maximum number of leaves per tree. Default: 24 to 48, depending on the sample size."""
    depth: PositiveInt | None = None
    """The maximum depth of a tree. Default: no limit."""
    shrinkage: LearningRate | None = None
    """The learning rate, which scales each tree's output. Default: 0.05 to 0.16, depending on the sample size."""
    leaf_rows: PositiveInt = 50
    """The minimum number of rows per leaf."""
    l2: Penalty | None = None
    """The L2 penalty on leaf values. Default: 100 to 1,000, depending on the sample size."""
    column_share: float = Field(default=0.2, gt=0, le=1)
    """The fraction of the inputs that is sampled for each split."""
    max_ids: NonNegativeInt = 32
    """The vocabulary size of a category column: only its most frequent ids are distinguished."""
    max_flags: NonNegativeInt = 32
    """How many of a column's most frequent tags or words become binary inputs."""


def _get_sample_scale(row_count: int) -> float:
    return min(max(row_count / _SMALL_SAMPLE_ROWS, 1), _MAX_SCALE)


def _get_trees_per_validation(config: GBDTConfig, row_count: int) -> int:
    """Where the default learning rate is higher, validate proportionally more often."""
    speedup = 1 if config.shrinkage else math.sqrt(_get_sample_scale(row_count))
    return round(_TREES_PER_VALIDATION / speedup)


def make_lightgbm_parameters(config: GBDTConfig, row_count: int, input_count: int) -> dict[str, Any]:
    """Return the booster's parameters for a training matrix [row_count, input_count].

    A large sample estimates each split more precisely, so fewer and larger trees reach the same loss sooner. It also
    draws a split's inputs from a subset that is sampled for each tree, because LightGBM builds histograms for all of a
    tree's inputs, and only its column-wise mode skips the others.
    """
    scale = _get_sample_scale(row_count)
    tree_fraction = 1.0
    if scale > 1 and config.trees >= _MIN_TREES_FOR_SUBSETS:
        tree_fraction = min(1, max(config.column_share, _MIN_INPUTS_PER_TREE / input_count))
    return {
        "objective": "binary",
        "num_leaves": config.leaves or round(_LEAVES * scale**0.3),
        "max_depth": config.depth or -1,
        "learning_rate": config.shrinkage or _SHRINKAGE * math.sqrt(scale),
        "min_data_in_leaf": config.leaf_rows,
        "lambda_l2": _L2 * scale if config.l2 is None else config.l2,
        "feature_fraction": tree_fraction,
        "feature_fraction_bynode": config.column_share / tree_fraction,
        "force_col_wise" if tree_fraction <= 0.5 else "force_row_wise": True,
        "max_bin": 63,
        # One-vs-rest categorical splits overfit less than splits on a subset of ids.
        "max_cat_to_onehot": config.max_ids + 2,
        "deterministic": True,
        "verbosity": -1,
    }


def fit_gbdt(job: TrainingJob, config: GBDTConfig, train: RowSample, validator: SampleValidator) -> None:
    """Add trees until `config.trees` or early stopping. Write those up to the best validation under `job.output`."""
    # These imports take a second, and listing or validating the settings does not need them.
    import lightgbm

    from ctr_models.inference.tree_ensemble import TreeEnsemble

    columns, min_count = select_features(job).columns, job.spec.encoding.min_count
    encoder = TreeInputEncoder.fit(train.rows, columns, config.max_ids, config.max_flags, min_count)
    inputs = encoder.encode_rows(train.rows)
    parameters = make_lightgbm_parameters(config, *inputs.shape) | {"seed": job.spec.train.seed % 2**31}
    trees_per_validation = _get_trees_per_validation(config, len(inputs))
    dataset = lightgbm.Dataset(
        inputs, train.labels, weight=train.weights, categorical_feature=encoder.categorical_indices, params=parameters
    )
    del inputs  # LightGBM releases its own reference once it has binned the matrix.
    booster = lightgbm.Booster(parameters, dataset)
    valid_inputs, valid_logits = encoder.encode_rows(validator.sample.rows), np.zeros(len(validator.sample.rows))
    with report_progress("Training trees", config.trees) as advance:
        for tree_index in range(0, config.trees, trees_per_validation):
            start_iteration = booster.current_iteration()
            for _ in range(min(trees_per_validation, config.trees - tree_index)):
                booster.update()
                advance(1)
            if booster.current_iteration() == start_iteration:  # LightGBM found no further split.
                break
            new_trees = TreeEnsemble(booster.model_to_string(start_iteration=start_iteration))
            valid_logits += new_trees.predict_logits(valid_inputs)
            validator.record_logits(booster.current_iteration(), valid_logits)
            if validator.early_stopping.should_stop(job.spec.train.patience):
                break
    best_iteration = validator.early_stopping.get_best().check.step
    files.write_bytes(f"{job.output}/{TREES_FILE}", booster.model_to_string(best_iteration).encode())
    save_record(f"{job.output}/{TREE_INPUTS_FILE}", encoder)


class GBDTBackend(ClassicBackend):
    """Gradient-boosted trees, trained by LightGBM."""

    Config = GBDTConfig

    def fit_model(
        self, job: TrainingJob, config: GBDTConfig, train: RowSample, validator: SampleValidator
    ) -> dict[str, Any]:
        fit_gbdt(job, config, train, validator)
        return {}
