"""The `JaggedIndices` kernels, compared with Python lists."""

import numpy as np
import pytest

from ctr_models.common.ragged import compute_offsets
from ctr_models.encoding.jagged import JaggedIndices


def make_random_bags(bag_count, seed):
    rng = np.random.default_rng(seed)
    offsets = compute_offsets(rng.integers(0, 4, bag_count))
    return JaggedIndices(offsets, rng.integers(0, 99, offsets[-1], np.int32), rng.random(offsets[-1], np.float32))


def to_lists(bags):
    """Return each bag as a list of (index, weight)."""
    assert (bags.offsets[0], bags.offsets[-1]) == (0, len(bags.indices))
    entries = list(zip(bags.indices, bags.weights, strict=True))
    return [entries[bags.offsets[bag] : bags.offsets[bag + 1]] for bag in range(len(bags))]


@pytest.mark.parametrize("row_count", [0, 1, 64, 150])
@pytest.mark.parametrize("column_count", [1, 5])
def test_interleave_orders_bags_by_row(row_count, column_count):
    columns = [make_random_bags(row_count, seed) for seed in range(column_count)]
    expected = [bag for row in zip(*map(to_lists, columns[::-1]), strict=True) for bag in row]
    assert to_lists(JaggedIndices.concatenate(columns).interleave(np.arange(column_count - 1, -1, -1))) == expected


def test_bags_have_equal_hashes_only_if_they_are_equal():
    rng = np.random.default_rng(0)
    offsets = compute_offsets(rng.integers(0, 5, 5000))
    bags = JaggedIndices(
        offsets, rng.integers(0, 4, offsets[-1], np.int32), rng.choice(np.float32([-1, 1]), offsets[-1])
    )
    contents, hashes = list(map(tuple, to_lists(bags))), bags.hash_bags().tolist()
    assert len(set(contents)) == len(set(hashes)) == len(set(zip(contents, hashes, strict=True)))


@pytest.mark.parametrize("group_indices", [[], [9, 0, 3, 3]])
@pytest.mark.parametrize("group_size", [0, 1, 3])
def test_take_gathers_groups_of_bags(group_indices, group_size):
    bags = make_random_bags(30, 0)
    expected = [bag for group in group_indices for bag in to_lists(bags)[group * group_size : (group + 1) * group_size]]
    assert to_lists(bags.take(np.array(group_indices, np.int32), group_size)) == expected
