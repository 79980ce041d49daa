"""The predictors of `gbdt` and `gbdt-fm`."""

from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pyarrow as pa

from ctr_models.bundle import TREE_INPUTS_FILE, TREES_FILE, PredictFunction, Predictor, load_bundle
from ctr_models.common import files
from ctr_models.common.buffers import wrap_numbers
from ctr_models.common.records import load_record
from ctr_models.encoding.feature_selection import get_column_formats
from ctr_models.encoding.stacking import split_rows
from ctr_models.inference.tree_ensemble import TreeEnsemble
from ctr_models.inference.tree_inputs import TreeInputEncoder

# The factorization machine of `gbdt-fm` is a nested bundle in this subdirectory.
FM_DIRECTORY = "fm"


class GBDTPredictor(Predictor):
    """Trees and their input encoder, stored in LightGBM's text format and as JSON."""

    def __init__(self, path: str, single_threaded: bool = False) -> None:
        self._encoder = load_record(TreeInputEncoder, f"{path}/{TREE_INPUTS_FILE}")
        self._trees = TreeEnsemble(files.read_bytes(f"{path}/{TREES_FILE}").decode())
        self._is_single_threaded = single_threaded
        formats = get_column_formats(self._encoder.columns)  # The trees do not read the weights of tags.
        self.row_formats = {column.name: formats[column.name] for column in self._encoder.columns}
        self.item_formats = {}
        self.leaf_columns = [f"_leaf_{tree_index}" for tree_index in range(self._trees.tree_count)]

    def append_leaf_columns(self, rows: pa.Table) -> pa.Table:
        """Append one column per tree, with the index of the leaf that each row reaches."""
        leaf_indices = map(wrap_numbers, self._map_chunks(self._trees.predict_leaves, rows))
        return pa.table([*rows.columns, *leaf_indices], [*rows.column_names, *self.leaf_columns])

    def bind_items(self, items: Iterable[pa.Table]) -> PredictFunction:
        return partial(self._map_chunks, self._trees.predict_logits)

    def _map_chunks(self, predict: Callable[[np.ndarray], np.ndarray], rows: pa.Table) -> np.ndarray:
        """Encode and `predict` chunks of `rows` in parallel, and concatenate the results along their last axis."""

        def predict_chunk(chunk: pa.Table) -> np.ndarray:
            return predict(self._encoder.encode_rows(chunk))

        chunks = split_rows(rows)
        if self._is_single_threaded or len(chunks) == 1:
            return np.concatenate(list(map(predict_chunk, chunks)), axis=-1)
        with ThreadPoolExecutor(pa.cpu_count(), "trees") as pool:
            return np.concatenate(list(pool.map(predict_chunk, chunks)), axis=-1)


class GBDTFMPredictor(Predictor):
    """A factorization machine whose fields include the trees' leaf indices."""

    def __init__(self, path: str, single_threaded: bool = False) -> None:
        self._gbdt = GBDTPredictor(path, single_threaded)
        self._fm = load_bundle(f"{path}/{FM_DIRECTORY}", single_threaded=single_threaded).model
        formats = self._fm.row_formats
        self.row_formats = {name: formats[name] for name in formats if name not in self._gbdt.leaf_columns}
        self.item_formats = {}

    def bind_items(self, items: Iterable[pa.Table]) -> PredictFunction:
        compute_logits = self._fm.bind_items([])
        return lambda rows: compute_logits(self._gbdt.append_leaf_columns(rows)) if len(rows) else np.empty(0)
