"""Fitting of the feature encoder, in one pass over the training rows and in bounded memory."""

from typing import Protocol

import numpy as np
import pyarrow as pa

from ctr_models.common.columns import ArrowColumn, flatten_lists, get_null_mask, to_float64, to_int64
from ctr_models.common.progress import report_progress
from ctr_models.common.ragged import compute_offsets
from ctr_models.common.threads import prefetch_next
from ctr_models.data.row_filter import RowFilter, scan_items, scan_rows
from ctr_models.encoding.categorical import RESERVED_ROW_COUNT, CategoricalEncoder, IdCounter, find_most_frequent
from ctr_models.encoding.encoder import FIELD_TABLE, WORD_TABLE, EncoderConfig, FeatureEncoder
from ctr_models.encoding.feature_selection import FeatureSelection
from ctr_models.encoding.id_map import IdMap
from ctr_models.encoding.numeric import NumericEncoder
from ctr_models.encoding.vector import VectorEncoder, VectorSample
from schemas.errors import UserError
from schemas.features import VectorFeature
from schemas.manifest import VERSION_COLUMN, FeatureColumn, Manifest, get_context_column
from schemas.spec import Spec
from schemas.training import EncodingConfig

_NUMERIC_SAMPLE_SIZE = 200_000
_COUNTER_CAPACITY_FACTOR = 2  # A column's id counter tracks this multiple of its maximum vocabulary size.
_MAX_INT32 = 2**31 - 1


class EncoderRequirements(Protocol):
    """The fields of `ctr_models.network.Needs` that affect the encoder."""

    @property
    def numbers(self) -> bool: ...
    @property
    def contexts(self) -> bool: ...
    @property
    def word_size(self) -> int: ...
    @property
    def signed_buckets(self) -> int | None: ...


def fit_encoder(
    spec: Spec,
    manifest: Manifest,
    row_filter: RowFilter,
    row_count: int,
    requirements: EncoderRequirements,
    warm_start_encoder: FeatureEncoder | None = None,
) -> FeatureEncoder:
    """Fit an encoder on the `row_count` rows that `row_filter` selects.

    The config and vocabularies of a `warm_start_encoder` are extended in place with new ids. Raise UserError if it has
    different features, or if an embedding table would have more rows than int32 can index.
    """
    features = FeatureSelection.from_manifest(spec.model, manifest, requirements.contexts)
    if warm_start_encoder and warm_start_encoder.config.choice != features:
        raise UserError("A warm start needs the same features and contexts as its source bundle. Train from scratch.")
    encodings = {column.name: spec.get_encoding(column.feature) for column in features.columns}
    outcomes = features.context_outcomes
    statistics = _ColumnStatistics(features, encodings, _NUMERIC_SAMPLE_SIZE / row_count)
    columns = [*encodings, *map(get_context_column, features.contexts)]
    columns += [get_context_column(context, name) for context in features.contexts for name in outcomes]
    encodings |= dict.fromkeys(outcomes, spec.encoding)
    with report_progress("Fitting the encoder", row_count) as advance:
        for chunk in prefetch_next(scan_rows(manifest, row_filter, columns)):
            statistics.add_rows(chunk)
            advance(len(chunk))
        statistics.add_items(manifest)

    sequence_columns = [column.name for column in features.columns if column.kind == "text" and requirements.word_size]
    if sequence_columns:
        encodings[WORD_TABLE] = encodings[sequence_columns[0]]
        word_counter = statistics.id_counters[WORD_TABLE] = _make_id_counter(encodings[WORD_TABLE])
        for name in sequence_columns:
            word_counter.add(*statistics.id_counters[name].get_counts())
    encoder = warm_start_encoder or _create_encoder(spec, statistics, encodings, requirements, sequence_columns)
    for name, counter in statistics.id_counters.items():
        if not encoder.config.ids[name].buckets:
            _extend_vocabulary(encoder, name, counter, encodings[name])
    return FeatureEncoder(encoder.config, encoder.vocabularies)


def _make_id_counter(encoding: EncodingConfig) -> IdCounter:
    return IdCounter(_COUNTER_CAPACITY_FACTOR * (encoding.buckets or encoding.max_ids))


