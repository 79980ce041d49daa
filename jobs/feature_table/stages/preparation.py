"""The PREPARE stage, partitioned by user: deduplicate and sort impressions, pre-aggregate them, and request lookups."""

from collections.abc import Iterator

import numpy as np
import pyarrow as pa

from ctr_models.common.columns import get_null_mask, to_int64
from jobs.engines.job import ShuffleBlock, scatter_rows
from jobs.feature_table.aggregations.arrays import (
    Arrays,
    encode_sort_key,
    get_partition_ids,
    take_rows,
)
from jobs.feature_table.columns import (
    EVENT_TIME,
    IMPRESSION_KEY,
    INPUT_INDEX,
    IS_PREDICTION_ROW,
    JOIN_MISS_MASK,
    PARTITION_KEY,
    POSITION,
    get_key_column,
    get_request_column,
    get_value_column,
)
from jobs.feature_table.stages import sorting
from jobs.feature_table.stages.context import BatchContext
from jobs.feature_table.stages.deduplication import CONFLICT, NOT_DISCARDED, get_discard_reasons, partition_by_key
from jobs.feature_table.stages.messages import (
    LOGGED_IMPRESSIONS,
    QUERY_IMPRESSIONS,
    DayRowCounts,
    DiscardTopic,
    EventTopic,
    HashedFeaturesTopic,
    ImpressionTopic,
    ItemVersionsTopic,
    LookupRequestTopic,
    PreviousKeysTopic,
    Stage,
    StageInput,
    StageOutput,
    TilesTopic,
    Topic,
)
from jobs.feature_table.stages.tiles import make_event_tiles, make_impression_tiles
from jobs.kernels.sorting import rank_densely
from schemas.manifest import DAY_COLUMN, ITEM_COLUMN, TIME_COLUMN, USER_COLUMN, VERSION_COLUMN


def partition_input(context: BatchContext, topic: Topic, tables: Iterator[pa.Table]) -> Iterator[ShuffleBlock]:
    """Send the impression keys of the input `tables` to DEDUPLICATE, and impressions and events to PREPARE."""
    for rows in tables:
        if topic in (LOGGED_IMPRESSIONS, PreviousKeysTopic()) and IMPRESSION_KEY in rows.column_names:
            yield from partition_by_key(context, topic, rows)
        if not isinstance(topic, PreviousKeysTopic):
            partition_ids = get_partition_ids(to_int64(rows[PARTITION_KEY]), context.partition_count)
            yield from scatter_rows(Stage.PREPARE, partition_ids, topic, rows)


def prepare_partition(
    context: BatchContext, partition: int, inputs: StageInput, days_without_restart: list[int]
) -> Iterator[StageOutput]:
    """Send AGGREGATE the tiles, lookup requests and item versions, and ASSEMBLE the sorted rows."""
    for topic in (LOGGED_IMPRESSIONS, QUERY_IMPRESSIONS):
        if topic in inputs:
            yield from _deduplicate_and_sort(context, partition, topic, inputs, days_without_restart)
    impression_topics = [topic for topic in inputs if isinstance(topic, ImpressionTopic)]

    for name, feature in context.aggregate_features.items():
        for topic in impression_topics if context.request_owners[name] == name else ():
            requests, request_indices = _make_lookup_requests(context, name, inputs[topic], partition)
            inputs[topic] = inputs[topic].append_column(get_request_column(name), pa.array(request_indices))
            yield from _scatter_by_feature_key(context, LookupRequestTopic(name, topic), requests)
        source = EventTopic(feature.event_name) if feature.event_name else LOGGED_IMPRESSIONS
        if source in inputs:
            make_tiles = make_event_tiles if feature.event_name else make_impression_tiles
            yield from _scatter_by_feature_key(context, TilesTopic(name), make_tiles(context, name, inputs[source]))

    consumed = {INPUT_INDEX, EVENT_TIME, JOIN_MISS_MASK, POSITION}
    consumed |= {
        get_name(name) for name in context.aggregate_features for get_name in (get_key_column, get_value_column)
    }
    for input_topic, rows in inputs.items():
        if isinstance(input_topic, ImpressionTopic):
            remaining_rows = rows.select([name for name in rows.column_names if name not in consumed])
            yield ShuffleBlock(Stage.ASSEMBLE, partition, input_topic, remaining_rows)
        elif VERSION_COLUMN in rows.column_names:
            # These events form a context.
            yield from _scatter_item_versions(context, rows, np.arange(len(rows)))
            events = rows.select([USER_COLUMN, TIME_COLUMN, DAY_COLUMN, ITEM_COLUMN, VERSION_COLUMN])
            yield ShuffleBlock(Stage.ASSEMBLE, partition, input_topic, events)


