"""The backend of every `Network` model."""

from ctr_models.common.process_group import ProcessGroup
from ctr_models.embedding.model import ModelDefinition
from ctr_models.embedding.word_vectors import require_word_vectors_file
from ctr_models.training.backend import ModelBackend, validate_features, validate_half_life
from ctr_models.training.job import TrainingJob
from ctr_models.training.preparation import prepare_training_data
from ctr_models.training.target_selection import select_targets
from ctr_models.training.trainer import train_network
from schemas.spec import Spec


class NetworkBackend(ModelBackend):
    supports_distributed = True
    supports_warm_start = True

    def validate_spec(self, spec: Spec) -> None:
        needs = ModelDefinition.from_spec(spec.model).needs
        validate_features(spec, needs.contexts)
        validate_half_life(spec)
        select_targets(spec)
        if needs.word_vectors:
            require_word_vectors_file(needs.word_vectors)

    def prepare_job(self, job: TrainingJob) -> None:
        prepare_training_data(job)

    def train_model(self, job: TrainingJob) -> None:
        train_network(job, ProcessGroup())
