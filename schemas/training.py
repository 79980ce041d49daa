"""The `encoding`, `split`, `model` and `train` sections of a spec, which do not affect the feature table."""

from datetime import date
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, ConfigDict, Field, NonNegativeInt, PositiveInt, field_validator, model_validator

from schemas.base import NameList, StrictConfig
from schemas.timing import Duration, parse_duration

UnitFraction = Annotated[float, Field(ge=0, le=1)]
LearningRate = Annotated[float, Field(gt=0, allow_inf_nan=False)]
Penalty = Annotated[float, Field(ge=0, allow_inf_nan=False)]
TargetKind = Literal["binary", "numeric"]


class EncodingConfig(StrictConfig):
    """How feature values become model inputs. The encoder is fitted on training rows and saved in the bundle."""

    min_count: PositiveInt = 5
    """Ids with fewer occurrences in the training rows use the out-of-vocabulary embedding."""
    max_ids: PositiveInt = 5_000_000
    """The maximum vocabulary size of a column. The most frequent ids are retained."""
    buckets: PositiveInt | None = None
    """Hash ids into this many buckets instead of building a vocabulary."""
    signed: bool = False
    """With `buckets`: also hash each id to a sign, so that collisions tend to cancel."""
    transform: Literal["none", "log", "log_squared"] = "none"
    """The transform that is applied to a number before scaling."""
    scale: Literal["bins", "standard", "minmax"] = "bins"
    """`bins` interpolates the embeddings of the two nearest quantile edges. The others scale one embedding."""
    bins: int = Field(default=8, ge=2, le=10_000)
    """The number of quantile bins for `scale: bins`."""


class SplitConfig(StrictConfig):
    method: Literal["time", "random", "kfold"] = "time"
    """`random` and `kfold` never split a page, and reject a model that reads label-dependent inputs."""
    fractions: tuple[UnitFraction, UnitFraction, UnitFraction] | None = None
    """The training, validation and test fractions of the labelled rows. Default: 0.8, 0.1, 0.1."""
    valid_from: date | None = None
    """The first day of the validation split. Use it with `test_from`, instead of `fractions`."""
    test_from: date | None = None
    """The first day of the test split."""
    folds: int = Field(default=5, ge=2)
    """For `kfold`: the number of folds."""
    fold: NonNegativeInt = 0
    """For `kfold`: the 0-based test fold. `fractions` divides the other rows between training and validation."""

    @property
    def effective_fractions(self) -> tuple[float, float, float]:
        """`fractions`, or its default if it is unset."""
        return self.fractions or (0.8, 0.1, 0.1)

    @model_validator(mode="after")
    def _validate_options(self) -> Self:
        if abs(sum(self.effective_fractions) - 1) > 1e-6 or not self.effective_fractions[0]:
            raise ValueError("`fractions` must sum to 1, and the training fraction must be positive.")
        if (self.valid_from is None) != (self.test_from is None):
            raise ValueError("set both `valid_from` and `test_from`, or neither.")
        if self.valid_from and self.test_from and self.valid_from > self.test_from:
            raise ValueError("`valid_from` must not be later than `test_from`.")
        if self.valid_from and (self.fractions or self.method != "time"):
            raise ValueError(
                "`valid_from` and `test_from` require `method: time` and no `fractions`. Replace the entire section, "
                "as in --set 'split={valid_from: 2015-05-10, test_from: 2015-05-12}'."
            )
        if self.method != "kfold" and (self.folds, self.fold) != (5, 0):
            raise ValueError("`folds` and `fold` require `method: kfold`.")
        if self.fold >= self.folds:
            raise ValueError(f"`fold` is 0-based, so it must be less than `folds` ({self.folds}).")
        return self


class TargetConfig(StrictConfig):
    """An outcome that the network learns beside the click."""

    name: str
    """An entry of `impressions.outcomes`."""
    weight: float = Field(default=1.0, gt=0, allow_inf_nan=False)
    """The weight of its loss, relative to the click's."""
    after_click: bool = False
    """The outcome requires a click, so it is modelled as p(click) times its mean given a click."""
    kind: TargetKind | None = None
    """Default: `binary` if every value in the training rows is 0 or 1, and otherwise `numeric`."""
    auxiliary: bool = False
    """Use it only as a training loss. It has no output, and scoring does not compute it."""


