"""Reservoir sampling of a stream of tables."""

from collections.abc import Iterable

import numpy as np
import pyarrow as pa


def sample_rows(batches: Iterable[pa.Table], max_rows: int) -> tuple[pa.Table, int]:
    """Return a uniform, deterministic sample of at most `max_rows` rows in input order, and the input row count."""
    # Each row draws a random priority, and the sample is the rows with the lowest ones.
    rng = np.random.default_rng(0)
    reservoir: list[pa.Table] = []
    priorities, max_priority, row_count = np.empty(0), 1.0, 0

    def select_lowest() -> tuple[pa.Table, np.ndarray]:
        indices = np.sort(np.argsort(priorities)[:max_rows])
        return pa.concat_tables(reservoir).take(indices), priorities[indices]

    for batch in batches:
        batch_priorities = rng.random(len(batch))
        is_candidate = batch_priorities < max_priority
        reservoir.append(batch.filter(is_candidate))
        priorities = np.append(priorities, batch_priorities[is_candidate])
        row_count += len(batch)
        if len(priorities) > 2 * max_rows:
            rows, priorities = select_lowest()
            reservoir, max_priority = [rows], priorities.max()
    return select_lowest()[0] if reservoir else pa.table({}), row_count
