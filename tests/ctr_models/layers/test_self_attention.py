import pytest
import torch
from torch.nn import functional

from ctr_models.kernels.cpu.attention import compute_cpu_attention
from ctr_models.layers.self_attention import InteractionConfig, InteractionNetwork, compute_attention
from tests.ctr_models.kernels.attention_reference import compute_reference_attention, make_operands
from tests.ctr_models.random_inputs import assert_values_and_gradients_close


@pytest.mark.parametrize("attention", [compute_cpu_attention, compute_attention])
@pytest.mark.parametrize("row_count", [0, 1, 5, 70])
@pytest.mark.parametrize(
    ("field_count", "weight_shape"),
    [(1, (1, 3, 1, 1)), (7, (8, 3, 2, 16)), (16, (2, 4, 8, 10)), (53, (2, 4, 10, 20)), (33, (3, 4, 17, 5))],
)
def test_attention_matches_reference(attention, row_count, field_count, weight_shape):
    operands = make_operands(row_count, field_count, weight_shape)
    assert_values_and_gradients_close(attention, compute_reference_attention, *operands)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_gpu_attention_matches_cpu_kernel():
    def compute_gpu_attention(fields, weight):
        return compute_attention(fields.cuda(), weight.cuda()).cpu()

    operands = make_operands(64, 53, (2, 4, 10, 20))
    assert_values_and_gradients_close(compute_gpu_attention, compute_cpu_attention, *operands)


@pytest.mark.parametrize("is_authors_variant", [False, True])
def test_interaction_network_matches_reference(is_authors_variant):
    torch.manual_seed(0)
    config = InteractionConfig(size=10, head_size=8, scaled=is_authors_variant, layer_norm=is_authors_variant)
    network = InteractionNetwork(6, config)

    def compute_reference(fields):
        for layer in network.layers:
            fields = compute_reference_attention(fields, layer[0].weight, 8**-0.5 if config.scaled else 1).relu()
            fields = functional.layer_norm(fields, [16]) if config.layer_norm else fields
        return torch.einsum("bfd,df->b", fields, network.logit.weight.view(16, 6)) + network.logit.bias

    assert_values_and_gradients_close(network, compute_reference, 0.3 * torch.randn(4, 6, 10))
