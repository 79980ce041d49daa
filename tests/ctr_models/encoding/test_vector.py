import numpy as np
import pyarrow as pa
import pytest
from sklearn.decomposition import PCA
from sklearn.preprocessing import normalize

from ctr_models.encoding import vector
from ctr_models.encoding.vector import VectorEncoder, VectorProjector, VectorSample
from schemas.errors import UserError


def fit_projector(vectors, max_components):
    sample = VectorSample("content")
    sample.add_column(pa.array(vectors))
    return VectorProjector("content", VectorEncoder.fit(sample, max_components, first_row=10))


def test_components_match_scikit_learn_in_any_batch():
    vectors = np.random.default_rng(0).normal(1, np.arange(1, 13), size=(300, 12))
    projector, expected = fit_projector(vectors.tolist(), 4), PCA(4).fit_transform(normalize(vectors))
    actual = projector.project_column(pa.array(vectors.tolist()))
    np.testing.assert_allclose(
        actual * np.sign(actual[0] * expected[0]), 2 * expected / expected.var(0).sum() ** 0.5, atol=1e-4
    )
    np.testing.assert_array_equal(projector.project_column(pa.array(vectors[7:8].tolist())), actual[7:8])


def test_vector_without_a_direction_uses_only_the_missing_row():
    projector = fit_projector([[1.0, 0.0], [0.0, 1.0], None], 8)
    bags = projector.encode_column(pa.array([[2.0, 0.0], None, [], [0.0, 0.0], [np.inf, 1.0], [None, 1.0]]))
    assert bags.indices.tolist() == [11, 12] + [10, 10] * 5
    np.testing.assert_allclose(np.abs(bags.weights), [1, 2] + [0.5, 0.5] * 5, rtol=1e-6)
    assert fit_projector([None], 8).encode_column(pa.array([[1.0, 2.0], None])).indices.tolist() == [10, 10]


def test_sample_is_bounded_and_uniform_and_has_one_length(monkeypatch):
    monkeypatch.setattr(vector, "_SAMPLE_SIZE", 200)
    sample = VectorSample("content")
    for chunk_index in range(10):
        sample.add_column(pa.array([[chunk_index, 1.0], None] * 300))
    assert sample.vectors.shape == (200, 2)
    assert sample.vectors[:, 0].mean() == pytest.approx(4.5, abs=0.6)
    with pytest.raises(UserError, match="'content' has vectors of lengths 2 and 3"):
        sample.add_column(pa.array([[1.0, 2.0, 3.0]]))
