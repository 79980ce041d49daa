from itertools import combinations

import pytest
import torch

from ctr_models.inputs import Embedded
from ctr_models.layers.factorization import PairAttention, compute_fm_logit, compute_inner_products
from tests.ctr_models.random_inputs import assert_values_and_gradients_close


def multiply_pairs(fields):
    """Return e_i * e_j for all i < j, as [B, pairs, D]."""
    return torch.stack([left * right for left, right in combinations(fields.unbind(1), 2)], 1)


def test_fm_logit_matches_reference(fields):
    assert_values_and_gradients_close(
        lambda linear, fields: compute_fm_logit(Embedded(fields, linear, None, None)),
        lambda linear, fields: linear.sum(1) + multiply_pairs(fields).sum((1, 2)),
        torch.randn(3, 5),
        fields,
    )


def test_bi_interaction_matches_reference(fields):
    assert_values_and_gradients_close(
        lambda fields: Embedded(fields, None, None, None).pair_sums(),
        lambda fields: multiply_pairs(fields).sum(1),
        fields,
    )


def test_inner_products_match_reference(fields):
    assert_values_and_gradients_close(compute_inner_products, lambda fields: multiply_pairs(fields).sum(2), fields)


@pytest.mark.usefixtures("each_kernel_backend")
@pytest.mark.parametrize(
    ("row_count", "field_count", "embedding_dim", "hidden_size"),
    [(3, 5, 4, 6), (1, 2, 1, 1), (37, 12, 20, 16), (9, 6, 3, 9)],
)
def test_pair_attention_matches_reference(row_count, field_count, embedding_dim, hidden_size):
    torch.manual_seed(0)
    layer = PairAttention(embedding_dim, hidden_size)

    def call_layer(fields, *parameters):
        return torch.func.functional_call(layer, dict(zip(layer.state_dict(), parameters, strict=True)), fields)

    def compute_reference(fields, weight, bias, output_weight):
        products = multiply_pairs(fields)
        exp_scores = ((products @ weight.T + bias).relu() @ output_weight.T).exp()
        return (exp_scores / exp_scores.sum(1, keepdim=True) * products).sum(1)

    fields = torch.randn(row_count, field_count, embedding_dim)
    assert_values_and_gradients_close(call_layer, compute_reference, fields, *layer.parameters())
