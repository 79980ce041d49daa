"""A child process that loads a model and scores rows, so that its imports overlap with the caller's work.

Importing torch and Numba holds the GIL for about two seconds. This module imports only the standard library.
"""

import gc
import os
import subprocess
import sys
import threading
import traceback
from collections.abc import Iterator, Sequence
from contextlib import suppress
from multiprocessing.connection import Connection, Pipe
from typing import TYPE_CHECKING, Self

from ctr_models.inference.preloading import preload_libraries
from schemas.errors import RetryableError

if TYPE_CHECKING:
    import pyarrow as pa

    from schemas.manifest import Manifest

_CHILD_PROGRAM = (
    f"import sys; sys.path[:] = sys.argv[2:]; from {__name__} import run_child; run_child(int(sys.argv[1]))"
)


class ScoringWorker:
    """A context manager for one call of `load_bundle` and then one of `predict_batches`.

    If this process has already imported torch, the worker is a thread.
    """

    def __init__(self) -> None:
        self._connection, worker_connection = Pipe()
        self._process: subprocess.Popen[bytes] | None = None
        if "torch" in sys.modules:
            threading.Thread(target=_serve_requests, args=[worker_connection]).start()
            return
        with worker_connection:
            descriptor = worker_connection.fileno()
            # In its own process group, the child does not receive Ctrl-C and print a traceback.
            self._process = subprocess.Popen(
                [sys.executable, "-c", _CHILD_PROGRAM, str(descriptor), *sys.path],
                stdin=subprocess.DEVNULL,
                pass_fds=[descriptor],
                process_group=0,
            )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._connection.close()
        if self._process:
            self._process.kill()  # It writes no results to disk, and a regular exit would unload torch for 0.3 s.
            self._process.wait()

    def load_bundle(self, path: str) -> None:
        """Start loading the bundle at `path`. If that fails, `predict_batches` raises the error."""
        self._send_request(path)

    def predict_batches(self, manifest: "Manifest", columns: Sequence[str]) -> Iterator["pa.Table"]:
        """Yield `columns` and the scores of all rows, in stored order. Raise `RetryableError` if the worker dies."""
        self._send_request((manifest, columns))
        while True:
            try:
                response = self._connection.recv()
            except (EOFError, OSError):
                status = f" with status {self._process.wait()}" if self._process else ""
                raise RetryableError(f"The scoring worker exited{status}. It may have run out of memory.") from None
            if response is None:
                return
            if isinstance(response, Exception):
                raise response
            yield response

    def _send_request(self, request: object) -> None:
        with suppress(ConnectionError):  # The worker has exited. The next `recv` reports why.
            self._connection.send(request)


def run_child(descriptor: int) -> None:
    """The entry point of the child process. `descriptor` is its end of the connection."""
    gc.set_threshold(1_000_000)  # The imports create many objects and no garbage.
    preload_libraries()
    from ctr_models.common.memory import reuse_freed_memory

    reuse_freed_memory()
    _serve_requests(Connection(descriptor))
    os._exit(0)


def _serve_requests(connection: Connection) -> None:
    with connection, suppress(EOFError, ConnectionError):
        try:
            _score_requested_rows(connection)
        except Exception as error:
            error.add_note(f"In the scoring worker:\n{traceback.format_exc()}")
            connection.send(error)


def _score_requested_rows(connection: Connection) -> None:
    from ctr_models.bundle import load_bundle
    from ctr_models.inference.batch_prediction import predict_batches

    scorer = load_bundle(connection.recv())
    manifest, columns = connection.recv()
    for table in predict_batches(scorer, manifest, None, columns):
        connection.send(table)
    connection.send(None)
