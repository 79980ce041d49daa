"""Functions that run in the tests' Airflow process. Airflow is imported only after its environment is set."""

import os
import sys
from dataclasses import dataclass
from pathlib import Path

_failures = []


@dataclass
class DagRunResult:
    state: str
    task_states: dict  # By task id.
    try_counts: dict  # By task id.
    failures: list  # The (task id, error message) of each call of the failure callback.


def initialize_airflow(environment):
    os.environ |= environment
    from airflow.utils.db import initdb

    initdb()


def record_failure(context):
    _failures.append((context["ti"].task_id, str(context["exception"])))


def run_dag(dag_id, logical_date, skipped_tasks):
    """Run the DAG once. Tasks whose ids match the pattern `skipped_tasks` are marked as successful and do not run."""
    _failures.clear()
    dag_run = _load_dag(dag_id).test(logical_date=logical_date, mark_success_pattern=skipped_tasks)
    tasks = dag_run.get_task_instances()
    task_states = {task.task_id: str(task.state) for task in tasks}
    try_counts = {task.task_id: task.try_number for task in tasks}
    return DagRunResult(str(dag_run.state), task_states, try_counts, list(_failures))


def list_planned_runs(dag_id, backfill_start, backfill_end):
    """Return (refresh day, start time) for the next scheduled run, and then for each run of the backfill."""
    from airflow.sdk import timezone
    from airflow.serialization.serialized_objects import DagSerialization

    from airflow_dags.operators import get_refresh_day

    dag = DagSerialization.deserialize_dag(DagSerialization.serialize_dag(_load_dag(dag_id)))
    scheduled_run = dag.next_dagrun_info(last_automated_run_info=None)
    backfill_runs = dag.iter_dagrun_infos_between(*map(timezone.coerce_datetime, (backfill_start, backfill_end)))
    return [
        (str(get_refresh_day(run.logical_date, run.run_after)), run.run_after.isoformat())
        for run in (scheduled_run, *backfill_runs)
    ]


def describe_dag(dag_id):
    """Return `max_active_runs` and, by task id, the task attributes that the tests check."""
    dag = _load_dag(dag_id)
    attributes = ("retries", "execution_timeout", "queue", "trigger_rule", "upstream_task_ids")
    return dag.max_active_runs, {task.task_id: {name: getattr(task, name) for name in attributes} for task in dag.tasks}


def get_spark_arguments(dag_id, task_id, day):
    """Return the script that a Spark task submits, and its arguments."""
    task = _load_dag(dag_id).get_task(task_id)
    return task.application, task._build_arguments(day)


def get_imported_modules():
    return set(sys.modules)


def _load_dag(dag_id):
    from airflow.dag_processing.dagbag import DagBag

    bag = DagBag(Path(os.environ["AIRFLOW_HOME"], "dags", f"{dag_id.rpartition('_')[0]}.py"))
    assert not bag.import_errors
    return bag.dags[dag_id]
