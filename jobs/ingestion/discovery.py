"""Listing and opening a table's raw files, given a file name, a directory, a glob or a Delta table."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from urllib.parse import unquote

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import xxhash
from pyarrow import fs
lazy from deltalake import DeltaTable
lazy from deltalake.exceptions import DeltaError

from ctr_models.common import files
from schemas.errors import UserError

CHECKSUM_CHUNK_BYTES = 4 << 20
_GLOB_TOKEN = re.compile(r"(\*\*/|\*\*|\*|\?|\[[^\]/]+\]|\{[^}]*,[^}]*\})")
_REGEX_BY_WILDCARD = {"**/": "(?:.*/)?", "**": ".*", "*": "[^/]*", "?": "[^/]"}
# Hidden files, notes, backups, and the temporary files of uploads, downloads and editors.
_IGNORED_FILE = re.compile(
    r"(^|/)(\.|~\$|_[^/=]*(/|$))|~$"
    r"|\.(md|crc|bak|orig|swp|te?mp|part|partial|filepart|crdownload|inprogress|_COPYING_)(\.gz)?$",
    re.IGNORECASE,
)
_FRAME_FILE_PREFIX = "<DataFrame>/"
_HIVE_NULL = "__HIVE_DEFAULT_PARTITION__"


@dataclass(frozen=True)
class RawFile:
    name: str
    """The path under `--data`, without `.gz`, so that compressing a file does not change its name."""
    location: str
    size: int
    fingerprint: str
    """Made of the size and the modification time, so it changes whenever the content does."""
    partition_values: dict[str, str | None] = field(default_factory=dict)
    """Column values from `name=value` directories or from the Delta log."""

    # The remaining fields are set only for a data file of a Delta table.
    delta_root: str | None = None
    """The table's directory under `--data`, with a trailing slash."""
    logical_names: dict[str, str] = field(default_factory=dict)
    """Delta column mapping, from physical to logical names."""
    live_row_bitmap: bytes | None = None
    """The deletion vector, with a 1 bit for each row that is not deleted."""
    modification_time_ms: int = 0

    @property
    def is_delta(self) -> bool:
        return self.delta_root is not None

    @property
    def is_gzipped(self) -> bool:
        return self.location.endswith(".gz")


def open_raw_stream(file: RawFile, encoding: str) -> pa.NativeFile:
    """Open a stream of the decompressed content, transcoded from `encoding` to UTF-8. With `utf-8` it is unchanged."""
    filesystem, path = files.resolve_location(file.location)
    stream = filesystem.open_input_stream(path, compression="gzip" if file.is_gzipped else None)
    return pa.transcoding_input_stream(stream, encoding, "utf-8")


def open_raw_parquet(file: RawFile) -> pq.ParquetFile:
    if file.is_gzipped:
        return pq.ParquetFile(pa.BufferReader(open_raw_stream(file, "utf-8").read()), coerce_int96_timestamp_unit="us")
    filesystem, path = files.resolve_location(file.location)
    return pq.ParquetFile(path, filesystem=filesystem, coerce_int96_timestamp_unit="us")


def find_raw_files(data_directory: str, path: str) -> list[RawFile]:
    """List the files that `path` selects under `data_directory`, in natural order of their names.

    Raises:
        UserError: If a directory cannot be listed, or a Delta log cannot be read.
    """
    path = _normalize_path(path)
    try:
        matches = _list_matching_files(data_directory, path)
    except OSError as error:
        raise UserError(f"Cannot list {data_directory}/{path}: {error}") from None
    delta_roots = tuple({name.partition("_delta_log/")[0] for name in matches if "/_delta_log/" in f"/{name}"})
    raw_files = [file for root in delta_roots for file in _list_delta_files(data_directory, root)]
    prefix_length = len(_get_literal_prefix(path))
    for name, info in matches.items():
        uncompressed_name = name.removesuffix(".gz")
        is_ignored = uncompressed_name != path.removesuffix(".gz") and _IGNORED_FILE.search(name[prefix_length:])
        # While gzip is running, the original and the compressed copy both exist.
        is_compressed_copy = name.endswith(".gz") and uncompressed_name in matches
        if not (is_ignored or is_compressed_copy or name.startswith(delta_roots)):
            location, fingerprint = f"{data_directory}/{name}", f"{info.size}-{info.mtime_ns}"
            partition_values = parse_partition_values(location)
            raw_files.append(RawFile(uncompressed_name, location, info.size, fingerprint, partition_values))
    return sorted(raw_files, key=lambda file: get_natural_sort_key(file.name))


def find_frame_files(directory: str) -> list[RawFile]:
    """List the Parquet files to which a DataFrame was written.

    They are one delivery, so all have the same fingerprint: a checksum of their content, whatever their times.
    """
    listing = sorted(
        (name, info.size) for name, info in files.list_files(directory).items() if name.endswith(".parquet")
    )
    raw_files = [RawFile(_FRAME_FILE_PREFIX + name, f"{directory}/{name}", size, "") for name, size in listing]
    checksum = xxhash.xxh3_128()
    for file in raw_files:
        with open_raw_stream(file, "utf-8") as stream:
            while chunk := stream.read_buffer(CHECKSUM_CHUNK_BYTES):
                checksum.update(chunk)
    return [replace(file, fingerprint=checksum.hexdigest()) for file in raw_files]


def get_delivery_path(name: str) -> str:
    """Return the path at which the file `name` was delivered. All files of a DataFrame have the same path."""
    return _FRAME_FILE_PREFIX if is_frame_file(name) else name


