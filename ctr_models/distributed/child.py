"""The entry point of a worker that `launchers` starts. It exits with its parent, which reports its errors."""

import errno
import os
import signal
import sys
import threading
import time
import traceback

from schemas.errors import DISK_FULL_MESSAGE, UserError, is_disk_full


def _exit_with_parent() -> None:
    """Block until stdin is closed. The parent owns the pipe's write end, which the OS closes on any kind of exit."""
    os.read(0, 1)
    os._exit(1)


def main() -> int:
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    from ctr_models.distributed.worker import run_without_workers, run_worker

    try:
        run_job = run_without_workers if "--without-workers" in sys.argv else run_worker
        run_job(sys.argv[1])
    except UserError:
        return 2
    except Exception as error:
        if is_disk_full(error):
            if os.environ.get("HOROVOD_HOSTNAME") != "localhost":  # horovodrun does not propagate the status.
                print(f"Error: {DISK_FULL_MESSAGE}", file=sys.stderr, flush=True)
            return errno.ENOSPC
        # If another worker failed first, the launcher kills this one before it reports the failed collective.
        time.sleep(1)
        traceback.print_exc()
        return 1
    return 0


if __name__ == "__main__":
    # A normal exit would wait for Horovod's shutdown, which blocks while other workers are in a collective.
    os._exit(main())
