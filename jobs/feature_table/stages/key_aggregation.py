"""The AGGREGATE stage, partitioned by feature key, and the FIT_PRIORS stage, partitioned by feature."""

from collections.abc import Iterator

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ctr_models.common import files
from ctr_models.common.columns import to_int64
from jobs.engines.job import ShuffleBlock, scatter_rows
from jobs.feature_table.aggregations.prior_fitting import fit_priors
from jobs.feature_table.aggregations.selection import AggregateIndex, merge_history
from jobs.feature_table.aggregations.value_totals import CumulativeValues
from jobs.feature_table.file_records import HashRangeFile
from jobs.feature_table.stages.context import BatchContext, write_table_file
from jobs.feature_table.stages.messages import (
    LOGGED_IMPRESSIONS,
    QUERY_IMPRESSIONS,
    HistogramDeltasTopic,
    ItemVersionsTopic,
    LookupRequestTopic,
    LookupResponseTopic,
    PriorsTopic,
    Stage,
    StageInput,
    StageOutput,
    TilesTopic,
    get_priors_name,
    to_arrays,
)
from jobs.kernels.sorting import rank_densely
from schemas.errors import UserError
from schemas.features import MAX_PRIOR_GROUPS, SmoothedCtrFeature
from schemas.manifest import VERSION_COLUMN


def aggregate_by_key(context: BatchContext, partition: int, inputs: StageInput) -> Iterator[StageOutput]:
    """Merge each feature's new tiles with its state, serve its lookups, and write new state and item versions."""
    last_readers = {owner: name for name, owner in context.request_owners.items()}
    for feature_index, (name, feature) in enumerate(context.aggregate_features.items()):
        new_tiles = to_arrays(inputs.pop(TilesTopic(name))) if TilesTopic(name) in inputs else None
        tiles = context.load_state(name, "key", partition, new_tiles)
        if tiles is None:
            continue
        aggregator = context.make_aggregator(name)
        history, owner = merge_history(aggregator, tiles), context.request_owners[name]
        yield from _serve_lookups(name, owner, history.index, inputs, is_last_reader=last_readers[owner] == name)
        if name in context.indexed_names:
            compacted = merge_history(aggregator, history.make_snapshot(context.days[0] - 1))
            yield context.write_index(name, partition, compacted.index.totals)
        if isinstance(feature, SmoothedCtrFeature):
            assert not isinstance(history, CumulativeValues)
            deltas = history.compute_histogram_deltas(np.array(context.days))
            if feature.prior_by and len(np.unique(deltas["group"])) > MAX_PRIOR_GROUPS:
                raise UserError(
                    f"features.{name}.prior_by exceeds the limit of {MAX_PRIOR_GROUPS:,} groups. "
                    "Use a column with fewer distinct values, such as a category."
                )
            fit_partition = feature_index % context.partition_count
            yield ShuffleBlock(Stage.FIT_PRIORS, fit_partition, HistogramDeltasTopic(name), pa.table(deltas))
        if new_tiles and context.writes_state:
            yield from context.write_state(name, partition, aggregator.merge_by_day(new_tiles), is_snapshot=False)
        if context.writes_snapshot:
            yield from context.write_state(name, partition, history.make_snapshot(context.days[-1]), is_snapshot=True)
    if ItemVersionsTopic() in inputs:
        yield from _write_new_items(context, partition, inputs[ItemVersionsTopic()])


def _serve_lookups(
    feature_name: str, owner: str, index: AggregateIndex, inputs: StageInput, is_last_reader: bool
) -> Iterator[ShuffleBlock]:
    for impressions in (LOGGED_IMPRESSIONS, QUERY_IMPRESSIONS):
        request_topic = LookupRequestTopic(owner, impressions)
        if request_topic in inputs:
            requests = to_arrays(inputs.pop(request_topic) if is_last_reader else inputs[request_topic])
            indices, totals = index.lookup_as_of(requests)
            responses = pa.table(totals | {"request_index": requests["request_index"][indices]})
            response_topic = LookupResponseTopic(feature_name, impressions)
            yield from scatter_rows(Stage.ASSEMBLE, requests["source_partition"][indices], response_topic, responses)


def _write_new_items(context: BatchContext, partition: int, items: pa.Table) -> Iterator[HashRangeFile]:
    """Write the item versions that are not yet in the table's item files."""
    _, first_indices = rank_densely(to_int64(items[VERSION_COLUMN]))
    versions = to_int64(items[VERSION_COLUMN])[first_indices]
    stored_tables = [
        files.open_parquet(f"{context.table_path}/{file.path}").read([VERSION_COLUMN], use_threads=False)
        for file in context.item_files
        if file.overlaps_partition(partition, context.partition_count)
    ]
    is_new = np.ones(len(versions), bool)
    if stored_tables:
        stored_versions = pa.concat_tables(stored_tables)[VERSION_COLUMN]
        is_new[pc.index_in(stored_versions, pa.array(versions)).drop_null().to_numpy()] = False
    if is_new.any():
        new_items = items.take(first_indices[is_new])
        path, size = write_table_file(context.output_directory, "_items", new_items, write_statistics=False)
        yield HashRangeFile(path=path, rows=len(new_items), size=size, part=partition, parts=context.partition_count)


def fit_daily_priors(
    context: BatchContext, partition: int, inputs: dict[HistogramDeltasTopic, pa.Table]
) -> Iterator[StageOutput]:
    """Fit the priors of the features in this partition, and broadcast them to all partitions of ASSEMBLE."""
    for topic, deltas in inputs.items():
        priors = fit_priors(to_arrays(deltas), np.array(context.days))
        if topic.feature in context.indexed_names:
            yield context.write_index(get_priors_name(topic.feature), 0, priors)
        for target_partition in range(context.partition_count):
            yield ShuffleBlock(Stage.ASSEMBLE, target_partition, PriorsTopic(topic.feature), pa.table(priors))
