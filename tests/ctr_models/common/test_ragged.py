"""The ragged-array helpers, compared with Python lists."""

from itertools import accumulate

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from ctr_models.common import ragged


@given(st.lists(st.tuples(st.integers(-9, 9), st.integers(0, 4))))
def test_list_helpers_match_python_ranges(ranges):
    starts, lengths = np.array(ranges, np.int64).reshape(-1, 2).T
    lists = [list(range(start, start + length)) for start, length in ranges]
    assert ragged.make_list_array(ragged.expand_ranges(starts, lengths), lengths).to_pylist() == lists
    assert ragged.compute_offsets(lengths).tolist() == list(accumulate(lengths, initial=0))
    coordinates = list(zip(ragged.compute_list_indices(lengths), ragged.compute_positions(lengths), strict=True))
    assert coordinates == [(index, position) for index, length in enumerate(lengths) for position in range(length)]


@given(st.lists(st.tuples(st.integers(0, 2), st.integers(0, 2))).map(sorted))
def test_group_helpers_match_list_search(rows):
    columns = np.array(rows, np.int64).reshape(-1, 2).T
    is_start, starts = ragged.mark_group_starts(*columns), [rows.index(row) for row in rows]
    assert ragged.find_group_starts(*columns).tolist() == sorted(set(starts))
    assert ragged.broadcast_group_starts(is_start).tolist() == starts
    assert ragged.broadcast_group_ends(is_start).tolist() == [rows.index(row) + rows.count(row) for row in rows]
