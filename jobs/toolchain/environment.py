"""The user's cache directory, the Java executable, and running external programs."""

import os
import re
import shutil
import subprocess
from collections.abc import Mapping, Sequence
from pathlib import Path

from schemas.errors import UserError


def find_java_executable() -> str:
    java_home = os.environ.get("JAVA_HOME")
    if executable := shutil.which(f"{java_home}/bin/java" if java_home else "java"):
        return executable
    raise UserError(
        f"JAVA_HOME is {java_home}, which contains no bin/java. Correct or unset it."
        if java_home
        else "Spark needs Java 25. Install it: sudo apt-get install openjdk-25-jre-headless"
    )


_MAX_ERROR_LINES = 12


def get_cache_directory(name: str) -> Path:
    """Return the directory of cached downloads and builds, which all environments share. It may not exist yet."""
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "clickmill" / name


def run_tool(command: Sequence[str | Path], failure_message: str, variables: Mapping[str, str] | None = None) -> str:
    """Run `command` with the extra environment `variables`, and return its stdout and stderr.

    Raises UserError with `failure_message` and the program's error lines if it exits with a non-zero status.
    """
    process = subprocess.run(
        command,
        env={**os.environ, **(variables or {})},
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        errors="replace",
    )
    if process.returncode:
        # Redact the password that a mirror's URL may contain.
        lines = re.sub(r"(?<=://)[^/\s]*@", "", process.stdout).strip().splitlines()
        error_lines = [
            line for line in lines if re.search(r"\berror\b(?!\.\w)|: not found|failed", line, re.IGNORECASE)
        ]
        reported_lines = error_lines[:_MAX_ERROR_LINES] or lines[-_MAX_ERROR_LINES:]
        raise UserError("\n".join([failure_message, *(f"  {line.strip()[:300]}" for line in reported_lines)]))
    return process.stdout
