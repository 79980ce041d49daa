from datetime import date
from decimal import Decimal
from itertools import product

import numpy as np
import pyarrow as pa
import pytest

from ctr_models.common.hashing import hash_column, hash_rows, hash_splitmix64


def test_splitmix64_matches_the_published_outputs_for_seed_0():
    states = np.array([0, 0x9E3779B97F4A7C15], np.uint64)
    assert hash_splitmix64(states).tolist() == [0xE220A8397B1DCDAF, 0x6E789E6AA1B965F4]


def test_row_hashes_are_equal_only_for_equal_rows():
    ids, prices = [None, 0, 1, 2**62 + 1, 2**62], [None, 0.0, 1.0, 1.5]
    words = [[], [0], [0, 0], [1, 2], [2, 1]]
    names = ["user", "ad", "price", "words"]
    rows = [dict(zip(names, values, strict=True)) for values in product(ids, ids, prices, words)]
    table = pa.Table.from_pylist(rows)
    hashes = hash_rows(pa.concat_tables([table, table.slice(7)])).tolist()
    assert len(set(hashes)) == len(rows)
    assert hashes[len(rows) :] == hashes[7 : len(rows)]


@pytest.mark.parametrize(
    "values",
    [["", "None"], [date(1970, 1, 1), date(2024, 3, 1)], [Decimal("0.5"), Decimal("0.6")], [False, True]],
    ids=["string", "date", "decimal", "boolean"],
)
def test_hash_of_a_key_is_independent_of_other_rows(values):
    column = pa.array([*values, None])
    hashes = hash_column(column).tolist()
    assert len(set(hashes)) == 3
    assert hashes == [hash_column(column[index : index + 1])[0] for index in range(3)]
