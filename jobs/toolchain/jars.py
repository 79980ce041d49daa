"""Downloads and caches the jars with which Spark SQL reads Delta and S3, and gives the settings that load them."""

import os
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from filelock import FileLock

from ctr_models.common import files
from ctr_models.common.progress import report_progress
from jobs.toolchain.environment import find_java_executable, get_cache_directory, run_tool
from schemas.base import compute_config_hash

JarGroupName = Literal["delta", "s3"]


@dataclass(frozen=True)
class _JarGroup:
    purpose: str
    # Maven coordinates, resolved without and with their transitive dependencies.
    intransitive: tuple[str, ...]
    transitive: tuple[str, ...] = ()


_JAR_GROUPS: dict[JarGroupName, _JarGroup] = {
    "delta": _JarGroup(
        "Reading Delta tables with Spark",
        intransitive=(
            "io.delta:delta-spark_4.3_2.13:4.5.0",
            "io.delta:delta-storage:4.5.0",
            "io.delta:delta-kernel-api:4.5.0",
            "io.delta:delta-kernel-defaults:4.5.0",
        ),
    ),
    # Only the AWS SDK modules that hadoop-aws calls. Its declared dependency is the bundle of every AWS service.
    "s3": _JarGroup(
        "Reading s3:// locations with Spark",
        intransitive=(
            "org.apache.hadoop:hadoop-aws:3.5.0",
            "software.amazon.s3.analyticsaccelerator:analyticsaccelerator-s3:1.3.1",
        ),
        transitive=tuple(f"software.amazon.awssdk:{module}:2.35.4" for module in ("s3", "s3-transfer-manager", "sts")),
    ),
}
_GROUP_IDS_IN_SPARK = ("io.netty", "org.slf4j", "org.apache.httpcomponents", "commons-codec", "commons-logging")

# Runs in a subprocess, because this process must start its JVM with the downloaded jars on the class path.
_RESOLVER_SCRIPT = """
import sys
from pyspark.sql import SparkSession

settings = {"spark.jars.ivy": sys.argv[1], "spark.driver.host": "127.0.0.1", "spark.ui.enabled": False}
spark = SparkSession.builder.master("local[1]").config(map=settings).getOrCreate()
for uri in sys.argv[2:]:
    spark.sql(f"ADD JAR {uri}")
"""


def fetch_jars(group_name: JarGroupName) -> Path:
    """Return the directory of a group's jars, downloading them atomically if they are not cached."""
    directory = _get_jar_directory(group_name)
    if not directory.exists():
        directory.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(directory.parent / "lock"), tempfile.TemporaryDirectory(dir=directory.parent) as ivy_directory:
            if not directory.exists():
                with report_progress(f"Fetching Spark's {group_name} jars"):
                    _resolve_jars(_JAR_GROUPS[group_name], ivy_directory).rename(directory)
    return directory


def get_jar_settings() -> dict[str, str]:
    """Return the settings with which a local Spark session loads every cached group."""
    cached_groups = [name for name in _JAR_GROUPS if _get_jar_directory(name).exists()]
    settings = {}
    if cached_groups:
        class_path = (f"{_get_jar_directory(name)}/*" for name in cached_groups)
        settings["spark.driver.extraClassPath"] = os.pathsep.join(class_path)
    if "delta" in cached_groups:
        # Without the extension, Spark would read rows that a deletion vector has removed.
        settings["spark.sql.extensions"] = "io.delta.sql.DeltaSparkSessionExtension"
        settings["spark.sql.catalog.spark_catalog"] = "org.apache.spark.sql.delta.catalog.DeltaCatalog"
    if "s3" in cached_groups:
        settings |= get_s3_endpoint_settings()
        settings["spark.hadoop.fs.s3a.aws.credentials.provider"] = _get_credential_providers()
    return settings


def get_s3_endpoint_settings() -> dict[str, str]:
    """Return the settings that pass this process's S3 endpoint and region to Hadoop and to the Python workers."""
    s3a_settings = {"endpoint.region": files.get_s3_region()}
    variables = {"AWS_REGION": files.get_s3_region()}
    if endpoint := files.get_s3_endpoint():
        # Some S3-compatible servers wrongly reject a conditional copy of a large file, so the client compares ETags.
        s3a_settings |= {"endpoint": endpoint, "path.style.access": "true", "change.detection.mode": "client"}
        variables["AWS_ENDPOINT_URL_S3"] = endpoint
    settings = {f"spark.hadoop.fs.s3a.{key}": value for key, value in s3a_settings.items()}
    return settings | {f"spark.executorEnv.{name}": value for name, value in variables.items()}


def _get_jar_directory(group_name: JarGroupName) -> Path:
    group = _JAR_GROUPS[group_name]
    return get_cache_directory("jars") / f"{group_name}-{compute_config_hash([group.intransitive, group.transitive])}"


def _get_credential_providers() -> str:
    """Name provider classes, so that no credential enters the settings. Instance metadata is opt-in."""
    uses_instance_metadata = os.environ.get("AWS_EC2_METADATA_DISABLED", "").lower() == "false"
    providers = ["Default"] if uses_instance_metadata else ["EnvironmentVariable", "Profile"]
    return ",".join(f"software.amazon.awssdk.auth.credentials.{provider}CredentialsProvider" for provider in providers)


def _resolve_jars(group: _JarGroup, ivy_directory: str) -> Path:
    """Download through Spark's resolver, which reads ~/.m2 and then DEFAULT_ARTIFACT_REPOSITORY or Maven Central."""
    find_java_executable()
    exclusions = ",".join(f"{group_id}:*" for group_id in _GROUP_IDS_IN_SPARK)
    uris = [f"ivy://{coordinate}?transitive=false" for coordinate in group.intransitive]
    uris += [f"ivy://{coordinate}?exclude={exclusions}" for coordinate in group.transitive]
    run_tool(
        [sys.executable, "-c", _RESOLVER_SCRIPT, ivy_directory, *uris],
        f"{group.purpose} needs jars from Maven, and they could not be fetched. Run this once with a network, "
        "or set DEFAULT_ARTIFACT_REPOSITORY to your Maven mirror.",
    )
    return Path(ivy_directory, "jars")
