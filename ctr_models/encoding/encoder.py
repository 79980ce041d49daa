"""The feature encoder, which converts a feature table's rows to bags of embedding indices."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Self

import numpy as np
import pyarrow as pa
import safetensors.numpy

from ctr_models.common import files
from ctr_models.common.columns import flatten_aligned, to_int64
from ctr_models.common.ragged import compute_offsets
from ctr_models.common.records import load_record, save_record
from ctr_models.encoding.categorical import CategoricalEncoder, StackedIdEncoder
from ctr_models.encoding.feature_selection import FeatureSelection
from ctr_models.encoding.fields import FieldEncoder
from ctr_models.encoding.id_map import IdMap
from ctr_models.encoding.jagged import JaggedIndices
from ctr_models.encoding.numeric import NumericEncoder, StackedNumberEncoder
from ctr_models.encoding.stacking import stack_id_lists
from ctr_models.encoding.vector import VectorEncoder
from schemas.base import VersionedRecord
from schemas.errors import UserError
from schemas.manifest import VERSION_COLUMN, get_context_column

# The names of the embedding tables. Word sequences have a separate table, because their embedding dimension differs
# from that of the fields. All text columns share its vocabulary.
FIELD_TABLE, WORD_TABLE = "fields", "_words"
_NO_BAGS = JaggedIndices.concatenate([])


class EncoderConfig(VersionedRecord):
    """The content of encoder.json: the encoder's fitted state, except for its vocabularies."""

    choice: FeatureSelection
    ids: dict[str, CategoricalEncoder]  # By column name. The key WORD_TABLE is for word sequences.
    numbers: dict[str, NumericEncoder]  # By column name.
    vectors: dict[str, VectorEncoder] = {}  # By column name.
    plain_numbers: list[str]  # All numeric columns if the network also receives standardized values; else none.
    sequences: list[str]  # The text columns that the network also receives as word sequences.
    table_rows: dict[str, int]  # The row count of each embedding table.


@dataclass(frozen=True)
class EncodedItems:
    """The item versions that contexts reference."""

    index_by_version: IdMap
    fields: JaggedIndices  # [items * item fields]


@dataclass(frozen=True)
class EncodedContext:
    """The entries of one context column, concatenated in row order."""

    offsets: np.ndarray  # [rows + 1]
    item_indices: np.ndarray  # [entries], into `EncodedItems`
    numbers: JaggedIndices  # [entries * context numbers]


@dataclass(frozen=True)
class EncodedTexts:
    """The word sequences of one text column."""

    words: JaggedIndices  # [rows]
    hashes: np.ndarray  # [rows], to deduplicate texts


@dataclass(frozen=True)
class EncodedRows:
    fields: JaggedIndices  # [rows * fields]
    numbers: np.ndarray  # [rows, standardized columns]
    contexts: dict[str, EncodedContext]
    texts: dict[str, EncodedTexts]


class FeatureEncoder:
    """`vocabularies` maps ids to embedding rows, for each key of `config.ids`. `fit_encoder` creates both.

    Construct a new encoder after changing either.
    """

    def __init__(self, config: EncoderConfig, vocabularies: dict[str, IdMap]) -> None:
        self.config, self.vocabularies = config, vocabularies
        self._no_items = EncodedItems(IdMap(np.empty(0), np.empty(0)), _NO_BAGS)
        features = config.choice
        self._row_encoder = FieldEncoder(features.columns, config.numbers, config.ids, vocabularies, config.vectors)
        self._item_encoder = FieldEncoder(
            features.item_fields, config.numbers, config.ids, vocabularies, config.vectors
        )
        self._context_number_encoder = StackedNumberEncoder(
            [config.numbers[column.name] for column in features.context_numbers]
        )

    def save(self, directory: str) -> None:
        keys = {f"{name}.keys": vocabulary.keys for name, vocabulary in self.vocabularies.items()}
        rows = {f"{name}.rows": vocabulary.values for name, vocabulary in self.vocabularies.items()}
        files.write_bytes(f"{directory}/vocabularies.safetensors", safetensors.numpy.save({**keys, **rows}))
        save_record(f"{directory}/encoder.json", self.config)

    @classmethod
    def load(cls, directory: str) -> Self:
        config = load_record(EncoderConfig, f"{directory}/encoder.json")
        arrays = safetensors.numpy.load(files.read_bytes(f"{directory}/vocabularies.safetensors"))
        return cls(config, {name: IdMap(arrays[f"{name}.keys"], arrays[f"{name}.rows"]) for name in config.ids})

    def encode(self, rows: pa.Table, items: EncodedItems) -> EncodedRows:
        """Raise UserError if a context references a version that `items` lacks."""
        fields, z_scores = self._row_encoder.encode_rows(rows)
        return EncodedRows(
            fields=fields,
            numbers=z_scores if self.config.plain_numbers else np.empty((len(rows), 0), np.float32),
            contexts=self._encode_contexts(rows, items) if self.config.choice.contexts else {},
            texts=self._encode_texts(rows) if self.config.sequences else {},
        )

    def encode_items(self, tables: Iterable[pa.Table]) -> EncodedItems:
        """Encode item versions. `tables` is not read if the model has no contexts."""
        if not self.config.choice.contexts:
            return self._no_items
        version_chunks, field_chunks = [np.empty(0, np.int64)], []
        for table in tables:
            version_chunks.append(to_int64(table[VERSION_COLUMN]))
            field_chunks.append(self._item_encoder.encode_rows(table)[0])
        versions = np.concatenate(version_chunks)
        return EncodedItems(IdMap(versions, np.arange(len(versions))), JaggedIndices.concatenate(field_chunks))

    def _encode_contexts(self, rows: pa.Table, items: EncodedItems) -> dict[str, EncodedContext]:
        names, contexts = self.config.choice.contexts, {}
        versions, lengths = stack_id_lists(rows, [get_context_column(name) for name in names])
        item_indices = items.index_by_version.lookup(versions.values)
        item_indices[versions.null_indices] = -1
        for name, entries, context_lengths in zip(names, versions.column_slices, lengths, strict=True):
            if (is_unknown := item_indices[entries] < 0).any():
                raise UserError(
                    f"Context '{name}' references item version {versions.values[entries][is_unknown][0]}, which is not "
                    "among the items. Pass the item versions of the same feature table as these rows."
                )
            numbers = self._encode_context_numbers(rows, name, context_lengths)
            contexts[name] = EncodedContext(compute_offsets(context_lengths), item_indices[entries], numbers)
        return contexts

    def _encode_context_numbers(self, rows: pa.Table, context: str, lengths: np.ndarray) -> JaggedIndices:
        names = [get_context_column(context, column.name) for column in self.config.choice.context_numbers]
        if not names:
            return _NO_BAGS
        numbers = np.stack([flatten_aligned(rows[name], lengths) for name in names])
        return self._context_number_encoder.encode_numbers(numbers)[0].interleave(np.arange(len(names)))

    def _encode_texts(self, rows: pa.Table) -> dict[str, EncodedTexts]:
        names, texts = self.config.sequences, {}
        word_ids, lengths = stack_id_lists(rows, names)
        encoders, vocabularies = [self.config.ids[WORD_TABLE]], [self.vocabularies[WORD_TABLE]]
        indices, signs = StackedIdEncoder(encoders * len(names), vocabularies * len(names)).encode_ids(word_ids)
        for name, words, text_lengths in zip(names, word_ids.column_slices, lengths, strict=True):
            bags = JaggedIndices(compute_offsets(text_lengths), indices[words], signs[words])
            texts[name] = EncodedTexts(bags, bags.hash_bags())
        return texts
