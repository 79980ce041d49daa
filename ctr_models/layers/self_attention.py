"""Multi-head self-attention over a row's fields."""

import torch
from pydantic import PositiveInt
from torch import Tensor, nn
from torch.nn import functional

from ctr_models.kernels.cpu.attention import compute_cpu_attention
from ctr_models.kernels.dispatch import should_use_cpu_kernels, should_use_triton_attention
from ctr_models.layers.mlp import DropoutConfig, Logit


class InteractionConfig(DropoutConfig):
    layers: PositiveInt = 3
    """The number of self-attention layers."""
    heads: PositiveInt = 2
    """The number of attention heads in each layer."""
    head_size: PositiveInt = 10
    """The size of a head's queries, keys and values."""
    residual: bool = True
    """Add a projection of each layer's input to its output."""
    scaled: bool = False
    """Divide attention scores by the square root of `head_size`."""
    layer_norm: bool = False
    """Apply layer normalization to each field after each layer."""


def compute_attention(fields: Tensor, weight: Tensor) -> Tensor:
    """Return unscaled multi-head self-attention, as [B, F, heads * head size].

    Args:
        fields: [B, F, input size].
        weight: [heads, 3 or 4, head size, input size]: each head's W_Q, W_K, W_V and, optionally, W_res.
    """
    head_size = weight.shape[2]
    # PyTorch's fused GPU kernels require a head size that is a multiple of 8.
    weight = functional.pad(weight, (0, 0, 0, -head_size % 8))
    projected = functional.linear(fields, weight.flatten(0, 2)).unflatten(2, weight.shape[:3])
    query, key, value, *residual = (projection.transpose(1, 2) for projection in projected.unbind(3))
    heads = sum(residual, functional.scaled_dot_product_attention(query, key, value, scale=1.0))
    return heads.transpose(1, 2)[..., :head_size].flatten(2)


class SelfAttention(nn.Module):
    """Multi-head self-attention without an output projection. [B, F, input_size] -> [B, F, head_count * head_size].

    Each head computes sum_k softmax_k(<W_Q e_i, W_K e_k>) W_V e_k + W_res e_i for each field i.

    Args:
        residual: Whether to include the term W_res e_i.
        scaled: Whether to divide the scores by sqrt(head_size).
    """

    def __init__(self, input_size: int, head_count: int, head_size: int, *, residual: bool, scaled: bool) -> None:
        super().__init__()
        # He initialization keeps small embeddings from vanishing in a stack of layers.
        std = (2 / input_size) ** 0.5
        self.weight = nn.Parameter(torch.randn(head_count, 4 if residual else 3, head_size, input_size) * std)
        self.query_scale = head_size**-0.5 if scaled else 1.0

    def forward(self, fields: Tensor) -> Tensor:
        weight = torch.cat([self.weight[:, :1] * self.query_scale, self.weight[:, 1:]], 1)
        if should_use_cpu_kernels(fields):
            return compute_cpu_attention(fields, weight)
        if should_use_triton_attention(fields, weight):
            from ctr_models.kernels.cuda.attention import compute_triton_attention

            return compute_triton_attention(fields, weight, torch.get_autocast_dtype("cuda"))
        return compute_attention(fields, weight)


class InteractionNetwork(nn.Module):
    """DFIN's stack of layers e <- ReLU(SelfAttention(e)), then a `Logit` of all fields. [B, field_count, D] -> [B]."""

    def __init__(self, field_count: int, config: InteractionConfig) -> None:
        super().__init__()
        output_size = config.heads * config.head_size
        self.layers = nn.Sequential()
        for input_size in [config.size] + [output_size] * (config.layers - 1):
            attention = SelfAttention(
                input_size, config.heads, config.head_size, residual=config.residual, scaled=config.scaled
            )
            norm = nn.LayerNorm(output_size) if config.layer_norm else nn.Identity()
            self.layers.append(nn.Sequential(attention, nn.ReLU(), norm, nn.Dropout(config.dropout)))
        self.logit = Logit(field_count * output_size)

    def forward(self, fields: Tensor) -> Tensor:
        # The CPU kernel returns a transposed view, so transposing again lets `Logit` flatten it without a copy.
        return self.logit(self.layers(fields).mT)
