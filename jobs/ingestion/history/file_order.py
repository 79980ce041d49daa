"""The order in which raw files are read. It determines row numbers, which are the times of a row-ordered table."""

import json
import re
from collections.abc import Collection, Sequence
from urllib.parse import unquote

from ctr_models.common import files
from jobs.ingestion.discovery import RawFile, get_natural_sort_key

# These Delta operations copy rows to new files without adding or changing any.
_COPYING_OPERATIONS = ("OPTIMIZE", "DELETE")


class DeltaHistory:
    """The commit order and the lineage of the Delta data files among `raw_files`, whose names are random."""

    def __init__(self, data_directory: str, raw_files: Sequence[RawFile]) -> None:
        # The version that added each file. A rewritten file takes the earliest version of the files that it replaces.
        self._versions: dict[str, int] = {}
        # For each rewritten file: the files that it replaces, or None if the commit may have changed rows.
        self._origins: dict[str, list[str] | None] = {}
        for delta_root in {file.delta_root for file in raw_files if file.delta_root is not None}:
            log_directory = f"{data_directory}/{delta_root}_delta_log"
            for name in sorted(name for name in files.list_files(log_directory) if re.fullmatch(r"\d{20}\.json", name)):
                self._add_commit(delta_root, int(name[:20]), files.read_bytes(f"{log_directory}/{name}"))

    def _add_commit(self, delta_root: str, version: int, content: bytes) -> None:
        actions = [json.loads(line) for line in content.splitlines()]
        added_names, removed_names = (
            [delta_root + unquote(action[action_type]["path"]) for action in actions if action_type in action]
            for action_type in ("add", "remove")
        )
        is_copy = any(action.get("commitInfo", {}).get("operation") in _COPYING_OPERATIONS for action in actions)
        for name in added_names:
            origin_versions = (self._versions.get(removed_name, -1) for removed_name in removed_names)
            self._versions.setdefault(name, min(origin_versions, default=version))
            if removed_names:
                self._origins[name] = removed_names if is_copy else None

    def get_sort_key(self, file: RawFile) -> tuple[int, int]:
        # Files whose commits have expired from the log are the oldest.
        return (self._versions[file.name], 0) if file.name in self._versions else (-1, file.modification_time_ms)

    def is_rewritten(self, name: str) -> bool:
        return name in self._origins

    def has_only_rows_of(self, name: str, known_names: Collection[str]) -> bool:
        """Return whether all rows of the file `name` were copied, directly or not, from the files `known_names`."""
        origins = self._origins.get(name)
        return origins is not None and all(
            origin in known_names or (origin != name and self.has_only_rows_of(origin, known_names))
            for origin in origins
        )


def sort_by_age(raw_files: Sequence[RawFile], delta_history: DeltaHistory) -> list[RawFile]:
    """Sort files by name, except that Delta files are in commit order and rotated logs as `log.2`, `log.1`, `log`."""
    names = {file.name for file in raw_files}

    def get_sort_key(file: RawFile) -> tuple[object, ...]:
        base_name, _, rotation_number = file.name.rpartition(".")
        if base_name in names and rotation_number.isdecimal():
            return delta_history.get_sort_key(file), get_natural_sort_key(base_name), -int(rotation_number)
        return delta_history.get_sort_key(file), get_natural_sort_key(file.name), 1

    return sorted(raw_files, key=get_sort_key)
