"""`run_and_kill.py N ARGUMENTS...` runs clickmill, and kills its process group after the Nth write to the store."""

import os
import re
import signal
import sys

from ctr_models.common import files
from jobs.cli import main
from jobs.registry.model_registry import ModelRegistry
from jobs.storage.delta import RecordedTable

WRITE_FUNCTIONS = [
    (files, "write_bytes"),
    (RecordedTable, "commit"),
    (ModelRegistry, "log_run"),
    (ModelRegistry, "set_champion"),
]


def add_write_callback(callback, set_attribute=setattr):
    """Patch each of `WRITE_FUNCTIONS` to call `callback` with the number of writes that have completed."""
    write_count = 0

    def wrap(write):
        def write_and_notify(*args, **kwargs):
            nonlocal write_count
            result = write(*args, **kwargs)
            # An export's own files are invisible until `export.json` is written.
            if not re.search("/(scratch/|generation-)", str(args[0])):
                write_count += 1
                callback(write_count)
            return result

        return write_and_notify

    for owner, name in WRITE_FUNCTIONS:
        set_attribute(owner, name, wrap(getattr(owner, name)))


if __name__ == "__main__":
    last_write_number = int(sys.argv.pop(1))

    def kill_after_last_write(write_count):
        if write_count == last_write_number:
            os.killpg(0, signal.SIGKILL)

    add_write_callback(kill_after_last_write)
    main()
