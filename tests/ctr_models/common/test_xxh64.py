import numpy as np
import pyarrow as pa
import pytest
import xxhash

from ctr_models.common import xxh64
from ctr_models.common.hashing import hash_strings


@pytest.mark.parametrize(
    ("count", "min_length", "max_length"),
    [(0, 0, 0), (5, 0, 100), (500, 0, 0), (500, 0, 3), (500, 64, 64), (500, 300, 400), (40_000, 0, 300)],
)
def test_hashes_of_bytes_equal_the_library(count, min_length, max_length):
    generator = np.random.default_rng(0)
    lengths = generator.integers(min_length, max_length + 1, count)
    ends = np.cumsum(lengths)
    starts, data = ends - lengths, generator.bytes(lengths.sum())
    hashes = generator.integers(2**64, size=count, dtype=np.uint64)
    inputs = zip(starts, ends, hashes.tolist(), strict=True)
    expected = [xxhash.xxh64_intdigest(data[start:end], seed) for start, end, seed in inputs]
    xxh64.update_with_bytes(hashes, np.frombuffer(data, np.uint8), starts, ends)
    assert hashes.tolist() == expected


@pytest.mark.parametrize("dtype", [np.uint32, np.uint64])
def test_hashes_of_integers_equal_the_library(dtype):
    generator = np.random.default_rng(0)
    integers = generator.integers(np.iinfo(dtype).max, size=40_000, dtype=dtype)
    hashes = generator.integers(2**64, size=len(integers), dtype=np.uint64)
    inputs = zip(integers, hashes.tolist(), strict=True)
    expected = [xxhash.xxh64_intdigest(integer.tobytes(), seed) for integer, seed in inputs]
    xxh64.update_with_integers(hashes, integers)
    assert hashes.tolist() == expected


def test_hashes_of_strings_equal_the_documented_values():
    strings = pa.array(["skipped", "7", None, "шина", "7\x1f1"])[1:]
    assert hash_strings(strings).to_pylist() == [-7434725489921472031, None, 3735109232002650224, 4829767944139479447]
