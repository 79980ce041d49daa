"""The predictor of `lr-owlqn`."""

from collections.abc import Iterable

import numpy as np
import pyarrow as pa
import safetensors.numpy
from scipy import sparse

from ctr_models.bundle import LINEAR_WEIGHTS_FILE, PredictFunction, Predictor
from ctr_models.common import files
from ctr_models.encoding.encoder import FIELD_TABLE, FeatureEncoder


def make_design_matrix(encoder: FeatureEncoder, rows: pa.Table) -> sparse.csr_array:
    """Return [rows, embedding-table rows], in the same encoding as a network's first-order weights."""
    fields = encoder.encode(rows, encoder.encode_items([])).fields
    row_offsets = fields.offsets[:: len(encoder.config.choice.columns)]
    shape = len(rows), encoder.config.table_rows[FIELD_TABLE]
    return sparse.csr_array((fields.weights.astype(float), fields.indices, row_offsets), shape)


class LinearPredictor(Predictor):
    """Every call runs on the calling thread, regardless of `single_threaded`."""

    def __init__(self, path: str, single_threaded: bool = False) -> None:
        self._encoder = FeatureEncoder.load(path)
        parameters = safetensors.numpy.load(files.read_bytes(f"{path}/{LINEAR_WEIGHTS_FILE}"))["weights"]
        self._weights, self._bias = parameters[:-1], parameters[-1]
        self.row_formats, self.item_formats = self._encoder.config.choice.row_formats, {}

    def compute_logits(self, rows: pa.Table) -> np.ndarray:
        return make_design_matrix(self._encoder, rows) @ self._weights + self._bias if len(rows) else np.empty(0)

    def bind_items(self, items: Iterable[pa.Table]) -> PredictFunction:
        return self.compute_logits
