"""A bundle is a trained model on disk, as safetensors and JSON. It is complete once `bundle.json` exists."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from datetime import datetime
from os import PathLike
from pkgutil import resolve_name
from typing import Any

import numpy as np
import pyarrow as pa
from pydantic import BaseModel, ValidationError

from ctr_models.common import files
from ctr_models.common.calibration import Calibrator
from ctr_models.common.checksums import make_damage_error, verify_files, verify_record
from ctr_models.common.model_registry import CLASSIC_PREDICTORS, NETWORK_PREDICTOR
from ctr_models.data.splits import Splits
from ctr_models.data.targets import SCORE_COLUMN, Target
from ctr_models.encoding.stacking import share_stacks
from ctr_models.encoding.validation import ColumnFormat, validate_columns
from schemas.base import VersionedRecord
from schemas.errors import UserError
from schemas.manifest import VERSION_COLUMN

# Files in the bundle's directory.
LINEAR_WEIGHTS_FILE = "linear.safetensors"
TREES_FILE = "trees.txt"
TREE_INPUTS_FILE = "inputs.json"
_ENCODER_FILES = ("encoder.json", "vocabularies.safetensors")
_TOP_LEVEL_FILES = (*_ENCODER_FILES, LINEAR_WEIGHTS_FILE, TREES_FILE, TREE_INPUTS_FILE)
# Files in a network's checkpoint directory, `details["weights"]`. Scoring reads only the first.
SCORING_WEIGHTS_FILE = "network.safetensors"
TRAINING_WEIGHTS_FILE = "current.safetensors"
OPTIMIZER_STATE_FILE = "adam.safetensors"

_WARM_UP_ROW_COUNTS = (2, 512)  # Small and large batches use different kernels.

# Maps N feature rows to logits or probabilities [N].
PredictFunction = Callable[[pa.Table], np.ndarray]
# Maps N feature rows to the arrays [N] of `Scorer.score_targets`.
PredictTargetsFunction = Callable[[pa.Table], dict[str, np.ndarray]]


class RunPaths:
    """The layout of a training run's directory, which becomes the bundle when the run finishes."""

    def __init__(self, root: str) -> None:
        self.root = root
        self.record_file = f"{root}/bundle.json"
        # The parent of the checkpoint directories. A finished run keeps only the best checkpoint.
        self.weights_directory = f"{root}/weights"
        # Temporary files, which are removed when the run finishes.
        self.work_directory = f"{root}/work"
        self.job_file = f"{self.work_directory}/job.json"
        self.error_file = f"{self.work_directory}/refusal.txt"  # The message of a worker's `UserError`.


class ValidationResult(BaseModel):
    """One point of the learning curve. The validation metrics use calibrated scores, and are None if undefined."""

    step: int
    epoch: float
    train_loss: float | None  # The mean since the previous validation, after negative downsampling.
    valid_logloss: float | None
    valid_auc: float | None
    seconds: float | None = None  # From the start of training to the end of this validation.


class LabelCounts(BaseModel):
    rows: int
    clicks: int


class TrainingResult(BaseModel):
    """The part of `bundle.json` that a backend reports."""

    calibrator: Calibrator
    targets: list[Target] = []  # In the order of the network's heads. A blend's members record their own.
    train: LabelCounts  # Before negative downsampling.
    valid: LabelCounts
    seconds: float
    curve: list[ValidationResult] = []
    best_step: int | None = None
    details: dict[str, Any] = {}  # Backend-specific, such as the checkpoint directory and the batch size.

    @property
    def best_validation(self) -> ValidationResult | None:
        """The point of the learning curve whose weights the bundle has. None without a curve."""
        return next((result for result in self.curve if result.step == self.best_step), None)


class BundleInfo(VersionedRecord, TrainingResult):
    """The content of `bundle.json`."""

    model: str
    spec: dict[str, Any]  # The output of `Spec.to_dict`.
    # The feature table's location, definition hash and version.
    table: str
    definition: str
    version: int
    splits: Splits
    warm_start: str | None
    created: datetime
    checksums: dict[str, str] = {}  # By path relative to the bundle. Empty in bundles written without checksums.


