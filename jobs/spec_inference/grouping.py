"""Groups the files of a data directory into tables, and derives each table's name and glob."""

import re
from collections import defaultdict
from dataclasses import dataclass
from pathlib import PurePosixPath

from ctr_models.common import files
from jobs.ingestion.discovery import RawFile, find_raw_files
from jobs.spec_inference.naming import make_unique_name, split_words

DATE_IN_PATH_PATTERN = r"((?:19|20)\d\d)[-_/]?(0[1-9]|1[0-2])[-_/]?([0-3]\d)"
_TABLE_EXTENSIONS = {"", "csv", "tsv", "tab", "psv", "txt", "dat", "log", "json", "jsonl", "ndjson", "parquet", "pq"}
_NON_TABLE_PATTERN = re.compile(r"(?i)(^|/)(readme|licen[cs]e|notes|makefile)[^/]*$")
_SPLIT_NAMES = {"train", "training", "valid", "validation", "val", "dev", "test"}
_STOP_WORDS = {"part", "data", "day"}
_GENERIC_TABLE_NAMES = {"events", "log", "logs", "export", "output"}


@dataclass(frozen=True)
class FileGroup:
    """The files of one table. `path` is the file name or glob for the spec."""

    name: str
    path: str
    files: list[RawFile]


def group_files(data_directory: str) -> list[FileGroup]:
    """Group files by name pattern or Delta table. Documentation files and Clickmill stores are skipped."""
    paths = files.list_files(data_directory)
    store_roots = tuple(path.removesuffix("writer.lock") for path in paths if path.endswith("/writer.lock"))
    delta_roots = {path.partition("_delta_log/")[0] for path in paths if "/_delta_log/" in f"/{path}"}
    files_by_pattern: dict[str, list[RawFile]] = defaultdict(list)
    for file in find_raw_files(data_directory, "."):
        if file.name.startswith(store_roots) or _NON_TABLE_PATTERN.search(file.name):
            continue
        if file.is_delta:
            delta_root = next(root for root in delta_roots if file.name.startswith(root))
            files_by_pattern[delta_root.rstrip("/") or "."].append(file)
        elif PurePosixPath(file.name).suffix[1:].lower() in _TABLE_EXTENSIONS:
            files_by_pattern[_generalize_path(file.name)].append(file)
    groups: list[FileGroup] = []
    for pattern, table_files in files_by_pattern.items():
        name = make_unique_name(_infer_table_name(pattern), [group.name for group in groups])
        groups.append(FileGroup(name, _choose_glob(data_directory, pattern, table_files), table_files))
    return groups


def _generalize_path(path: str) -> str:
    """Replace dates, sequence numbers, UUIDs, partition values and split names with wildcards."""
    *directories, file_name = path.split("/")
    directories = ["*" if name.lower() in _SPLIT_NAMES else re.sub("=.*", "=*", name) for name in directories]
    file_name = re.sub(r"^part-\d[^.]*(\.c\d+)?(\.(snappy|zstd|gz))?|[0-9a-f]{8}-?[0-9a-f-]{23,}", "0", file_name)
    return re.sub(r"\d+([-_.T:]\d+)*", "*", "/".join([*directories, file_name])).replace("**", "*")


def _choose_glob(data_directory: str, pattern: str, table_files: list[RawFile]) -> str:
    """Return a glob that matches exactly `table_files` now and, if they form a series, its future files."""
    names = [file.name for file in table_files]
    if table_files[0].is_delta:
        return pattern
    if len(names) == 1 and not re.search(DATE_IN_PATH_PATTERN, names[0]):
        return names[0]
    for glob in (pattern, pattern.replace("*", "[0-9]*")):
        if [file.name for file in find_raw_files(data_directory, glob)] == names:
            return glob
    return names[0] if len(names) == 1 else "{" + ",".join(names) + "}"


def _infer_table_name(pattern: str) -> str:
    """Return the last path component that has a name, preferring one that is not generic."""
    stems = [PurePosixPath(component).stem for component in pattern.split("/") if "=" not in component]
    candidates = (" ".join(word for word in split_words(stem) if word not in _STOP_WORDS) for stem in reversed(stems))
    return min(filter(None, candidates), key=lambda name: name in _GENERIC_TABLE_NAMES, default="log")
