"""Cross networks, in which each layer raises the degree of the feature interactions by one."""

from collections.abc import Iterable, Sequence
from itertools import pairwise
from typing import cast

import torch
from torch import Tensor, nn
from torch.nn import functional

from ctr_models.kernels.dispatch import should_use_inference_kernels
from ctr_models.layers.dense import Dense


class VectorCross(nn.Module):
    """DCN's cross network: x <- x_0 (w . x) + b + x in each layer. [B, width] -> [B, width]."""

    def __init__(self, width: int, layer_count: int) -> None:
        super().__init__()
        self.weights = nn.ModuleList(nn.Linear(width, 1, bias=False) for _ in range(layer_count))
        self.biases = nn.Parameter(torch.zeros(layer_count, width))

    def forward(self, x_0: Tensor) -> Tensor:
        x = x_0
        for weight, bias in zip(self.weights, self.biases, strict=True):
            x = torch.addcmul(x + bias, x_0, weight(x))
        return x


class MatrixCross(nn.Module):
    """DCNv2's cross network: x <- x_0 * (W x + b) + x in each layer. [B, width] -> [B, width].

    With a `rank`, W is factorized as U V, where V is [rank, width]. With None, W is a full matrix.
    """

    def __init__(self, width: int, layer_count: int, rank: int | None) -> None:
        super().__init__()
        self.layers = nn.ModuleList(
            nn.Sequential(Dense(width, rank, bias=False), Dense(rank, width)) if rank else Dense(width, width)
            for _ in range(layer_count)
        )

    def forward(self, x_0: Tensor) -> Tensor:
        x = x_0
        for layer in self.layers:
            product = layer(x)
            if should_use_inference_kernels(product):  # One pass, and no new tensor.
                x = torch.addcmul(x, x_0, product, out=product)
            else:
                x = (x_0 * product).add_(x)
        return x


class CompressedInteraction(nn.Module):
    """xDeepFM's compressed interaction network (CIN). [B, F, D] -> [B, sum(map_counts)].

    Layer k has `map_counts[k]` feature maps X^k_h = sum_ij W^k_hij X^{k-1}_i * X^0_j, where X^0 is the fields. The
    output is every feature map of every layer, summed over D.
    """

    def __init__(self, field_count: int, map_counts: Sequence[int]) -> None:
        super().__init__()
        self.layers = nn.ModuleList(
            nn.Linear(in_maps * field_count, out_maps, bias=False)
            for in_maps, out_maps in pairwise([field_count, *map_counts])
        )

    def forward(self, fields: Tensor) -> Tensor:
        *hidden_layers, last_layer = cast(Iterable[nn.Linear], self.layers)
        x_0 = x = fields.mT
        pooled_maps = []
        for layer in hidden_layers:
            # Contracting over j first avoids materializing every X_i * X_j.
            contracted = functional.linear(x_0, layer.weight.view(-1, fields.shape[1]))
            contracted = contracted.unflatten(2, (layer.out_features, -1))  # [B, D, h, i]
            x = (contracted * x[:, :, None].to(contracted.dtype)).sum(3)
            pooled_maps.append(x.sum(1))
        # Only the pooled output of the last layer is used, so pooling first divides that layer's cost by D.
        return torch.cat([*pooled_maps, last_layer((x.mT @ x_0).flatten(1))], 1)
