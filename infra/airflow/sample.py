"""A file for Airflow's DAG directory."""

from pathlib import Path

from airflow_dags.pipelines import make_dags

daily, weekly = make_dags(Path(__file__).with_suffix(".yaml"))
