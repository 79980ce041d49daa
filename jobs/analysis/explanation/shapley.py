"""Sampled Shapley values of groups of columns, for any function of a row.

A coalition's value is the mean output on background rows whose columns in the coalition are replaced by the explained
row's. Each background row is turned into that row one group at a time, in a random order and in its reverse. The
steps sum to the difference of the two outputs, so the values sum to `output - base`. The reverse order removes the
sampling error of pairwise interactions.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa


@dataclass(frozen=True)
class ShapleyValues:
    output: float  # Of the explained row.
    base: float  # The mean output of the background rows.
    values: np.ndarray  # [groups]
    standard_errors: np.ndarray  # [groups], due to sampling the background rows and the orders.


def estimate_shapley_values(
    compute_outputs: Callable[[pa.Table], np.ndarray],
    row: pa.Table,
    background: pa.Table,
    column_groups: Sequence[Sequence[str]],
    seed: int = 0,
) -> ShapleyValues:
    """Explain the output of the one-row table `row`. About 2 * background rows * groups rows are evaluated."""
    sample_count, group_count = len(background), len(column_groups)
    rng = np.random.default_rng(seed)
    forward_ranks = rng.permuted(np.tile(np.arange(group_count), (sample_count, 1)), axis=1)
    ranks = np.stack([forward_ranks, group_count - 1 - forward_ranks])  # [2, samples, groups]

    # The explained row has the index `sample_count`. After step s, the groups of rank <= s have its values.
    source_rows = pa.concat_tables([background, row], promote_options="default").combine_chunks()
    steps, background_indices = np.arange(group_count - 1), np.arange(sample_count)[:, None]
    columns: dict[str, pa.ChunkedArray] = {}
    for group_index, names in enumerate(column_groups):
        indices = np.where(ranks[:, :, group_index, None] <= steps, sample_count, background_indices)
        all_indices = np.concatenate([np.arange(sample_count + 1), indices.ravel()])
        columns |= {name: source_rows[name].take(all_indices) for name in names}
    outputs = compute_outputs(pa.table(columns))

    paths = np.empty((2, sample_count, group_count + 1))
    paths[:, :, 0], paths[:, :, -1] = outputs[:sample_count], outputs[sample_count]
    paths[:, :, 1:-1] = outputs[sample_count + 1 :].reshape(2, sample_count, group_count - 1)
    samples = np.take_along_axis(np.diff(paths), ranks, axis=2).mean(axis=0)
    return ShapleyValues(
        output=float(outputs[sample_count]),
        base=float(outputs[:sample_count].mean()),
        values=samples.mean(axis=0),
        standard_errors=samples.std(axis=0) / np.sqrt(max(sample_count - 1, 1)),
    )
