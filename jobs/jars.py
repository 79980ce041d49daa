"""`python -m jobs.jars GROUP`"""

from jobs.commandline.app import run_as_script
from jobs.toolchain.jars import JarGroupName, fetch_jars


def command(group: JarGroupName) -> None:
    """Download a group of jars into the cache, so that later runs work offline."""
    fetch_jars(group)


if __name__ == "__main__":
    run_as_script(command)
