"""Execution of a training job, in this process or on several workers."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch

from ctr_models.common import files
from ctr_models.common.progress import logger
from ctr_models.common.records import save_record
from ctr_models.common.resources import get_total_memory
from ctr_models.common.threads import choose_thread_count, limit_threads
from ctr_models.data.epoch_plan import RowGroupIndex
from ctr_models.distributed.launchers import launch_local_workers, require_horovod, run_in_background
from ctr_models.training.backend import get_backend
from ctr_models.training.job import TrainingJob
from schemas.errors import UserError

# Takes a prepared run's directory and a worker count, starts the workers, and blocks until they exit.
Launcher = Callable[[str, int], None]

# With fewer training rows, starting a process costs more than it saves. With more, the network takes far longer than
# a model whose sample is bounded, and so needs all threads.
_OVERLAP_ROW_COUNTS = range(200_000, 2_000_000)
_MIN_OVERLAP_MEMORY = 6 << 30


def run_training(job: TrainingJob, worker_count: int = 1, launcher: Launcher | None = None) -> None:
    """Write a bundle to `job.output`. A finished job is skipped, and an interrupted job resumes.

    Without a `launcher`, a single worker runs in this process, and several run as local Horovod processes.
    """
    if files.exists(job.paths.record_file):
        return
    backend = get_backend(job.spec.model.name)
    child_jobs = backend.make_child_jobs(job)
    if worker_count == 1 and launcher is None and _should_overlap(child_jobs):
        _run_overlapped(child_jobs)
    for child_job in child_jobs:
        run_training(child_job, worker_count, launcher)
    if not backend.supports_distributed or (worker_count == 1 and launcher is None):
        with limit_threads(job.spec.train.threads):
            backend.prepare_job(job)
            backend.train_model(job)
        return
    if launcher is None:
        require_horovod()
    prepare_run(job)
    with _raise_worker_error(job):
        (launcher or launch_local_workers)(job.output, worker_count)
    if not files.exists(job.paths.record_file):
        raise RuntimeError(f"The workers wrote no bundle to {job.output}. Check that all hosts share the store.")


def prepare_run(job: TrainingJob) -> None:
    """Write the files that `ctr_models.distributed.worker` reads from `job.output`."""
    if not files.exists(job.paths.record_file):
        get_backend(job.spec.model.name).prepare_job(job)
        files.remove_path(job.paths.error_file)
        save_record(job.paths.job_file, job)


def _should_overlap(jobs: list[TrainingJob]) -> bool:
    """Whether `jobs` are an unfinished network and an unfinished sample model that should train at the same time."""
    if sorted(get_backend(job.spec.model.name).supports_distributed for job in jobs) != [False, True]:
        return False
    if any(files.exists(job.paths.record_file) for job in jobs) or get_total_memory() < _MIN_OVERLAP_MEMORY:
        return False
    job = jobs[0]
    return (
        _get_thread_count(job) > 1
        and RowGroupIndex.build(job.manifest, job.splits.train).row_count in _OVERLAP_ROW_COUNTS
    )


def _run_overlapped(jobs: list[TrainingJob]) -> None:
    """Train the network in this process and the sample model in another, each on half of the threads.

    Neither is twice as fast on twice the threads. The split stays fixed, because a network's rounding depends on it.
    """
    sample_job, network_job = sorted(jobs, key=lambda job: get_backend(job.spec.model.name).supports_distributed)
    thread_count = _get_thread_count(network_job)
    prepare_run(_set_thread_count(sample_job, thread_count // 2))
    logger.info("Training %s in a second process", sample_job.spec.model.name)
    with _raise_worker_error(sample_job), run_in_background(sample_job.output):
        run_training(_set_thread_count(network_job, thread_count - thread_count // 2))


def _get_thread_count(job: TrainingJob) -> int:
    return choose_thread_count(job.spec.train.threads, torch.get_num_threads())


def _set_thread_count(job: TrainingJob, thread_count: int) -> TrainingJob:
    train = job.spec.train.model_copy(update={"threads": thread_count})
    return job.model_copy(update={"spec": job.spec.model_copy(update={"train": train})})


@contextmanager
def _raise_worker_error(job: TrainingJob) -> Iterator[None]:
    """If the block fails and a worker of `job` has recorded a UserError, raise that instead."""
    try:
        yield
    except Exception:
        if files.exists(job.paths.error_file):
            raise UserError(files.read_bytes(job.paths.error_file).decode()) from None
        raise
