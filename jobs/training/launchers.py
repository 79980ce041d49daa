"""Maps the options --workers, --hosts and --on-spark to a launcher of training workers."""

import re
from functools import partial

from schemas.errors import UserError
lazy from ctr_models.distributed.launch import Launcher
lazy from ctr_models.distributed.launchers import launch_on_hosts, require_horovod
lazy from jobs.training.spark_launcher import launch_on_spark


def choose_launcher(worker_count: int, hosts: str | None, on_spark: bool) -> tuple[int, Launcher | None]:
    """Return the world size and the launcher. A launcher of None starts local processes."""
    if hosts is not None and on_spark:
        raise UserError("Specify only one of --hosts and --on-spark.")
    if hosts is None and not on_spark:
        return worker_count, None
    require_horovod()
    if hosts is None:
        return worker_count, launch_on_spark
    if not all(re.fullmatch(r"\w[\w.-]*:[1-9]\d*", host) for host in hosts.split(",")):
        raise UserError(f"--hosts {hosts}: write each host with its number of workers, as in gpu1:4,gpu2:4.")
    slot_count = sum(int(host.split(":")[1]) for host in hosts.split(","))
    if worker_count not in (1, slot_count):
        raise UserError(f"--hosts names {slot_count} workers and --workers {worker_count}. Omit --workers.")
    return slot_count, partial(launch_on_hosts, hosts)
