import math

import pyarrow as pa
import pytest

from jobs.kernels.vectors import cast_to_vectors
from schemas.errors import UserError


def test_lists_without_a_direction_become_null():
    invalid_lists = [None, [], [0.0, -0.0], [1.0, None], [math.nan, 1.0], [1.0, -math.inf], [1e39, 1.0], [1e-60, 0.0]]
    lists = pa.array([[9.0], [0.5, -2.0], *invalid_lists, [3.0, 0.0], []])[1:]
    expected = pa.array([[0.5, -2], *[None] * len(invalid_lists), [3, 0], None], pa.list_(pa.float32()))
    assert cast_to_vectors(lists, "features.content") == expected
    assert cast_to_vectors(pa.chunked_array([lists[:3], lists[3:]]), "features.content") == expected


def test_dimension_is_limited():
    assert cast_to_vectors(pa.array([[1] * 4_096]), "features.content").null_count == 0
    with pytest.raises(UserError, match=r"features\.content: a vector has 4,097 elements, and the limit is 4,096"):
        cast_to_vectors(pa.array([[1] * 4_097]), "features.content")
