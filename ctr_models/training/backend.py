"""The interface between a training job and the code that trains one kind of model."""

from abc import ABC, abstractmethod
from pkgutil import resolve_name

from ctr_models.common.model_registry import CLASSIC_BACKENDS, NETWORK_BACKEND
from ctr_models.encoding.feature_selection import FeatureSelection
from ctr_models.training.job import TrainingJob
from schemas.errors import UserError
from schemas.spec import Spec


class ModelBackend(ABC):
    """Trains one kind of model. All backends share the job, `bundle.json` and calibration."""

    # Whether `ctr_models.distributed.worker` can run the job. If not, the worker count is ignored.
    supports_distributed = False
    # Whether training can continue from a bundle. If not, a refresh trains from scratch.
    supports_warm_start = False

    @abstractmethod
    def validate_spec(self, spec: Spec) -> None:
        """Raise `UserError` for invalid settings, without reading any data."""

    def make_child_jobs(self, job: TrainingJob) -> list[TrainingJob]:
        """Return the jobs that must finish before `job`. They run with its worker count and launcher."""
        return []

    def prepare_job(self, job: TrainingJob) -> None:  # noqa: B027
        """Do the setup that runs once, before the workers start."""

    @abstractmethod
    def train_model(self, job: TrainingJob) -> None:
        """Train in this process, write the model under `job.output`, and call `commit_bundle`."""


def validate_features(spec: Spec, with_contexts: bool) -> None:
    """Raise `UserError` if the model's feature selection is invalid, or would leak labels across a random split."""
    features = FeatureSelection.from_spec(spec, with_contexts)
    if spec.split.method != "time":
        features.reject_label_features()


def validate_half_life(spec: Spec) -> None:
    """Raise `UserError` unless `train.half_life` is in the unit of the log's time: a duration, or a row count."""
    half_life, has_timestamps = spec.train.half_life, spec.schedule.has_timestamps
    if half_life and half_life.endswith("rows") == has_timestamps:
        expected = "a time duration, such as 7d" if has_timestamps else "a row count, such as 500000rows"
        reason = "has" if has_timestamps else "has no"
        raise UserError(f"train.half_life is '{half_life}', but the spec {reason} impressions.time. Use {expected}.")


def get_backend(model_name: str) -> ModelBackend:
    return resolve_name(CLASSIC_BACKENDS.get(model_name, NETWORK_BACKEND))()
