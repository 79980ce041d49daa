"""Runs a Typer application and maps its exceptions to messages and exit statuses."""

import atexit
import gc
import sys
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NoReturn

import typer
lazy import psutil

from ctr_models.common.progress import configure_logging
from ctr_models.common.resources import apply_cpu_quota
from schemas.credentials import check_no_credentials
from schemas.errors import DISK_FULL_MESSAGE, RetryableError, UserError, get_exception_chain, is_disk_full

_TERMINATION_TIMEOUT_SECONDS = 5


def create_app(**settings: Any) -> typer.Typer:
    return typer.Typer(add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None, **settings)


def run_app(app: typer.Typer) -> None:
    """Run `app`. The exit status is 2 for a UserError, 130 for an interrupt, and 1 for any other failure."""
    configure_logging()
    apply_cpu_quota()
    # Skip the final garbage collection over torch's and MLflow's objects, which takes half a second.
    atexit.register(gc.freeze)
    try:
        check_no_credentials(sys.argv)
        app()
    except BaseException as error:
        if _is_interrupt(error):
            atexit.register(_terminate_children)
            _exit_with_message("Interrupted.", 130)
        if is_disk_full(error):
            _exit_with_message(f"Error: {DISK_FULL_MESSAGE}", 1)
        if isinstance(error, UserError | RetryableError):
            _exit_with_message(f"Error: {error}", 2 if isinstance(error, UserError) else 1)
        raise


def _exit_with_message(message: str, status: int) -> NoReturn:
    print(message, file=sys.stderr)
    sys.exit(status)


def run_as_script(command: Callable[..., None]) -> None:
    """Run one command as the whole program, for `spark-submit jobs/NAME.py` and `python -m jobs.NAME`."""
    app = create_app()
    app.command()(command)
    run_app(app)


def _is_interrupt(error: BaseException) -> bool:
    """Clean-up code may fail after Ctrl-C, and its exception then replaces the KeyboardInterrupt."""
    return any(isinstance(cause, KeyboardInterrupt) for cause in get_exception_chain(error))


def _terminate_children() -> None:
    """Spark's JVM ignores SIGINT, and would run its tasks until it detected that this process has exited."""
    descendants = psutil.Process().children(recursive=True)
    for process in descendants:
        with suppress(psutil.NoSuchProcess):
            process.terminate()
    psutil.wait_procs(psutil.Process().children(), _TERMINATION_TIMEOUT_SECONDS)
    for process in descendants:
        with suppress(psutil.NoSuchProcess):
            process.kill()