class Predictor(ABC):
    """A loaded model. Its logits are neither calibrated nor corrected for `train.negative_rate`."""

    row_formats: dict[str, ColumnFormat]  # The feature-table columns that it reads.
    item_formats: dict[str, ColumnFormat]  # The item-table columns that it reads; empty if it uses no contexts.
    targets: Sequence[Target] = ()  # The targets that it outputs beside the click.

    @property
    def columns(self) -> list[str]:
        return list(self.row_formats)

    @property
    def item_columns(self) -> list[str]:
        return list(self.item_formats)

    @abstractmethod
    def bind_items(self, items: Iterable[pa.Table]) -> PredictFunction:
        """Return a function that computes the logits of rows whose contexts reference `items`."""

    def bind_target_items(self, items: Iterable[pa.Table]) -> PredictFunction:
        """Like `bind_items`, but the function returns [1 + targets, N]: the logits, then each `predict_values`."""
        compute_logits = self.bind_items(items)
        return lambda rows: compute_logits(rows)[None]


class Scorer:
    """A loaded bundle, which computes calibrated click probabilities, and the predictions of any other targets."""

    def __init__(self, path: str, info: BundleInfo, model: Predictor) -> None:
        self.path, self.info, self.model = path, info, model

    @property
    def targets(self) -> list[Target]:
        """The targets that the model outputs beside the click."""
        return list(self.model.targets)

    @property
    def target_names(self) -> list[str]:
        return [target.name for target in self.model.targets]

    def score(self, rows: pa.Table, items: pa.Table | None = None) -> np.ndarray:
        """Return the float64 click probabilities [N] of N feature-table `rows`.

        `items` contains the item versions that the rows' contexts reference. Only models with contexts need it.
        Raises `UserError` if a column or item version is missing, or a column is not as a feature table stores it.
        """
        return self.with_items([] if items is None else [items])(rows)

    def with_items(self, items: Iterable[pa.Table], validate: bool = True) -> PredictFunction:
        """Encode `items` once, and return a function that scores rows as `score` does.

        `validate=False` skips the checks of the columns, for callers that read or compute the features themselves.
        """
        compute_logits = self._bind_items(self.model.bind_items, items, validate, empty_shape=(0,))
        return lambda rows: self.info.calibrator.predict_probabilities(compute_logits(rows))

    def score_targets(self, rows: pa.Table, items: pa.Table | None = None) -> dict[str, np.ndarray]:
        """Like `score`, but return the click probabilities under "score", and each target's predictions under its name.

        A prediction is the probability of a binary outcome, or the expected value of a numeric one, per impression.
        """
        return self.bind_target_items([] if items is None else [items])(rows)

    def bind_target_items(self, items: Iterable[pa.Table], validate: bool = True) -> PredictTargetsFunction:
        """Like `with_items`, but return a function that scores rows as `score_targets` does."""
        targets = self.model.targets
        compute_outputs = self._bind_items(self.model.bind_target_items, items, validate, (1 + len(targets), 0))

        def score_rows(rows: pa.Table) -> dict[str, np.ndarray]:
            logits, *target_values = compute_outputs(rows)
            scores = self.info.calibrator.predict_probabilities(logits)
            return {SCORE_COLUMN: scores} | {
                target.name: scores * values if target.after_click else values
                for target, values in zip(targets, target_values, strict=True)
            }

        return score_rows

    def _bind_items(
        self,
        bind: Callable[[Iterable[pa.Table]], PredictFunction],
        items: Iterable[pa.Table],
        validate: bool,
        empty_shape: tuple[int, ...],
    ) -> PredictFunction:
        """Wrap the result of `bind` with the column checks. For no rows, it returns an array of `empty_shape`."""
        if validate and self.model.item_formats:
            items = map(self._validate_items, items)
        predict = bind(items)

        def predict_rows(rows: pa.Table) -> np.ndarray:
            with share_stacks(rows):
                if validate:
                    validate_columns(rows, self.model.row_formats, "rows")
                return predict(rows) if len(rows) else np.empty(empty_shape)

        return predict_rows

    def _validate_items(self, items: pa.Table) -> pa.Table:
        validate_columns(items, {VERSION_COLUMN: "int64 hashes", **self.model.item_formats}, "items")
        return items


