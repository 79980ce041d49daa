"""`horovodrun`, with host keys checked and no secret on a command line.

Horovod has no option for either. It disables host-key checks, writes its entire environment into each worker's
command, and passes the key that authenticates its RPCs as an argument of its network-interface probe.
"""

import os
import shlex
import subprocess
import sys
from collections.abc import Collection, Sequence
from typing import Any

from horovod.runner import launch
from horovod.runner.common.util import codec, env
from horovod.runner.driver import driver_service
from horovod.runner.util import remote

from ctr_models.distributed.ssh import SSH_COMMAND, is_forwarded

_PROBE_PROGRAM = (
    "import runpy, sys; sys.argv += input().split(); runpy.run_module('horovod.runner.task_fn', run_name='__main__')"
)


def start_probes(hosts: Sequence[str], local_hosts: Collection[str], driver_addresses: Any, settings: Any) -> None:
    """Start Horovod's network-interface probe on each host, with its arguments on standard input."""
    probe = [sys.executable, "-P", "-c", _PROBE_PROGRAM]
    for index, host in enumerate(hosts):
        command = probe if host in local_hosts else [*SSH_COMMAND, host, shlex.join(probe)]
        arguments = " ".join(map(codec.dumps_base64, (index, len(hosts), driver_addresses, settings)))
        process = subprocess.Popen(command, stdin=subprocess.PIPE, text=True)
        assert process.stdin
        with process.stdin:
            print(arguments, file=process.stdin)


def main() -> None:
    is_exportable = env.is_exportable
    # Horovod adds PYTHONUNBUFFERED to a copy of the environment.
    env.is_exportable = lambda name: is_exportable(name) and is_forwarded(name, os.environ.get(name, ""))
    remote.SSH_COMMAND_PREFIX = shlex.join(SSH_COMMAND)
    driver_service._launch_task_servers = start_probes
    launch.run_commandline()


if __name__ == "__main__":
    main()
