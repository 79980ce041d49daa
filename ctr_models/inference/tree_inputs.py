"""Encoding of feature rows as the dense float matrix that LightGBM reads."""

from functools import cached_property
from typing import Self

import numpy as np
import pyarrow as pa

from ctr_models.common.columns import flatten_lists, to_int64
from ctr_models.common.jit import compile_kernel
from ctr_models.common.ragged import compute_offsets
from ctr_models.encoding.categorical import find_most_frequent
from ctr_models.encoding.id_map import IdMap
from ctr_models.encoding.stacking import (
    CHUNK_ROWS,
    StackedIds,
    split_rows,
    stack_categories,
    stack_id_lists,
    stack_numbers,
)
from ctr_models.encoding.vector import VectorEncoder, VectorProjector, VectorSample
from schemas.base import VersionedRecord
from schemas.manifest import FeatureColumn

_MAX_VECTOR_COMPONENTS = 64


class TreeInputEncoder(VersionedRecord):
    """Maps a number or a category to one matrix column, and tags or text to a length and a multi-hot vector.

    A vector becomes its leading principal components.
    """

    columns: list[FeatureColumn]
    ids: dict[str, list[int]]  # The sorted vocabulary of each category, tags and text column.
    vectors: dict[str, VectorEncoder] = {}

    @classmethod
    def fit(cls, rows: pa.Table, columns: list[FeatureColumn], max_ids: int, max_flags: int, min_count: int) -> Self:
        """Keep the most frequent ids with at least `min_count` occurrences.

        A category column keeps at most `max_ids`, and a tags or text column at most `max_flags`.
        """
        vocabularies, vectors = {}, {}
        for column in columns:
            if column.kind == "vector":
                sample = VectorSample(column.name)
                for chunk in split_rows(rows):
                    sample.add_column(chunk[column.name])
                vectors[column.name] = VectorEncoder.fit(sample, _MAX_VECTOR_COMPONENTS)
            elif column.has_ids:
                values = rows[column.name] if column.kind == "category" else flatten_lists(rows[column.name])[0]
                ids, counts = np.unique(to_int64(values.drop_null()), return_counts=True)
                top_indices = find_most_frequent(counts, max_ids if column.kind == "category" else max_flags)
                vocabularies[column.name] = sorted(ids[top_indices][counts[top_indices] >= min_count].tolist())
        return cls(columns=columns, ids=vocabularies, vectors=vectors)

    @property
    def categorical_indices(self) -> list[int]:
        """The indices of the matrix columns that contain category codes."""
        return self._input_indices["category"].tolist()

    def encode_rows(self, rows: pa.Table) -> np.ndarray:
        """Return a float64 matrix [rows, inputs]. A missing number, category or vector is NaN."""
        inputs = np.zeros((self._input_offsets[-1], len(rows)))
        for index, chunk in enumerate(split_rows(rows)):
            self._encode_chunk(chunk, inputs, index * CHUNK_ROWS)
        return inputs.T

    def _encode_chunk(self, rows: pa.Table, inputs: np.ndarray, first_row: int) -> None:
        """Write `rows` to the zeroed `inputs` [inputs, rows], starting at `first_row`."""
        row_slice, input_indices = slice(first_row, first_row + len(rows)), self._input_indices
        if names := self._names["number"]:
            inputs[input_indices["number"], row_slice] = stack_numbers(rows, names)
        if names := self._names["category"]:
            ids = stack_categories(rows, names)
            codes = self._encode_ids(names, ids).astype(np.float64)
            codes[ids.null_indices] = np.nan
            inputs[input_indices["category"], row_slice] = codes.reshape(len(names), len(rows))
        if names := self._names["list"]:
            ids, lengths = stack_id_lists(rows, names)
            _set_flags(inputs, input_indices["list"], first_row, self._encode_ids(names, ids), lengths)
        for name, first_input in zip(self._names["vector"], input_indices["vector"], strict=True):
            components = self._projectors[name].project_column(rows[name]).T
            inputs[first_input : first_input + len(components), row_slice] = components

    def _encode_ids(self, names: list[str], ids: StackedIds) -> np.ndarray:
        """Return 1-based vocabulary indices, and 0 for nulls and out-of-vocabulary ids."""
        codes, vocabularies = np.empty(len(ids.values), np.int32), self._vocabularies
        for name, column in zip(names, ids.column_slices, strict=True):
            vocabularies[name].lookup_slice(ids.values, column, 0, codes)
        codes[ids.null_indices] = 0
        return codes

    @cached_property
    def _vocabularies(self) -> dict[str, IdMap]:
        return {name: IdMap(np.array(ids), np.arange(1, len(ids) + 1)) for name, ids in self.ids.items()}

    @cached_property
    def _projectors(self) -> dict[str, VectorProjector]:
        return {name: VectorProjector(name, encoder) for name, encoder in self.vectors.items()}

    @cached_property
    def _names(self) -> dict[str, list[str]]:
        """The names of the `number`, `category`, `vector` and `list` columns."""
        names: dict[str, list[str]] = {"number": [], "category": [], "vector": [], "list": []}
        for column in self.columns:
            names.get(column.kind, names["list"]).append(column.name)
        return names

    @cached_property
    def _input_offsets(self) -> np.ndarray:
        """The first input of each column, followed by the input count."""
        widths = {name: 1 + len(self.ids[name]) for name in self._names["list"]}
        # LightGBM needs at least one input, so a vector without components has a constant one.
        widths |= {name: max(1, len(encoder.axes)) for name, encoder in self.vectors.items()}
        return compute_offsets(np.array([widths.get(column.name, 1) for column in self.columns], np.int64))

    @cached_property
    def _input_indices(self) -> dict[str, np.ndarray]:
        """The first input of each column of `_names`."""
        index_by_name = {column.name: index for index, column in enumerate(self.columns)}
        return {
            kind: self._input_offsets[[index_by_name[name] for name in names]] for kind, names in self._names.items()
        }


@compile_kernel()
def _set_flags(
    inputs: np.ndarray, first_inputs: np.ndarray, first_row: int, codes: np.ndarray, lengths: np.ndarray
) -> None:
    """Write each list's length to its column's first input, and set the flag of each of its `codes` after that."""
    start = 0
    for column, first_input in enumerate(first_inputs):
        for row, length in enumerate(lengths[column], first_row):
            for source in range(start, start + length):
                inputs[first_input + codes[source], row] = 1
            inputs[first_input, row] = length  # This overwrites the flag of out-of-vocabulary ids.
            start += length