def load_bundle(path: str | PathLike[str], *, single_threaded: bool = False) -> Scorer:
    """Load the bundle at a local path or an s3:// URL. Raise `UserError` if it is missing or damaged.

    With `single_threaded`, the model stays on the CPU and every call runs on the calling thread alone, as a server
    with its own threads or forked workers needs. Loading then also compiles the kernels. By default, the model uses a
    GPU if there is one, and all cores for many rows.
    """
    path, info = files.normalize_location(path), read_bundle_info(path)
    verify_bundle(path, info)
    load_predictor = resolve_name(CLASSIC_PREDICTORS.get(info.model, NETWORK_PREDICTOR))
    try:
        scorer = Scorer(path, info, load_predictor(path, single_threaded))
    except FileNotFoundError as error:
        raise make_damage_error(path, f"lacks a file ({error})") from None
    if single_threaded:
        _compile_kernels(scorer)
    return scorer


def _compile_kernels(scorer: Scorer) -> None:
    """Score rows of missing values, so that no later call waits for Numba."""
    score_rows = scorer.with_items([], validate=False)
    for row_count in _WARM_UP_ROW_COUNTS:
        score_rows(pa.table(dict.fromkeys(scorer.model.columns, pa.nulls(row_count))))


def read_bundle_info(path: str | PathLike[str]) -> BundleInfo:
    """Read `bundle.json`, without importing torch. Raise `UserError` if it is missing or damaged."""
    record_file = RunPaths(files.normalize_location(path)).record_file
    if not files.exists(record_file):
        raise UserError(
            f"There is no finished model at {path}: {record_file} is missing. "
            "Run `clickmill train`, and pass the directory that it prints."
        )
    content = files.read_bytes(record_file)
    verify_record(content, record_file, BundleInfo.FORMAT_VERSION)
    try:
        return BundleInfo.from_json(content, record_file)
    except ValidationError as error:
        raise make_damage_error(record_file, f"has an invalid field `{error.errors()[0]['loc'][0]}`") from None


def verify_bundle(path: str, info: BundleInfo, for_warm_start: bool = False) -> None:
    """Raise `UserError` if a file that scoring, or a warm start, reads is missing or damaged."""
    names = set(info.checksums or list_model_files(path, info))
    if checkpoint := info.details.get("weights"):
        names |= {*_ENCODER_FILES, f"{checkpoint}/{SCORING_WEIGHTS_FILE}"}
        warm_start_names = {f"{checkpoint}/{name}" for name in (TRAINING_WEIGHTS_FILE, OPTIMIZER_STATE_FILE)}
        names = names | warm_start_names if for_warm_start else names - warm_start_names
    verify_files(path, sorted(names), info.checksums)


def list_scoring_files(path: str) -> list[str]:
    """List the files that `load_bundle` reads, with those of nested bundles."""
    info = read_bundle_info(path)
    names = {RunPaths(path).record_file.removeprefix(f"{path}/"), *list_model_files(path, info)}
    names = {name for name in names if not name.endswith((TRAINING_WEIGHTS_FILE, OPTIMIZER_STATE_FILE))}
    for directory in info.details.get("parts", {}).values():
        names |= {f"{directory}/{name}" for name in list_scoring_files(f"{path}/{directory}")}
    return sorted(names)


def list_model_files(path: str, result: TrainingResult) -> list[str]:
    """List the files that loading or a warm start reads. A nested bundle is represented by its `bundle.json`."""
    checkpoint, nested_bundles = result.details.get("weights"), result.details.get("parts", {})
    names = [
        name
        for name in files.list_files(path)
        if name in _TOP_LEVEL_FILES
        or (checkpoint and name.startswith(f"{checkpoint}/") and name.endswith(".safetensors"))
    ]
    return sorted(names) + [RunPaths(directory).record_file for directory in nested_bundles.values()]
