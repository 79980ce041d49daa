"""Builds the daily and the weekly DAG of a pipeline: day >> wait >> features >> train >> gate >> [export, score]."""

from datetime import UTC, date, datetime, time, timedelta
from functools import partial
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

from airflow.providers.standard.operators.empty import EmptyOperator
from airflow.sdk import DAG, BaseOperator, Context, CronDataIntervalTimetable, CronTriggerTimetable, chain

from airflow_dags.operators import (
    DAY_TASK_ID,
    ArgumentBuilder,
    ArrivalSensor,
    CommandOperator,
    SelectDayOperator,
    SparkJobOperator,
)
from airflow_dags.settings import PipelineConfig, ScoreTaskConfig, TaskName, load_pipeline

_ONE_DAY = timedelta(days=1)
_POKE_INTERVAL_SECONDS = 300


def make_dags(file: str | Path) -> list[DAG]:
    """Return the daily DAG and, unless `weekly` is null, the weekly DAG of the YAML pipeline `file`.

    Call this from a module in Airflow's DAG directory. Raises `UserError` if the file is invalid.
    """
    pipeline = load_pipeline(Path(file))
    return [_make_dag(pipeline, full) for full in ([False, True] if pipeline.weekly else [False])]


def _make_dag(pipeline: PipelineConfig, full: bool) -> DAG:
    """Return the weekly DAG, which runs `refresh --full`, if `full` is set, and otherwise the daily DAG."""
    # With both timetables, the logical date is the day before the run, which is the day to refresh.
    weekly_schedule = full and CronTriggerTimetable(str(pipeline.weekly), timezone="UTC", interval=_ONE_DAY)
    with DAG(
        f"{pipeline.name}_{'weekly' if full else 'daily'}",
        description="Retrain from scratch and gate" if full else "Train on the new day and gate",
        schedule=weekly_schedule or CronDataIntervalTimetable(pipeline.daily, timezone="UTC"),
        start_date=datetime.combine(pipeline.start, time.min, UTC) if pipeline.start else None,
        end_date=datetime.combine(pipeline.end, time(23, 59), UTC) if pipeline.end else None,
        catchup=pipeline.start is not None and not full,
        max_active_runs=1,
        tags=["clickmill"],
        default_args={
            "retries": pipeline.retries,
            "retry_delay": timedelta(minutes=pipeline.retry_minutes),
            "execution_timeout": timedelta(hours=pipeline.step_hours),
            "on_failure_callback": partial(_report_failure, pipeline.on_failure),
        },
    ) as dag:
        factory = _TaskFactory(pipeline, full)
        features = factory.make_spark_task("features", "refresh", factory.make_step_arguments("features"))
        gate = factory.make_refresh_task("gate", factory.make_step_arguments("gate"))
        day = SelectDayOperator(task_id=DAY_TASK_ID)
        chain(day, factory.make_wait_task(), features, factory.make_train_task(), gate)
        champion_tasks = []
        if pipeline.export and not full:
            champion_tasks.append(factory.make_export_task(pipeline.export))
        if pipeline.score and not full:
            champion_tasks.append(factory.make_score_task(pipeline.score))
        if champion_tasks:
            gate >> champion_tasks
            # A run takes its state from its leaf tasks, so their success alone would hide a failed refresh.
            [gate, *champion_tasks] >> EmptyOperator(task_id="done")
    return dag


def _report_failure(callback_name: str | None, context: Context) -> None:
    context["task"].log.error("%s failed with no retry left: %s", context["ti"].task_id, context.get("exception"))
    if callback_name:
        resolve_name(callback_name)(context)


class _TaskFactory:
    def __init__(self, pipeline: PipelineConfig, full: bool) -> None:
        self._pipeline, self._full = pipeline, full
        overrides = [f"--set={override}" for override in pipeline.overrides]
        self._export_arguments = [pipeline.spec, *overrides, f"--store={pipeline.store}"]
        self._input_arguments = [pipeline.spec, f"--data={pipeline.data}", *overrides]
        self._store_arguments = [*self._input_arguments, f"--store={pipeline.store}"]

    def make_wait_task(self) -> BaseOperator:
        pipeline = self._pipeline
        marker_option = [f"--marker={pipeline.marker}"] if pipeline.marker else []
        # In reschedule mode, the sensor occupies no worker slot between pokes.
        defaults = {
            "mode": "reschedule",
            "poke_interval": _POKE_INTERVAL_SECONDS,
            "timeout": 3600 * pipeline.wait_hours,
        }
        return ArrivalSensor(
            command_name="arrived",
            build_arguments=lambda day: [*self._input_arguments, f"--date={day}", *marker_option],
            **self._get_task_kwargs("wait", defaults),
        )

    def make_train_task(self) -> BaseOperator:
        config = self._pipeline.train
        options = [f"--workers={config.workers}", *([f"--hosts={config.hosts}"] if config.hosts else [])]
        if config.on_spark:
            return self.make_spark_task("train", "refresh", self.make_step_arguments("train", *options, "--on-spark"))
        return self.make_refresh_task("train", self.make_step_arguments("train", *options), launcher=config.launcher)

    def make_export_task(self, output_directory: str) -> BaseOperator:
        arguments = [*self._export_arguments, f"--output={output_directory}"]
        # Yesterday's export goes stale, so the champion is exported even if the refresh has failed.
        return self.make_spark_task("export", "export", lambda _: arguments, trigger_rule="all_done")

    def make_score_task(self, config: ScoreTaskConfig) -> BaseOperator:
        def build_arguments(day: date) -> list[str]:
            options = [f"--input={config.input}", f"--output={config.output}"]
            options = [
                option.replace("{day}", str(day)).replace("{next_day}", str(day + _ONE_DAY)) for option in options
            ]
            return [*self._store_arguments, *options]

        # The champion scores even if the refresh has failed.
        return self.make_spark_task("score", "score", build_arguments, trigger_rule="all_done")

    def make_step_arguments(self, step: str, *options: str) -> ArgumentBuilder:
        full_option = ["--full"] if self._full else []
        return lambda day: [*self._store_arguments, f"--date={day}", f"--step={step}", *options, *full_option]

    def make_refresh_task(self, task_id: TaskName, build_arguments: ArgumentBuilder, **defaults: Any) -> BaseOperator:
        kwargs = self._get_task_kwargs(task_id, defaults)
        return CommandOperator(command_name="refresh", build_arguments=build_arguments, **kwargs)

    def make_spark_task(
        self, task_id: TaskName, command_name: str, build_arguments: ArgumentBuilder, **defaults: Any
    ) -> BaseOperator:
        kwargs = self._get_task_kwargs(task_id, self._pipeline.spark | defaults)
        return SparkJobOperator(command_name=command_name, build_arguments=build_arguments, **kwargs)

    def _get_task_kwargs(self, task_id: TaskName, defaults: dict[str, Any]) -> dict[str, Any]:
        """Return `defaults`, overridden by the pipeline's `tasks` entry for `task_id`."""
        return defaults | self._pipeline.tasks.get(task_id, {}) | {"task_id": task_id}
