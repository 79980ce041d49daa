import multiprocessing
import os
import sys
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import pytest
import yaml

from tests.airflow_dags import airflow_process


class AirflowInstance:
    """Airflow on SQLite. It runs in a separate process, because it reconfigures logging and reads its settings once."""

    def __init__(self, home, executor):
        self._home, self._executor = home, executor

    def add_pipeline(self, name, **settings):
        """Write the pipeline file and the DAG module that loads it."""
        file = self._home / "dags" / f"{name}.yaml"
        defaults = {"retry_minutes": 0, "on_failure": f"{airflow_process.__name__}:record_failure"}
        file.write_text(yaml.safe_dump(defaults | settings))
        file.with_suffix(".py").write_text(
            f"from airflow_dags.pipelines import make_dags\nfor dag in make_dags({str(file)!r}):\n"
            "    globals()[dag.dag_id] = dag\n"
        )

    def call(self, function, *args, **kwargs):
        """Call a function of `airflow_process` in the Airflow process."""
        return self._executor.submit(function, *args, **kwargs).result()

    def run_dag(self, dag_id, logical_date, skipped_tasks=None):
        return self.call(airflow_process.run_dag, dag_id, logical_date, skipped_tasks)


@pytest.fixture(scope="session")
def airflow(tmp_path_factory):
    home = tmp_path_factory.mktemp("airflow")
    (home / "dags").mkdir()
    environment = {
        "AIRFLOW_HOME": str(home),
        "AIRFLOW__CORE__LOAD_EXAMPLES": "false",
        "AIRFLOW__CORE__HOSTNAME_CALLABLE": "socket.gethostname",
        "AIRFLOW_CONN_SPARK_DEFAULT": '{"conn_type": "spark", "host": "local[1]"}',
        "SPARK_LOCAL_IP": "127.0.0.1",
        "MLFLOW_DISABLE_TELEMETRY": "true",
        "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
    }
    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, context, airflow_process.initialize_airflow, (environment,)) as executor:
        yield AirflowInstance(home, executor)