def is_frame_file(name: str) -> bool:
    return name.startswith(_FRAME_FILE_PREFIX)


def get_natural_sort_key(name: str) -> list[str | int]:
    """Return a key that sorts `day_2` before `day_10`.

    Stored row numbers depend on this order. `natsort` orders non-ASCII names differently, as it normalizes Unicode.
    """
    return [int(token) if index % 2 else token for index, token in enumerate(re.split(r"([0-9]+)", name))]


def matches_path(name: str, path: str) -> bool:
    """Return whether a table's `path` selects the file whose `RawFile.name` is `name`. The file need not exist."""
    path = _normalize_path(path).removesuffix(".gz")
    is_literal_match = path in ("", name) or name.startswith(f"{path}/")
    return is_literal_match or bool(re.fullmatch(f"{_translate_glob(path)}(/.*)?", name))


def parse_partition_values(location: str) -> dict[str, str | None]:
    """Return the values of the Hive-style `name=value` directories in `location`."""
    pairs = (directory.split("=", 1) for directory in location.split("/")[:-1] if "=" in directory)
    return {unquote(name): None if value == _HIVE_NULL else unquote(value) for name, value in pairs}


def _normalize_path(path: str) -> str:
    return "/".join(segment for segment in path.split("/") if segment not in ("", "."))


def _get_literal_prefix(path: str) -> str:
    """Return the directories of `path` before its first wildcard, or `path` itself if it has no wildcard."""
    wildcard = _GLOB_TOKEN.search(path)
    return path[: wildcard.start()].rpartition("/")[0] if wildcard else path


def _list_matching_files(data_directory: str, path: str) -> dict[str, fs.FileInfo]:
    filesystem, root = files.resolve_location(data_directory)
    for name in (path, f"{path}.gz"):
        if path and (info := filesystem.get_file_info(f"{root}/{name}")).is_file:
            return {name: info}
    prefix = _get_literal_prefix(path)
    listing = files.list_files(f"{data_directory}/{prefix}".rstrip("/"))
    candidates = {f"{prefix}/{name}".lstrip("/"): info for name, info in listing.items()}
    if prefix == path:
        return candidates
    pattern = re.compile(_translate_glob(path) + r"(\.gz)?(/.*)?")
    return {name: info for name, info in candidates.items() if pattern.fullmatch(name)}


def _translate_glob(pattern: str) -> str:
    """Convert a glob to a regular expression. `glob.translate` supports neither `{a,b}` nor `**` within a segment."""
    tokens = _GLOB_TOKEN.split(pattern)  # Literal text and wildcards alternate.
    return "".join(_translate_wildcard(token) if index % 2 else re.escape(token) for index, token in enumerate(tokens))


def _translate_wildcard(wildcard: str) -> str:
    if wildcard.startswith("["):
        return "[" + re.sub("^!", "^", re.escape(wildcard[1:-1]).replace(r"\-", "-")) + "]"
    if wildcard.startswith("{"):
        return "(" + "|".join(map(_translate_glob, wildcard[1:-1].split(","))) + ")"
    return _REGEX_BY_WILDCARD[wildcard]


def _list_delta_files(data_directory: str, delta_root: str) -> Iterator[RawFile]:
    """List the data files of a Delta table's latest version, so that an ingestion can read only the new ones."""
    table_location = f"{data_directory}/{delta_root}".rstrip("/")
    try:
        table = DeltaTable(table_location)
        actions = pa.table(table.get_add_actions(flatten=True))
        has_deletion_vectors = "deletionVectors" in (table.protocol().reader_features or ())
        vectors = pa.table(table.deletion_vectors()) if has_deletion_vectors else None
    except DeltaError as error:
        raise UserError(f"Cannot read the Delta table {table_location}: {error}") from None
    bitmaps_by_file_name = {
        unquote(uri.as_py()).rpartition("/")[2]: _pack_bitmap(is_live.values)
        for uri, is_live in (zip(vectors["filepath"], vectors["selection_vector"], strict=True) if vectors else ())
    }
    logical_names = {
        column.metadata.get("delta.columnMapping.physicalName", column.name): column.name
        for column in table.schema().fields
    }
    partition_columns = [name for name in actions.column_names if name.startswith("partition.")]
    for action in actions.select(["path", "size_bytes", "modification_time", *partition_columns]).to_pylist():
        path, size = unquote(action["path"]), action["size_bytes"]
        bitmap = bitmaps_by_file_name.get(path.rpartition("/")[2])
        values = {name.removeprefix("partition."): action[name] for name in partition_columns}
        yield RawFile(
            name=delta_root + path,
            location=files.normalize_location(path) if "://" in path else f"{table_location}/{path}",
            size=size,
            fingerprint=f"{size}-{action['modification_time']}-{xxhash.xxh64_hexdigest(bitmap or b'')}",
            partition_values={
                logical_names.get(name, name): None if value is None else str(value) for name, value in values.items()
            },
            delta_root=delta_root,
            logical_names=logical_names,
            live_row_bitmap=bitmap,
            modification_time_ms=action["modification_time"],
        )


def _pack_bitmap(is_live: pa.BooleanArray) -> bytes:
    """Pack eight rows into a byte. The padding bits are 1, because rows past the end of a deletion vector are live."""
    padding = [True] * (-len(is_live) % 8)
    return np.packbits(np.append(is_live.to_numpy(zero_copy_only=False), padding).astype(bool)).tobytes()
