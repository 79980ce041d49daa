"""Logging and progress reporting on standard error: a progress bar on a terminal, log lines otherwise."""

import logging
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta

logger = logging.getLogger("clickmill")

_LOG_INTERVAL_SECONDS = 30


class _DynamicStderrHandler(logging.Handler):
    """Resolves `sys.stderr` for each record, so that an active progress bar can redirect the line above itself."""

    def emit(self, record: logging.LogRecord) -> None:
        print(self.format(record), file=sys.stderr, flush=True)


def configure_logging() -> None:
    """Print the `clickmill` logger's records of level INFO and above to standard error."""
    handler = _DynamicStderrHandler()
    handler.setFormatter(logging.Formatter("%(asctime)s %(message)s", "%H:%M:%S"))
    logger.handlers = [handler]
    logger.setLevel(logging.INFO)
    logger.propagate = False


class _ProgressLog:
    """Logs the completed fraction and the estimated remaining time, at most once per `_LOG_INTERVAL_SECONDS`."""

    def __init__(self, title: str, total: int | None) -> None:
        self._title, self._total, self._completed = title, total or 0, 0
        self._start_time = self._last_log_time = time.monotonic()

    def advance(self, amount: int) -> None:
        self._completed += amount
        now = time.monotonic()
        if 0 < self._completed < self._total and now - self._last_log_time >= _LOG_INTERVAL_SECONDS:
            self._last_log_time = now
            fraction = self._completed / self._total
            remaining = timedelta(seconds=round((now - self._start_time) * (1 / fraction - 1)))
            logger.info("%s: %d%%, about %s remaining", self._title, 100 * fraction, remaining)


@contextmanager
def report_progress(title: str, total: int | None = None) -> Iterator[Callable[[int], None]]:
    """Report a task's start and duration. Yield `advance(amount)`, which counts work towards `total`.

    With a `total`, the remaining time is also estimated.
    """
    start_time = time.monotonic()
    if sys.stderr.isatty() and logger.isEnabledFor(logging.INFO):
        from rich import progress
        from rich.console import Console

        label = progress.TextColumn("{task.description}", markup=False)
        columns = [label, progress.BarColumn(), progress.TaskProgressColumn(), progress.TimeElapsedColumn()]
        columns += [progress.TextColumn("remaining"), progress.TimeRemainingColumn()] if total else []
        with progress.Progress(*columns, console=Console(stderr=True), transient=True, redirect_stdout=False) as bar:
            task = bar.add_task(title, total=total)
            yield lambda amount: bar.advance(task, amount)
    else:
        logger.info("%s ...", title)
        yield _ProgressLog(title, total).advance
    logger.info("%s: done in %.1f s", title, time.monotonic() - start_time)
