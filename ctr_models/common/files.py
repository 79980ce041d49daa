"""File operations on a *location*: an absolute local path or a URL. The standard AWS variables configure S3."""

import os
import re
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import datetime
from functools import cache
from typing import Any
from urllib.parse import unquote, urlsplit

import pyarrow as pa
import pyarrow.parquet as pq
from pyarrow import fs

from schemas.credentials import check_no_credentials
from schemas.errors import RetryableError, UserError

_TRANSIENT_S3_ERRORS = re.compile("NETWORK|UNAVAILABLE|SLOW_DOWN|INTERNAL")


def normalize_location(location: str | os.PathLike[str]) -> str:
    """Return the form that the other functions require: an absolute path, or a URL without a trailing slash."""
    text = os.fspath(location)
    check_no_credentials(text)
    if text.startswith("file://"):
        text = unquote(urlsplit(text).path)
    if text.startswith("s3a://"):
        text = text.replace("s3a", "s3", 1)
    return text.rstrip("/") if "://" in text else os.path.abspath(os.path.expanduser(text))


def get_s3_endpoint() -> str | None:
    return os.environ.get("AWS_ENDPOINT_URL_S3") or os.environ.get("AWS_ENDPOINT_URL") or None


def get_s3_region() -> str:
    return os.environ.get("AWS_REGION") or os.environ.get("AWS_DEFAULT_REGION") or "us-east-1"


def make_s3_error(location: str, cause: object, is_permanent: bool) -> Exception:
    """Return a UserError for a rejected request, or a RetryableError for an unreachable server."""
    if is_permanent:
        return UserError(f"Cannot use {location}: {cause}. Check the bucket, AWS_REGION and the AWS credentials.")
    return RetryableError(f"Cannot reach {location}: {cause}. Check the server and AWS_ENDPOINT_URL.")


def has_opened_s3() -> bool:
    return bool(_get_s3_filesystem.cache_info().currsize)


@cache
def _get_remote_filesystem(root: str) -> fs.FileSystem:
    try:
        return fs.FileSystem.from_uri(root)[0]
    except (pa.ArrowException, OSError) as error:
        raise UserError(f"Cannot open {root}: {error}. Use a local directory or an s3:// URL.") from None


@cache
def _get_s3_filesystem() -> fs.FileSystem:
    # deltalake is configured only by environment variables, and needs these two set explicitly. Setting them here
    # suffices, because pyarrow always accesses a location before deltalake does.
    os.environ["AWS_REGION"] = get_s3_region()
    if endpoint := get_s3_endpoint():
        os.environ.setdefault("AWS_ALLOW_HTTP", str(endpoint.startswith("http://")).lower())
    return fs.S3FileSystem(region=get_s3_region(), endpoint_override=endpoint)


@contextmanager
def _translate_s3_errors(location: str) -> Iterator[None]:
    """Wrap the operations that are the first to access a location, and so detect a misconfiguration."""
    try:
        yield
    except OSError as error:
        if not location.startswith("s3://"):
            raise
        raise make_s3_error(location, error, is_permanent=not _TRANSIENT_S3_ERRORS.search(str(error))) from None


def resolve_location(location: str) -> tuple[fs.FileSystem, str]:
    """Return the filesystem of `location`, and the path within it."""
    scheme, separator, path = location.partition("://")
    if not separator:
        return fs.LocalFileSystem(), location
    return _get_s3_filesystem() if scheme == "s3" else _get_remote_filesystem(f"{scheme}://{path.split('/')[0]}"), path


def exists(location: str) -> bool:
    filesystem, path = resolve_location(location)
    with _translate_s3_errors(location):
        return filesystem.get_file_info(path).type != fs.FileType.NotFound


def get_modification_time(location: str) -> datetime:
    filesystem, path = resolve_location(location)
    return filesystem.get_file_info(path).mtime


def list_files(directory: str) -> dict[str, fs.FileInfo]:
    """List the files under `directory` recursively, keyed by relative path. A missing directory has none."""
    filesystem, path = resolve_location(directory)
    with _translate_s3_errors(directory):
        entries = filesystem.get_file_info(fs.FileSelector(path, recursive=True, allow_not_found=True))
    return {entry.path[len(path) :].lstrip("/"): entry for entry in entries if entry.is_file}


def list_directories(directory: str) -> list[str]:
    """Return the sorted names of the immediate subdirectories of `directory`."""
    filesystem, path = resolve_location(directory)
    with _translate_s3_errors(directory):
        entries = filesystem.get_file_info(fs.FileSelector(path, allow_not_found=True))
    return sorted(entry.base_name for entry in entries if entry.type == fs.FileType.Directory)


def read_bytes(location: str) -> bytes:
    filesystem, path = resolve_location(location)
    with filesystem.open_input_file(path) as file:
        return file.read()


@contextmanager
def create_atomically(location: str) -> Iterator[str]:
    """Yield a temporary location at which the caller creates a file or a local directory.

    It is renamed to `location` if the block succeeds, and deleted otherwise. Missing parent directories are created.
    """
    filesystem, path = resolve_location(location)
    suffix = f".{uuid.uuid4().hex}.tmp"
    filesystem.create_dir(os.path.dirname(path))
    try:
        yield location + suffix
        filesystem.move(path + suffix, path)
    except BaseException:
        remove_path(location + suffix)
        raise


@contextmanager
def open_atomic_output(location: str) -> Iterator[pa.NativeFile]:
    """Open an output stream whose content replaces `location` only if the block succeeds."""
    with create_atomically(location) as temporary_location, _open_output(temporary_location) as file:
        yield file


def _open_output(location: str) -> pa.NativeFile:
    filesystem, path = resolve_location(location)
    return filesystem.open_output_stream(path, compression=None)


def write_bytes(location: str, content: bytes | pa.Buffer) -> None:
    """Write atomically. An upload to an object store is already atomic, so only a local file needs a rename."""
    with _open_output(location) if "://" in location else open_atomic_output(location) as file:
        file.write(content)


def remove_path(location: str) -> None:
    """Delete a file or a directory tree, if it exists."""
    filesystem, path = resolve_location(location)
    file_type = filesystem.get_file_info(path).type
    if file_type == fs.FileType.Directory:
        filesystem.delete_dir(path)
    elif file_type == fs.FileType.File:
        filesystem.delete_file(path)


def open_parquet(location: str) -> pq.ParquetFile:
    filesystem, path = resolve_location(location)
    return pq.ParquetFile(path, filesystem=filesystem)


def write_parquet(location: str, table: pa.Table, **options: Any) -> int:
    """Write `table` atomically, passing `options` to `pyarrow.parquet.write_table`. Return the size in bytes."""
    sink = pa.BufferOutputStream()
    pq.write_table(table, sink, **options)
    content = sink.getvalue()
    write_bytes(location, content)
    return content.size
