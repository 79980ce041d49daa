"""The ASSEMBLE stage, partitioned by user: add numeric features and contexts to the rows, and write the data files."""

from collections.abc import Iterator, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ctr_models.common.columns import get_null_mask, to_float64, to_int64
from ctr_models.common.vectors import check_vector_lengths
from jobs.feature_table.aggregations.arrays import Arrays, encode_sort_key, group_indices, take_rows
from jobs.feature_table.aggregations.histories import LastNIndex, sort_entries
from jobs.feature_table.columns import (
    AVAILABLE_AT,
    IS_PREDICTION_ROW,
    KEY_RANK,
    OUTCOME,
    PAGE_INDEX,
    get_request_column,
)
from jobs.feature_table.file_records import TableFile
from jobs.feature_table.stages.context import BatchContext, write_table_file
from jobs.feature_table.stages.context_lists import lookup_contexts, make_context_payload
from jobs.feature_table.stages.messages import (
    LOGGED_IMPRESSIONS,
    EventTopic,
    HashedFeaturesTopic,
    ImpressionTopic,
    LookupResponseTopic,
    PriorsTopic,
    StageInput,
    StageOutput,
    to_arrays,
)
from jobs.feature_table.stages.numeric_features import FeatureLookup, RowPositions, compute_numeric_feature
from jobs.feature_table.stages.sorting import find_output_indices, to_ordinals
from jobs.feature_table.stages.vector_similarity import compute_similarity_columns, scan_item_vectors
from schemas.features import AggregateFeature
from schemas.manifest import (
    DAY_COLUMN,
    ITEM_COLUMN,
    LABEL_COLUMN,
    TIME_COLUMN,
    USER_COLUMN,
    VERSION_COLUMN,
    get_context_column,
    get_outcome_column,
)
from schemas.spec import Spec

_OUTCOME_BY_CONTEXT = {"clicked": 1, "unclicked": 0}
# Small enough for a reader's shuffle buffer to hold many row groups.
_ROW_GROUP_SIZE = 32_768


def assemble_features(
    context: BatchContext, partition: int, inputs: StageInput, item_locations: Sequence[str]
) -> Iterator[StageOutput]:
    """Write the state of the user histories, and one data file for each day that has prediction rows.

    `item_locations` are all item files, including those of this batch.
    """
    spec, output_topic = context.spec, context.output_topic
    topics = {LOGGED_IMPRESSIONS, output_topic}
    impressions = {topic: inputs.pop(topic).combine_chunks() for topic in topics if topic in inputs}
    numbers = {topic: _compute_numeric_features(context, topic, rows, inputs) for topic, rows in impressions.items()}
    payloads = {topic: _get_context_payload(spec, rows, numbers[topic]) for topic, rows in impressions.items()}

    histories = {}
    for name in spec.context_lengths:
        new_entries = None
        if name in _OUTCOME_BY_CONTEXT and LOGGED_IMPRESSIONS in impressions:
            new_entries = _make_outcome_entries(
                spec, impressions[LOGGED_IMPRESSIONS], payloads[LOGGED_IMPRESSIONS], _OUTCOME_BY_CONTEXT[name]
            )
        elif EventTopic(name) in inputs:
            new_entries = _make_event_entries(spec, inputs[EventTopic(name)])
        if entries := context.load_state(get_context_column(name), "user", partition, new_entries):
            histories[name] = LastNIndex.from_spec(spec, name, sort_entries(entries))
            yield from _write_history_state(context, get_context_column(name), partition, histories[name])

    if output_topic not in impressions:
        return
    rows, hashed_features = impressions[output_topic], inputs[HashedFeaturesTopic()]
    output_indices = find_output_indices(rows)
    users, times = (to_int64(rows[name])[output_indices] for name in (USER_COLUMN, TIME_COLUMN))
    page_indices, cutoffs = to_int64(rows[PAGE_INDEX]), spec.schedule.get_cutoff(times)
    context_lists = lookup_contexts(
        spec.context_lengths, histories, page_indices, payloads[output_topic], output_indices, users, cutoffs
    )
    for name in (column.name for column in spec.columns if column.kind == "vector"):
        check_vector_lengths(name, to_int64(pc.list_value_length(hashed_features[name]).drop_null()))
    similarities = Arrays()
    if vectors := {name: hashed_features[name] for name in spec.similarity_features}:
        items = scan_item_vectors(item_locations, list(vectors))
        similarities = compute_similarity_columns(vectors, context_lists["clicked"], items)
    # The list columns are large, so they are materialized one day at a time.
    for day, positions in group_indices(to_int64(rows[DAY_COLUMN])[output_indices]):
        row_indices = output_indices[positions]
        day_numbers = take_rows(numbers[output_topic], row_indices) | take_rows(similarities, positions)
        columns = {name: pa.array(values, from_pandas=True) for name, values in day_numbers.items()}
        day_hashes = hashed_features.slice(positions[0], len(positions))
        columns |= dict(zip(day_hashes.column_names, day_hashes.columns, strict=True))
        for name, lists in context_lists.items():
            columns |= lists.make_columns(name, spec.contexts.numbers, positions)
        columns |= {name: rows[name].take(row_indices) for name in context.output_schema.names if name not in columns}
        table = pa.table({name: columns[name] for name in context.output_schema.names}).cast(context.output_schema)
        yield write_data_file(spec, context.output_directory, table, day, partition, context.partition_count)


