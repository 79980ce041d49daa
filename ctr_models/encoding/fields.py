"""Encoding of a list of feature columns, in one pass for each kind of column."""

from collections.abc import Mapping, Sequence

import numpy as np
import pyarrow as pa

from ctr_models.common.columns import flatten_aligned
from ctr_models.encoding.categorical import CategoricalEncoder, StackedIdEncoder, make_mean_bags
from ctr_models.encoding.id_map import IdMap
from ctr_models.encoding.jagged import JaggedIndices
from ctr_models.encoding.numeric import NumericEncoder, StackedNumberEncoder
from ctr_models.encoding.stacking import stack_categories, stack_id_lists, stack_numbers
from ctr_models.encoding.vector import VectorEncoder, VectorProjector
from schemas.manifest import FeatureColumn, get_weights_column


class FieldEncoder:
    """Converts each of `columns` to one bag for each row. The mappings are keyed by column name."""

    def __init__(
        self,
        columns: Sequence[FeatureColumn],
        numbers: Mapping[str, NumericEncoder],
        ids: Mapping[str, CategoricalEncoder],
        vocabularies: Mapping[str, IdMap],
        vectors: Mapping[str, VectorEncoder],
    ) -> None:
        self._number_names = [column.name for column in columns if column.kind == "number"]
        self._category_names = [column.name for column in columns if column.kind == "category"]
        self._list_names = [column.name for column in columns if column.kind in ("tags", "text")]
        self._weighted_names = {column.name for column in columns if column.weighted}
        self._number_encoder = StackedNumberEncoder([numbers[name] for name in self._number_names])
        self._category_encoder, self._list_encoder = (
            StackedIdEncoder([ids[name] for name in names], [vocabularies[name] for name in names])
            for names in (self._category_names, self._list_names)
        )
        vector_names = [column.name for column in columns if column.kind == "vector"]
        self._projectors = {name: VectorProjector(name, vectors[name]) for name in vector_names}
        stacked_names = self._number_names + self._category_names + self._list_names + vector_names
        self._column_order = np.array([stacked_names.index(column.name) for column in columns], np.int64)

    def encode_rows(self, rows: pa.Table) -> tuple[JaggedIndices, np.ndarray]:
        """Return the bags [rows * columns], and the z-scores [rows, numeric columns]."""
        stacks, z_scores = [], np.empty((len(rows), 0), np.float32)
        if self._number_names:
            bags, z_scores = self._number_encoder.encode_numbers(stack_numbers(rows, self._number_names))
            stacks.append(bags)
        if self._category_names:
            indices, signs = self._category_encoder.encode_ids(stack_categories(rows, self._category_names))
            stacks.append(JaggedIndices(np.arange(len(indices) + 1), indices, signs))
        if self._list_names:
            stacks.append(self._encode_lists(rows))
        for name, projector in self._projectors.items():
            stacks.append(projector.encode_column(rows[name]))
        return JaggedIndices.concatenate(stacks).interleave(self._column_order), z_scores

    def _encode_lists(self, rows: pa.Table) -> JaggedIndices:
        ids, lengths = stack_id_lists(rows, self._list_names)
        weights = np.ones(len(ids.values))
        for index, name in enumerate(self._list_names):
            if name in self._weighted_names:
                weights[ids.column_slices[index]] = flatten_aligned(rows[get_weights_column(name)], lengths[index])
        indices, signs = self._list_encoder.encode_ids(ids)
        return JaggedIndices(*make_mean_bags(indices, signs, weights, lengths, self._list_encoder.null_rows))
