"""The numeric and categorical encoders, compared with precomputed values."""

from collections import Counter
from itertools import pairwise

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from ctr_models.encoding.categorical import CategoricalEncoder, IdCounter
from ctr_models.encoding.fields import FieldEncoder
from ctr_models.encoding.id_map import IdMap, factorize_ids
from ctr_models.encoding.numeric import NumericEncoder
from schemas.manifest import FeatureColumn
from schemas.training import EncodingConfig

EMPTY_VOCABULARY = IdMap(np.empty(0), np.empty(0))
INT64 = st.sampled_from([-(2**63), -1, 0, 2**24, 2**24 + 1, 2**63 - 1]) | st.integers(-(2**63), 2**63 - 1)


def to_dicts(bags):
    """Return each bag as {embedding index: total weight}, omitting zero weights."""
    dicts = []
    for start, end in pairwise(bags.offsets):
        totals = Counter()
        for index, weight in zip(bags.indices[start:end].tolist(), bags.weights[start:end].tolist(), strict=True):
            totals[index] += weight
        dicts.append({index: round(weight, 4) for index, weight in totals.items() if round(weight, 4)})
    return dicts


def fit_numeric_encoder(sample, **encoding):
    config = EncodingConfig(**{"transform": "none"} | encoding)
    return NumericEncoder.fit(np.array(sample, float), config, first_row=0)


def encode_column(kind, encoder, values, vocabulary=EMPTY_VOCABULARY, weights=None):
    column = FeatureColumn(name="x", feature="x", kind=kind, weighted=weights is not None)
    rows = pa.table({"x": values} | ({} if weights is None else {"x_weights": weights}))
    return FieldEncoder([column], {"x": encoder}, {"x": encoder}, {"x": vocabulary}, {}).encode_rows(rows)[0]


def test_bins_have_equal_counts():
    sample = np.random.default_rng(0).lognormal(size=10_000)
    counts, _ = np.histogram(sample, fit_numeric_encoder(sample, scale="bins", bins=8).edges)
    assert counts == pytest.approx([1250] * 8, abs=2)


def test_dominant_value_takes_one_bin_edge():
    edges = fit_numeric_encoder([0] * 9000 + list(range(1, 1001)), scale="bins", bins=5).edges
    assert edges == pytest.approx([0, 250, 500, 750, 1000], abs=2)


def test_binned_number_interpolates_between_adjacent_edges():
    # Row 0 is for missing values and row 1 for the rank. The edges have the ranks -r, 0 and r, with r = sqrt(12) / 3.
    encoder = fit_numeric_encoder([10, 20, 40], scale="bins")
    bags = encode_column("number", encoder, np.array([10, 25, 40, -5, np.inf, np.nan]))
    lowest, highest = {1: -1.1547, 2: 1}, {1: 1.1547, 4: 1}
    assert to_dicts(bags) == [lowest, {1: 0.2887, 3: 0.75, 4: 0.25}, highest, lowest, highest, {0: 1}]


@pytest.mark.parametrize(
    ("encoding", "sample", "number", "expected_weight"),
    [
        ({"scale": "standard"}, [1, 3], 4, 2),
        ({"scale": "standard"}, [1, 3], 1e30, 5),
        ({"scale": "standard"}, [1e9 + 1, 1e9 + 3], 1e9 + 4, 2),
        ({"scale": "standard"}, [1, 1, 3, 3, 1e30, np.inf, np.nan], 4, 2),
        ({"scale": "minmax"}, [2, 10], 4, 0.25),
        ({"scale": "minmax"}, [2, 10], np.inf, 1),
        ({"scale": "minmax", "transform": "log"}, [0, 99], 9, 0.5),
        ({"scale": "minmax", "transform": "log"}, [-99, 99], -9, 0.25),
        ({"scale": "minmax", "transform": "log_squared"}, [0, 99], 9, 0.25),
    ],
)
def test_scaled_number_weights_one_embedding_row(encoding, sample, number, expected_weight):
    bags = encode_column("number", fit_numeric_encoder(sample, **encoding), np.array([number, np.nan]))
    assert to_dicts(bags) == [{1: expected_weight}, {0: 1}]


@pytest.mark.parametrize("scale", ["bins", "standard", "minmax"])
@pytest.mark.parametrize("sample", [[], [np.nan], [7, 7], [-1e300, 1e300]])
def test_degenerate_sample_gives_finite_weights_and_indices_in_range(scale, sample):
    encoder = fit_numeric_encoder(sample, scale=scale)
    bags = encode_column("number", encoder, np.array([np.nan, np.inf, -np.inf, -5, 0, 1e30, 1e308]))
    assert np.isfinite(bags.weights).all()
    assert 0 <= bags.indices.min() <= bags.indices.max() < encoder.row_count


