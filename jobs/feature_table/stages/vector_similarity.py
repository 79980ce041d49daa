"""The similarity columns of vector features: how close a row's vector is to those of its user's clicked items.

The ASSEMBLE stage and the Ranker both call this module. A history entry has only an item version, so its vector is
read from the item table, which keeps every version.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence

import numpy as np
import pyarrow as pa

from ctr_models.common.columns import ArrowColumn, to_int64
from ctr_models.common.ragged import expand_ranges, find_group_starts
from ctr_models.data.row_filter import open_parquet_stream
from jobs.feature_table.aggregations.arrays import Arrays
from jobs.feature_table.stages.context_lists import ContextLists
from schemas.features import get_similarity_names
from schemas.manifest import VERSION_COLUMN
lazy from jobs.feature_table.aggregations.similarities import SimilarityAccumulator

_ITEM_CHUNK_ROWS = 4_096


def compute_similarity_columns(
    vectors: Mapping[str, ArrowColumn], clicked: ContextLists, items: Iterable[pa.RecordBatch]
) -> Arrays:
    """Return the similarity columns of the rows whose histories are `clicked`. Missing values are NaN.

    Args:
        vectors: The rows' vectors, by feature name.
        items: The version column and the same features, with each version of `clicked` exactly once.
    """
    # A history is a range of entries. Consecutive rows with the same range, such as those of a page, form a group.
    starts, lengths = clicked.offsets[:-1], clicked.lengths
    first_rows = find_group_starts(np.append(clicked.indices, -1)[starts], lengths)
    versions = clicked.payload["version"][clicked.indices[expand_ranges(starts[first_rows], lengths[first_rows])]]
    group_offsets = np.append(first_rows, len(lengths))
    accumulators = {
        name: SimilarityAccumulator(name, column, group_offsets, versions, lengths[first_rows])
        for name, column in vectors.items()
    }
    for chunk in items if len(versions) else ():
        for name, accumulator in accumulators.items():
            accumulator.add_items(to_int64(chunk[VERSION_COLUMN]), chunk[name])
    columns = Arrays()
    for name, accumulator in accumulators.items():
        columns.update(zip(get_similarity_names(name), accumulator.compute_similarities(), strict=True))
    return columns


def scan_item_vectors(locations: Iterable[str], names: Sequence[str]) -> Iterator[pa.RecordBatch]:
    """Yield the version column and the features `names` of the item files at `locations`, in small chunks."""
    for location in locations:
        with open_parquet_stream(location) as parquet:
            yield from parquet.iter_batches(_ITEM_CHUNK_ROWS, columns=[VERSION_COLUMN, *names], use_threads=False)
