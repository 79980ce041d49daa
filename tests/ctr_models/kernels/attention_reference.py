"""A reference implementation of multi-head self-attention, and random operands for it."""

import torch


def compute_reference_attention(fields, weight, scale=1.0):
    heads = []
    for head_weight in weight:
        query, key, value, *residual = (fields @ matrix.T for matrix in head_weight)
        heads.append(sum(residual, (scale * query @ key.mT).softmax(2) @ value))
    return torch.cat(heads, 2)


def make_operands(row_count, field_count, weight_shape, std=0.5):
    """Return seeded (fields, weight). `weight_shape` is (heads, projections, head size, input size)."""
    torch.manual_seed(0)
    return std * torch.randn(row_count, field_count, weight_shape[-1]), 0.3 * torch.randn(weight_shape)
