"""The setup that runs once before the workers start: indexing the row groups, and fitting the encoder and targets."""

from ctr_models.bundle import RunPaths, read_bundle_info, verify_bundle
from ctr_models.common import files
from ctr_models.common.records import load_optional_record, save_record
from ctr_models.data.encoder_fitting import fit_encoder
from ctr_models.data.epoch_plan import RowGroupIndex
from ctr_models.data.splits import require_both_labels
from ctr_models.data.targets import Target, fit_targets
from ctr_models.data.weighting import RowWeighting
from ctr_models.embedding.model import ModelDefinition
from ctr_models.encoding.encoder import FeatureEncoder
from ctr_models.encoding.feature_selection import FeatureSelection
from ctr_models.inference.network import get_model_definition
from ctr_models.training.job import TrainingJob
from ctr_models.training.target_selection import select_targets
from schemas.base import VersionedRecord
from schemas.errors import UserError
from schemas.training import TargetConfig


class PreparedRun(VersionedRecord):
    """The content of `work/prepared.json`, which marks the setup as complete."""

    job: str  # The job's `config_hash`.
    train: RowGroupIndex
    valid: RowGroupIndex
    weighting: RowWeighting = RowWeighting()
    targets: list[Target] = []

    @staticmethod
    def get_location(paths: RunPaths) -> str:
        return f"{paths.work_directory}/prepared.json"


def prepare_training_data(job: TrainingJob) -> None:
    """Write the encoder and the `PreparedRun` under `job.output`, unless they exist."""
    # A run that has a checkpoint resumes from it, and no longer reads the warm-start bundle.
    if job.warm_start and not files.list_files(job.paths.weights_directory):
        verify_bundle(job.warm_start, read_bundle_info(job.warm_start), for_warm_start=True)
    location = PreparedRun.get_location(job.paths)
    if prepared := load_optional_record(PreparedRun, location):
        if prepared.job != job.config_hash:
            raise UserError(
                f"{job.output} contains an unfinished run of another job. Delete it, or use another directory."
            )
        return
    definition = ModelDefinition.from_spec(job.spec.model)
    if job.splits.is_random:
        FeatureSelection.from_manifest(job.spec.model, job.manifest, definition.needs.contexts).reject_label_features()
    warm_start_encoder = _load_warm_start_encoder(job.warm_start, definition) if job.warm_start else None
    target_configs = select_targets(job.spec)
    warm_start_targets = _load_warm_start_targets(job.warm_start, target_configs) if job.warm_start else []
    train_index = RowGroupIndex.build(job.manifest, job.splits.train)
    valid_index = RowGroupIndex.build(job.manifest, job.splits.valid)
    require_both_labels(train_index.row_count, train_index.click_count)
    weighting = RowWeighting.fit(job.manifest, job.splits.train, job.spec.train.half_life)
    targets = fit_targets(target_configs, job.manifest, job.splits.train, weighting, warm_start_targets)
    encoder = fit_encoder(
        job.spec, job.manifest, job.splits.train, train_index.row_count, definition.needs, warm_start_encoder
    )
    encoder.save(job.output)
    prepared = PreparedRun(
        job=job.config_hash, train=train_index, valid=valid_index, weighting=weighting, targets=targets
    )
    save_record(location, prepared)


def _load_warm_start_encoder(bundle: str, definition: ModelDefinition) -> FeatureEncoder:
    info = read_bundle_info(bundle)
    if "weights" not in info.details or get_model_definition(info) != definition:
        raise UserError(f"A warm start needs the same model and model settings as {bundle}. Train from scratch.")
    return FeatureEncoder.load(bundle)


def _load_warm_start_targets(bundle: str, configs: list[TargetConfig]) -> list[Target]:
    targets = read_bundle_info(bundle).targets
    if len(configs) != len(targets) or not all(
        (config.name, config.after_click, config.kind or target.kind) == (target.name, target.after_click, target.kind)
        for config, target in zip(configs, targets, strict=True)
    ):
        names = ", ".join(target.name for target in targets) or "none"
        raise UserError(f"A warm start needs the same model.targets as {bundle} ({names}). Train from scratch.")
    return targets