def _compute_numeric_features(
    context: BatchContext, topic: ImpressionTopic, rows: pa.Table, inputs: StageInput
) -> Arrays:
    spec, columns, numbers = context.spec, dict(zip(rows.column_names, rows.columns, strict=True)), Arrays()
    page_indices, times, days = (to_int64(rows[name]) for name in (PAGE_INDEX, TIME_COLUMN, DAY_COLUMN))
    positions = RowPositions(page_indices, times, days, spec.schedule.has_timestamps)
    for name, feature in spec.features.items():
        lookup = None
        if isinstance(feature, AggregateFeature):
            topics = LookupResponseTopic(name, topic), PriorsTopic(name)
            responses, priors = (to_arrays(inputs[topic]) if topic in inputs else None for topic in topics)
            lookup = FeatureLookup(to_int64(rows[get_request_column(context.request_owners[name])]), responses, priors)
        numbers |= compute_numeric_feature(name, feature, columns, positions, lookup)
    return numbers


def _get_context_payload(spec: Spec, rows: pa.Table, numbers: Arrays) -> Arrays:
    if not spec.context_lengths:
        return {}
    return make_context_payload(to_int64(rows[VERSION_COLUMN]), numbers, spec.contexts.numbers)


def _make_outcome_entries(spec: Spec, rows: pa.Table, payload: Arrays, outcome: int) -> Arrays:
    """Return the history entries of the prediction rows that have a user and the given `outcome`."""
    is_selected = rows[IS_PREDICTION_ROW].to_numpy() & (to_int64(rows[OUTCOME], -1) == outcome)
    columns = {"user": USER_COLUMN, "known": AVAILABLE_AT, "time": TIME_COLUMN, "tie": KEY_RANK, "day": DAY_COLUMN}
    entries = {name: to_int64(rows[column]) for name, column in columns.items()} | payload
    outcomes = {name: to_float64(rows[get_outcome_column(name)]) for name in spec.context_outcomes}
    entries |= make_context_payload(payload["version"], outcomes, spec.context_outcomes)
    return take_rows(entries, np.flatnonzero(is_selected & ~get_null_mask(rows[USER_COLUMN])))


def _make_event_entries(spec: Spec, rows: pa.Table) -> Arrays:
    """Return the history entries of the events that have a user."""
    columns = {"user": USER_COLUMN, "known": TIME_COLUMN, "time": TIME_COLUMN, "day": DAY_COLUMN}
    entries = {name: to_int64(rows[column]) for name, column in columns.items()}
    entries["version"] = to_int64(rows[VERSION_COLUMN])
    entries["tie"] = encode_sort_key(to_ordinals(rows[ITEM_COLUMN]), entries["version"])
    entries |= {f"number_{name}": np.full(len(rows), np.nan, np.float32) for name in spec.contexts.numbers}
    return take_rows(entries, np.flatnonzero(~get_null_mask(rows[USER_COLUMN])))


def _write_history_state(
    context: BatchContext, name: str, partition: int, history: LastNIndex
) -> Iterator[StageOutput]:
    if name in context.indexed_names:
        entries = history.make_snapshot(context.days[0] - 1)
        unused = ("day", "tie") if history.pending_numbers else ("day", "tie", "time")
        lookup_columns = {column: values for column, values in entries.items() if column not in unused}
        yield context.write_index(name, partition, lookup_columns)
    if context.writes_state:
        yield from context.write_state(name, partition, history.make_daily_deltas(context.days[0]), is_snapshot=False)
    if context.writes_snapshot:
        yield from context.write_state(name, partition, history.make_snapshot(context.days[-1]), is_snapshot=True)


def write_data_file(spec: Spec, directory: str, table: pa.Table, day: int, part: int, parts: int) -> TableFile:
    """Write the rows of `day` and partition `part` out of `parts` to a new file under `directory`."""
    # The lists of a user's rows share long runs, which compression exploits better than dictionary encoding.
    scalar_columns = [field.name for field in table.schema if not pa.types.is_list(field.type)]
    path, size = write_table_file(
        directory,
        spec.schedule.format_day(day),
        table,
        row_group_size=_ROW_GROUP_SIZE,
        write_batch_size=_ROW_GROUP_SIZE,
        write_statistics=[TIME_COLUMN],
        use_dictionary=scalar_columns,
    )
    labelled_count, click_count = pc.count(table[LABEL_COLUMN]).as_py(), pc.sum(table[LABEL_COLUMN]).as_py() or 0
    return TableFile(
        path=path,
        day=day,
        rows=len(table),
        labelled=labelled_count,
        clicks=click_count,
        size=size,
        part=part,
        parts=parts,
    )
