"""The Spark session: a local one bound to loopback, one that `spark-submit` configured, or the application's."""

import logging
import os
import re
import signal
import sys
import tempfile
import threading
import warnings
import zipfile
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path

from pyspark import SparkConf, SparkContext
from pyspark.errors import PySparkRuntimeError
from pyspark.java_gateway import launch_gateway
from pyspark.logger import PySparkLogger
from pyspark.sql import SparkSession

from ctr_models.common import files
from ctr_models.common.resources import get_core_count, get_total_memory
from jobs.toolchain.environment import find_java_executable
from jobs.toolchain.jars import get_jar_settings, get_s3_endpoint_settings
from schemas.errors import UserError

# Spark's Arrow functions also emit this warning, although they do not use pandas.
warnings.filterwarnings("ignore", "PySpark does not yet fully support pandas", FutureWarning)

_SOURCE_ROOT = Path(__file__).parents[3]
_SESSION_LOCK = threading.Lock()
_SHIPPED_PACKAGES = ("schemas", "ctr_models", "jobs")

# The session that this module has started, if any, and the session that the jobs use.
_own_session: SparkSession | None = None
_job_session: SparkSession | None = None

# The jobs depend on these settings, so they override any cluster's configuration.
_REQUIRED_SETTINGS = {
    "spark.sql.session.timeZone": "UTC",
    "spark.sql.ansi.enabled": "false",
    "spark.sql.icu.caseMappings.enabled": "false",
    "spark.sql.execution.arrow.maxRecordsPerBatch": "32768",
    # With any lower limit, Spark recomputes the size of the entire batch after each row.
    "spark.sql.execution.arrow.maxBytesPerBatch": str(2**31 - 1),
}

_JAVA_OPTIONS = [
    "-XX:+UseParallelGC",
    "-XX:+UseTransparentHugePages",
    "-Darrow.enable_unsafe_memory_access=true",
    # The JIT competes with tasks for cores. These thresholds restrict it to per-row code, excluding the query planner.
    "-XX:Tier4InvocationThreshold=150000",
    "-XX:Tier4MinInvocationThreshold=20000",
    "-XX:Tier4CompileThreshold=400000",
    "-XX:Tier4BackEdgeThreshold=400000",
    "-XX:Tier3InvocationThreshold=1000",
    "-XX:Tier3MinInvocationThreshold=400",
    "-XX:Tier3CompileThreshold=6000",
]


def _get_local_settings() -> dict[str, str]:
    cores = get_core_count()
    memory_mb = get_total_memory() // 2**20
    return {
        "spark.master": f"local[{cores}]",
        "spark.driver.host": "127.0.0.1",
        "spark.driver.bindAddress": "127.0.0.1",
        "spark.driver.memory": f"{max(1024, memory_mb // 4)}m",
        "spark.driver.extraJavaOptions": " ".join(_JAVA_OPTIONS),
        "spark.buffer.size": str(1 << 20),
        "spark.python.daemon.module": "jobs.engines.spark.daemon",
        "spark.python.sql.dataFrameDebugging.enabled": "false",
        "spark.ui.enabled": "false",
        "spark.ui.showConsoleProgress": "false",
        "spark.sql.catalogImplementation": "in-memory",
    }


def _ship_code(spark: SparkSession) -> None:
    """Send Clickmill's source code to the executors. Its dependencies must already be installed there."""
    archive = Path(tempfile.mkdtemp(dir=spark.sparkContext._temp_dir)) / "clickmill.zip"
    with zipfile.ZipFile(archive, "w") as zip_file:
        for package in _SHIPPED_PACKAGES:
            for source in sorted((_SOURCE_ROOT / package).rglob("*.py")):
                zip_file.write(source, source.relative_to(_SOURCE_ROOT))
    spark.sparkContext.addPyFile(str(archive))
    # `addPyFile` also prepends its copy to the driver's path, which child processes inherit. It lacks the data files.
    sys.path[:] = [entry for entry in sys.path if Path(entry).name != archive.name]


