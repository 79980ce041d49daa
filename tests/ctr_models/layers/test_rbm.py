from itertools import product

import pytest
import torch
from torch.nn import functional

from ctr_models.inputs import Embedded
from ctr_models.layers import rbm
from ctr_models.layers.rbm import (
    BinaryRBM,
    SparseGaussianRBM,
    compute_bounds,
    compute_hidden_energy,
    sample_binary_units,
)
from tests.ctr_models.random_inputs import assert_values_and_gradients_close


@pytest.fixture(params=[1, 2], ids=["ordinary", "fuzzy"])
def bound_count(request):
    torch.manual_seed(0)
    return request.param


def enumerate_states(unit_count):
    return torch.tensor(list(product([-1.0, 1.0], repeat=unit_count)))


def compute_exact_free_energy(layer, visible):
    """Return -ln sum_h exp(-E(v, h)), where E = -b.v - c.h - v W h, as [S, B]."""
    weight, hidden_bias = compute_bounds(layer.activation.weight), compute_bounds(layer.activation.bias)
    visible_bias, hidden = compute_bounds(layer.visible_bias), enumerate_states(weight.shape[2]).T
    return -(visible @ visible_bias.mT + hidden_bias @ hidden + visible @ weight @ hidden).logsumexp(2)


def compute_gradient_cosine(estimated_loss, exact_loss, layer):
    estimated, exact = (
        torch.cat([gradient.flatten() for gradient in torch.autograd.grad(loss, list(layer.parameters()))])
        for loss in (estimated_loss, exact_loss)
    )
    return functional.cosine_similarity(estimated, exact, 0)


def test_bounds_are_ordered_for_a_negative_spread():
    assert compute_bounds(torch.tensor([[1.0, 1.0], [0.5, -2.0]])).tolist() == [[0.5, -1], [1.5, 3]]


@pytest.mark.usefixtures("each_kernel_backend")
def test_samples_are_independent_seeded_and_unbiased():
    torch.manual_seed(0)
    activation = torch.tensor([-50, -2, -0.3, 0, 1, 50]).expand(40_000, -1)
    samples, next_samples = sample_binary_units(activation), sample_binary_units(activation)
    assert samples.abs().eq(1).all()
    torch.testing.assert_close(samples.mean(0), activation[0].tanh(), atol=0.02, rtol=0)
    unsaturated = torch.cat([units[:, 2:5] for units in (samples, samples.roll(1, 0), next_samples)], 1)
    torch.testing.assert_close(unsaturated.T.corrcoef(), torch.eye(9), atol=0.02, rtol=0)
    torch.manual_seed(0)
    assert sample_binary_units(activation).equal(samples)


def test_hidden_energy_handles_small_and_saturated_activations():
    activation = torch.tensor([[0, 1e-3, -0.7, 3], [9, -30, 200, -1]])
    assert_values_and_gradients_close(
        compute_hidden_energy, lambda x: -(2 * x.double().cosh()).log().sum(1).float(), activation
    )


def test_free_energy_matches_the_sum_over_hidden_states(bound_count):
    layer, visible = BinaryRBM(bound_count, 4, 3), enumerate_states(4)
    actual = layer.compute_free_energy(visible.expand(bound_count, -1, -1))
    torch.testing.assert_close(actual, compute_exact_free_energy(layer, visible))


def test_binary_cd1_approximates_the_exact_gradient(bound_count):
    layer = BinaryRBM(bound_count, 5, 3)
    visible = enumerate_states(5)[[3, 3, 17, 28]].repeat(2000, 1)
    log_partition = (-compute_exact_free_energy(layer, enumerate_states(5))).logsumexp(1)
    exact_loss = (compute_exact_free_energy(layer, visible).mean(1) + log_partition).mean()
    estimated_loss = layer.compute_contrastive_divergence(visible.expand(bound_count, -1, -1)).mean()
    assert compute_gradient_cosine(estimated_loss, exact_loss, layer) > 0.9


def test_gaussian_cd1_approximates_the_exact_gradient(bound_count):
    layer = SparseGaussianRBM(bound_count, number_count=4, hidden_size=3)
    with torch.no_grad():
        layer.of_numbers *= 0.3
    numbers = 2 * torch.randn(8000, 1) * torch.tensor([1.0, -1.0, 0.5, 0.0]) + torch.randn(8000, 4) + 0.5
    weight, bias = compute_bounds(layer.of_numbers).split([3, 1], 2)
    # E = |v - b|^2 / 2 - c.h - v W h, so the integral over v has a closed form.
    means, prior = weight @ enumerate_states(3).T, compute_bounds(layer.bias) @ enumerate_states(3).T
    free_energy = (numbers - bias.mT).square().sum(2) / 2 - (prior + numbers @ means).logsumexp(2)
    log_partition = (prior[:, 0] + (bias * means + means.square() / 2).sum(1)).logsumexp(1)
    inputs = Embedded(torch.zeros(8000, 0, 4 * bound_count), None, numbers, None)
    estimated_loss = layer.compute_contrastive_divergence(inputs).mean()
    assert compute_gradient_cosine(estimated_loss, (free_energy.mean(1) + log_partition).mean(), layer) > 0.9


class TestSparseInputMatchesOneHotVectors:
    ids = torch.tensor([[0, 3], [0, 4], [1, 4], [2, 5]])

    @pytest.fixture(autouse=True)
    def _build_layer(self, bound_count):
        self.layer = SparseGaussianRBM(bound_count, number_count=2, hidden_size=3)
        self.table, self.numbers = 0.3 * torch.randn(6, 4 * bound_count), torch.randn(4, 2)
        self.visible = torch.cat([functional.one_hot(self.ids).sum(1), self.numbers], 1)

    def embed_ids(self, table):
        return Embedded(table[self.ids], None, self.numbers, None)

    def compute_dense_parameters(self, table):
        """Return W [S, visible, hidden], b [S, 1, visible] and c [S, 1, hidden]."""
        id_parameters = torch.stack(table.split(4, 1))
        weight, bias = compute_bounds(torch.cat([id_parameters, self.layer.of_numbers], 1)).split([3, 1], 2)
        return weight, bias.mT, compute_bounds(self.layer.bias)

    def test_hidden_means(self):
        def compute_reference(table):
            weight, _, hidden_bias = self.compute_dense_parameters(table)
            return 2 * (2 * (self.visible @ weight + hidden_bias)).sigmoid() - 1

        assert_values_and_gradients_close(
            lambda table: self.layer(self.embed_ids(table)), compute_reference, self.table
        )

    def test_contrastive_divergence(self, monkeypatch):
        monkeypatch.setattr(rbm, "sample_binary_units", torch.sign)
        is_reconstructed = (self.visible != 0) | (self.visible.roll(1, 0) != 0)

        def compute_reference(table):
            weight, bias, hidden_bias = self.compute_dense_parameters(table)
            hidden = (self.visible @ weight + hidden_bias).sign()
            reconstruction = (hidden @ weight.mT + bias).detach() * is_reconstructed

            def compute_free_energy(visible):
                return -(visible * bias).sum(2) - (2 * (visible @ weight + hidden_bias).cosh()).log().sum(2)

            return (compute_free_energy(self.visible) - compute_free_energy(reconstruction)).mean(0)

        assert_values_and_gradients_close(
            lambda table: self.layer.compute_contrastive_divergence(self.embed_ids(table)),
            compute_reference,
            self.table,
        )
