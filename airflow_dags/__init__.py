"""Airflow DAGs that run the Clickmill commands as subprocesses or Spark applications."""