def test_signed_hashing_derives_bucket_and_sign_from_splitmix64():
    ids = pa.array([0, 0x9E3779B97F4A7C15 - 2**64, None])
    bags = encode_column("category", CategoricalEncoder(missing=10, buckets=256, signed=True), ids)
    assert to_dicts(bags) == [{12 + 0xAF: -1}, {12 + 0xF4: 1}, {10: 1}]


def test_tags_encode_as_a_weighted_mean():
    encoder, vocabulary = CategoricalEncoder(missing=0), IdMap([7, 8], [2, 3])
    tags = pa.array([[7, 8], [], [7, 7, 9, None], None, [8]])
    expected = [{2: 0.5, 3: 0.5}, {0: 1}, {2: 0.5, 1: 0.25, 0: 0.25}, {0: 1}, {3: 1}]
    assert to_dicts(encode_column("tags", encoder, tags, vocabulary)) == expected
    weights = pa.array([[3, -1], [5], [2, np.nan], None, [0]], pa.list_(pa.float32()))
    expected = [{2: 0.75, 3: -0.25}, {0: 1}, {2: 0.6, 1: 0.2, 0: 0.2}, {0: 1}, {}]
    assert to_dicts(encode_column("tags", encoder, tags, vocabulary, weights)) == expected


def test_columns_encoded_together_equal_those_encoded_separately():
    vocabulary = IdMap([7, 8], [2, 3])
    cases = {
        "a": ("tags", CategoricalEncoder(missing=10), [[7, None], [], None]),
        "b": ("number", fit_numeric_encoder([1, 5, 9], scale="bins", transform="log"), [2.0, None, 7.0]),
        "c": ("category", CategoricalEncoder(missing=20, buckets=5, signed=True), [1, 2, None]),
        "d": ("number", fit_numeric_encoder([1, 5], scale="minmax"), [None, 2.0, 4.0]),
        "e": ("category", CategoricalEncoder(missing=30), [None, 8, 9]),
        "f": ("tags", CategoricalEncoder(missing=40), [None, None, None]),
        "g": ("text", CategoricalEncoder(missing=50), [[None], [8, 9], []]),
        "h": ("number", fit_numeric_encoder([0, 3, 4, 8], scale="bins"), [3.5, 9.0, 1.0]),
    }
    columns = [FeatureColumn(name=name, feature=name, kind=kind) for name, (kind, _, _) in cases.items()]
    encoders = {name: encoder for name, (_, encoder, _) in cases.items()}
    rows = pa.table({name: values for name, (_, _, values) in cases.items()})
    encoder = FieldEncoder(columns, encoders, encoders, dict.fromkeys(cases, vocabulary), {})
    bags, _ = encoder.encode_rows(pa.concat_tables([rows[:1], rows[1:]]))
    bags_by_column = [to_dicts(encode_column(*case, vocabulary)) for case in cases.values()]
    assert to_dicts(bags) == [bag for row in zip(*bags_by_column, strict=True) for bag in row]
    assert len(encoder.encode_rows(rows[:0])[0]) == 0


@given(st.lists(INT64), st.lists(INT64))
def test_hash_tables_match_a_dict(keys, queries):
    index_by_key = {key: index for index, key in enumerate(dict.fromkeys(keys))}
    first_indices, inverse = factorize_ids(np.array(keys, np.int64))
    assert first_indices.tolist() == [keys.index(key) for key in index_by_key]
    assert inverse.tolist() == [index_by_key[key] for key in keys]
    values = IdMap(list(index_by_key), list(index_by_key.values())).lookup(np.array(queries + keys, np.int64))
    assert values.tolist() == [index_by_key.get(key, -1) for key in queries + keys]


@given(st.lists(st.lists(INT64)))
def test_id_counts_are_exact_within_capacity(chunks):
    counter = IdCounter(1000)
    for chunk in chunks:
        counter.add(np.array(chunk, np.int64))
    expected = Counter(key for chunk in chunks for key in chunk)
    assert list(zip(*counter.get_counts(), strict=True)) == sorted(expected.items())


def test_id_counter_over_capacity_retains_frequent_ids():
    counter = IdCounter(10)
    for start in range(100, 300_000, 50_000):
        counter.add(np.r_[np.arange(start, start + 50_000), 1, 1, 2, 2, 2])
    counts = dict(zip(*counter.get_counts(), strict=True))
    assert (len(counts), counts[1], counts[2]) == (10, 12, 18)
