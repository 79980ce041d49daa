"""A launcher that runs the Horovod workers as Spark tasks."""

lazy import horovod.spark

from jobs.engines.spark.session import get_session
from schemas.errors import UserError
lazy from ctr_models.distributed.worker import run_worker


def launch_on_spark(run_directory: str, worker_count: int) -> None:
    """Run each worker in one task slot. All `worker_count` slots must be free at the same time."""
    if str(get_session().sparkContext.master).startswith("local"):
        raise UserError("--on-spark needs a cluster: run this job with spark-submit. On one host, use only --workers.")
    horovod.spark.run(run_worker, args=(run_directory,), num_proc=worker_count, use_gloo=True, verbose=0)
