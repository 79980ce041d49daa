"""The compiled loops, compared with Python's strings and sets."""

import re
from itertools import pairwise, product

import numpy as np
import pyarrow as pa
import pytest

from ctr_models.common.buffers import get_string_buffers, wrap_strings
from jobs.kernels import loops
from jobs.kernels.hashing import hash_columns
from jobs.kernels.text import compute_overlap


def test_formatted_integers_equal_pythons(tmp_path):
    integers = [sign * (10**power + step) for power in range(19) for step in (-1, 0) for sign in (1, -1)]
    integers += [-(2**63), 2**63 - 1]
    np.save(tmp_path / "integers.npy", integers)
    for array in (np.array(integers), np.load(tmp_path / "integers.npy", mmap_mode="r")):
        assert wrap_strings(*loops.format_integers(array)).to_pylist() == list(map(str, integers))
    assert len(loops.format_integers.signatures) == 1


@pytest.mark.parametrize("separator", [",", " ", "\t", ", ", " ,", ",,", "é"])
def test_split_equals_the_regular_expression(separator):
    texts = ["".join(characters) for length in range(7) for characters in product(", \té", repeat=length)]
    separator_bytes = np.frombuffer(separator.encode(), np.uint8)
    data, part_offsets, offsets = loops.split_strings(*get_string_buffers(pa.array(texts)), separator_bytes)
    parts = wrap_strings(data, part_offsets).to_pylist()
    expected = [re.split(rf"\s*{separator}\s*", text.strip(" ")) for text in texts]
    assert [parts[start:end] for start, end in pairwise(offsets)] == expected


def test_substrings_equal_slices_of_characters():
    cases = list(product(["", "abc", "aя€😀" * 3], range(-14, 15), [-1, 0, 1, 5, 2**31 - 1]))
    texts, positions, lengths = zip(*cases, strict=True)
    expected = []
    for text, position, length in cases:
        start = len(text) + position if position < 0 else max(position - 1, 0)
        expected.append(text[max(start, 0) : max(start + length, 0)])
    buffers = loops.slice_strings(*get_string_buffers(pa.array(texts)), np.array(positions), np.array(lengths))
    assert wrap_strings(*buffers).to_pylist() == expected


def test_overlap_of_long_lists_with_colliding_slots_equals_that_of_sets():
    generator = np.random.default_rng(0)
    queries, documents = ([generator.integers(-200, 200, size) * 256 for size in (300, 1, 17, 90)] for _ in range(2))
    expected = [len({*query} & {*document}) / len({*query}) for query, document in zip(queries, documents, strict=True)]
    assert compute_overlap(pa.array(queries), pa.array(documents)).to_pylist() == expected


def test_columns_of_different_lengths_are_rejected():
    with pytest.raises(ValueError, match="a column of 1 rows with one of 2 rows"):
        hash_columns([pa.array([1, 2]), pa.array([1])])
    with pytest.raises(ValueError, match="differ in length"):
        compute_overlap(pa.array([[1], [2]]), pa.array([[1]]))
