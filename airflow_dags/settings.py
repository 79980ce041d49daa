"""The schema of a pipeline's YAML file. docs/airflow.md describes each key."""

import os
from datetime import date
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from schemas.base import StrictConfig
from schemas.credentials import check_no_credentials
from schemas.errors import UserError
from schemas.loading import list_builtin_specs, parse_yaml

TaskName = Literal["wait", "features", "train", "gate", "export", "score"]


class TrainTaskConfig(StrictConfig):
    workers: PositiveInt = 1
    hosts: str | None = None
    """The value of --hosts, such as gpu1:4,gpu2:4."""
    on_spark: bool = False
    """Submit the step to Spark, and train on its executors."""
    launcher: list[str] = []
    """A command prefix, such as [srun, --gpus=4]. In it, `{command}` is replaced by the shell-quoted command."""

    @model_validator(mode="after")
    def _check_exclusive_options(self) -> Self:
        if self.on_spark and (self.hosts or self.launcher):
            raise ValueError("`on_spark` cannot be combined with `hosts` or `launcher`.")
        return self


class ScoreTaskConfig(StrictConfig):
    """In both paths, `{day}` is the refreshed day and `{next_day}` the one after it."""

    input: str
    output: str


class PipelineConfig(StrictConfig):
    name: Annotated[str, Field(pattern=r"^[A-Za-z0-9][\w-]*$")]
    """The DAGs are NAME_daily and NAME_weekly."""
    spec: str
    data: str
    store: str
    overrides: list[str] = Field(default=[], alias="set")
    marker: str | None = None
    """The value of `clickmill arrived --marker`."""
    daily: str = "0 0 * * *"
    """The cron schedule, in UTC, of the run that waits for the previous day and refreshes it."""
    weekly: str | None = "0 12 * * 1"
    """The cron schedule of training from scratch through the previous day. Null disables the weekly DAG."""
    start: date | None = None
    """The first day to catch up, one run at a time. By default the first run refreshes yesterday."""
    end: date | None = None
    spark: dict[str, Any] = {}
    """Arguments of SparkSubmitOperator, such as conn_id, conf and packages."""
    train: TrainTaskConfig = TrainTaskConfig()
    export: str | None = None
    """The directory to which the daily DAG exports the champion after its gate."""
    score: ScoreTaskConfig | None = None
    retries: NonNegativeInt = 2
    retry_minutes: NonNegativeFloat = 10
    wait_hours: PositiveFloat = 12
    step_hours: PositiveFloat = 6
    on_failure: Annotated[str, Field(pattern=r"^[\w.]+:[\w.]+$")] | None = None
    """module:function, called with Airflow's context when a task has failed with no retry left."""
    tasks: dict[TaskName, dict[str, Any]] = {}
    """Additional operator arguments by task, such as queue, pool and executor_config."""


def load_pipeline(file: Path) -> PipelineConfig:
    """Parse `file`, and resolve relative paths against its directory. `name` defaults to the file's stem."""
    raw_config = parse_yaml(file.read_bytes(), str(file))
    if not isinstance(raw_config, dict):
        raise UserError(f"{file} is not a pipeline: expected a mapping with the keys `spec`, `data` and `store`.")
    check_no_credentials({key: raw_config.get(key) for key in ("spec", "data", "store", "export", "score")})
    pipeline = PipelineConfig.from_dict({"name": file.stem} | raw_config, str(file))

    def resolve_path(path: str) -> str:
        return path if "://" in path else os.path.abspath(file.parent / os.path.expanduser(path))

    return pipeline.model_copy(
        update={
            "spec": pipeline.spec if pipeline.spec in list_builtin_specs() else resolve_path(pipeline.spec),
            "data": resolve_path(pipeline.data),
            "store": resolve_path(pipeline.store),
            "export": pipeline.export and resolve_path(pipeline.export),
            "score": pipeline.score and ScoreTaskConfig(**{key: resolve_path(path) for key, path in pipeline.score}),
        }
    )
