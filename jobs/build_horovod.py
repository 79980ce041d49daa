"""`clickmill build-horovod`"""

from typing import Annotated

import typer

from jobs.commandline.app import run_as_script
from jobs.commandline.options import AsJson
from jobs.commandline.output import print_result
lazy from jobs.toolchain.horovod_wheel import install_horovod

Nccl = Annotated[bool, typer.Option("--nccl", help="Build for GPUs. Needs the CUDA toolkit and NCCL.")]


def command(nccl: Nccl = False, as_json: AsJson = False) -> None:
    """Build Horovod, which multi-worker training needs, and install it in this environment."""
    version = install_horovod(nccl)
    print_result({"version": version}, f"Horovod {version} is installed.", as_json)


if __name__ == "__main__":
    run_as_script(command)
