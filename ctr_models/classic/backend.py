"""The base of the backends that train on an in-memory sample, in one process."""

from abc import abstractmethod
from typing import Any, ClassVar

from pydantic import Field

from ctr_models.classic.sampling import RowSample, sample_training_rows, sample_validation_rows
from ctr_models.classic.validation import SampleValidator
from ctr_models.encoding.feature_selection import FeatureSelection
from ctr_models.training.backend import ModelBackend, validate_features, validate_half_life
from ctr_models.training.job import TrainingJob, commit_bundle
from ctr_models.training.target_selection import reject_targets
from schemas.base import StrictConfig
from schemas.errors import UserError
from schemas.spec import Spec


class SampleConfig(StrictConfig):
    sample_rows: int = Field(default=1_000_000, ge=100)
    """The approximate maximum size of the random sample of training rows."""


class ClassicBackend(ModelBackend):
    Config: ClassVar[type[SampleConfig]]

    def validate_spec(self, spec: Spec) -> None:
        self.Config.from_dict(spec.model.hyperparameters, "model")
        validate_features(spec, with_contexts=False)
        validate_half_life(spec)
        reject_targets(spec)

    def prepare_job(self, job: TrainingJob) -> None:
        reject_warm_start(job)
        if job.splits.is_random:
            select_features(job).reject_label_features()

    def train_model(self, job: TrainingJob) -> None:
        config = self.Config.from_dict(job.spec.model.hyperparameters, "model")
        columns = select_features(job).row_columns
        train = sample_training_rows(job, columns, config.sample_rows)
        validator = SampleValidator(sample_validation_rows(job, columns), train.negative_rate)
        details = self.fit_model(job, config, train, validator)
        commit_bundle(job, validator.make_result(train.split_counts, sampled_rows=len(train.rows), **details))

    @abstractmethod
    def fit_model(self, job: TrainingJob, config: Any, train: RowSample, validator: SampleValidator) -> dict[str, Any]:
        """Fit on `train`, write the model under `job.output`, and record its validation logits in `validator`.

        `config` is an instance of `Config`. Return additional entries for the bundle's `details`.
        """


def reject_warm_start(job: TrainingJob) -> None:
    if job.warm_start:
        raise UserError(f"{job.spec.model.name} does not support warm starts. Train it from scratch.")


def select_features(job: TrainingJob) -> FeatureSelection:
    return FeatureSelection.from_manifest(job.spec.model, job.manifest, with_contexts=False)