def _deduplicate_and_sort(
    context: BatchContext, partition: int, topic: ImpressionTopic, inputs: StageInput, days_without_restart: list[int]
) -> Iterator[StageOutput]:
    """Replace `inputs[topic]` with its sorted distinct rows, and yield the row counts and the omitted columns."""
    spec, rows = context.spec, inputs.pop(topic).combine_chunks()
    sorting.check_labels(spec, rows)
    key_ranks = sorting.rank_keys(spec, rows)
    if topic.is_query:
        distinct_indices, conflict_indices = np.arange(len(rows)), np.zeros(0, np.int64)
    else:
        reasons = get_discard_reasons(rows, inputs.pop(DiscardTopic(), None), days_without_restart)
        candidates = np.flatnonzero(reasons == NOT_DISCARDED)
        distinct_indices, conflict_indices = sorting.select_distinct_rows(spec, rows, key_ranks, candidates)
        conflict_indices = np.append(conflict_indices, np.flatnonzero(reasons == CONFLICT))
    if topic == context.output_topic:
        yield from _count_rows(context, rows, distinct_indices, conflict_indices)
    if not len(distinct_indices):
        return
    inputs[topic] = sorted_rows = sorting.sort_impressions(spec, rows, key_ranks, distinct_indices)
    input_indices = to_int64(sorted_rows[INPUT_INDEX])
    if VERSION_COLUMN in rows.column_names:
        yield from _scatter_item_versions(context, rows, input_indices)
    if topic == context.output_topic:
        output_indices = input_indices[sorting.find_output_indices(sorted_rows)]
        hashed_features = rows.select(sorting.get_hashed_feature_columns(spec)).take(output_indices)
        yield ShuffleBlock(Stage.ASSEMBLE, partition, HashedFeaturesTopic(), hashed_features)


def _count_rows(
    context: BatchContext, rows: pa.Table, distinct_indices: np.ndarray, conflict_indices: np.ndarray
) -> Iterator[DayRowCounts]:
    """Yield the counts of dropped rows and of join misses for every day of the batch."""
    day_indices = np.searchsorted(context.days, to_int64(rows[DAY_COLUMN]))
    is_prediction, miss_masks = rows[IS_PREDICTION_ROW].to_numpy(), to_int64(rows[JOIN_MISS_MASK])

    def count_by_day(selection: np.ndarray | slice) -> list[int]:
        return np.bincount(day_indices[selection], minlength=len(context.days)).tolist()

    totals, predictions = count_by_day(slice(None)), count_by_day(is_prediction)
    distinct, conflicts = count_by_day(distinct_indices), count_by_day(conflict_indices)
    context_only = count_by_day(distinct_indices[~is_prediction[distinct_indices]])
    misses = {
        join.name: count_by_day(is_prediction & (miss_masks >> bit & 1 == 1))
        for bit, join in enumerate(context.spec.impressions.join)
    }
    example = sorting.format_key(context.spec, rows, conflict_indices[0]) if len(conflict_indices) else ""
    for index, day in enumerate(context.days):
        yield DayRowCounts(
            day=day,
            duplicate_count=totals[index] - distinct[index] - conflicts[index],
            conflict_count=conflicts[index],
            context_only_count=context_only[index],
            conflict_example=example,
            prediction_count=predictions[index],
            miss_counts={alias: counts[index] for alias, counts in misses.items()},
        )


def _make_lookup_requests(
    context: BatchContext, feature_name: str, rows: pa.Table, partition: int
) -> tuple[Arrays, np.ndarray]:
    """Return a request for each distinct (key, day, cutoff), and each row's request index, or -1 if it has no key."""
    schedule, keys = context.make_aggregator(feature_name).schedule, rows[get_key_column(feature_name)]
    row_indices = np.flatnonzero(~get_null_mask(keys))
    cutoffs = schedule.get_cutoff(to_int64(rows[TIME_COLUMN]))
    lookups = take_rows({"key": to_int64(keys), "day": to_int64(rows[DAY_COLUMN]), "cutoff": cutoffs}, row_indices)
    sort_key = encode_sort_key(lookups["key"], lookups["day"], lookups["cutoff"] // schedule.refresh_interval)
    inverse, representatives = rank_densely(sort_key)

    requests = take_rows(lookups, representatives)
    requests["source_partition"] = np.full(len(representatives), partition, np.uint16)
    requests["request_index"] = np.arange(len(representatives), dtype=np.int32)
    request_indices = np.full(len(rows), -1, np.int32)
    request_indices[row_indices] = inverse
    return requests, request_indices


def _scatter_by_feature_key(context: BatchContext, topic: Topic, rows: Arrays) -> Iterator[ShuffleBlock]:
    return scatter_rows(Stage.AGGREGATE, get_partition_ids(rows["key"], context.partition_count), topic, pa.table(rows))


def _scatter_item_versions(context: BatchContext, rows: pa.Table, indices: np.ndarray) -> Iterator[ShuffleBlock]:
    _, first_indices = rank_densely(to_int64(rows[VERSION_COLUMN])[indices])
    items = rows.select([VERSION_COLUMN, ITEM_COLUMN, *context.spec.item_columns]).take(indices[first_indices])
    partition_ids = get_partition_ids(to_int64(items[VERSION_COLUMN]), context.partition_count)
    return scatter_rows(Stage.AGGREGATE, partition_ids, ItemVersionsTopic(), items)
