"""The entry point of one worker of a prepared run. Start several with `horovodrun` or `torchrun`:

horovodrun -np 8 -H a:4,b:4 python -m ctr_models.distributed.worker RUN_DIRECTORY
torchrun --nproc-per-node 4 -m ctr_models.distributed.worker RUN_DIRECTORY
"""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from ctr_models.bundle import RunPaths
from ctr_models.common import files
from ctr_models.common.process_group import ProcessGroup
from ctr_models.common.progress import configure_logging
from ctr_models.common.threads import limit_threads
from ctr_models.distributed.launch import run_training
from ctr_models.training.job import TrainingJob
from ctr_models.training.trainer import train_network
from schemas.errors import DISK_FULL_MESSAGE, UserError, is_disk_full


def init_process_group() -> ProcessGroup:
    """Join the group of the launcher that started this process, which is detected from the environment."""
    if "TORCHELASTIC_RUN_ID" in os.environ:
        from ctr_models.distributed.torch_group import TorchProcessGroup

        return TorchProcessGroup()
    if any(name in os.environ for name in ("HOROVOD_RANK", "OMPI_COMM_WORLD_RANK", "PMI_RANK")):
        from ctr_models.distributed.horovod_group import HorovodProcessGroup

        return HorovodProcessGroup()
    return ProcessGroup()


def run_worker(run_directory: str) -> None:
    """Train as one worker. A `UserError` is also written to the run's directory, for a launcher on another host."""
    paths = RunPaths(files.normalize_location(run_directory))
    if files.exists(paths.record_file):
        return
    job, group = TrainingJob.load(paths), init_process_group()
    if group.rank == 0:
        configure_logging()
    with _record_user_error(paths), limit_threads(job.spec.train.threads, group.local_world_size):
        train_network(job, group)
    group.shutdown()


def run_without_workers(run_directory: str) -> None:
    """Train a prepared model that is not distributed, without logging its progress."""
    job = TrainingJob.load(paths := RunPaths(run_directory))
    with _record_user_error(paths):
        run_training(job)


@contextmanager
def _record_user_error(paths: RunPaths) -> Iterator[None]:
    try:
        yield
    except UserError as error:
        files.write_bytes(paths.error_file, str(error).encode())
        raise


def main() -> None:
    try:
        if len(sys.argv) != 2:
            raise UserError("Expected one argument: the directory that `clickmill train --prepare` printed.")
        run_worker(sys.argv[1])
    except UserError as error:
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(2)
    except Exception as error:
        if not is_disk_full(error):
            raise
        sys.exit(f"Error: {DISK_FULL_MESSAGE}")


if __name__ == "__main__":
    main()
