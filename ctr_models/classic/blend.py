"""`blend`: a weighted mean of the logits of several models, each stored as a nested bundle."""

from typing import Annotated, Any

import numpy as np
from pydantic import BeforeValidator, Field

from ctr_models.bundle import load_bundle, read_bundle_info, verify_bundle
from ctr_models.classic.default_members import list_default_members, scale_member
from ctr_models.classic.sampling import sample_validation_rows
from ctr_models.classic.validation import SampleValidator
from ctr_models.common.calibration import fit_logit_correction
from ctr_models.common.progress import logger
from ctr_models.data.row_filter import scan_items
from ctr_models.encoding.feature_selection import FeatureSelection
from ctr_models.inference.blend import BlendPredictor
from ctr_models.training.backend import ModelBackend, get_backend
from ctr_models.training.job import TrainingJob, commit_bundle
from ctr_models.training.target_selection import accepts_targets, reject_targets
from schemas.base import StrictConfig
from schemas.errors import UserError
from schemas.spec import Spec
from schemas.training import ModelConfig, TrainConfig

# The precision of a Gaussian prior centered on uniform weights. It keeps them near uniform when there are few clicks.
_PRIOR_PRECISION = 25.0
_SEED_STRIDE = 1_000_003


def _normalize_member(member: Any) -> Any:
    if isinstance(member, dict) and "name" not in member:
        raise ValueError("each member needs a `name`.")
    return {"name": member} if isinstance(member, str) else member


class MemberConfig(ModelConfig):
    train: TrainConfig = TrainConfig()
    """The member's defaults for the keys that the spec's `train` section does not set."""


class BlendConfig(StrictConfig):
    members: list[Annotated[MemberConfig, BeforeValidator(_normalize_member)]] | None = Field(
        default=None, min_length=1
    )
    """Model names, or sections like `model`. Each reads the blend's features, or the subset that it lists. Default:
    `gbdt`, and a `dcnv2` that reads the history contexts and also learns the outcomes."""


def _apply_train_defaults(train: TrainConfig, defaults: TrainConfig) -> TrainConfig:
    """Fill the unset keys of `train`. If it sets `patience`, no default may stop training sooner than that."""
    excluded_keys = {"stop_on_regression"} if "patience" in train.model_fields_set else set()
    default_values = defaults.model_dump(exclude=excluded_keys, exclude_unset=True)
    return TrainConfig.model_validate(default_values | train.model_dump(exclude_unset=True))


def list_members(spec: Spec) -> list[MemberConfig]:
    members = BlendConfig.from_dict(spec.model.hyperparameters, "model").members
    return members or list(map(MemberConfig.model_validate, list_default_members(spec)))


def make_member_specs(spec: Spec) -> list[Spec]:
    """Return one spec per member. Each has a different seed, so listing a model twice averages two runs."""
    member_specs = []
    for index, member_config in enumerate(list_members(spec)):
        member = ModelConfig.model_validate(member_config.model_dump(exclude={"train"}, exclude_unset=True))
        blend_columns = FeatureSelection.from_spec(spec, with_contexts=False).columns
        member_features = FeatureSelection.from_spec(spec.model_copy(update={"model": member}), with_contexts=False)
        inherited = {
            "features": [column.name for column in member_features.columns if column in blend_columns],
            "contexts": spec.model.contexts if member.contexts is None else member.contexts,
        }
        if spec.model.targets is not None and accepts_targets(member.name):
            member = member.model_copy(update={"targets": spec.model.targets})
        train = _apply_train_defaults(spec.train, member_config.train)
        train = train.model_copy(update={"seed": (train.seed + index * _SEED_STRIDE) % 2**63})
        member_specs.append(spec.model_copy(update={"model": member.model_copy(update=inherited), "train": train}))
    return member_specs


def _get_member_directory(bundle: str, number: int) -> str:
    return f"{bundle}/members/{number}"


