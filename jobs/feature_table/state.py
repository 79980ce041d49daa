"""The files in `_state/`, which let a build continue from earlier days without reading their rows.

A build writes a delta for the keys that each day touched, and periodically a snapshot. The next build reads the latest
snapshot and the deltas after it.
"""

from collections.abc import Sequence

import pyarrow as pa
import pyarrow.compute as pc

from ctr_models.common import files
from jobs.feature_table.aggregations.arrays import get_partition_ids
from jobs.feature_table.file_records import StateFile

SNAPSHOT_INTERVAL_DAYS = 7
_RETAINED_SNAPSHOT_COUNT = 2


def truncate_state(state_files: Sequence[StateFile], day: int) -> list[StateFile]:
    """Return the state without `day` and all later days."""
    return [
        file.model_copy(update={"last_day": min(file.last_day, day - 1)})
        for file in state_files
        if (file.last_day if file.snapshot else file.first_day) < day
    ]


def select_state_files(state_files: Sequence[StateFile], day: int) -> list[StateFile]:
    """Return the state at the start of `day`: for each name, the latest earlier snapshot and the deltas after that."""
    state_files = truncate_state(state_files, day)
    snapshot_days = _list_snapshot_days(state_files)

    def is_selected(file: StateFile) -> bool:
        if not (days := snapshot_days.get(file.name)):
            return True
        return file.last_day == days[-1] if file.snapshot else file.last_day > days[-1]

    return list(filter(is_selected, state_files))


def _list_snapshot_days(state_files: Sequence[StateFile]) -> dict[str, list[int]]:
    """Return each name's days in ascending order. They differ between features if some came from another table."""
    snapshot_days: dict[str, list[int]] = {}
    for name, day in sorted({(file.name, file.last_day) for file in state_files if file.snapshot}):
        snapshot_days.setdefault(name, []).append(day)
    return snapshot_days


def is_snapshot_due(state_files: Sequence[StateFile], first_day: int, last_day: int) -> bool:
    """Whether a build of these days should write a snapshot. `state_files` come from `select_state_files`."""
    first_delta_day = min((file.first_day for file in state_files if not file.snapshot), default=first_day)
    return last_day - first_delta_day + 1 >= SNAPSHOT_INTERVAL_DAYS


def drop_old_snapshots(state_files: Sequence[StateFile]) -> list[StateFile]:
    days = _list_snapshot_days(state_files)
    return [
        file
        for file in state_files
        if not file.snapshot or file.last_day in days[file.name][-_RETAINED_SNAPSHOT_COUNT:]
    ]


def read_state_file(
    table_path: str, file: StateFile, key_column: str, partition: int, partition_count: int
) -> pa.Table:
    """Read the valid rows of `file` whose hash in `key_column` belongs to `partition`."""
    rows = files.open_parquet(f"{table_path}/{file.path}").read(use_threads=False)
    is_valid = pc.less_equal(rows["day"], file.last_day).to_numpy()
    is_selected = is_valid & (get_partition_ids(rows[key_column].to_numpy(), partition_count) == partition)
    return rows if is_selected.all() else rows.filter(is_selected)
