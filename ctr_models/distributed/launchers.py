"""Launchers, which start the workers of a prepared run and block until they exit."""

import errno
import os
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from importlib.util import find_spec

from ctr_models.common.resources import HOST_SPECIFIC_VARIABLES, get_core_count
from ctr_models.distributed.ssh import verify_host_keys
from schemas.errors import DISK_FULL_MESSAGE, RetryableError, UserError

_LOOPBACK_ADDRESS = "127.0.0.1"
_CHILD_COMMAND = (sys.executable, "-P", "-m", "ctr_models.distributed.child")
_HOROVODRUN_COMMAND = (sys.executable, "-P", "-m", "ctr_models.distributed.horovodrun")


def require_horovod() -> None:
    if find_spec("horovod") is None:
        raise UserError("Distributed training needs Horovod. Run `clickmill build-horovod`, or use --workers 1.")


def launch_local_workers(run_directory: str, worker_count: int) -> None:
    """Run the workers on this host. Unlike `horovodrun`, this listens only on the loopback interface."""
    environment = {"OMP_NUM_THREADS": str(max(1, get_core_count() // worker_count)), **os.environ}
    with ExitStack() as stack:
        port = stack.enter_context(serve_rendezvous())
        children = [
            stack.enter_context(
                _start_child([run_directory], environment | make_worker_environment(rank, worker_count, port))
            )
            for rank in range(worker_count)
        ]
        _wait_for_children(children)


@contextmanager
def run_in_background(run_directory: str) -> Iterator[None]:
    """Run a job without workers in a child process. Wait for it after the block, or kill it if the block fails."""
    with _start_child([run_directory, "--without-workers"], dict(os.environ)) as child:
        yield
        _wait_for_children([child])


@contextmanager
def _start_child(arguments: list[str], environment: dict[str, str]) -> Iterator[subprocess.Popen[bytes]]:
    environment = environment | {"PYTHONPATH": os.pathsep.join(sys.path)}
    command = [*_CHILD_COMMAND, *arguments]
    with subprocess.Popen(command, env=environment, stdin=subprocess.PIPE, stdout=sys.__stderr__) as child:
        try:
            yield child
        finally:
            child.kill()


def _wait_for_children(children: list[subprocess.Popen[bytes]]) -> None:
    """Raise `RetryableError` as soon as one fails."""
    while (statuses := [child.poll() for child in children]) != [0] * len(children):
        if errno.ENOSPC in statuses:
            raise RetryableError(DISK_FULL_MESSAGE)
        if failures := [(status, rank) for rank, status in enumerate(statuses) if status]:
            status, rank = min(failures)
            raise RetryableError(f"Worker {rank} exited with status {status}. Run the command again to resume.")
        time.sleep(0.05)


@contextmanager
def serve_rendezvous() -> Iterator[int]:
    """Run the key-value server through which Gloo workers discover each other, and yield its port."""
    from horovod.runner.http.http_server import RendezvousHandler, RendezvousHTTPServer

    with RendezvousHTTPServer((_LOOPBACK_ADDRESS, 0), RendezvousHandler, verbose=0) as server:
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        try:
            yield server.server_address[1]
        finally:
            server.shutdown()


def make_worker_environment(rank: int, worker_count: int, port: int) -> dict[str, str]:
    """Return the variables that `horovodrun` would set for a local worker. `port` is the rendezvous server's."""
    variables = {
        "HOSTNAME": "localhost",
        "RANK": rank,
        "SIZE": worker_count,
        "LOCAL_RANK": rank,
        "LOCAL_SIZE": worker_count,
        "CROSS_RANK": 0,
        "CROSS_SIZE": 1,
        "CONTROLLER": "gloo",
        "CPU_OPERATIONS": "gloo",
        "GLOO_IFACE": "lo",
        "GLOO_RENDEZVOUS_ADDR": _LOOPBACK_ADDRESS,
        "GLOO_RENDEZVOUS_PORT": port,
        "GLOO_TIMEOUT_SECONDS": 300,
    }
    return {f"HOROVOD_{name}": str(value) for name, value in variables.items()} | {"NCCL_SOCKET_IFNAME": "lo"}


def launch_on_hosts(hosts: str, run_directory: str, worker_count: int) -> None:
    """Run the workers on `hosts` ("host:slots,...") through `horovodrun` and ssh.

    Each host needs this Python interpreter at the same path, and access to the store.
    """
    from horovod.runner.util.network import filter_local_addresses

    verify_host_keys(filter_local_addresses([host.partition(":")[0] for host in hosts.split(",")]))
    command = [
        *_HOROVODRUN_COMMAND,
        "--gloo",
        f"-np={worker_count}",
        f"--hosts={hosts}",
        *_CHILD_COMMAND,
        run_directory,
    ]
    environment = {name: value for name, value in os.environ.items() if name not in HOST_SPECIFIC_VARIABLES}
    # ssh forwards this stdin pipe, so remote workers also exit when this process does.
    with subprocess.Popen(command, env=environment, stdin=subprocess.PIPE, stdout=sys.__stderr__) as launcher:
        if status := launcher.wait():
            raise RetryableError(f"horovodrun exited with status {status}. Run the command again to resume.")
