"""`LazyEmbedded` and its CPU kernels against eagerly pooled fields."""

import copy
from dataclasses import replace

import pytest
import torch

from ctr_models.common.process_group import ProcessGroup
from ctr_models.data.batch import BatchCollator
from ctr_models.data.encoder_fitting import fit_encoder
from ctr_models.data.row_filter import RowFilter
from ctr_models.embedding import lazy_pooling
from ctr_models.embedding.model import Embedder, make_layout
from ctr_models.embedding.table import LookupResult, ShardedEmbeddingTable, TableShape
from ctr_models.encoding.encoder import FIELD_TABLE
from ctr_models.kernels import dispatch
from ctr_models.kernels.cpu.projection import is_projection_faster
from ctr_models.network import Needs
from tests.ctr_models.random_inputs import assert_values_and_gradients_close, build_network
from tests.tables import make_rows, make_spec, write_table


class BatchFixture:
    """A batch of generated rows, with random `weights` for its distinct embedding rows."""

    def __init__(self, directory, row_count, needs, world_size=1):
        rows, items = make_rows(max(row_count, 100))
        encoder = fit_encoder(make_spec(), write_table(directory, rows, items), RowFilter(), len(rows), needs)
        shape = TableShape(0, needs.size, needs.linear)
        table = ShardedEmbeddingTable(FIELD_TABLE, shape, None, ProcessGroup(), torch.device("cpu"))
        self.embedder = Embedder(encoder.config, {FIELD_TABLE: table})
        (self.batch,) = BatchCollator(encoder, [], world_size).make_batches(rows, [(0, row_count)], transpose=True)
        self.layout, self.lookup = make_layout(encoder.config), self.batch.lookups[FIELD_TABLE]
        self.weights = torch.randn(len(self.lookup.row_indices), shape.width, generator=torch.manual_seed(0))

    def embed_batch(self, weights, pool_eagerly=False):
        return self.embedder.embed_batch(self.batch, {FIELD_TABLE: LookupResult(weights, [], None)}, pool_eagerly)

    def assert_lazy_matches_eager(self, layer, *operands):
        assert_values_and_gradients_close(
            lambda weights, *operands: layer(self.embed_batch(weights), *operands),
            lambda weights, *operands: layer(self.embed_batch(weights, pool_eagerly=True), *operands),
            self.weights,
            *operands,
        )


def make_network_and_batch(directory, name):
    fixture = BatchFixture(directory, 50, build_network(name)[1])
    fixture.weights /= 10
    return build_network(name, fixture.layout)[0], fixture


@pytest.fixture(autouse=True)
def _force_kernels(monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: 3)
    monkeypatch.setattr(lazy_pooling, "is_projection_faster", lambda *_: True)


@pytest.mark.parametrize("signed_width", [0, 19, 38])
def test_field_sums_match(tmp_path, signed_width):
    fixture = BatchFixture(tmp_path, 100, Needs(size=38, signed_buckets=16))
    fixture.assert_lazy_matches_eager(lambda inputs: inputs.field_sums(signed_width))


@pytest.mark.parametrize(
    ("row_count", "embedding_dim", "output_size"), [(1, 1, 1), (100, 20, 64), (100, 8, 70), (1500, 37, 256)]
)
@pytest.mark.parametrize("world_size", [1, 3])
def test_projection_matches(tmp_path, row_count, embedding_dim, output_size, world_size):
    fixture = BatchFixture(tmp_path, row_count, Needs(size=embedding_dim, linear=True, signed_buckets=512), world_size)
    weight = torch.randn(output_size, len(fixture.layout.fields) * embedding_dim)
    fixture.assert_lazy_matches_eager(lambda inputs, weight: inputs.project(weight), weight)


@pytest.mark.parametrize(
    "name", ["fm", "nfm", "deepfm", "wide-deep", "fnn", "pnn", "xdeepfm", "dcn", "dcnv2", "dfin", "fdnn"]
)
def test_network_outputs_match(tmp_path, name):
    network, fixture = make_network_and_batch(tmp_path, name)
    fixture.assert_lazy_matches_eager(network)


@pytest.mark.parametrize("embedding_dim", [1, 16, 37])
def test_pair_sums_match_in_inference(tmp_path, embedding_dim):
    fixture = BatchFixture(tmp_path, 100, Needs(size=embedding_dim, signed_buckets=16))
    with torch.no_grad():
        expected = fixture.embed_batch(fixture.weights, pool_eagerly=True)
        expected = replace(expected, fields=expected.fields.double()).pair_sums().float()
        torch.testing.assert_close(fixture.embed_batch(fixture.weights).pair_sums(), expected)
        torch.testing.assert_close(
            mutate_fields(fixture.embed_batch(fixture.weights)).pair_sums(), 4 * expected, atol=1e-4, rtol=1e-4
        )


def replace_fields(inputs):
    return replace(inputs, fields=2 * inputs.fields)


def assign_fields(inputs):
    inputs = copy.copy(inputs)
    inputs.fields = 2 * inputs.fields
    return inputs


def mutate_fields(inputs):
    inputs.fields.mul_(2)
    return inputs


@pytest.mark.parametrize("modify_fields", [replace_fields, assign_fields, mutate_fields])
@pytest.mark.parametrize("name", ["deepfm", "fdnn"])
def test_custom_network_can_modify_the_fields(tmp_path, name, modify_fields):
    network, fixture = make_network_and_batch(tmp_path, name)
    fixture.assert_lazy_matches_eager(lambda inputs: network(modify_fields(inputs)))


def test_mismatched_weight_width_is_rejected(tmp_path):
    fixture = BatchFixture(tmp_path, 100, Needs(size=4))
    with pytest.raises(RuntimeError, match="cannot be multiplied"):
        fixture.embed_batch(fixture.weights).project(torch.ones(32, 4 * len(fixture.layout.fields) + 4))


def test_first_access_under_no_grad_keeps_the_gradient(tmp_path):
    fixture = BatchFixture(tmp_path, 100, Needs(size=4))
    inputs = fixture.embed_batch(fixture.weights.requires_grad_())
    with torch.no_grad():
        fields = inputs.fields
    assert fields.requires_grad


def test_pooling_is_lazy_only_with_cpu_kernels(tmp_path, monkeypatch):
    fixture = BatchFixture(tmp_path, 100, Needs(size=4))
    for is_enabled in (True, False):
        monkeypatch.setattr(dispatch, "CPU_KERNELS_ENABLED", is_enabled)
        assert isinstance(fixture.embed_batch(fixture.weights), lazy_pooling.LazyEmbedded) == is_enabled


def test_projection_kernel_is_selected_only_when_ids_repeat(tmp_path):
    def is_selected(row_count, output_size=768):
        fixture = BatchFixture(tmp_path / f"{row_count}-{output_size}", row_count, Needs(size=20))
        weight = torch.empty(output_size, 20 * len(fixture.layout.fields))
        return is_projection_faster(fixture.weights, fixture.lookup, weight)

    assert is_selected(4000)
    assert not is_selected(2)
    assert not is_selected(4000, output_size=4)
    with torch.autocast("cpu", torch.bfloat16):
        assert not is_selected(4001)
