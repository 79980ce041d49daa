"""DAG structure, schedules and failure handling. A shell command replaces the train step, and Spark never starts."""

from datetime import UTC, date, datetime, timedelta

import pytest

from airflow_dags.settings import load_pipeline
from schemas.errors import UserError
from tests.airflow_dags import airflow_process

REQUIRED_SETTINGS = {"spec": "avito", "data": "/logs", "store": "s3://models/ads"}
ALL_BUT_TRAIN = "wait|features|gate"
MAY_5 = datetime(2015, 5, 5, tzinfo=UTC)


def make_recording_launcher(file):
    """Return a launcher that writes the command's arguments to `file`, one per line, instead of running it."""
    return ["sh", "-c", 'printf "%s\\n" "$@" > "$0"', str(file)]


def test_tasks_are_sequential_with_one_active_run(airflow):
    score = {"input": "in.tsv", "output": "out.csv"}
    airflow.add_pipeline(
        "shape",
        **REQUIRED_SETTINGS,
        export="export",
        score=score,
        step_hours=3,
        tasks={"train": {"queue": "gpu", "retries": 5}},
    )
    max_active_runs, tasks = airflow.call(airflow_process.describe_dag, "shape_daily")
    order = ["day", "wait", "features", "train", "gate", "score"]
    assert max_active_runs == 1
    assert [tasks[name]["upstream_task_ids"] for name in order[1:]] == [{name} for name in order[:-1]]
    assert (tasks["export"]["upstream_task_ids"], tasks["export"]["trigger_rule"]) == ({"gate"}, "all_done")
    assert tasks["done"]["upstream_task_ids"] == {"gate", "export", "score"}
    assert [(tasks[name]["queue"], tasks[name]["retries"]) for name in ("train", "gate")] == [
        ("gpu", 5),
        ("default", 2),
    ]
    assert {task["execution_timeout"] for task in tasks.values()} == {timedelta(hours=3)}
    assert set(airflow.call(airflow_process.describe_dag, "shape_weekly")[1]) == set(order[:-1])
    assert not {"torch", "pyspark", "mlflow", "deltalake", "ctr_models", "jobs"} & airflow.call(
        airflow_process.get_imported_modules
    )


def test_scheduled_manual_and_backfilled_runs_select_the_same_complete_day(airflow, tmp_path):
    airflow.add_pipeline(
        "days",
        **REQUIRED_SETTINGS,
        start=date(2015, 5, 5),
        train={"launcher": make_recording_launcher(tmp_path / "arguments")},
    )
    scheduled, backfilled = airflow.call(airflow_process.list_planned_runs, "days_daily", MAY_5, MAY_5)
    assert scheduled == backfilled == ("2015-05-05", "2015-05-06T00:00:00+00:00")
    weekly_runs = airflow.call(airflow_process.list_planned_runs, "days_weekly", MAY_5, MAY_5 + timedelta(days=14))[1:]
    assert weekly_runs == [("2015-05-10", "2015-05-11T12:00:00+00:00"), ("2015-05-17", "2015-05-18T12:00:00+00:00")]

    def get_day_of_manual_run(logical_date):
        assert airflow.run_dag("days_daily", logical_date, ALL_BUT_TRAIN).state == "success"
        return (tmp_path / "arguments").read_text().partition("--date=")[2][:10]

    assert get_day_of_manual_run(MAY_5 + timedelta(hours=15)) == "2015-05-05"
    before = datetime.now(UTC)
    day_without_date, day_for_today = get_day_of_manual_run(None), get_day_of_manual_run(before)
    assert {day_without_date, day_for_today} <= {
        str(now.date() - timedelta(days=1)) for now in (before, datetime.now(UTC))
    }


@pytest.mark.parametrize("through_shell", [False, True])
def test_settings_reach_the_command_verbatim(airflow, tmp_path, through_shell):
    override = f"exclude.where=Title = '{{{{ ds }}}} $(touch {tmp_path}/ran); `id` \"x\" {{command}}.sh'"
    launcher = make_recording_launcher(tmp_path / "arguments")
    if through_shell:
        launcher = ["sh", "-c", f'printf "%s\\n" {{command}} > {tmp_path}/arguments']
    name = f"text{int(through_shell)}"
    airflow.add_pipeline(name, **REQUIRED_SETTINGS, set=[override], train={"launcher": launcher, "hosts": "a:2,b:2"})
    assert airflow.run_dag(f"{name}_weekly", MAY_5, ALL_BUT_TRAIN).state == "success"
    assert (tmp_path / "arguments").read_text().splitlines() == [
        *("clickmill", "refresh", "avito", "--data=/logs", f"--set={override}", "--store=s3://models/ads"),
        *("--date=2015-05-05", "--step=train", "--workers=1", "--hosts=a:2,b:2", "--full"),
    ]
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(("exit_status", "expected_try_count"), [(1, 3), (2, 1)])
def test_crash_is_retried_and_user_error_is_not(airflow, exit_status, expected_try_count):
    airflow.add_pipeline(
        f"exit{exit_status}", **REQUIRED_SETTINGS, train={"launcher": ["sh", "-c", f"exit {exit_status}"]}
    )
    run = airflow.run_dag(f"exit{exit_status}_daily", MAY_5, "wait|features")
    assert (run.state, run.try_counts["train"], run.task_states["gate"]) == (
        "failed",
        expected_try_count,
        "upstream_failed",
    )
    assert [task for task, _ in run.failures] == ["train"]


def test_hanging_step_times_out(airflow):
    airflow.add_pipeline(
        "hang", **REQUIRED_SETTINGS, retries=0, step_hours=3 / 3600, train={"launcher": ["sh", "-c", "sleep 600"]}
    )
    run = airflow.run_dag("hang_daily", MAY_5, ALL_BUT_TRAIN)
    assert [(task, "Timeout" in message) for task, message in run.failures] == [("train", True)]


def test_wait_task_times_out_if_the_day_never_arrives(airflow, tmp_path):
    airflow.add_pipeline("late", **REQUIRED_SETTINGS | {"data": str(tmp_path)}, wait_hours=1e-6)
    run = airflow.run_dag("late_daily", MAY_5)
    assert (run.task_states["wait"], run.try_counts["wait"], run.task_states["features"]) == (
        "failed",
        1,
        "upstream_failed",
    )
    assert "timed out" in run.failures[0][1]


@pytest.mark.parametrize(
    ("extra_yaml", "message"),
    [
        ("retrys: 1", "Did you mean 'retries'"),
        ("train: {on_spark: true, hosts: 'a:1'}", "cannot be combined with `hosts` or `launcher`"),
        ("score: {input: 's3://key:secret@bucket/in', output: out}", "a user name"),
        ("export: 's3://key:secret@bucket/export'", "a user name"),
    ],
)
def test_invalid_pipeline_file_is_rejected(tmp_path, extra_yaml, message):
    (tmp_path / "ads.yaml").write_text(f"spec: avito\ndata: logs\nstore: store\n{extra_yaml}\n")
    with pytest.raises(UserError, match=message):
        load_pipeline(tmp_path / "ads.yaml")


def test_relative_paths_resolve_against_the_pipeline_file(tmp_path):
    (tmp_path / "ads.yaml").write_text("spec: specs/ads.yaml\ndata: ../logs\nstore: s3://models\nexport: out\n")
    pipeline = load_pipeline(tmp_path / "ads.yaml")
    paths = (pipeline.spec, pipeline.data, pipeline.store, pipeline.export)
    assert paths == (f"{tmp_path}/specs/ads.yaml", f"{tmp_path.parent}/logs", "s3://models", f"{tmp_path}/out")