def _start_jvm() -> None:
    """Start the JVM with its output redirected, since no setting disables its notices. Failures raise exceptions."""
    find_java_executable()
    os.environ |= {"PYSPARK_PYTHON": sys.executable, "SPARK_LOCAL_IP": "127.0.0.1", "SPARK_LOCAL_HOSTNAME": "localhost"}
    settings = SparkConf(loadDefaults=False).setAll(list((_get_local_settings() | get_jar_settings()).items()))
    with tempfile.TemporaryFile() as output:
        try:
            gateway = launch_gateway(settings, {"stdout": output, "stderr": output})
        except PySparkRuntimeError:
            output.seek(0)
            output_tail = output.read().decode(errors="replace")[-2000:]
            raise UserError(f"Spark did not start. It needs Java 25. JVM output: {output_tail}") from None
    SparkContext._ensure_initialized(gateway=gateway)


def _is_submitted() -> bool:
    return "PYSPARK_GATEWAY_PORT" in os.environ


@contextmanager
def _preserve_interrupt_handler() -> Iterator[None]:
    """PySpark's own handler calls Java over the connection that the interrupted call is reading, and crashes."""
    handler = signal.getsignal(signal.SIGINT)
    yield
    if signal.getsignal(signal.SIGINT) is not handler:
        signal.signal(signal.SIGINT, handler)


def _is_not_interrupt(record: logging.LogRecord) -> bool:
    return not (record.exc_info and isinstance(record.exc_info[1], KeyboardInterrupt))


def get_session() -> SparkSession:
    """Return the session for jobs. Start Spark unless it is running, and raise UserError if the JVM cannot start.

    A process has at most one SparkContext, which the application may have started or may use too. The jobs therefore
    have a separate session on it, so that neither sees the other's SQL settings.
    """
    global _own_session, _job_session
    with _SESSION_LOCK:
        if SparkContext._active_spark_context is None:
            _own_session = _start_session()
        context = SparkContext._active_spark_context
        assert context is not None
        if _job_session is None or _job_session.sparkContext is not context:
            spark = SparkSession(context).newSession()
            for key, value in _REQUIRED_SETTINGS.items():
                spark.conf.set(key, value)
            if _is_submitted() or _own_session is None or _own_session.sparkContext is not context:
                _ship_code(spark)
            _job_session = spark
        return _job_session


def get_context(spark: object) -> SparkContext:
    """Return the context of `spark`. Raises UserError unless it is a running SparkSession with a JVM."""
    if not isinstance(spark, SparkSession):
        type_name = f"{type(spark).__module__}.{type(spark).__name__}"
        raise UserError(f"spark: expected a pyspark.sql.SparkSession, not {type_name}. Spark Connect is not supported.")
    if spark.sparkContext._jsc is None:
        raise UserError("spark: the SparkSession was stopped. Pass a running one.")
    return spark.sparkContext


def _start_session() -> SparkSession:
    is_submitted = _is_submitted()
    # Py4J logs a traceback for Ctrl-C to the root logger.
    logging.getLogger().addFilter(_is_not_interrupt)
    # It also logs one when it closes a connection to a JVM that has exited. Real failures raise exceptions.
    logging.getLogger("py4j.clientserver").disabled = True
    if not is_submitted and SparkContext._gateway is None:
        _start_jvm()
    SparkContext._ensure_initialized()
    # These log a Java stack trace for each invalid expression, which is already reported as a UserError.
    for name in ("SQLQueryContextLogger", "DataFrameQueryContextLogger"):
        PySparkLogger.getLogger(name).disabled = True
    settings = SparkConf().setIfMissing("spark.app.name", "clickmill").setAll(list(_REQUIRED_SETTINGS.items()))
    for key, value in get_s3_endpoint_settings().items() if files.has_opened_s3() else ():
        settings.setIfMissing(key, value)
    with _preserve_interrupt_handler():
        spark = SparkSession.builder.config(conf=settings).getOrCreate()
    if is_submitted:
        spark.sparkContext.setLogLevel("WARN")
    return spark


def create_local_scratch_directory() -> AbstractContextManager[str | None]:
    """Return a context that yields a temporary directory visible to all tasks, or None unless the session is local."""
    context = get_session().sparkContext
    if _is_submitted() or not re.fullmatch(r"local(\[.*\])?", str(context.master)):
        return nullcontext()
    return tempfile.TemporaryDirectory(dir=context._temp_dir, ignore_cleanup_errors=True)


def stop_session() -> None:
    """Release the executors if `get_session` has started a session, for example before training."""
    global _own_session
    with _SESSION_LOCK:
        if _own_session and _own_session.sparkContext is SparkContext._active_spark_context:
            _own_session.stop()
        _own_session = None
