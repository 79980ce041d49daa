import numpy as np
import pyarrow as pa

from ctr_models.encoding.stacking import CHUNK_ROWS
from ctr_models.inference.tree_inputs import TreeInputEncoder
from schemas.manifest import FeatureColumn


def test_every_chunk_of_rows_gets_codes_lengths_and_flags():
    kinds = {"tags": "tags", "price": "number", "ad": "category"}
    columns = [FeatureColumn(name=name, feature=name, kind=kind) for name, kind in kinds.items()]
    encoder = TreeInputEncoder(columns=columns, ids={"tags": [7, 8], "ad": [4, 5]})
    rows = pa.table({"tags": [[8, 9, None], None, [7, 8]], "price": [1.5, None, 0], "ad": [5, None, 6]})
    expected = np.array([[3, 0, 1, 1.5, 2], [0, 0, 0, np.nan, np.nan], [2, 1, 1, 0, 0]])
    row_indices = np.arange(CHUNK_ROWS + 5) % 3
    np.testing.assert_array_equal(encoder.encode_rows(rows.take(row_indices)), expected[row_indices])
    assert encoder.categorical_indices == [4]