class _ColumnStatistics:
    """Accumulates id counts for the categorical columns, and a random sample for the other columns."""

    def __init__(self, features: FeatureSelection, encodings: dict[str, EncodingConfig], sample_rate: float) -> None:
        self.features = features
        categorical_names = [column.name for column in features.columns if column.has_ids]
        self.id_counters = {name: _make_id_counter(encodings[name]) for name in categorical_names}
        self.number_names = [column.name for column in features.columns if column.kind == "number"]
        self.samples = {name: list[np.ndarray]() for name in [*self.number_names, *features.context_outcomes]}
        self.vector_samples = {
            column.name: VectorSample(column.name) for column in features.columns if column.kind == "vector"
        }
        self._item_counter = IdCounter(_MAX_INT32)
        self._sample_rate, self._rng = sample_rate, np.random.default_rng(0)

    def add_rows(self, rows: pa.Table) -> None:
        is_sampled = self._rng.random(len(rows)) < self._sample_rate
        for column in self.features.columns:
            if column.kind == "number":
                self.samples[column.name].append(to_float64(rows[column.name])[is_sampled])
            elif column.kind == "vector":
                self.vector_samples[column.name].add_column(rows[column.name])
            else:
                self.id_counters[column.name].add(to_int64(_flatten_ids(rows, column)[0].drop_null()))
        for context in self.features.contexts:
            self._item_counter.add(to_int64(flatten_lists(rows[get_context_column(context)])[0]))
            for name in self.features.context_outcomes:
                self.samples[name].append(self._sample_entries(rows[get_context_column(context, name)], is_sampled))

    def _sample_entries(self, lists: ArrowColumn, is_sampled: np.ndarray) -> np.ndarray:
        """Return the number of one random entry for each sampled row that has entries."""
        values, lengths = flatten_lists(lists.filter(is_sampled))
        offsets = compute_offsets(lengths)
        return to_float64(values)[self._rng.integers(offsets[:-1][lengths > 0], offsets[1:][lengths > 0])]

    def add_items(self, manifest: Manifest) -> None:
        """Count each item's ids once per reference from the contexts of the rows already added."""
        fields = [column for column in self.features.item_fields if column.has_ids]
        if not fields:
            return
        versions, counts = self._item_counter.get_counts()
        count_by_version = IdMap(versions, counts.clip(max=_MAX_INT32))
        for items in scan_items(manifest, [column.name for column in fields]):
            reference_counts = count_by_version.lookup(to_int64(items[VERSION_COLUMN]), default=0)
            for column in fields:
                ids, lengths = _flatten_ids(items, column)
                counts = np.repeat(reference_counts, lengths)
                is_counted = (counts > 0) & ~get_null_mask(ids)
                self.id_counters[column.name].add(to_int64(ids)[is_counted], counts[is_counted])


def _flatten_ids(rows: pa.Table, column: FeatureColumn) -> tuple[ArrowColumn, np.ndarray | int]:
    """Return all ids of `column`, and the number of ids in each row."""
    return (rows[column.name], 1) if column.kind == "category" else flatten_lists(rows[column.name])


def _allocate_rows(config: EncoderConfig, name: str, count: int) -> int:
    """Append `count` rows to the embedding table of column `name`, and return the index of the first."""
    table_name = WORD_TABLE if name == WORD_TABLE else FIELD_TABLE
    first_row = config.table_rows.get(table_name, 0)
    if first_row + count > _MAX_INT32:
        raise UserError(f"The embedding table would exceed {_MAX_INT32:,} rows. Lower encoding.buckets or .max_ids.")
    config.table_rows[table_name] = first_row + count
    return first_row


def _create_encoder(
    spec: Spec,
    statistics: _ColumnStatistics,
    encodings: dict[str, EncodingConfig],
    requirements: EncoderRequirements,
    sequence_columns: list[str],
) -> FeatureEncoder:
    """Fit the numbers and vectors, and allocate the reserved rows and hash buckets. The vocabularies start empty."""
    config = EncoderConfig(
        choice=statistics.features,
        ids={},
        numbers={},
        plain_numbers=statistics.number_names if requirements.numbers else [],
        sequences=sequence_columns,
        table_rows={},
    )
    for name, sample in statistics.samples.items():
        first_row = config.table_rows.get(FIELD_TABLE, 0)
        config.numbers[name] = NumericEncoder.fit(np.concatenate(sample), encodings[name], first_row)
        _allocate_rows(config, name, config.numbers[name].row_count)
    for name, vectors in statistics.vector_samples.items():
        feature = spec.features[name]
        assert isinstance(feature, VectorFeature)
        config.vectors[name] = VectorEncoder.fit(vectors, feature.components, config.table_rows.get(FIELD_TABLE, 0))
        _allocate_rows(config, name, config.vectors[name].row_count)
    for name, counter in statistics.id_counters.items():
        buckets, signed = encodings[name].buckets, encodings[name].signed
        if requirements.signed_buckets:
            default_buckets = max(64, 8 * len(counter.get_counts()[0]))
            buckets, signed = min(requirements.signed_buckets, buckets or default_buckets), True
        elif signed and not buckets:
            raise UserError(f"encoding.signed needs `buckets`, and '{name}' has none. Set both, or neither.")
        first_row = _allocate_rows(config, name, RESERVED_ROW_COUNT + (buckets or 0))
        config.ids[name] = CategoricalEncoder(missing=first_row, buckets=buckets, signed=signed)
    return FeatureEncoder(config, {name: IdMap(np.empty(0), np.empty(0)) for name in config.ids})


def _extend_vocabulary(encoder: FeatureEncoder, name: str, counter: IdCounter, encoding: EncodingConfig) -> None:
    """Add new ids in descending order of frequency, so that frequently used rows are adjacent in the CPU cache."""
    vocabulary = encoder.vocabularies[name]
    ids, counts = counter.get_counts()
    is_candidate = (counts >= encoding.min_count) & (vocabulary.lookup(ids) < 0)
    remaining_capacity = max(0, encoding.max_ids - len(vocabulary))
    new_ids = ids[is_candidate][find_most_frequent(counts[is_candidate], remaining_capacity)]
    new_rows = _allocate_rows(encoder.config, name, len(new_ids)) + np.arange(len(new_ids))
    encoder.vocabularies[name] = IdMap(np.append(vocabulary.keys, new_ids), np.append(vocabulary.values, new_rows))