def _normalize_targets(targets: Any) -> Any:
    targets = [targets] if isinstance(targets, str | dict) else targets
    if not isinstance(targets, list | tuple):
        return targets
    return [{"name": target} if isinstance(target, str) else target for target in targets]


TargetList = Annotated[
    list[TargetConfig],
    BeforeValidator(_normalize_targets, json_schema_input_type=str | TargetConfig | list[str | TargetConfig]),
]


class ModelConfig(StrictConfig):
    """The model and its inputs. Any other key is a hyperparameter of that model."""

    model_config = ConfigDict(extra="allow")

    name: str = "blend"
    features: NameList | None = None
    """The features or individual columns that the model reads, for the row and its context items. Default: all."""
    contexts: NameList | None = None
    """The contexts that the model reads, if it supports contexts. Default: all."""
    targets: TargetList | None = None
    """The outcomes that the model also learns, if it supports targets. Default: all for mmoe and ple, else none."""

    @field_validator("targets")
    @classmethod
    def _reject_duplicate_targets(cls, targets: list[TargetConfig] | None) -> list[TargetConfig] | None:
        names = [target.name for target in targets or ()]
        if duplicate_names := [name for name in names if names.count(name) > 1]:
            raise ValueError(f"'{duplicate_names[0]}' is listed twice. Remove one entry.")
        return targets

    @property
    def hyperparameters(self) -> dict[str, Any]:
        return dict(self.model_extra or {})


class TrainConfig(StrictConfig):
    seed: int = Field(default=0, ge=0, lt=2**63)
    epochs: PositiveInt = 10
    """The maximum number of epochs."""
    patience: PositiveInt = 3
    """Stop after this many consecutive validations without an improvement in logloss."""
    stop_on_regression: bool = False
    """After the first epoch, also stop a neural model at a validation that is significantly worse than the best."""
    checks_per_epoch: PositiveInt | None = None
    """The number of validations per epoch. Default: up to 4, at least 50 steps apart."""
    valid_rows: PositiveInt = 1_000_000
    """The approximate maximum size of the fixed validation sample for early stopping and calibration."""
    negative_rate: float = Field(default=1.0, gt=0, le=1)
    """The fraction of negative rows that each epoch samples. Scores are corrected for the downsampling."""
    half_life: Duration | None = None
    """A training row's weight halves with each such duration between it and the last training row."""
    batch_size: PositiveInt | None = None
    """The global batch size across all workers. Default: 64 to 4096, depending on the number of training rows."""
    learning_rate: LearningRate = 0.001
    """The learning rate of Adam, for the dense network."""
    embedding_learning_rate: LearningRate = 0.02
    """The learning rate of row-wise Adagrad or FTRL, for the embedding table."""
    decay: float = Field(default=1.0, gt=0, le=1)
    """Both learning rates decay exponentially by this factor per epoch."""
    l2: Penalty = 0.0
    """The L2 penalty on the dense network's weight matrices, relative to the mean loss."""
    embedding_l2: Penalty = 0.0
    """The L2 penalty on each embedding row in the batch, relative to the summed loss."""
    averaging: PositiveInt = 100
    """The saved dense weights are a moving average over about this many steps. 1 disables averaging."""
    precision: Literal["auto", "fp32", "bf16"] = "auto"
    """`auto` selects bf16 if the device supports it natively. Weights and scoring always use fp32."""
    device: Literal["auto", "cpu", "cuda"] = "auto"
    threads: int | None = Field(default=None, ge=1, le=1_024)
    """The number of CPU threads of each worker. Default: the available cores, divided among the host's workers."""
    compile: bool = False
    """Compile the network with `torch.compile`. Intended for GPUs; requires a C++ compiler."""
    graphs: bool = False
    """Capture and replay training steps as CUDA graphs. Applies only to single-worker training."""
    checkpoint_steps: PositiveInt = 5_000
    """The checkpoint interval in steps. A checkpoint is also written at each validation."""
    reader: Literal["arrow", "petastorm"] = "arrow"

    @field_validator("half_life")
    @classmethod
    def _require_positive_half_life(cls, half_life: str | None) -> str | None:
        if half_life and not parse_duration(half_life):
            raise ValueError(f"'{half_life}' is not positive. Use a duration such as 7d, or null for no decay.")
        return half_life
