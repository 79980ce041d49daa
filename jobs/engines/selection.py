"""Chooses the engine of each job. The choice is a context variable, so each thread has its own."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from enum import StrEnum
from functools import cache

from ctr_models.common.progress import logger
from schemas.errors import UserError
lazy from jobs.engines.embedded import EmbeddedJob, get_thread_count
lazy from jobs.engines.job import Job
lazy from jobs.engines.spark.job import SparkJob
lazy from jobs.engines.spark.session import get_session, stop_session


class EngineName(StrEnum):
    AUTO = "auto"
    EMBEDDED = "embedded"
    SPARK = "spark"


_selected_engine = ContextVar("selected_engine", default=EngineName.AUTO)
_may_stop_spark = ContextVar("may_stop_spark", default=True)


@contextmanager
def use_engine(name: str, may_stop_spark: bool = True) -> Iterator[None]:
    """Run the block's jobs on the engine `name`. A thread that starts jobs needs a copy of the block's context.

    Args:
        may_stop_spark: False disables `release_engine`, for a process in which other code may use the session.
    """
    with _selected_engine.set(EngineName(name)), _may_stop_spark.set(may_stop_spark):
        yield


def prefers_spark() -> bool:
    """Whether all jobs run on Spark, and not only those with an expression that needs it."""
    engine, is_submitted = _selected_engine.get(), "PYSPARK_GATEWAY_PORT" in os.environ
    return engine == EngineName.SPARK or (engine == EngineName.AUTO and is_submitted)


def open_job(needs_spark: bool = False) -> Job:
    """Return a job on the selected engine. `needs_spark` is true only after a call of `require_spark`."""
    return SparkJob() if needs_spark or prefers_spark() else EmbeddedJob()


def get_parallelism() -> int:
    """Return the number of tasks that the selected engine runs at once."""
    return get_session().sparkContext.defaultParallelism if prefers_spark() else get_thread_count()


def require_spark(spec_key: str, reason: str) -> None:
    """Report that the expression at `spec_key` needs Spark. Raises UserError if the embedded engine is selected."""
    if _selected_engine.get() == EngineName.EMBEDDED:
        raise UserError(f"{spec_key}: the embedded engine cannot evaluate this: {reason}. Use --engine auto or spark.")
    if not prefers_spark():
        _log_fallback(spec_key, reason)


@cache
def _log_fallback(spec_key: str, reason: str) -> None:
    logger.info("Using Spark for %s: %s", spec_key, reason)


def release_engine() -> None:
    """Stop Spark if it is running, to free its cores and memory."""
    if _may_stop_spark.get() and "jobs.engines.spark.session" in sys.modules:
        stop_session()