def _can_continue(predecessor: str, member_spec: Spec) -> bool:
    """Whether the bundle `predecessor` is intact, and has the model of `member_spec`."""
    if not get_backend(member_spec.model.name).supports_warm_start:
        return False
    try:
        info = read_bundle_info(predecessor)
        verify_bundle(predecessor, info, for_warm_start=True)
    except UserError as error:
        logger.warning("Training the member %s from scratch: %s", member_spec.model.name, error)
        return False
    return ModelConfig.model_validate(info.spec["model"]).model_dump() == member_spec.model.model_dump()


def fit_blend_weights(logits: np.ndarray, labels: np.ndarray, row_weights: np.ndarray | None = None) -> np.ndarray:
    """Fit a non-negative logistic regression on `logits` [members, rows]. Return its weights, normalized to sum 1."""
    uniform_weights = np.full(len(logits), 1 / len(logits))
    inputs = np.vstack([logits, np.ones(len(labels))])  # The last input is for the bias.
    bounds = [(-weight, None) for weight in uniform_weights] + [(None, None)]
    deltas = fit_logit_correction(
        uniform_weights @ logits, inputs, labels, _PRIOR_PRECISION, row_weights, bounds=bounds
    )
    weights = uniform_weights + deltas[:-1]
    return weights / weights.sum() if weights.any() else uniform_weights


class BlendBackend(ModelBackend):
    """A weighted mean of other models' logits, with the weights fitted on validation rows."""

    Config = BlendConfig
    supports_warm_start = True

    def validate_spec(self, spec: Spec) -> None:
        member_specs = make_member_specs(spec)
        if not any(member_spec.model.targets for member_spec in member_specs):
            reject_targets(spec)
        for member_spec in member_specs:
            try:
                get_backend(member_spec.model.name).validate_spec(member_spec)
            except UserError as error:
                raise UserError(f"In the blend's member {member_spec.model.name}: {error}") from None

    def make_child_jobs(self, job: TrainingJob) -> list[TrainingJob]:
        """With a warm start, a member that can continue from its predecessor trains on the new rows only."""
        if job.warm_start and (model := read_bundle_info(job.warm_start).model) != job.spec.model.name:
            raise UserError(f"A blend can only continue from a blend, and {job.warm_start} is {model}.")
        full_splits = job.splits.model_copy(update={"train": job.splits.window or job.splits.train, "window": None})
        full_job = job.model_copy(update={"splits": full_splits, "warm_start": None})
        child_jobs = []
        for number, spec in enumerate(make_member_specs(job.spec), 1):
            child_job = full_job.model_copy(update={"spec": spec, "output": _get_member_directory(job.output, number)})
            if job.warm_start and _can_continue(predecessor := _get_member_directory(job.warm_start, number), spec):
                child_job = child_job.model_copy(update={"splits": job.splits, "warm_start": predecessor})
            child_jobs.append(child_job if job.spec.model.hyperparameters.get("members") else scale_member(child_job))
        return child_jobs

    def train_model(self, job: TrainingJob) -> None:
        member_count = len(make_member_specs(job.spec))
        members = [load_bundle(_get_member_directory(job.output, number)) for number in range(1, member_count + 1)]
        unweighted_blend = BlendPredictor(members, np.empty(0))
        valid = sample_validation_rows(job, unweighted_blend.columns)
        validator = SampleValidator(valid, negative_rate=1)
        items = scan_items(job.manifest, unweighted_blend.item_columns)
        member_logits = unweighted_blend.bind_member_items(items)(valid.rows)
        weights = fit_blend_weights(member_logits, valid.labels, valid.weights)
        validator.record_logits(1, weights @ member_logits)
        member_directories = {
            f"{number}. {member.info.model}": member.path.removeprefix(f"{job.output}/")
            for number, member in enumerate(members, 1)
        }
        descriptions = (f"{member.info.model} {weight:.2f}" for member, weight in zip(members, weights, strict=True))
        logger.info("Blend weights: %s", ", ".join(descriptions))
        result = validator.make_result(members[0].info.train, parts=member_directories, shares=weights.tolist())
        result.seconds += sum(member.info.seconds for member in members)
        commit_bundle(job, result)
