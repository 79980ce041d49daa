"""`gbdt-fm`: boosted trees whose leaf indices become additional fields of a factorization machine (FM)."""

from typing import Any

import numpy as np
import pyarrow as pa
from pydantic import Field, PositiveInt

from ctr_models.classic.backend import ClassicBackend, select_features
from ctr_models.classic.gbdt import GBDTConfig, fit_gbdt
from ctr_models.classic.sampling import RowSample
from ctr_models.classic.validation import SampleValidator
from ctr_models.common import files
from ctr_models.data.row_filter import RowFilter
from ctr_models.data.splits import Splits
from ctr_models.distributed.launch import run_training
from ctr_models.inference.gbdt import FM_DIRECTORY, GBDTFMPredictor, GBDTPredictor
from ctr_models.training.job import TrainingJob
from schemas.features import CategoryFeature
from schemas.manifest import TIME_COLUMN, WEIGHT_COLUMN, FeatureColumn, ManifestFile
from schemas.training import LearningRate, ModelConfig, Penalty

# In the FM's temporary feature table, day 0 is the training sample and day 1 is the validation sample.
_FM_SPLITS = Splits(train=RowFilter(end=1), valid=RowFilter(start=1), test=RowFilter(start=2))


class GBDTFMConfig(GBDTConfig):
    trees: int = Field(default=30, ge=1, le=1_000)
    """The maximum number of trees. Each tree adds one field."""
    leaves: int = Field(default=24, ge=2, le=131_072)
    """The maximum number of leaves per tree."""
    l2: Penalty = 100.0
    """The L2 penalty on leaf values."""
    shrinkage: LearningRate = 0.2
    """The learning rate, which scales each tree's output."""
    size: PositiveInt = 20
    """The embedding dimension."""


class GBDTFMBackend(ClassicBackend):
    """A factorization machine on the fields and on the leaf indices of boosted trees."""

    Config = GBDTFMConfig

    def fit_model(
        self, job: TrainingJob, config: GBDTFMConfig, train: RowSample, validator: SampleValidator
    ) -> dict[str, Any]:
        # The bundle's learning curve describes the FM, so the trees use a separate validator.
        fit_gbdt(job, config, train, SampleValidator(validator.sample, train.negative_rate))
        run_training(_create_fm_job(job, config, [train, validator.sample]))
        validator.record_logits(1, GBDTFMPredictor(job.output).bind_items([])(validator.sample.rows))
        return {"parts": {"fm": FM_DIRECTORY}}


def _create_fm_job(job: TrainingJob, config: GBDTFMConfig, samples: list[RowSample]) -> TrainingJob:
    """Write `samples` and their leaf indices as a temporary feature table, and return a job that trains on it."""
    gbdt, data_files = GBDTPredictor(job.output), []
    for day, sample in enumerate(samples):
        if row_count := len(sample.rows):
            path, rows = f"{job.paths.work_directory}/{day}.parquet", gbdt.append_leaf_columns(sample.rows)
            if sample.weights is None:
                rows = rows.append_column(WEIGHT_COLUMN, pa.array(np.ones(row_count)))
            files.write_parquet(path, rows.append_column(TIME_COLUMN, pa.array(np.full(row_count, day))))
            click_count = sample.labels.sum()
            data_files.append(ManifestFile(path=path, day=day, rows=row_count, labelled=row_count, clicks=click_count))
    leaf_columns = [FeatureColumn(name=name, feature=name, kind="category") for name in gbdt.leaf_columns]
    columns = [*select_features(job).columns, *leaf_columns]
    manifest_updates = {"columns": columns, "files": data_files, "timed": False, "day_length": 1, "item_files": []}
    manifest_updates["has_weights"] = samples[0].weights is not None  # They include the decay.
    spec_updates = {
        "features": job.spec.features | {name: CategoryFeature(category=name) for name in gbdt.leaf_columns},
        "model": ModelConfig.model_validate({"name": "fm", "size": config.size}),
        "train": job.spec.train.model_copy(update={"negative_rate": 1.0, "half_life": None}),
    }
    manifest, spec = job.manifest.model_copy(update=manifest_updates), job.spec.model_copy(update=spec_updates)
    output = f"{job.output}/{FM_DIRECTORY}"
    return job.model_copy(update={"manifest": manifest, "spec": spec, "splits": _FM_SPLITS, "output": output})
