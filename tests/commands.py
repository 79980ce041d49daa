"""Runs `clickmill` in this process, so that commands share one JVM."""

import io
import json
import sys
from contextlib import redirect_stderr, redirect_stdout
from dataclasses import dataclass

import pytest

from ctr_models.common.progress import logger
from jobs.cli import main


@dataclass
class CommandResult:
    exit_status: int
    stdout: str
    stderr: str

    @property
    def text(self):
        assert self.exit_status == 0, self.stderr
        return self.stdout

    @property
    def json(self):
        return json.loads(self.text)

    @property
    def error_message(self):
        """The single error message of a command that exited with status 2."""
        assert (self.exit_status, self.stdout) == (2, ""), self.stderr
        assert self.stderr.count("Error: ") == 1, self.stderr
        return self.stderr.partition("Error: ")[2].strip()


def run_clickmill(*arguments):
    stdout, stderr = io.StringIO(), io.StringIO()
    with pytest.MonkeyPatch.context() as patch, redirect_stdout(stdout), redirect_stderr(stderr):
        patch.setattr(sys, "argv", ["clickmill", *map(str, arguments)])
        # The command configures the logger. Restore its settings for later tests.
        for name in ("handlers", "level", "propagate"):
            patch.setattr(logger, name, getattr(logger, name))
        with pytest.raises(SystemExit) as exit_info:
            main()
    return CommandResult(exit_info.value.code, stdout.getvalue(), stderr.getvalue())
